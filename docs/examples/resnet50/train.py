"""Trains ResNet-50 on an image folder or on noise: on one device, replicated or sharded.

python train.py --data FOLDER --model-data-share 0.5
torchrun --standalone --nproc-per-node 2 train.py --data FOLDER --parallel sharded
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import images
import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchvision.models import resnet

import twinmem

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder with train/CLASS/ and val/CLASS/; by default, noise")
    add("--synthetic-images", type=positive, default=12_800, help="per epoch, without --data")
    add("--image-size", type=positive, default=224)
    add("--no-crop", action="store_true", help="only resize: no random crops or flips")
    add("--workers", type=int, default=4, help="loader processes per rank")
    add("--batch-size", type=positive, default=64, help="per rank")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive, default=90)
    length.add_argument("--batches", type=positive, help="in all, instead of --epochs")
    add("--lr", type=float, help="the peak; by default 0.1 for each 256 images of a joint batch")
    add("--warmup", type=float, default=0.05, help="the share of the run in which the rate rises")
    add("--momentum", type=float, default=0.9)
    add("--weight-decay", type=float, default=1e-4)
    add("--label-smoothing", type=float, default=0.1)
    add("--seed", type=int, default=0)
    add("--width", type=positive, default=64, help="less gives a narrower network")
    add("--precision", choices=PRECISIONS, default="fp32")
    add("--channels-last", action="store_true")
    add("--compile", nargs="?", const="inductor", metavar="BACKEND", help="compile each block")
    add("--parallel", choices=("sharded", "ddp"), default="sharded", help="under torchrun")
    add("--device", default="auto", choices=("auto", "cuda", "emulated"))
    add("--memory-limit", help="the cap on the allocator, such as 8GiB")
    add("--model-data-share", type=float, help="the share of a rank's model data on the device")
    add("--policy", default="auto")
    add("--log-every", type=positive, default=20, metavar="BATCHES")
    add("--usage-folder", type=Path, help="write GPU use and memory to rank-N.csv here")
    add("--checkpoint", type=Path, help="save here after each epoch")
    add("--resume", action="store_true", help="go on from --checkpoint")
    add("--stop-after", type=positive, metavar="EPOCHS", help="leave the rest for --resume")
    options = parser.parse_args(arguments)
    if options.resume and options.checkpoint is None:
        parser.error("--resume needs --checkpoint")
    if not 0 <= options.warmup <= 1:
        parser.error("--warmup is a share, from 0 to 1")
    if options.model_data_share is not None and options.model_data_share <= 0:
        parser.error("--model-data-share must be above 0")
    if options.batch_size == 1 and options.image_size <= 32:
        parser.error("batch norm needs a --batch-size above 1 for images this small")
    return options


def load_data(options: argparse.Namespace) -> tuple[images.Images, images.Images, int]:
    """The training set, the validation set and the number of classes."""
    size = options.image_size
    if options.data is None:
        count = options.synthetic_images
        held_out = images.Synthetic(math.ceil(count / 10), 1000, size, options.seed + 1)
        return images.Synthetic(count, 1000, size, options.seed), held_out, 1000
    classes = images.class_names(options.data / "train")
    crops = ("none", "none") if options.no_crop else ("random", "centre")
    training = images.Folder(options.data / "train", classes, size, crops[0])
    return training, images.Folder(options.data / "val", classes, size, crops[1]), len(classes)


class ResNet50(resnet.ResNet):
    """torchvision's, whose width is 64. A narrower one is for quick trials."""

    def __init__(self, classes: int, width: int) -> None:
        self.width = width
        super().__init__(resnet.Bottleneck, [3, 4, 6, 3], classes, zero_init_residual=True)
        self.fc = nn.Linear(self.inplanes, classes)

    def _make_layer(self, block: type, planes: int, *args: Any, **options: Any) -> Any:
        return super()._make_layer(block, planes * self.width // 64, *args, **options)


def build_model(options: argparse.Namespace, classes: int) -> nn.Module:
    torch.manual_seed(options.seed)
    model = ResNet50(classes, options.width)
    if options.channels_last:
        model.to(memory_format=torch.channels_last)
    if options.compile:
        # The blocks share their code, and each shape and mode is a version of it.
        torch._dynamo.config.recompile_limit = 128
        for block in model.modules():
            if isinstance(block, resnet.Bottleneck):
                block.forward = torch.compile(block.forward, backend=options.compile, dynamic=False)
    return model


def rate_factor(batch: int, batches: int, warmup: float) -> float:
    """A linear rise, then half a cosine."""
    rising = round(warmup * batches)
    if batch < rising:
        return (batch + 1) / rising
    return (1 + math.cos(math.pi * (batch - rising) / (batches - rising))) / 2


class Trainer:
    def __init__(self, options: argparse.Namespace, group: dist.ProcessGroup | None) -> None:
        self.options, self.group = options, group
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.training, self.held_out, classes = load_data(options)
        self.joint_batch = options.batch_size * self.ranks
        self.epoch_batches = len(self.training) // self.joint_batch
        if self.epoch_batches == 0:
            raise images.DataError(
                f"{len(self.training)} training images do not fill a batch of {self.joint_batch}"
            )
        self.batches = options.batches or options.epochs * self.epoch_batches
        self.peak_rate = 0.1 * self.joint_batch / 256 if options.lr is None else options.lr
        self.done = 0

        self.model = build_model(options, classes)
        weights = list(self.model.parameters())
        groups = [
            {"params": [w for w in weights if w.dim() > 1], "weight_decay": options.weight_decay},
            {"params": [w for w in weights if w.dim() <= 1]},
        ]
        self.optimizer = torch.optim.SGD(groups, self.peak_rate, options.momentum)
        sharded = group is not None and options.parallel == "sharded"
        # Weights, gradients and momentum.
        own_bytes = 3 * sum(weight.nbytes for weight in weights) // (self.ranks if sharded else 1)
        share = options.model_data_share
        self.rt = twinmem.manage(
            self.model,
            self.optimizer,
            device=options.device,
            memory_limit=options.memory_limit,
            model_data_limit=None if share is None else max(int(share * own_bytes), 2),
            policy=options.policy,
            process_group=group if sharded else None,
        )
        self.scaler = GradScaler(self.rt.device.type, enabled=options.precision == "fp16")
        if options.resume:
            self.resume()
        self.forward: nn.Module = self.model
        if group is not None and not sharded:
            # The ranks' weights are equal already, and DDP's broadcast needs them all at once.
            self.forward = DistributedDataParallel(self.model, process_group=group, init_sync=False)
        self.start_interval()

    def say(self, line: str) -> None:
        if self.rank == 0:
            print(line, flush=True)

    def summed(self, values: torch.Tensor) -> list[float]:
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values.tolist()

    def load(
        self, data: images.Images, batches: list[list[images.Key]]
    ) -> DataLoader[images.Sample]:
        on_gpu = self.rt.device.type == "cuda"
        return DataLoader(
            data, batch_sampler=batches, num_workers=self.options.workers, pin_memory=on_gpu
        )

    def logits(self, module: nn.Module, pixels: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self.options.channels_last else torch.contiguous_format
        pixels = pixels.to(self.rt.device, non_blocking=True).contiguous(memory_format=layout)
        dtype = PRECISIONS[self.options.precision]
        with torch.autocast(self.rt.device.type, dtype, enabled=dtype != torch.float32):
            scores: torch.Tensor = module(pixels)
        return scores.float()

    def train_batch(self, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        rate = self.peak_rate * rate_factor(self.done, self.batches, self.options.warmup)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        labels = labels.to(self.rt.device, non_blocking=True)
        scores = self.logits(self.forward, pixels)
        smoothing = self.options.label_smoothing
        loss = nn.functional.cross_entropy(scores, labels, label_smoothing=smoothing)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.sums[0] += loss.detach() * len(labels)
        self.sums[1] += (scores.argmax(1) == labels).sum()
        self.sums[2] += len(labels)
        self.done += 1

    def start_interval(self) -> None:
        # Loss, hits, images and bytes moved.
        self.sums = torch.zeros(4, dtype=torch.float64, device=self.rt.device)
        self.moved_before = self.rt.totals.move_volume
        self.started = time.perf_counter()

    def log_interval(self) -> None:
        self.sums[3] = moved = self.rt.totals.move_volume - self.moved_before
        loss, hits, count, all_moved = self.summed(self.sums)
        speed = count / (time.perf_counter() - self.started)
        batches = round(count / self.joint_batch)
        self.say(
            f"batch {self.done}/{self.batches}  loss {loss / count:.4f}  "
            f"lr {self.optimizer.param_groups[0]['lr']:.5f}  top-1 {hits / count:.1%}  "
            f"{speed:.1f} images/s  moved {twinmem.format_bytes(int(all_moved) // batches)}/batch"
        )
        if self.options.usage_folder is not None:
            self.write_usage(moved // batches)
        self.start_interval()

    def write_usage(self, moved_bytes: int) -> None:
        busy_percent, last = None, self.rt.last_iteration
        if self.rt.device.type == "cuda":
            # PyTorch asks the driver through nvidia-ml-py. Without it the column stays empty.
            with contextlib.suppress(ModuleNotFoundError, RuntimeError):
                busy_percent = torch.cuda.utilization(self.rt.device)
        row = {
            "batch": self.done,
            "unix_seconds": round(time.time(), 3),
            "gpu_busy_percent": busy_percent,
            "allocated_bytes": self.rt.managed_device.allocated_bytes,
            "peak_device_bytes": last and last.peak_device_bytes,
            "peak_model_bytes": last and last.peak_model_bytes,
            "moved_bytes_per_batch": moved_bytes,
        }
        self.options.usage_folder.mkdir(parents=True, exist_ok=True)
        with (self.options.usage_folder / f"rank-{self.rank}.csv").open("a", newline="") as file:
            writer = csv.DictWriter(file, list(row))
            if file.tell() == 0:
                writer.writeheader()
            writer.writerow(row)

    def train_epoch(self) -> None:
        epoch, first = divmod(self.done, self.epoch_batches)
        seed = self.options.seed * 100_003 + epoch
        batches = images.training_batches(
            len(self.training), self.options.batch_size, self.rank, self.ranks, seed
        )[first:][: self.batches - self.done]
        self.model.train()
        self.start_interval()
        for left, (pixels, labels) in enumerate(self.load(self.training, batches), -len(batches)):
            self.train_batch(pixels, labels)
            if self.done % self.options.log_every == 0 or left == -1:
                self.log_interval()
        # Each rank has its own batch norm statistics. Those of the first count, and are saved.
        for buffer in self.model.buffers() if self.group is not None else ():
            dist.broadcast(buffer, group=self.group, group_src=0)

    @torch.no_grad()
    def evaluate(self) -> float:
        self.model.eval()
        hits = torch.zeros(1, dtype=torch.float64, device=self.rt.device)
        size = self.options.batch_size
        batches = images.evaluation_batches(len(self.held_out), size, self.rank, self.ranks)
        for pixels, labels in self.load(self.held_out, batches):
            hits += (self.logits(self.model, pixels).argmax(1) == labels.to(hits.device)).sum()
        if isinstance(self.rt, twinmem.ShardedRuntime):
            self.rt.barrier()
        self.rt.end_iteration()
        return self.summed(hits)[0] / len(self.held_out)

    def course(self) -> dict[str, int]:
        """What decides which images a batch has."""
        return {"seed": self.options.seed, "images": len(self.training), "batch": self.joint_batch}

    def save(self) -> None:
        extra = {"done": self.done, "scaler": self.scaler.state_dict(), "course": self.course()}
        if self.rank == 0 or isinstance(self.rt, twinmem.ShardedRuntime):
            self.rt.save(self.options.checkpoint, extra)

    def resume(self) -> None:
        extra = self.rt.load(self.options.checkpoint)
        if not isinstance(extra, dict) or "course" not in extra:
            raise images.DataError(f"{self.options.checkpoint} was not saved by this trainer")
        if extra["course"] != self.course():
            raise images.DataError(
                f"the checkpoint is of a run with {extra['course']}, not {self.course()}"
            )
        self.done = extra["done"]
        if extra["scaler"]:
            self.scaler.load_state_dict(extra["scaler"])
        self.say(f"resumed after batch {self.done}")

    def run(self) -> None:
        epochs = 0
        while self.done < self.batches and epochs != self.options.stop_after:
            self.train_epoch()
            epochs += 1
            epoch = math.ceil(self.done / self.epoch_batches)
            self.say(f"epoch {epoch}  held-out top-1 {self.evaluate():.1%}")
            if self.options.checkpoint is not None:
                self.save()


def main() -> None:
    options = parse()
    group = None
    if "RANK" in os.environ:
        on_gpu = options.device != "emulated" and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if on_gpu else "gloo")
        group = dist.group.WORLD
    try:
        Trainer(options, group).run()
    except (images.DataError, twinmem.Error) as error:
        sys.exit(f"train.py: {error}")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
