"""What a runtime manages: its model, and the *members* that have joined it under a name."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import Named, module_leaves, named_leaves


class Members:
    def __init__(self, model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        self.model = model
        self.modules = dict(modules)
        # An owner that replaces its tensors, as a load may, must be able to free the old ones.
        self._loose: dict[str, list[weakref.ref[torch.Tensor]]] = {}

    def roots(self) -> list[tuple[str, nn.Module]]:
        """The model, which has no name, and the further modules."""
        return [("", self.model), *self.modules.items()]

    def name_for(self, module: nn.Module) -> str:
        """The name that `module` has, or else a free one."""
        known = (name for name, each in self.modules.items() if each is module)
        stem = type(module).__name__
        names = (f"{stem}{number or ''}" for number in range(len(self._taken()) + 1))
        return next(known, None) or next(name for name in names if name not in self._taken())

    def _taken(self) -> set[str]:
        own = (name.split(".")[0] for name, _ in self.model.named_parameters())
        return {*own, *self.modules, *self._loose}

    def check_name(self, name: str, for_tensors: bool) -> None:
        """Loose tensors may take the place of others."""
        if not isinstance(name, str):
            raise InvalidArgumentError(f"name must be a string, not {name!r}")
        _core.check_member_name(name)
        if name in self._taken() and not (for_tensors and name in self._loose):
            raise InvalidArgumentError(f"the name {name} is taken. Choose another")

    def has_tensors(self, name: str) -> bool:
        return name in self._loose

    def set_tensors(self, name: str, tensors: Iterable[torch.Tensor]) -> None:
        self._loose[name] = [weakref.ref(tensor) for tensor in tensors]

    def tensor_lists(self) -> dict[str, Named]:
        """The loose tensors that still exist, by the name of their list."""
        return {
            name: [
                (f"{name}.{index}", tensor)
                for index, reference in enumerate(references)
                if (tensor := reference()) is not None
            ]
            for name, references in self._loose.items()
        }

    def warn_of_dropped(self) -> None:
        for name, alive in self.tensor_lists().items():
            if gone := len(self._loose[name]) - len(alive):
                warnings.warn(
                    f"{gone} of the tensors of {name} no longer exist, so checkpoints lack them. "
                    f"Pass any that have replaced them to manage_tensors(..., name={name!r})",
                    stacklevel=1,
                )

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, root in self.roots():
            yield from root.named_parameters(prefix)
        for named in self.tensor_lists().values():
            yield from named

    def parameters(self) -> Iterator[torch.Tensor]:
        return (weight for _, weight in self.named_parameters())

    def buffers(self) -> Iterator[torch.Tensor]:
        return (buffer for _, root in self.roots() for buffer in root.buffers())

    def leaves(self) -> tuple[Named, Named]:
        """The leaves of all weights and loose tensors, and those of all buffers, each once."""
        found = [module_leaves(root, prefix) for prefix, root in self.roots()]
        loose = [pair for named in self.tensor_lists().values() for pair in named]
        weights = [leaf for own, _ in found for leaf in own]
        weights += [leaf for name, tensor in loose for leaf in named_leaves(name, tensor)]
        return each_once(weights), each_once([leaf for _, own in found for leaf in own])


def each_once(named: Named) -> Named:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return list(first.values())


def members_of(given: object) -> Members:
    """A module is the model. A pipeline's modules are members beside an empty model."""
    if isinstance(given, nn.Module):
        return Members(given, {})
    components = getattr(given, "components", None)
    if isinstance(components, Mapping):
        modules = {name: each for name, each in components.items() if isinstance(each, nn.Module)}
        if modules:
            return Members(nn.Module(), modules)
    raise InvalidArgumentError(
        f"expected a torch.nn.Module or a diffusers pipeline, not {type(given).__name__}. Tensors "
        "outside any module, such as an EMA's shadow_params, go to rt.manage_tensors"
    )
