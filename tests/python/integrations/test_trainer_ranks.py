"""A managed Trainer on two ranks, under DDP and under FSDP2."""

import os

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import twinmem
from ranks import GPUS, World
from support import ON_GPU, assert_same_bits, llama
from trainers import logged, own_main_module, trainer_of
from twinmem._cli import main


@pytest.fixture(scope="module")
def world():
    """A Trainer uses the default group, so it needs processes of its own."""
    ranks = World(2)
    yield ranks
    ranks.stop()


def as_torchrun_would(group):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.update(
        RANK=str(group.rank()),
        LOCAL_RANK=str(group.rank() % (GPUS or 2)),
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
    )


def fsdp_on_cpu(patch):
    """Accelerate turns FSDP on only for GPUs, though all that it then does works on the CPU."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    initialise = AcceleratorState.__init__

    def with_plugin(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    patch.setattr(AcceleratorState, "__init__", with_plugin)


def results(trainer):
    weights = trainer.model.state_dict().items()
    own = {name: each.to_local() if hasattr(each, "to_local") else each for name, each in weights}
    return {name: each.to("cpu", copy=True) for name, each in own.items()} | {
        "log": logged(trainer, "loss", "grad_norm", "eval_loss")
    }


def trains(group, folder, state_dict_type):
    from transformers import Trainer

    settings = {"ddp_backend": "gloo", "adam_epsilon": 1e-4}
    if state_dict_type:
        settings |= {
            "fsdp": True,
            "fsdp_config": {"version": 2, "state_dict_type": state_dict_type},
        }

    def trained(trainer_class, name, resume=None):
        as_torchrun_would(group)
        trainer = trainer_of(trainer_class, folder / name, llama(num_hidden_layers=2), **settings)
        trainer.train(resume and str(folder / resume / "checkpoint-2"))
        assert isinstance(trainer.model, FSDPModule) == bool(state_dict_type)
        if trainer_class is not Trainer:
            assert trainer.twinmem.totals.evictions > 0
        return results(trainer)

    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            fsdp_on_cpu(patch)
        expected = trained(Trainer, "plain")
        for optimizer in (None, "adamw"):
            managed = twinmem.managed_trainer(
                Trainer,
                optimizer=optimizer,
                model_data_limit="300KiB" if state_dict_type else "500KiB",
            )
            found = trained(managed, f"{optimizer}")
            if optimizer is None:
                assert_same_bits(found, expected)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
            assert_same_bits(trained(managed, "resumed", f"{optimizer}"), found)


@pytest.mark.parametrize("state_dict_type", [None, "SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_it_trains_saves_and_resumes(world, tmp_path, state_dict_type):
    if state_dict_type and GPUS == 1:
        pytest.skip("Gloo does not carry the collectives of DTensor on a GPU")
    world.run(2, trains, tmp_path, state_dict_type)


def runs(group, script):
    as_torchrun_would(group)
    command = ["run", "--optimizer", "adamw8bit", "--model-data-limit", "500KiB", script]
    with own_main_module():
        assert main(command) == 0


def test_twinmem_run_on_each_rank(world, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import trainers, transformers\n"
        f"trainer = trainers.trained(transformers.Trainer, {str(tmp_path)!r}, ddp_backend='gloo')\n"
        "assert type(trainer.model_wrapped).__name__ == 'DistributedDataParallel'\n"
        "assert trainer.twinmem.totals.evictions > 0\n"
    )
    world.run(2, runs, str(script))
