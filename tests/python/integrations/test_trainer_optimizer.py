"""`managed_trainer(Trainer, optimizer=...)`, beside the same optimizer with no runtime."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import twinmem
from support import TORCH_DEVICE, assert_same_bits, llama, snapshot, weight_bytes
from trainers import FAST, logged, results, small_llama, trained, trainer_of, unmanaged
from twinmem.integrations import trainer_files
from twins import adamw

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("fresh_accelerate", "quick_collections")

LOSSES = ("loss", "eval_loss")
BRIEF = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}


def managed(device, optimizer="adamw", trainer_class=None, **options):
    trainer_class = trainer_class or transformers.Trainer
    return twinmem.managed_trainer(trainer_class, optimizer=optimizer, device=device, **options)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "changes"),
    [
        ("adamw", torch.float32, {"max_grad_norm": 0, "adam_beta2": 0.9, "adam_epsilon": 1e-4}),
        ("adamw", torch.bfloat16, {"warmup_steps": 2, "load_best_model_at_end": True}),
        ("adamw8bit", torch.bfloat16, {"optim": "paged_adamw_8bit", "seed": 3}),
        pytest.param("adamw", torch.float32, {"fp16": True}, marks=pytest.mark.gpu),
    ],
)
def test_it_trains_evaluates_saves_and_resumes(device, tmp_path, optimizer, dtype, changes):
    reference = unmanaged(transformers.Trainer, optimizer)
    plain = trained(reference, tmp_path / "plain", model=small_llama().to(dtype), **changes)
    expected = results(plain, LOSSES)
    most = weight_bytes(plain.model) // 2
    trainer_class = managed(device, optimizer, model_data_limit=most)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = trained(trainer_class, tmp_path, resume, model=small_llama().to(dtype), **changes)
        with trainer.twinmem as rt:
            assert type(trainer.optimizer.optimizer) is FAST[optimizer]
            assert_same_bits(results(trainer, LOSSES), expected)
            # The Trainer takes the norm in the gradients' own type.
            norms, tolerance = logged(trainer, "grad_norm"), 100 * torch.finfo(dtype).eps
            assert len(norms) == 4
            assert torch.allclose(norms, logged(plain, "grad_norm"), rtol=min(tolerance, 0.01))
            assert rt.totals.peak_model_bytes <= most
    saved = torch.load(tmp_path / "checkpoint-4" / "training_args.bin", weights_only=False)
    assert saved.logging_nan_inf_filter
    assert saved.optim == plain.args.optim


def test_it_follows_the_trainers_own_adamw(device, tmp_path):
    """Both clip at the same norm and decay the same weights, so only rounding differs."""
    changes = BRIEF | {"adam_epsilon": 0.1, "learning_rate": 0.5}
    expected = snapshot(trained(transformers.Trainer, tmp_path, **changes).model)
    trainer = trained(managed(device), tmp_path, **changes)
    with trainer.twinmem:
        assert logged(trainer, "grad_norm").min() > trainer.args.max_grad_norm
        torch.testing.assert_close(snapshot(trainer.model), expected)


def test_gradients_cross_the_link_no_more_than_in_a_plain_loop(device, tmp_path):
    options = {"model_data_limit": weight_bytes(llama()) // 2, "policy": "lru"}
    model = llama()
    optimizer = twinmem.optim.AdamW(model.parameters(), max_grad_norm=0.5, cpu_share=0.6)
    tokens = torch.arange(16, device=TORCH_DEVICE).view(2, 8)
    with twinmem.manage(model, optimizer, device, **options) as loop:
        for _ in range(4):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    changes = {"max_steps": 4, "gradient_accumulation_steps": 1, "optim_args": "cpu_share=0.6"}
    trainer = trained(managed(device, **options), tmp_path, model=llama(), **BRIEF | changes)
    with trainer.twinmem as rt:
        assert trainer.optimizer.optimizer.cpu_share == optimizer.cpu_share
        for direction in ("h2d_bytes_by_kind", "d2h_bytes_by_kind"):
            moved = [getattr(each.last_iteration, direction)["gradient"] for each in (rt, loop)]
            assert 0 < moved[0] <= moved[1]


def test_a_step_reads_no_loss_and_keeps_nan_out_of_the_log(device, tmp_path):
    class Spoiled(transformers.Trainer):
        calls = 0

        def training_step(self, *args):
            self.calls += 1
            loss = super().training_step(*args)
            return loss * torch.nan if self.calls == 4 else loss

    class Reads(TorchDispatchMode, transformers.TrainerCallback):
        """Counts the truth values that the loop reads in its last step."""

        count = 0

        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 1:
                self.__enter__()

        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step == 1:
                self.__exit__(None, None, None)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reads = op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
            self.count += reads and args[0].dtype == torch.bool
            return op(*args, **kwargs or {})

    def run(trainer_class):
        trainer, reads = trainer_of(trainer_class, tmp_path, **BRIEF), Reads()
        trainer.add_callback(reads)
        trainer.train()
        return trainer, reads.count

    plain, plain_reads = run(unmanaged(Spoiled, "adamw"))
    trainer, reads = run(managed(device, trainer_class=Spoiled))
    trainer.twinmem.close()
    assert torch.equal(logged(trainer, "loss"), logged(plain, "loss"))
    # The Trainer asks two things of a finite loss and one of a NaN. The model reads the rest.
    assert reads == plain_reads - 3
    assert trainer.args.logging_nan_inf_filter


def test_a_subclass_keeps_its_groups_and_its_clipping(device, tmp_path):
    class Custom(transformers.Trainer):
        def create_optimizer(self):
            first, *others = self.model.parameters()
            groups = [{"params": [first], "lr": 0.5, "name": "embedding"}, {"params": others}]
            self.optimizer = torch.optim.AdamW(groups, lr=0.25, betas=(0.5, 0.75))

        def _clip_grad_norm(self, model):
            model.zero_grad(set_to_none=False)
            return 7.0

    trainer = trained(managed(device, trainer_class=Custom), tmp_path, **BRIEF)
    with trainer.twinmem:
        optimizer = trainer.optimizer.optimizer
        assert type(optimizer) is twinmem.optim.AdamW
        assert [(g["initial_lr"], g["betas"], g.get("name")) for g in optimizer.param_groups] == [
            (0.5, (0.5, 0.75), "embedding"),
            (0.25, (0.5, 0.75), None),
        ]
        assert logged(trainer, "grad_norm").tolist() == [7, 7]
        assert optimizer.last_grad_norm == 0


def test_without_the_option_it_says_once_what_that_would_gain(device, tmp_path):
    trainer = trainer_of(managed(device, None), tmp_path, **BRIEF)
    with pytest.warns(UserWarning, match='optimizer="adamw"') as caught:
        assert trainer.train() and trainer.train()  # noqa: PT018
    trainer.twinmem.close()
    (advice,) = (str(each.message) for each in caught if "AdamW" in str(each.message))
    assert twinmem.format_bytes(2 * weight_bytes(trainer.model)) in advice


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optim": "adafactor"}, 'not optim="adafactor"'),
        ({"optimizer": adamw}, "passed in optimizers="),
        ({"optim_args": "cpu_share=most"}, "optim_args has cpu_share=most"),
    ],
)
def test_another_optimizer_is_not_replaced_in_silence(device, tmp_path, changes, words):
    trainer = trainer_of(managed(device), tmp_path, **changes)
    with trainer.twinmem, pytest.raises(twinmem.InvalidArgumentError, match=words):
        trainer.train()


def test_weights_that_a_given_optimizer_lacks_are_named(device, tmp_path):
    def partial(model):
        return torch.optim.SGD(model.model.layers.parameters())

    trainer = trainer_of(managed(device, None), tmp_path, optimizer=partial)
    with trainer.twinmem, pytest.warns(UserWarning, match=r"lacks model\.embed_tokens.*norm"):
        trainer.create_optimizer()


def test_a_wrong_name_and_a_late_change_of_the_norm_are_refused(device, tmp_path):
    with pytest.raises(twinmem.InvalidArgumentError, match="not 'adam'"):
        managed(device, "adam")
    trainer = trained(managed(device), tmp_path, **BRIEF)
    trainer.args.max_grad_norm = 2.0
    with trainer.twinmem, pytest.raises(twinmem.StateError, match=r"built to clip at 0\.5"):
        trainer.train()


def test_a_run_may_go_on_with_another_optimizer(device, tmp_path):
    changes = {"eval_strategy": "no", "save_steps": 1, "max_steps": 3}
    trained(transformers.Trainer, tmp_path, **changes)
    trainer = trained(managed(device, "adamw8bit"), tmp_path, tmp_path / "checkpoint-1", **changes)
    with trainer.twinmem:
        assert {state["step"].item() for state in trainer.optimizer.state.values()} == {3}
    trainer = trainer_of(managed(device, None), tmp_path, **changes)
    refusal = pytest.raises(twinmem.InvalidArgumentError, match="has 8-bit state")
    with trainer.twinmem, pytest.warns(UserWarning, match="own AdamW"), refusal:
        trainer.train(tmp_path / "checkpoint-2")


def test_a_checkpoint_of_bitsandbytes_is_refused_by_name(device, tmp_path):
    pytest.importorskip("bitsandbytes")
    changes = BRIEF | {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_bnb_8bit"}
    trained(transformers.Trainer, tmp_path, **changes)
    trainer = trainer_of(managed(device), tmp_path, **changes)
    refusal = pytest.raises(twinmem.InvalidArgumentError, match=r"bitsandbytes.*optimizer= out")
    with trainer.twinmem, refusal:
        trainer.train(tmp_path / "checkpoint-1")


@pytest.mark.filterwarnings("ignore:the Trainer's own AdamW")
@pytest.mark.parametrize("optimizer", [None, "adamw"])
def test_resuming_maps_the_state_and_then_lets_the_file_go(device, tmp_path, optimizer):
    def mapped_ranges():
        lines = Path("/proc/self/maps").read_text().splitlines()
        own = [line for line in lines if line.endswith(f"{tmp_path}/checkpoint-1/optimizer.pt")]
        return [range(*(int(end, 16) for end in re.split("[- ]", line)[:2])) for line in own]

    def check_mapped(_, saved):
        ranges = mapped_ranges()
        for state in saved["state"].values():
            mapped.append(any(state["exp_avg"].data_ptr() in each for each in ranges))

    changes = BRIEF | {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    trained(managed(device, optimizer), tmp_path, **changes).twinmem.close()
    trainer, mapped = trainer_of(managed(device, optimizer), tmp_path, **changes), []
    trainer.create_optimizer().register_load_state_dict_pre_hook(check_mapped, prepend=True)
    with trainer.twinmem:
        trainer.train(tmp_path / "checkpoint-1")
        assert mapped == [True] * len(list(trainer.model.parameters()))
        assert not mapped_ranges()


def test_a_large_model_is_saved_in_parts_that_load_without_twinmem(device, tmp_path, monkeypatch):
    small_llama().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(trainer_files, "MOST_FILE_BYTES", weight_bytes(small_llama()) // 3)
    changes = BRIEF | {"save_strategy": "steps", "save_steps": 1}
    trainer = trained(managed(device), tmp_path, **changes)
    with trainer.twinmem:
        trainer.save_model(tmp_path / "model")
        expected = snapshot(trainer.model)
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_bits(snapshot(reloaded), expected)
    trainer = trained(managed(device), tmp_path, tmp_path / "checkpoint-1", **changes)
    with trainer.twinmem:
        assert_same_bits(snapshot(trainer.model), expected)
