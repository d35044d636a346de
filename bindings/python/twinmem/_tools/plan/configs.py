"""Finds a model's config, and checks it. No remote code runs."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from twinmem._errors import Error, InvalidArgumentError
from twinmem._tools.plan.diffusion_models import DiffusionModel
from twinmem._tools.plan.language_models import LanguageModel
from twinmem._tools.plan.subject import Subject, first_line, library, on_meta_device

_MOST_CONFIG_BYTES = 16 << 20
_CONFIG = "config.json"
#: What a diffusers pipeline has in its place, and the parts of one that training updates.
_PIPELINE = "model_index.json"
_DENOISERS = ("transformer", "unet")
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


def _check_fields(fields: Mapping[str, Any]) -> None:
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
            _check_fields(value)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
            raise
        cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())[:300]
        raise InvalidArgumentError(f"cannot read the config {path}: {cause}") from None


def _config_of(fields: Any) -> Any:
    """A config of transformers, or for diffusers the fields themselves."""
    if isinstance(fields, Mapping) and isinstance(fields.get("_class_name"), str):
        _check_fields(fields)
        return fields
    if not isinstance(fields, Mapping) or not isinstance(fields.get("model_type"), str):
        raise InvalidArgumentError('it has no "model_type", nor diffusers\' "_class_name"')
    _check_fields(fields)
    configs = library("transformers").CONFIG_MAPPING
    if fields["model_type"] not in configs:
        raise InvalidArgumentError(
            f"this transformers has no model of type {fields['model_type']!r}"
        )
    return configs[fields["model_type"]].from_dict(copy.deepcopy(dict(fields)))


def _from_config(config: Any) -> Subject:
    return DiffusionModel(config) if isinstance(config, Mapping) else LanguageModel(config)


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(_MOST_CONFIG_BYTES + 1)
    if len(content) > _MOST_CONFIG_BYTES:
        raise ValueError("it is too large for a config. Give config.json or its folder")
    # From bytes, json finds the encoding and skips a byte-order mark.
    return json.loads(content)


def _model_classes(pipeline: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The parts of a pipeline that have weights."""
    for part, entry in pipeline.items():
        if (
            isinstance(entry, list)
            and len(entry) == 2
            and entry[0] in ("diffusers", "transformers")
        ):
            kind = getattr(library(entry[0]), entry[1], None)
            if isinstance(kind, type) and issubclass(kind, nn.Module):
                yield part, kind


def _count_parameters(kind: Any, path: Path) -> int:
    with _reading(path), on_meta_device():
        fields = _read_json(path)
        _check_fields(fields)
        if hasattr(kind, "from_config"):
            return int(kind.from_config(fields).num_parameters())
        return int(kind(kind.config_class.from_dict(fields)).num_parameters())


def _from_file(path: Path, beside: Callable[[str], Path]) -> Subject:
    """`beside` gives the path of another file of the same folder or repository."""
    if path.name == _PIPELINE:
        return _from_pipeline(path, beside)
    with _reading(path):
        config = _config_of(_read_json(path))
    return _from_config(config)


def _from_pipeline(path: Path, beside: Callable[[str], Path]) -> Subject:
    with _reading(path):
        classes = dict(_model_classes(_read_json(path)))
        trained = next((part for part in _DENOISERS if part in classes), None)
        if trained is None:
            raise ValueError(f"the pipeline has no {' or '.join(_DENOISERS)} of diffusers")
    subject = _from_file(beside(f"{trained}/{_CONFIG}"), beside)
    subject.companions = tuple(
        (part, _count_parameters(kind, beside(f"{part}/{_CONFIG}")))
        for part, kind in classes.items()
        if part != trained
    )
    if others := ", ".join(part for part, _ in subject.companions):
        subject.notes += (f"The weights of {others} wait on the host. Their time is left out.",)
    return subject


def _from_hub(name: str) -> Subject:
    hub = library("huggingface_hub")

    def fetch(*files: str) -> Path:
        """The first of `files` that the repository has."""
        errors = []
        for file in files:
            try:
                return Path(hub.hf_hub_download(name, file))
            except Exception as error:
                errors.append(error)
        raise InvalidArgumentError(
            f"{name} is no file or folder, and its config could not be fetched from the hub. "
            f"{first_line(errors[0])}"
        )

    return _from_file(fetch(_CONFIG, _PIPELINE), fetch)


def subject_of(model: object) -> Subject:
    """From a file, a folder, a name on the hub, a config object or its fields."""
    if isinstance(model, Mapping):
        return _from_config(_config_of(model))
    if hasattr(model, "model_type") and hasattr(model, "to_dict"):
        _check_fields(model.to_dict())
        return LanguageModel(copy.deepcopy(model))
    if not isinstance(model, (str, os.PathLike)):
        raise InvalidArgumentError(
            f"expected a name, a path or a config, not {type(model).__name__}"
        )
    name = os.fspath(model)
    path = Path(name).expanduser()
    if os.path.isdir(path):
        path /= _PIPELINE if os.path.exists(path / _PIPELINE) else _CONFIG
    elif not (os.path.exists(path) or name.endswith(".json") or name.startswith((".", "/", "~"))):
        return _from_hub(name)
    return _from_file(path, path.parent.joinpath)
