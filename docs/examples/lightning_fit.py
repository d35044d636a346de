"""Fits a LightningModule within a memory limit. See docs/lightning.md."""

from __future__ import annotations

import argparse
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import twinmem


class TwinmemStrategy(SingleDeviceStrategy):
    """Manages the module where Lightning would move it to the device. `options` go to `manage`."""

    def __init__(self, device: str = "auto", **options: Any) -> None:
        self.options: dict[str, Any] = options | {"device": twinmem.Device(device)}
        self.runtime: twinmem.Runtime | None = None
        super().__init__(self.options["device"].torch_device)

    def model_to_device(self) -> None:
        self.runtime = twinmem.manage(self.model, **self.options)

    def setup_optimizers(self, trainer: lightning.Trainer) -> None:
        super().setup_optimizers(trainer)
        assert self.runtime is not None
        for optimizer in self.optimizers:
            self.runtime.manage_optimizer(optimizer)

    def teardown(self) -> None:
        if self.runtime is not None:
            self.runtime.close()
        super().teardown()


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128)) for _ in range(8))
        self.blocks = nn.Sequential(*blocks)

    # The runtime learns where a forward begins from the call of the module that it manages.
    def forward(self, inputs: torch.Tensor) -> Any:
        return self.blocks(inputs)

    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("validation_loss", self.training_step(batch, index), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # It clips by itself, so the Trainer gets no gradient_clip_val.
        return twinmem.optim.AdamW(self.parameters(), lr=1e-3, max_grad_norm=1.0)


def batches() -> DataLoader[tuple[torch.Tensor, ...]]:
    inputs = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, inputs.roll(1, dims=1)), batch_size=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda or emulated")
    parser.add_argument("--model-data-limit", default="300KiB")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", default="lightning-run", help="the folder for checkpoints")
    parser.add_argument("--resume", metavar="FILE", help="a checkpoint to go on from")
    options = parser.parse_args()

    torch.manual_seed(0)
    strategy = TwinmemStrategy(options.device, model_data_limit=options.model_data_limit)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=strategy.root_device.type,
        devices=1,
        max_epochs=options.epochs,
        default_root_dir=options.output,
        logger=False,
    )
    trainer.fit(Regressor(), batches(), batches(), ckpt_path=options.resume)
    assert strategy.runtime is not None
    peak = twinmem.format_bytes(strategy.runtime.totals.peak_model_bytes)
    print(f"Model data on the device peaked at {peak}.")


if __name__ == "__main__":
    main()
