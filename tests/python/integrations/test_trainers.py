"""The Trainer of transformers and an Accelerate loop, beside the same without twinmem."""

import functools
import inspect
import warnings
from pathlib import Path

import pytest
import torch

import twinmem
from support import ON_GPU, TORCH_DEVICE, assert_same_bits, llama_loss, mlp, snapshot, weight_bytes
from trainers import results, small_llama, trained, trainer_of
from twinmem._leaves import leaves
from twins import adamw, deferred_adamw, steps

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "quick_collections"),
    pytest.mark.filterwarnings("ignore:the Trainer's own AdamW"),
]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bf16": True, "gradient_checkpointing": True, "load_best_model_at_end": True},
        {"optim": "adafactor"},
        {"optimizer": deferred_adamw},
        pytest.param({"fp16": True}, marks=pytest.mark.gpu),
    ],
    ids=lambda changes: "-".join(changes) or "defaults",
)
def test_trainer_trains_evaluates_saves_and_resumes(device, tmp_path, changes):
    from transformers import Trainer

    expected = results(trained(Trainer, tmp_path / "plain", **changes))
    most = weight_bytes(small_llama()) // 2
    managed = twinmem.managed_trainer(Trainer, device=device, model_data_limit=most)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = trained(managed, tmp_path, resume, **changes)
        with trainer.twinmem as rt:
            assert_same_bits(results(trainer), expected)
            assert rt.totals.peak_model_bytes <= most
            assert rt.totals.h2d_bytes_by_kind["optimizer_state"] > 0


@pytest.mark.parametrize(
    ("library", "optim"),
    [
        ("torchao", "adamw_torch_8bit"),
        ("torchao", "adamw_torch_4bit"),
        ("bitsandbytes", "adamw_bnb_8bit"),
    ],
)
def test_low_bit_state_resumes_exactly_and_within_the_limit(device, tmp_path, library, optim):
    pytest.importorskip(library)
    from transformers import Trainer, TrainerCallback

    def state_of(trainer):
        states = (trainer.optimizer.state[weight] for weight in trainer.model.parameters())
        tensors = (state[key] for state in states for key in sorted(state) if key != "step")
        return [leaf for tensor in tensors for leaf in leaves(tensor)]

    def outcome(trainer):
        state = dict(enumerate(each.cpu() for each in state_of(trainer)))
        return snapshot(trainer.model) | state

    class Loaded(TrainerCallback):
        def on_train_begin(self, *_, **__):
            held.extend(map(trainer.twinmem._core.holds, state_of(trainer)))
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    changes = {"optim": optim, "max_steps": 2, "save_steps": 1, "eval_strategy": "no"}
    most, held = weight_bytes(small_llama()) // 2, []
    managed = twinmem.managed_trainer(Trainer, device=device, model_data_limit=most)
    with torch.compiler.set_stance("force_eager"):
        expected = outcome(trained(Trainer, tmp_path, **changes))
        trainer = trainer_of(managed, tmp_path, **changes)
        trainer.add_callback(Loaded())
        with trainer.twinmem as rt:
            trainer.train(tmp_path / "checkpoint-1")
            assert_same_bits(outcome(trainer), expected)
            assert set(held) == {True}
            assert rt.totals.peak_model_bytes <= most


@pytest.mark.parametrize("optimizer", [None, "adamw"])
def test_a_subclass_of_the_managed_class_equals_a_managed_subclass(device, tmp_path, optimizer):
    from transformers import Trainer

    def subclass(base):
        class Mine(base):
            calls = 0

            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.teacher = small_llama().to(self.args.device)

            def create_optimizer(self):
                self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

            def _clip_grad_norm(self, model):
                return torch.nn.utils.clip_grad_norm_(
                    model.parameters(), 2 * self.args.max_grad_norm
                )

            def training_step(self, *args):
                self.calls += 1
                loss = super().training_step(*args)
                return loss * torch.nan if self.calls == 4 else loss

        return Mine

    def run(trainer_class):
        trainer = trained(trainer_class, tmp_path, **changes)
        with trainer.twinmem as rt:
            assert isinstance(trainer, trainer_class)
            assert type(trainer).__name__ == "Mine"
            assert all(map(rt._core.holds, trainer.teacher.parameters()))
            assert len(rt.history) == 2
            return results(trainer)

    changes = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}
    managed = functools.partial(twinmem.managed_trainer, optimizer=optimizer, device=device)
    assert_same_bits(run(subclass(managed(Trainer))), run(managed(subclass(Trainer))))


def test_a_subclass_may_manage_a_further_optimizer(device, tmp_path):
    from transformers import Trainer

    class Adversarial(twinmem.managed_trainer(Trainer, device=device)):
        def create_optimizer(self):
            self.twinmem.manage_module(critic)
            self.twinmem.manage_optimizer(further)
            return super().create_optimizer()

    critic = mlp(1)
    further = adamw(critic)
    trainer = trainer_of(Adversarial, tmp_path)
    with trainer.twinmem as rt:
        trainer.create_optimizer()
        steps(critic, further, 1)
        assert rt._core.holds(further.state[critic[0][0].weight]["exp_avg"])


def test_a_later_trainer_says_which_options_and_models_stay_as_they_were(device, tmp_path):
    from transformers import Trainer

    reference = small_llama().to(TORCH_DEVICE)

    class Comparing(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)

    def build(model, limit):
        managed = twinmem.managed_trainer(Comparing, device=device, model_data_limit=limit)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = trainer_of(managed, tmp_path, model)
        return trainer, [str(each.message) for each in caught if "runtime" in str(each.message)]

    first, messages = build(small_llama(), "1MiB")
    with first.twinmem:
        assert messages == build(first.model, "1MiB")[1] == []
        (message,) = build(first.model, "2MiB")[1]
        assert "ignores model_data_limit='2MiB'" in message
        other, (message,) = build(small_llama(), "1MiB")
        other.twinmem.close()
        assert "stays in another runtime" in message
    other, messages = build(first.model, "2MiB")
    other.twinmem.close()
    assert messages == []


def test_trainer_takes_a_model_that_is_managed_already(device, tmp_path):
    from transformers import Trainer

    expected = results(trained(Trainer, tmp_path / "plain", save_strategy="no"))
    small_llama().save_pretrained(tmp_path / "start")
    with torch.device("meta"):
        model = small_llama()
    most = weight_bytes(model) // 2
    with twinmem.manage(
        model, None, device, model_data_limit=most, weights=tmp_path / "start"
    ) as rt:
        trainer = trained(twinmem.managed_trainer(Trainer), tmp_path, model=model)
        assert trainer.twinmem is rt
        assert_same_bits(results(trainer), expected)


def test_evaluation_before_training_keeps_the_limit(device, tmp_path):
    from transformers import Trainer

    # With this the Trainer moves the model only when it evaluates.
    changes = {"bf16_full_eval": True}
    expected = trainer_of(Trainer, tmp_path, **changes).evaluate()["eval_loss"]
    most = weight_bytes(small_llama()) // 2
    managed = twinmem.managed_trainer(Trainer, device=device, model_data_limit=most)
    trainer = trainer_of(managed, tmp_path, **changes)
    assert trainer.evaluate()["eval_loss"] == expected
    with trainer.twinmem as rt:
        assert 0 < rt.totals.peak_model_bytes <= most


@pytest.mark.parametrize("way", ["moved", "prepared", "attribute", "loaded"])
def test_a_teacher_joins_the_runtime_and_outlasts_model_init(device, tmp_path, way):
    from transformers import AutoModelForCausalLM, Trainer

    small_llama().save_pretrained(tmp_path / "teacher")

    class Distilling(Trainer):
        def __init__(self, _model, *args, **kwargs):
            super().__init__(None, *args, model_init=small_llama, **kwargs)
            place = {"device_map": self.args.device} if way == "loaded" else {}
            teacher = AutoModelForCausalLM.from_pretrained(tmp_path / "teacher", **place)
            if way == "moved":
                self._move_model_to_device(teacher, self.args.device)
            elif way == "prepared":
                self.accelerator.prepare_model(teacher, evaluation_mode=True)
            elif way == "attribute":
                self.teachers = [teacher.to(self.args.device)]
            self.teach = lambda tokens: teacher(tokens).logits.detach()

        def compute_loss(self, model, inputs, **_):
            tokens = inputs["input_ids"]
            return (model(tokens).logits - 2 * self.teach(tokens)).square().mean()

    changes = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}
    expected = results(trained(Distilling, tmp_path, **changes))
    size = weight_bytes(small_llama())
    managed = twinmem.managed_trainer(Distilling, device=device, model_data_limit=size // 2)
    trainer = trained(managed, tmp_path, **changes)
    with trainer.twinmem as rt:
        assert_same_bits(results(trainer), expected)
        # The student, its two moments, and the teacher.
        assert rt.model_bytes("device") + rt.model_bytes("host") >= 4 * size
        assert rt.totals.peak_model_bytes <= size // 2


def test_what_is_no_trainer_or_is_placed_otherwise_is_refused(device, tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments

    with pytest.raises(twinmem.InvalidArgumentError, match="expected a Trainer class"):
        twinmem.managed_trainer(dict)
    managed, model = twinmem.managed_trainer(Trainer, device=device), small_llama()
    model.hf_device_map = {"model": 0, "lm_head": "cpu"}
    with pytest.raises(twinmem.InvalidArgumentError, match=r'over 0 and cpu.*device_map="cpu"'):
        trainer_of(managed, tmp_path, model)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(twinmem.InvalidArgumentError, match="runs on one GPU"):
        trainer_of(managed, tmp_path)


def test_the_class_keeps_its_name_and_signature():
    from transformers import Trainer

    managed = twinmem.managed_trainer(twinmem.managed_trainer(Trainer), optimizer="adamw")
    assert managed.__name__ == "Trainer"
    assert inspect.signature(managed.__init__) == inspect.signature(Trainer.__init__)


@pytest.mark.parametrize(
    ("precision", "late", "make_optimizer"),
    [
        ("no", False, adamw),
        ("bf16", True, adamw),
        ("no", False, deferred_adamw),
        pytest.param("fp16", False, adamw, marks=pytest.mark.gpu),
    ],
)
def test_an_accelerate_loop(device, tmp_path, precision, late, make_optimizer):
    from accelerate import Accelerator

    def run(manage):
        accelerator = Accelerator(
            cpu=not ON_GPU, mixed_precision=precision, gradient_accumulation_steps=2
        )
        model = small_llama()
        optimizer = make_optimizer(model)
        rt = manage and manage(model, None if late else optimizer)
        model, optimizer = accelerator.prepare(model, optimizer)
        if rt:
            rt.manage_optimizer(optimizer)
        torch.manual_seed(1)
        for step in range(8):
            with accelerator.accumulate(model):
                accelerator.backward(llama_loss(model))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            if step == 3:
                accelerator.save_state(tmp_path)
            if step == 5:
                accelerator.load_state(tmp_path)
        return rt, snapshot(model, optimizer)

    most = weight_bytes(small_llama()) // 2
    rt, actual = run(lambda m, o: twinmem.manage(m, o, device, model_data_limit=most))
    with rt:
        assert_same_bits(actual, run(None)[1])
        assert len(rt.history) == 4
        assert rt.totals.peak_model_bytes <= most
