"""`twinmem plan`: whether a model fits, and how fast it will train."""

from __future__ import annotations

import argparse
import json
from typing import Any

from twinmem._tools import options
from twinmem._tools.plan import plan
from twinmem._tools.rules import OPTIMIZER_NAMES


def _share(text: str) -> float | str:
    try:
        return (
            text if text == "auto" else float(text.removesuffix("%")) / (100 if "%" in text else 1)
        )
    except ValueError:
        raise argparse.ArgumentTypeError(f"a share is like 0.3 or auto, not {text!r}") from None


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="tell whether a model fits, and predict its step time",
        description="Predicts full training in bf16 from a model's config. "
        "It loads no weights and needs no GPU. The rates' defaults are an H100's.",
        epilog="The exit code is 0 if the model fits, 3 if it does not, 1 if it cannot be "
        "planned and 2 for wrong usage.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a config file")
    add("--memory-limit", type=options.size, required=True, metavar="L", help="such as 24GiB")
    add("--tokens", type=options.count, required=True, metavar="N", help="in each micro-batch")
    add("--sequence", type=options.count, metavar="N", help="a sequence's length (default: 2048)")
    add("--micro-batches", type=options.count, metavar="N", help="passes in a step (default: 1)")
    add(
        "--no-checkpointing",
        dest="checkpointing",
        action="store_false",
        help="recompute no activations",
    )
    add("--fused-loss", action="store_true", help="the logits are never made whole, as with Liger")
    add("--optimizer", choices=OPTIMIZER_NAMES, help="which of twinmem's (default: adamw)")
    add("--host-limit", type=options.size, metavar="L", help="the host memory that there is")
    add(
        "--link-rate",
        dest="bytes_per_second",
        type=options.rate,
        metavar="R",
        help="each way (default: 45GB/s)",
    )
    add("--tflops", type=float, metavar="T", help="reached in a bf16 matrix product (default: 750)")
    add(
        "--memory-rate",
        dest="memory_bytes_per_second",
        type=options.rate,
        metavar="R",
        help="of the GPU's own memory (default: 3TB/s)",
    )
    add("--cpu-share", type=_share, metavar="S", help="of the updates: 0 to 1, or auto (default)")
    add(
        "--cpu-rate",
        dest="cpu_elements_per_second",
        type=float,
        metavar="R",
        help="parameters that the CPU updates a second (default: 3.5e9)",
    )
    add("--save-trace", metavar="FILE", help="write the predicted trace, for `report` or `replay`")
    add("--json", action="store_true", help="print one object")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    own = ("command", "run", "save_trace", "json")
    answer = plan(
        **{
            name: value
            for name, value in vars(arguments).items()
            if name not in own and value is not None
        }
    )
    if arguments.save_trace is not None and answer.trace is not None:
        answer.trace.save(arguments.save_trace)
    print(json.dumps(answer.to_dict(), indent=2) if arguments.json else answer)
    return 0 if answer.fits else 3
