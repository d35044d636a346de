"""Trains a small transformer on all ranks, sharded by FSDP2 or by twinmem.

torchrun --standalone --nproc-per-node gpu sharded.py fsdp2
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import twinmem

WIDTH = 256


def train(kind: str, device: str, group: dist.ProcessGroup, steps: int = 10) -> list[float]:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0) for _ in range(8)]
    model = nn.Sequential(*layers)
    if kind == "fsdp2":
        mesh = DeviceMesh.from_group(group, "cpu" if device == "emulated" else "cuda")
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = twinmem.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
    rt = twinmem.manage(
        model,
        optimizer,
        device,
        model_data_limit="12MiB",
        process_group=None if kind == "fsdp2" else group,
        sharding=None if kind == "fsdp2" else twinmem.Sharding(same_path=True),
    )

    torch.manual_seed(1 + group.rank())
    batch = torch.randn(16, 2, WIDTH).to(rt.device)
    losses = []
    for _ in range(steps):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    rt.close()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["fsdp2", "twinmem"])
    kind, has_gpus = parser.parse_args().kind, torch.cuda.is_available()
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    assert dist.group.WORLD is not None
    losses = train(kind, "cuda" if has_gpus else "emulated", dist.group.WORLD)
    print(f"rank {dist.get_rank()}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
