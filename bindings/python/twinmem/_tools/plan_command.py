"""`twinmem plan`: whether a model fits, and how fast it will train."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from typing import Any

from twinmem._tools import options
from twinmem._tools.plan import plan
from twinmem._tools.plan.cards import CARDS
from twinmem._tools.plan.job import USUAL_LORA_RANK
from twinmem._tools.plan.quantization import QUANTIZATIONS
from twinmem._tools.rules import OPTIMIZER_NAMES


def _share(text: str) -> float | str:
    try:
        return (
            text if text == "auto" else float(text.removesuffix("%")) / (100 if "%" in text else 1)
        )
    except ValueError:
        raise argparse.ArgumentTypeError(f"a share is like 0.3 or auto, not {text!r}") from None


def _host_limit(text: str) -> str | None:
    return None if text == "none" else text if text == "auto" else options.size(text)


def _rank(text: str) -> int:
    try:
        return options.count(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"a rank is a count such as {USUAL_LORA_RANK}, not {text!r}. If that is the model, "
            "put it before --lora"
        ) from None


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="tell whether a model fits, and predict its step time",
        description="Predicts training in bf16 from a model's config. "
        "It loads no weights and needs no GPU.",
        epilog="The exit code is 0 if the model fits, 3 if it does not, 1 if it cannot be "
        "planned and 2 for wrong usage.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a config file")
    add("--save-trace", metavar="FILE", default=None, help="write the predicted trace to a file")
    add("--json", action="store_true", default=False, help="print one object")
    _add_training(parser.add_argument_group("the training").add_argument)
    _add_machine(parser.add_argument_group("the machine").add_argument)
    parser.set_defaults(run=_run)


def _add_training(add: Callable[..., object]) -> None:
    add(
        "--tokens",
        type=options.count,
        metavar="N",
        help="in each micro-batch (default: one sequence)",
    )
    add("--sequence", type=options.count, metavar="N", help="a sequence's length (default: 2048)")
    add("--micro-batches", type=options.count, metavar="N", help="passes in a step (default: 1)")
    add(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        help="whether activations are recomputed (default: they are)",
    )
    add("--fused-loss", action="store_true", help="the logits are never made whole")
    add("--liger", action="store_true", help="all of Liger's kernels, with its fused loss")
    add("--optimizer", choices=OPTIMIZER_NAMES, help="which of twinmem's (default: adamw)")
    add(
        "--lora",
        type=_rank,
        nargs="?",
        const=USUAL_LORA_RANK,
        metavar="RANK",
        help=f"train only adapters, of rank {USUAL_LORA_RANK} unless one is given",
    )
    add(
        "--lora-targets", type=_names, metavar="A,B", help="their layers (default: all linear ones)"
    )
    add("--quantization", choices=QUANTIZATIONS, help="of frozen weights (default: the config's)")
    add("--built-on-gpu", action="store_true", help="the model is not in RAM before manage()")


def _add_machine(add: Callable[..., object]) -> None:
    add("--gpu", metavar="NAME", help=f"{', '.join(CARDS)} (default: an H100's rates)")
    add("--gpus", type=options.count, metavar="N", help="that shard the model (default: 1)")
    add("--memory-limit", type=options.size, metavar="L", help="such as 22GiB (default: the GPU's)")
    add(
        "--host-limit",
        type=_host_limit,
        metavar="L",
        help="a size, none, or auto for what this machine can spare (default)",
    )
    add("--disk", metavar="FOLDER", help="for what the host cannot hold; it is measured")
    add("--disk-limit", type=options.size, metavar="L", help="the room on such a disk")
    add(
        "--disk-rate",
        dest="disk_bytes_per_second",
        type=options.rate,
        metavar="R",
        help="its rate (default: as measured, or 2GB/s)",
    )
    add(
        "--link-rate",
        dest="bytes_per_second",
        type=options.rate,
        metavar="R",
        help="each way, such as 25GB/s",
    )
    add("--tflops", type=float, metavar="T", help="reached in a bf16 matrix product")
    add(
        "--memory-rate",
        dest="memory_bytes_per_second",
        type=options.rate,
        metavar="R",
        help="of the GPU's own memory, such as 1TB/s",
    )
    add("--cpu-share", type=_share, metavar="S", help="of the updates: 0 to 1, or auto (default)")
    add(
        "--cpu-rate",
        dest="cpu_elements_per_second",
        type=float,
        metavar="R",
        help="parameters that the CPU updates a second (default: 3.5e9, or 4.6e9 in 8 bits)",
    )


def _run(arguments: argparse.Namespace) -> int:
    own = ("command", "run", "save_trace", "json")
    answer = plan(**{name: value for name, value in vars(arguments).items() if name not in own})
    if arguments.save_trace is not None and answer.trace is not None:
        answer.trace.save(arguments.save_trace)
    print(json.dumps(answer.to_dict(), indent=2) if arguments.json else answer)
    return 0 if answer.fits else 3
