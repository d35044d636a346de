"""The Trainer of transformers and an Accelerate loop, beside the same without twinmem."""

import pytest
import torch

import twinmem
from support import ON_GPU, assert_same_bits, llama, llama_loss, snapshot, weight_bytes
from twins import adamw, deferred_adamw

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def small_llama():
    return llama(num_hidden_layers=2, attention_dropout=0.1)


def trained(trainer_class, folder, resume=None, model=None, optimizer=None, **changes):
    from transformers import TrainingArguments

    rows = torch.randint(128, (24, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": not ON_GPU,
        "disable_tqdm": True,
        "report_to": [],
    }
    model = model or small_llama()
    trainer = trainer_class(
        model,
        TrainingArguments(folder, **settings | changes),
        train_dataset=data,
        eval_dataset=data[:4],
        optimizers=(optimizer and optimizer(model), None),
    )
    trainer.train(resume)
    return trainer


def results(trainer):
    log = [
        [entry[key] for key in ("loss", "grad_norm", "eval_loss") if key in entry][-1:]
        for entry in trainer.state.log_history
    ]
    logged = torch.tensor([value for values in log for value in values], dtype=torch.float64)
    return snapshot(trainer.model, trainer.optimizer) | {"log": logged}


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
