"""Compares the built-in policies on traces of Llama, T5, a mixture of experts and ResNet-50.

Each model trains for a few steps with torch.optim.AdamW and gradient clipping. Its trace is then
replayed at five limits. The exit code is 1 unless, in every row, `auto` has the shortest step and
moves at most 1.15 times the lower bound. With --trace it replays those files instead, such as the
ones that `run.py policies` records on a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import twinmem

Loss = Callable[[torch.device], torch.Tensor]
Row = dict[str, Any]

SHARES = (0.1, 0.2, 0.35, 0.5, 0.7)
#: For a trace that was recorded under a memory limit, the multiples of that limit.
FACTORS = (1, 1.5, 2, 3)
OTHERS = ("gemini", "lru", "const", "static", "cpu", "cuda")
MOST_OVER_BOUND = 1.15


def language_loss(model: nn.Module, scale: int) -> Loss:
    tokens = torch.randint(512 * scale, (2 * scale, 32 * scale))
    return lambda device: model(tokens.to(device), labels=tokens.to(device)).loss


def decoder_shape(scale: int) -> dict[str, Any]:
    return {
        "vocab_size": 512 * scale,
        "hidden_size": 128 * scale,
        "intermediate_size": 352 * scale,
        "num_attention_heads": 4 * scale,
        "num_key_value_heads": 2 * scale,
        "use_cache": False,
    }


def llama(scale: int) -> tuple[nn.Module, Loss]:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=24, **decoder_shape(scale)))
    return model, language_loss(model, scale)


def t5(scale: int) -> tuple[nn.Module, Loss]:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=512 * scale,
        d_model=128 * scale,
        d_ff=512 * scale,
        d_kv=32,
        num_heads=4 * scale,
        num_layers=12,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = T5ForConditionalGeneration(config)
    return model, language_loss(model, scale)


def mixtral(scale: int) -> tuple[nn.Module, Loss]:
    from transformers import MixtralConfig, MixtralForCausalLM

    shape = decoder_shape(scale) | {"intermediate_size": 128 * scale}
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=16, num_local_experts=8, **shape))
    return model, language_loss(model, scale)


def resnet50(scale: int) -> tuple[nn.Module, Loss]:
    import torchvision

    model = torchvision.models.resnet50()
    side = min(64 * scale, 224)
    images = torch.randn(2 * scale**2, 3, side, side)
    labels = torch.randint(1000, (len(images),))
    return model, lambda device: nn.functional.cross_entropy(
        model(images.to(device)), labels.to(device)
    )


MODELS = {"llama": llama, "t5": t5, "mixtral": mixtral, "resnet50": resnet50}


def record(name: str, device: str | twinmem.Device, scale: int, path: Path) -> None:
    torch.manual_seed(0)
    model, loss = MODELS[name](scale)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    # Weights, gradients and two moments, at the lowest limit, so that the trace fits all five.
    limit = int(SHARES[0] * 4 * sum(weight.nbytes for weight in model.parameters()))
    with twinmem.manage(model, optimizer, device=device, model_data_limit=limit) as runtime:
        for _ in range(4):
            loss(runtime.device).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        runtime.save_trace(path)


def limits(trace: twinmem.Trace) -> list[Row]:
    """Limits of the kind that it was recorded under. Only a memory limit moves activations."""
    if trace.model_data_limit_bytes is None:
        lowest = trace.memory_limit_bytes
        assert lowest is not None
        return [{"memory_limit": int(factor * lowest)} for factor in FACTORS]
    model_bytes = trace.fixed_bytes + sum(tensor.bytes for tensor in trace.tensors)
    return [{"share": share, "model_data_limit": int(share * model_bytes)} for share in SHARES]


def compare(name: str, trace: twinmem.Trace) -> Iterator[Row]:
    """A policy that cannot keep a limit is left out of its row. If none can, there is no row."""
    for row in limits(trace):
        limit = {key: size for key, size in row.items() if key != "share"}
        results = {}
        for policy in ("auto", *OTHERS):
            with contextlib.suppress(twinmem.OutOfMemoryError):
                results[policy] = twinmem.replay(trace, policy, **limit)
        if not results:
            continue
        auto = results["auto"]
        yield row | {
            "model": name,
            "lower_bound_bytes": twinmem.lower_bound_bytes(trace, **limit),
            "compute_seconds": auto.step_seconds - auto.stall_seconds,
            "move_volume": {policy: each.move_volume for policy, each in results.items()},
            "step_seconds": {policy: each.step_seconds for policy, each in results.items()},
        }


def holds(row: Row) -> bool:
    lean = row["move_volume"]["auto"] <= MOST_OVER_BOUND * row["lower_bound_bytes"]
    return bool(lean and row["step_seconds"]["auto"] <= min(row["step_seconds"].values()))


def _cells(row: Row) -> list[str]:
    steps, bound = row["step_seconds"], row["lower_bound_bytes"]
    limit = f"{row['share']:.0%}" if "share" in row else twinmem.format_bytes(row["memory_limit"])
    cells = [row["model"], limit, twinmem.format_bytes(bound)]
    volumes = [row["move_volume"].get(policy) for policy in ("auto", "gemini")]
    cells += [f"{each / bound:.2f}x" if bound and each is not None else "" for each in volumes]
    best_other = min((each for policy, each in steps.items() if policy != "auto"), default=None)
    times = (row["compute_seconds"], steps["auto"], steps.get("gemini"), best_other)
    return cells + ["Does not fit" if each is None else f"{each * 1e3:.1f} ms" for each in times]


def markdown(rows: list[Row]) -> str:
    header = (
        "| Model | Limit | Lower bound | `auto` bytes | `gemini` bytes | Compute | `auto` step "
        "| `gemini` step | Best other step |\n|---|---|---|---|---|---|---|---|---|"
    )
    return "\n".join([header, *(f"| {' | '.join(_cells(row))} |" for row in rows)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all four")
    parser.add_argument("--device", default="auto", help="where to record (default: auto)")
    parser.add_argument(
        "--scale", type=int, default=1, help="widens models and batches; 8 suits a GPU"
    )
    parser.add_argument("--traces", type=Path, help="keeps traces here, and reuses those it finds")
    parser.add_argument("--trace", type=Path, nargs="+", default=[], help="files to replay")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    arguments = parser.parse_args()
    rows = [row for path in arguments.trace for row in compare(path.stem, twinmem.Trace.load(path))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.traces or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.model or ([] if arguments.trace else MODELS):
            path = folder / f"{name}.json"
            if not path.exists():
                record(name, arguments.device, arguments.scale, path)
            rows += compare(name, twinmem.Trace.load(path))
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print(markdown(rows))
    return int(not all(map(holds, rows)))


if __name__ == "__main__":
    sys.exit(main())
