"""Builds and runs the models of transformers that take tokens."""

from __future__ import annotations

import contextlib
import copy
import inspect
from typing import Any

import torch
from torch import nn

from twinmem._errors import InvalidArgumentError
from twinmem._tools.plan.dry_run import DryRun
from twinmem._tools.plan.subject import MOST_TOKENS, USE_A_TRACE, Subject, head_of, library
from twinmem._torch.patches import patch_method

_USUAL_SEQUENCE = 2048
# transformers makes no mask for an attention that it does not know, as it makes none for a fused
# one.
_ATTENTION = "twinmem_dry_run"


def _named_class(config: Any) -> Any:
    """The first class that the config names, of those that transformers can build from it."""
    transformers = library("transformers")
    for name in config.architectures or ():
        kind: Any = getattr(transformers, name, None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and type(config) is kind.config_class and kind.main_input_name == "input_ids":
            return kind
    return None


def _usual_class(config: Any) -> Any:
    tasks = ["CausalLM", "MaskedLM", "ImageTextToText"]
    if config.is_encoder_decoder:
        tasks = ["Seq2SeqLM"]
    for task in tasks:
        classes = getattr(library("transformers"), f"AutoModelFor{task}")._model_mapping
        if type(config) in classes:
            kind = classes[type(config)]
            return kind[0] if isinstance(kind, tuple) else kind
    raise InvalidArgumentError(
        f"a {config.model_type} model takes no tokens, so it cannot be planned from its config. "
        f"{USE_A_TRACE}"
    )


class LanguageModel(Subject):
    library_name = "transformers"
    is_language_model = True

    def __init__(self, config: Any) -> None:
        self._config, self.fields = config, config.to_dict()
        self._class = _named_class(config) or _usual_class(config)
        self.name = self._class.__name__
        if config.architectures and self.name not in config.architectures:
            named = config.architectures[0]
            self.notes = (f"The config names {named}, which cannot be planned. This stands in.",)
        text = config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or MOST_TOKENS
        self.stated_positions = positions
        self.usual_sequence = min(positions, _USUAL_SEQUENCE)
        # A model with a table of positions cannot pass its end. One with rotary positions can.
        if not any("rope" in key or "rotary" in key for key in text.to_dict()):
            self.most_positions = positions

    def build(self, checkpointing: bool) -> nn.Module:
        library("transformers").AttentionInterface.register(_ATTENTION, None)
        config = copy.deepcopy(self._config)
        # A model of text alone is built from that part of a config that has several.
        if self._class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        model = self._class._from_config(config, dtype=torch.bfloat16)
        model.set_attn_implementation(_ATTENTION)
        if checkpointing and not model.supports_gradient_checkpointing:
            raise InvalidArgumentError(
                f"{self.name} has no activation checkpointing. Plan without it"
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
        trained: nn.Module = model.train()
        return trained

    def train(self, run: DryRun, model: Any, batch: int, length: int, fused_loss: bool) -> None:
        head = head_of(model)
        # A classifier's own layers are small, and may pick tokens by value. So only its body runs.
        body = model.base_model if head is None else model
        takes, inside = inspect.signature(body.forward).parameters, set(body.parameters())
        outside = [each for each in model.parameters() if each not in inside]

        def attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **more: Any) -> Any:
            causal = getattr(module, "is_causal", True)
            return run.attention(query, key, value, more.get("position_bias"), causal), None

        def forward() -> Any:
            tokens = torch.empty(batch, length, dtype=torch.long, device="meta")
            if head is not None and "labels" in takes and not fused_loss:
                output = model(input_ids=tokens, labels=tokens, return_dict=True)
                # A model with several tasks gives no loss for the labels of one.
                if output.get("loss") is not None:
                    return output.loss
            else:
                decoder = {"decoder_input_ids": tokens} if "decoder_input_ids" in takes else {}
                output = body(input_ids=tokens, return_dict=True, **decoder)
            results = (*output.values(), *outside)
            return sum(each.sum() for each in results if getattr(each, "requires_grad", False))

        with contextlib.ExitStack() as stack:
            register = library("transformers").AttentionInterface.register
            register(_ATTENTION, attention)
            # The registry outlives the call, and must not keep the model.
            stack.callback(register, _ATTENTION, None)
            if fused_loss and head is not None:
                patch_method(head, "forward", lambda _, x: run.fused_loss(x, head.weight))
            run.train(forward)
