"""Times the Trainer of transformers on padded rows, with and without twinmem, and a plain loop.

Each system runs in a process of its own, on the same batches.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import contenders
import harness
import peers
import shapes
import twinmem
from harness import Clock, Result, in_own_process, report

SYSTEMS = {
    "plain": "the Trainer with no limit",
    "adamw8bit": 'managed_trainer with "adamw8bit"',
    "adamw": 'managed_trainer with "adamw"',
    "loop": "a plain loop with twinmem.optim.AdamW",
}
#: The Trainer with DeepSpeed's offload, under the same cap. These run only when they are named.
DEEPSPEED = {"reflow:1": peers.reflow(main_cores=1), "zero2": peers.zero(2)}
LR = 1e-5
MAX_GRAD_NORM = 1.0
MICRO_BATCHES = 2
ROWS = 4
IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: str = "3B-wide"
    device: str = "cuda"
    limit_gib: float = 22
    sequence: int = 1024
    warmup_steps: int = 10
    timed_steps: int = 10
    cpu_share: float | None = None

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"

    @property
    def limits(self) -> dict[str, Any]:
        return {"device": self.device, "memory_limit": int(self.limit_gib * 2**30)}

    def rows(self) -> list[torch.Tensor]:
        """The same at each call, from a quarter of `sequence` to all of it."""
        generator = torch.Generator().manual_seed(1)
        count = self.steps * MICRO_BATCHES * ROWS
        lengths = torch.randint(self.sequence // 4, self.sequence + 1, [count], generator=generator)
        vocabulary = shapes.SHAPES[self.shape].vocabulary
        return [torch.randint(vocabulary, [n], generator=generator) for n in lengths.tolist()]


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    mask = (labels != IGNORED).long()
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}


@dataclasses.dataclass
class Run:
    mean_loss: float
    runtime: twinmem.Runtime | None
    optimizer: Any


def run_trainer(system: str, model: nn.Module, job: Workload, mark: Callable[[], None]) -> Run:
    # With some packages installed this import starts CUDA, which must wait until after the fork.
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Marks(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if system in DEEPSPEED:
                harness.cap(job.limits["memory_limit"])
                torch.cuda.reset_peak_memory_stats()
            mark()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            mark()

    trainer_class, optim_args, deepspeed = Trainer, None, None
    if system in DEEPSPEED:
        contenders.one_rank()
        deepspeed = peers.deepspeed_config(DEEPSPEED[system], ROWS, MICRO_BATCHES, LR, 0)
    elif system != "plain":
        optimizer: Any = system
        trainer_class = twinmem.managed_trainer(Trainer, optimizer=optimizer, **job.limits)
        optim_args = None if job.cpu_share is None else f"cpu_share={job.cpu_share}"
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=MICRO_BATCHES,
            train_sampling_strategy="sequential",
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=MAX_GRAD_NORM,
            optim_args=optim_args,
            deepspeed=deepspeed,
            bf16=True,
            logging_steps=10,
            save_strategy="no",
            remove_unused_columns=False,
            use_cpu=job.torch_device == "cpu",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = trainer_class(model, arguments, collate, job.rows(), callbacks=[Marks()])
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    return Run(loss, getattr(trainer, "twinmem", None), trainer.optimizer.optimizer)


def run_loop(_system: str, model: nn.Module, job: Workload, mark: Callable[[], None]) -> Run:
    share: Any = "auto" if job.cpu_share is None else job.cpu_share
    optimizer = twinmem.optim.AdamW(
        model.parameters(), LR, weight_decay=0, max_grad_norm=MAX_GRAD_NORM, cpu_share=share
    )
    runtime = twinmem.manage(model, optimizer, **job.limits)
    rows: Any = job.rows()
    loader = iter(DataLoader(rows, ROWS, collate_fn=collate, pin_memory=job.device == "cuda"))
    total = torch.zeros((), device=runtime.device)
    mark()
    for _ in range(job.steps):
        batches = list(itertools.islice(loader, MICRO_BATCHES))
        targets = sum(int((batch["labels"][:, 1:] != IGNORED).sum()) for batch in batches)
        for batch in batches:
            inputs = {
                key: each.to(runtime.device, non_blocking=True) for key, each in batch.items()
            }
            with torch.autocast(job.torch_device, torch.bfloat16):
                loss = model(**inputs, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        mark()
    return Run(total.item() / job.steps, runtime, optimizer)


def measure(system: str, job: Workload) -> Result:
    start, on_gpu = time.perf_counter(), job.device == "cuda"
    if on_gpu:
        harness.use_expandable_segments()
    # cuDNN's attention plans anew for each length, for up to 2 s.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = shapes.llama(job.shape, job.torch_device, sequence=job.sequence)
    clock = Clock(on_gpu)
    run = (run_loop if system == "loop" else run_trainer)(system, model, job, clock.mark)
    seconds = clock.seconds()
    timed = seconds[job.warmup_steps :]
    result = harness.summary(timed, on_gpu) | {
        "stdev_seconds": statistics.pstdev(timed),
        "first_seconds": [round(each, 4) for each in seconds[: job.warmup_steps]],
        "mean_loss": run.mean_loss,
        "total_seconds": time.perf_counter() - start,
    }
    return result | (details(run.runtime, run.optimizer, job) if run.runtime else {})


def details(runtime: twinmem.Runtime, optimizer: twinmem.optim.AdamW, job: Workload) -> Result:
    """The bytes and the stall are means over the timed steps."""

    def mean(figure: Callable[[twinmem.IterationStats], float]) -> float:
        return statistics.fmean(map(figure, runtime.history[-job.timed_steps :]))

    return {
        "h2d_bytes": round(mean(lambda each: each.h2d_bytes)),
        "d2h_bytes": round(mean(lambda each: each.d2h_bytes)),
        "gradient_h2d_bytes": round(mean(lambda each: each.h2d_bytes_by_kind["gradient"])),
        "gradient_d2h_bytes": round(mean(lambda each: each.d2h_bytes_by_kind["gradient"])),
        "stall_seconds": mean(lambda each: each.stall_seconds),
        "cpu_share": optimizer.cpu_share,
        "steady": "".join(str(int(each.steady)) for each in runtime.history),
        "pinned_bytes": runtime.totals.peak_host_bytes,
        "peak_model_bytes": runtime.totals.peak_model_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    names = SYSTEMS | dict.fromkeys(DEEPSPEED, "the Trainer with that offload of DeepSpeed's")
    add("systems", nargs="*", help="; ".join(f"{name}: {what}" for name, what in names.items()))
    add("--shape", choices=shapes.SHAPES)
    add("--device", choices=("cuda", "emulated"), help="emulated only tries it out")
    add("--limit-gib", type=float, help="the cap on PyTorch's allocator")
    add("--sequence", type=int, help="the most tokens in a row")
    add("--warmup-steps", type=int)
    add("--timed-steps", type=int)
    add("--cpu-share", type=float, help="by default it is tuned")
    options = vars(parser.parse_args())
    systems, job = options.pop("systems", None) or list(SYSTEMS), Workload(**options)
    if unknown := set(systems) - names.keys():
        parser.error(f"there is no system {', '.join(sorted(unknown))}")
    for system in systems:
        work = functools.partial(measure, system, job)
        result = in_own_process(work) if job.device == "cuda" else work()
        report("trainer", {"workload": job.shape, "system": system} | result)


if __name__ == "__main__":
    main()
