"""Runs a managed Trainer on several ranks, under the DDP or FSDP2 that the user gave it."""

from __future__ import annotations

import abc
import functools
from typing import Any, ClassVar

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._sharding.node import NodeShare
from twinmem._torch import dtensors, fsdp
from twinmem.integrations.trainer_base import Mixin


class TrainerRanks(Mixin):
    """Under FSDP2, Accelerate replaces the weights when it prepares the model. So the model and the
    optimizer are managed only after that."""

    _manage_options: ClassVar[dict[str, Any]]

    @abc.abstractmethod
    def _manage_sharded(self, optimizer: Optimizer | None) -> Optimizer | None:
        """Manages the model that has just been sharded. Returns the optimizer to train with."""

    def _check_parallelism(self) -> None:
        if self.args.n_gpu > 1:
            raise InvalidArgumentError(
                "a managed Trainer runs on one GPU in each process. Choose it with "
                "CUDA_VISIBLE_DEVICES, or start a process for each GPU with torchrun"
            )
        if self.args.world_size > 1 and "process_group" in self._manage_options:
            raise InvalidArgumentError(
                "the Trainer averages the gradients itself, so it cannot have a model that twinmem "
                "shards. Leave process_group out, and turn the Trainer's FSDP2 on"
            )
        if self.is_deepspeed_enabled:
            raise InvalidArgumentError(
                "a managed Trainer places the model itself. Turn DeepSpeed off"
            )
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise InvalidArgumentError(
                'a managed Trainer works with FSDP2 on GPUs. Set "version": 2 in fsdp_config'
            )

    def _awaits_sharding(self) -> bool:
        return self.is_fsdp_enabled and not any(map(fsdp.is_fully_sharded, self.model.modules()))

    def _replicates(self, model: nn.Module) -> bool:
        """Whether DistributedDataParallel is to average this model's gradients."""
        sharded = self.is_fsdp_enabled or any(map(dtensors.is_dtensor, model.parameters()))
        return self.args.world_size > 1 and not sharded

    def _share_of_node(self, model: nn.Module, device: _core.Device) -> NodeShare | None:
        """`manage` finds it by itself for a sharded model."""
        if not self._replicates(model) or dist.group.WORLD is None:
            return None
        return NodeShare([dist.group.WORLD], device, model.parameters())

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled:
            self.accelerator.prepare = functools.partial(self._prepare, self.accelerator.prepare)

    def _prepare(self, prepare: Any, *given: Any, **options: Any) -> Any:
        if not any(each is self.model for each in given):
            return prepare(*given, **options)
        prepared = prepare(*given, **options)
        results = list(prepared) if len(given) > 1 else [prepared]
        self._manage_sharded(None)
        for index, before in enumerate(given):
            if isinstance(before, Optimizer) and results[index] is not before:
                # Accelerate's wrapper must find the managed step, and may need another optimizer.
                self.accelerator._optimizers.remove(results[index])
                wrapper = self.accelerator.prepare_optimizer(self._manage_sharded(before))
                wrapper._is_accelerate_prepared = True
                results[index] = wrapper
        return tuple(results) if len(given) > 1 else results[0]
