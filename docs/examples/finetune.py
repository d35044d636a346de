"""Fine-tunes a causal language model whose model data need not fit on the GPU.

python finetune.py --model distilbert/distilgpt2 --text book.txt --model-data-limit 800MB
python finetune.py --model small --model-data-limit 64MiB --optimizer torch --compare
"""

from __future__ import annotations

import argparse
import codecs
import gc
import hashlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

import twinmem


def llama(hidden: int, mlp: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8),
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    }


# These start from random weights and read the text byte by byte, so they need no download.
SHAPES = {
    "tiny": llama(64, 160, 4, 4, 256),
    "small": llama(384, 1024, 6, 6, 256),
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "3b": llama(3072, 8192, 28, 24, 32000),
    "7b": llama(4096, 14336, 32, 32, 32000),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="small", help=f"a hub name, a folder, or one of {', '.join(SHAPES)}")
    add("--text", type=Path, default=Path(__file__), help="a text file (default: this script)")
    add("--output", type=Path, help="a folder to save the trained model in")
    add("--steps", type=positive, default=20)
    add("--batch", type=positive, default=2, help="sequences in a step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--lr", type=float, help="default: 1e-3 for a built-in shape, else 5e-5")
    add(
        "--optimizer",
        choices=["twinmem", "adamw8bit", "torch"],
        default="twinmem",
        help="twinmem's AdamW, its AdamW8bit, or PyTorch's AdamW",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="default: bfloat16 with twinmem's optimizers on a GPU, else float32",
    )
    add("--checkpointing", action="store_true", help="recompute activations in backward")
    add("--no-liger", dest="liger", action="store_false", help="leave Liger's kernels unused")
    add("--device", default="auto", help="cuda, cuda:N or emulated (default: a GPU if present)")
    add("--memory-limit", help="for all device memory, such as 22GiB or 90%%")
    add("--model-data-limit", help="for weights, gradients and optimizer state on the device")
    add("--policy", default="auto", help="the placement policy")
    add("--compare", action="store_true", help="train again unmanaged, and compare the bits")
    options = parser.parse_args()
    if options.length < 2:
        parser.error("--length must be 2 or more, so that there is a next token to predict")
    if options.lr is None:
        options.lr = 1e-3 if options.model in SHAPES else 5e-5
    if options.output and options.output.exists() and not options.output.is_dir():
        parser.error(f"--output must be a folder, but {options.output} is a file")
    return options


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 with a byte-order mark, or else Windows' western encoding."""
    data = path.read_bytes()
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        print(f"{path} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_tokens(options: argparse.Namespace) -> torch.Tensor:
    text = read_text(options.text)
    if options.model in SHAPES:
        tokens = list(text.encode())
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(text, verbose=False)["input_ids"]
    if len(tokens) < options.length:
        raise ValueError(f"{options.text} has {len(tokens)} tokens; --length is {options.length}")
    return torch.tensor(tokens)


def load_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    loader, dtype = transformers.AutoModelForCausalLM, getattr(torch, options.dtype)
    if options.model in SHAPES:
        config = transformers.AutoConfig.for_model(**SHAPES[options.model])
        model = loader.from_config(config, dtype=dtype)
    else:
        model = loader.from_pretrained(options.model, dtype=dtype)
    positions = getattr(model.config, "max_position_embeddings", options.length)
    if options.length > positions:
        raise ValueError(f"{options.model} reads {positions} tokens; --length is {options.length}")
    if options.liger and options.on_gpu and importlib.util.find_spec("liger_kernel"):
        from transformers.integrations.liger import apply_liger_kernel

        # Its fused loss never makes the whole logits, which at long context would not fit.
        apply_liger_kernel(model, {})
        print("Using Liger's kernels.")
    if options.checkpointing:
        # The name changed within transformers 5.
        renamed = hasattr(model, "activation_checkpointing_enable")
        (
            model.activation_checkpointing_enable
            if renamed
            else model.gradient_checkpointing_enable
        )()
    return model.train()


def train(
    model: Any,
    tokens: torch.Tensor,
    options: argparse.Namespace,
    device: torch.device,
    runtime: twinmem.Runtime | None = None,
) -> list[float]:
    """An ordinary loop. It needs the runtime only to hand over the optimizer and for figures."""
    stock = options.optimizer == "torch"
    own = twinmem.optim.AdamW8bit if options.optimizer == "adamw8bit" else twinmem.optim.AdamW
    optimizer = (
        torch.optim.AdamW(model.parameters(), lr=options.lr)
        if stock
        else own(model.parameters(), lr=options.lr, max_grad_norm=1.0)
    )
    if runtime:
        runtime.manage_optimizer(optimizer)
    windows = tokens.unfold(0, options.length, 1)
    torch.manual_seed(1)
    losses = []
    bar = tqdm(range(options.steps), desc="managed" if runtime else "plain", unit="step")
    for _ in bar:
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (options.batch,))].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        if stock:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        losses.append(loss.item())
        rate = batch.numel() / (time.perf_counter() - start)
        figures = f"loss {losses[-1]:.3f}, {rate:,.0f} tokens/s"
        if runtime and (last := runtime.last_iteration):
            figures += f", memory {twinmem.format_bytes(last.peak_device_bytes)}"
            figures += f", moved {twinmem.format_bytes(last.move_volume)}"
        bar.set_postfix_str(figures, refresh=False)
    return losses


def digest(model: torch.nn.Module) -> str:
    """A hash of every bit of the weights, so that two runs need not be in memory at once."""
    bits = hashlib.sha256()
    for tensor in model.state_dict().values():
        bits.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return bits.hexdigest()


def summarise(runtime: twinmem.Runtime, losses: list[float]) -> None:
    size, totals, last = twinmem.format_bytes, runtime.totals, runtime.history[-1]
    print(f"Loss:               {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    print(f"Peak on the device: {size(totals.peak_model_bytes)} of model data, ", end="")
    print(f"{size(totals.peak_device_bytes)} in all")
    print(f"Peak on the host:   {size(totals.peak_host_bytes)} of model data and activations")
    print(f"The last step:      {size(last.h2d_bytes)} to the device, {size(last.d2h_bytes)} back")


def main(options: argparse.Namespace) -> int:
    transformers.logging.set_verbosity_error()
    if options.compare:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = twinmem.Device(options.device)
    options.on_gpu = device.torch_device.type == "cuda"
    if options.dtype is None:
        # twinmem's AdamW keeps the precision that bf16 weights lack.
        fast = options.optimizer != "torch" and options.on_gpu
        options.dtype = "bfloat16" if fast else "float32"
    tokens = load_tokens(options)
    model = load_model(options)
    print(f"{options.model}: {model.num_parameters():,} parameters, on {device.name}")

    with twinmem.manage(
        model,
        device=device,
        memory_limit=options.memory_limit,
        model_data_limit=options.model_data_limit,
        policy=options.policy,
    ) as runtime:
        losses = train(model, tokens, options, runtime.device, runtime)
        summarise(runtime, losses)
    if options.output:
        model.save_pretrained(options.output)
        if options.model not in SHAPES:
            transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(
                options.output
            )
    if not options.compare:
        return 0

    managed = digest(model)
    del model, runtime
    gc.collect()
    plain = load_model(options).to(device.torch_device)
    same = train(plain, tokens, options, device.torch_device) == losses and digest(plain) == managed
    whose = "plain PyTorch's" if options.optimizer == "torch" else "the unmanaged run's"
    print(f"The losses and weights {'are' if same else 'are NOT'} {whose}, bit for bit.")
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main(parse_options()))
    except (twinmem.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
