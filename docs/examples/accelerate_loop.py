"""Runs an Accelerate loop within a memory limit. See docs/accelerate.md."""

from __future__ import annotations

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import twinmem


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128)) for _ in range(8)))


def batches() -> DataLoader[tuple[torch.Tensor, ...]]:
    inputs = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, inputs.roll(1, dims=1)), batch_size=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda or emulated")
    parser.add_argument("--model-data-limit", default="300KiB")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", default="accelerate-run", help="the folder for the checkpoint")
    parser.add_argument("--resume", action="store_true", help="go on from that checkpoint")
    options = parser.parse_args()

    device = twinmem.Device(options.device)
    accelerator = Accelerator(cpu=device.torch_device.type == "cpu", gradient_accumulation_steps=2)
    model = build_model()
    # It clips by itself, so the loop does not call accelerator.clip_grad_norm_.
    optimizer = twinmem.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    # This comes before prepare, which would move the whole model to the device.
    with twinmem.manage(model, optimizer, device, model_data_limit=options.model_data_limit) as rt:
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, batches()
        )
        done = 0
        if options.resume:
            extra = rt.load(options.output)
            scheduler.load_state_dict(extra["scheduler"])
            done = extra["epochs"]
        for epoch in range(done + 1, options.epochs + 1):
            for inputs, targets in loader:
                with accelerator.accumulate(model):
                    loss = nn.functional.mse_loss(model(inputs), targets)
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            print(f"Epoch {epoch}: loss {loss.item():.4f}")
            rt.save(options.output, extra={"epochs": epoch, "scheduler": scheduler.state_dict()})
        peak = twinmem.format_bytes(rt.totals.peak_model_bytes)
        print(f"Model data on the device peaked at {peak}.")


if __name__ == "__main__":
    main()
