"""Builds a Hugging Face model on the meta device from its config alone, and gives it a dry run."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from twinmem._errors import Error, InvalidArgumentError
from twinmem._tools.dry_run import DryRun, Gpu, Stretch
from twinmem._torch.patches import patch_method

_MOST_CONFIG_BYTES = 16 << 20
_MOST_MODULES = 100_000
_DEPTHS = (
    "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers"
)
_WIDTHS = """hidden_size n_embd d_model vocab_size num_attention_heads n_head num_heads
    num_key_value_heads head_dim"""
_RANGES = (
    dict.fromkeys(_DEPTHS.split(), (1, 512))
    | dict.fromkeys(_WIDTHS.split(), (1, 2**24))
    | dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim"), (0, 2**24))
    | dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), (0, 2**16))
)
# transformers makes no mask for an attention that it does not know, as it makes none for a fused
# one.
_ATTENTION = "twinmem_dry_run"


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise Error("planning needs transformers. Run: pip install transformers") from None
    return transformers


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def check_fields(fields: Mapping[str, Any]) -> None:
    """Refuses what would otherwise fail far from its cause, or take minutes to build."""
    for key, value in fields.items():
        least, most = _RANGES.get(key, (None, 0))
        if least is not None and value is not None:
            # A few models give a size for each layer.
            for each in (
                value if isinstance(value, (list, tuple)) and "layer" not in key else [value]
            ):
                if type(each) is not int or not least <= each <= most:
                    raise InvalidArgumentError(
                        f'"{key}" must be a whole number from {least} to {most:,}, not {each!r:.40}'
                    )
        elif key == "architectures" and value is not None:
            if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
                raise InvalidArgumentError(f'"{key}" must be a list of names, not {value!r:.40}')
        elif isinstance(value, Mapping) and key.endswith(("config", "encoder", "decoder")):
            check_fields(value)


@contextlib.contextmanager
def _few_modules() -> Iterator[None]:
    """Ends the building of a model whose size some other field has made absurd."""
    count = itertools.count()

    def counted(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise InvalidArgumentError(
                f"the config describes more than {_MOST_MODULES:,} modules. Check its counts of "
                "layers and experts"
            )

    with nn.modules.module.register_module_module_registration_hook(counted):
        yield


def _read_config(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_CONFIG_BYTES + 1)
        if len(content) > _MOST_CONFIG_BYTES:
            raise ValueError("it is too large for a config. Give config.json or its folder")
        # From bytes, json finds the encoding and skips a byte-order mark.
        fields = json.loads(content)
        if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
            raise ValueError('it has no "model_type"')
        check_fields(fields)
        if fields["model_type"] not in _transformers().CONFIG_MAPPING:
            raise ValueError(f"this transformers has no model of type {fields['model_type']!r}")
        return _transformers().CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
            raise
        cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())[:300]
        raise InvalidArgumentError(f"cannot read the config {path}: {cause}") from None


def load_config(model: str | os.PathLike[str]) -> Any:
    """From a file, a folder with a config.json, or a name on the hub. It runs no remote code."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return _read_config(path / "config.json")
    if os.path.exists(path) or name.endswith(".json") or name.startswith((".", "/", "~")):
        return _read_config(path)
    transformers = _transformers()
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InvalidArgumentError(
            f"{name} is no file or folder, and its config could not be fetched from the hub. "
            f"{_first_line(error)}"
        ) from None


def _model_class(config: Any) -> Any:
    transformers = _transformers()
    tasks = ["CausalLM", "MaskedLM", "ImageTextToText"]
    if config.is_encoder_decoder:
        tasks = ["Seq2SeqLM"]
    elif any("MaskedLM" in name for name in config.architectures or ()):
        tasks.reverse()
    for task in tasks:
        auto = getattr(transformers, f"AutoModelFor{task}")
        if type(config) in auto._model_mapping:
            return auto
    raise InvalidArgumentError(
        f"a {config.model_type} model takes no tokens, so it cannot be planned from its config. "
        "Save a trace of a short run, and use `twinmem report` on that"
    )


@contextlib.contextmanager
def _without_weights(config: Any) -> Iterator[None]:
    """Quiets transformers, and names the model in whatever fails."""
    transformers = _transformers()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"this {config.model_type} model cannot run without its weights "
            f"({_first_line(error)}). "
            "Save a trace of a short run, and use `twinmem report` on that"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def build_model(config: Any, checkpointing: bool) -> Any:
    """The model in bf16 on the meta device, ready for `dry_run`."""
    auto = _model_class(config)
    _transformers().AttentionInterface.register(_ATTENTION, None)
    with _without_weights(config):
        with torch.device("meta"), _few_modules():
            model = auto.from_config(config, dtype=torch.bfloat16).train()
        model.set_attn_implementation(_ATTENTION)
        if checkpointing and not model.supports_gradient_checkpointing:
            raise InvalidArgumentError(
                f"{type(model).__name__} has no activation checkpointing. Plan without it"
            )
        if checkpointing:
            # The method has a new name in later versions.
            enable = (
                getattr(model, "activation_checkpointing_enable", None)
                or model.gradient_checkpointing_enable
            )
            enable({"use_reentrant": False, "preserve_rng_state": False})
        for each in (model.config, model.config.get_text_config()):
            each.use_cache = False
    return model


def dry_run(model: Any, batch: int, length: int, fused_loss: bool, gpu: Gpu) -> list[Stretch]:
    """One training pass, on `batch` sequences of `length` tokens."""
    run, head = DryRun(model, gpu), model.get_output_embeddings()

    def attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **more: Any) -> Any:
        causal = getattr(module, "is_causal", True)
        return run.attention(query, key, value, more.get("position_bias"), causal), None

    def forward() -> Any:
        tokens = torch.empty(batch, length, dtype=torch.long, device="meta")
        if not fused_loss:
            return model(input_ids=tokens, labels=tokens).loss
        decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        return model(input_ids=tokens, **decoder).logits.sum()

    with contextlib.ExitStack() as stack, _without_weights(model.config):
        register = _transformers().AttentionInterface.register
        register(_ATTENTION, attention)
        # The registry outlives the call, and must not keep the model.
        stack.callback(register, _ATTENTION, None)
        if fused_loss:
            fused = patch_method(head, "forward", lambda _, x: run.fused_loss(x, head.weight))
            stack.callback(fused.remove)
        run.train(forward)
    return run.stretches
