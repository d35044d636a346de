"""Held-out loss on real text with 8-bit state, beside three other ways to run AdamW.

python bench/quality.py scratch --text FOLDER      trains a small Llama from random weights
python bench/quality.py finetune --text FOLDER     fine-tunes a pretrained model at 1e-5

All have bf16 weights. For each seed they start from the same weights and see the same batches.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import random
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import transformers
from torch import nn

import twinmem
from harness import report

Weights = Iterable[nn.Parameter]


def _bitsandbytes(weights: Weights, **settings: object) -> torch.optim.Optimizer:
    import bitsandbytes

    optimizer: torch.optim.Optimizer = bitsandbytes.optim.AdamW8bit(weights, **settings)
    return optimizer


#: The first is the reference.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": twinmem.optim.AdamW,
    "adamw8bit": twinmem.optim.AdamW8bit,
    "plain_bf16": functools.partial(torch.optim.AdamW, fused=True),
    "bitsandbytes": _bitsandbytes,
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    lr: float
    steps: int
    batch: int
    length: int
    #: It gives the tokenizer, and for fine-tuning the weights.
    model: str


RECIPES = {
    "scratch": Recipe(1e-3, 1000, 8, 256, "openai-community/gpt2"),
    "finetune": Recipe(1e-5, 300, 8, 256, "distilbert/distilgpt2"),
}


def load_rows(
    folder: Path, recipe: Recipe, held_out_rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of tokens to train on, and others from a tenth of the files, which are held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
    paths = sorted(folder.rglob("*.txt"))
    if len(paths) < 10:
        raise SystemExit(f"{folder} needs ten .txt files or more")
    random.Random(0).shuffle(paths)

    def rows(some: list[Path]) -> torch.Tensor:
        texts = [path.read_text(encoding="utf-8") for path in some]
        ids = tokenizer(texts, verbose=False)["input_ids"]
        tokens = torch.tensor([token for each in ids for token in each])
        return tokens.unfold(0, recipe.length, recipe.length)

    held_out = rows(paths[: len(paths) // 10])
    chosen = torch.randperm(len(held_out), generator=torch.Generator().manual_seed(0))
    return rows(paths[len(paths) // 10 :]), held_out[chosen[:held_out_rows]]


def make_model(job: str, recipe: Recipe) -> nn.Module:
    loader = transformers.AutoModelForCausalLM
    model: nn.Module
    if job == "finetune":
        model = loader.from_pretrained(recipe.model, dtype=torch.bfloat16)
    else:
        # The embedding is not tied, so most of its rows get no gradient in a step.
        config = transformers.LlamaConfig(
            vocab_size=50_304,
            hidden_size=192,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=3,
        )
        model = loader.from_config(config, dtype=torch.bfloat16)
    return model


def train(model: nn.Module, name: str, rows: torch.Tensor, recipe: Recipe, seed: int) -> None:
    optimizer = OPTIMIZERS[name](model.parameters(), lr=recipe.lr, weight_decay=0.01)
    warmup = max(recipe.steps // 20, 1)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, recipe.steps)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    order = order.repeat(math.ceil(recipe.steps * recipe.batch / len(rows))).to(rows.device)
    model.train()
    for step in range(recipe.steps):
        batch = rows[order[step * recipe.batch :][: recipe.batch]]
        model(batch, labels=batch, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def mean_loss(model: nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    losses = [len(each) * model(each, labels=each, use_cache=False).loss for each in rows.split(8)]
    return float(sum(losses)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("job", choices=RECIPES)
    add("--text", type=Path, required=True, help="a folder of .txt files")
    add("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--held-out-rows", type=int, default=256)
    for field in dataclasses.fields(Recipe):
        add(f"--{field.name}", type=type(getattr(RECIPES["scratch"], field.name)))
    options = parser.parse_args()
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe)}
    recipe = dataclasses.replace(RECIPES[options.job], **{k: v for k, v in given.items() if v})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, held_out = load_rows(options.text, recipe, options.held_out_rows)
    rows, held_out = rows.to(device), held_out.to(device)
    facts = {"job": options.job, "device": device, "training_tokens": rows.numel()}
    facts |= dataclasses.asdict(recipe)
    torch.manual_seed(0)
    report(
        "quality",
        facts | {"before": mean_loss(make_model(options.job, recipe).to(device), held_out)},
    )
    for name in options.optimizers:
        losses = []
        for seed in options.seeds:
            torch.manual_seed(seed)
            model = make_model(options.job, recipe).to(device)
            train(model, name, rows, recipe, seed)
            losses.append(mean_loss(model, held_out))
        found = {"optimizer": name, "losses": losses, "mean": statistics.fmean(losses)}
        report("quality", facts | found)


if __name__ == "__main__":
    main()
