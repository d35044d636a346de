"""TRL's trainers with their own defaults: fp32 weights, bf16 autocast and checkpointing."""

import functools

import pytest
import torch

import twinmem
from support import ON_GPU, assert_same_bits, free_leftovers, llama, snapshot, weight_bytes
from trainers import QUIET, results, saved_model, tokenizer, unmanaged

trl = pytest.importorskip("trl")
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "quick_collections"),
    pytest.mark.filterwarnings("ignore:the Trainer's own AdamW"),
]


def deep_llama():
    width = 1024 if ON_GPU else 64
    return llama(num_hidden_layers=16, hidden_size=width, intermediate_size=4 * width)


def trained(trainer_class, folder, **changes):
    import datasets

    rows = torch.randint(2, 128, (4, 8), generator=torch.Generator().manual_seed(0))
    settings = trl.SFTConfig(
        folder,
        max_steps=2,
        per_device_train_batch_size=1,
        use_cpu=not ON_GPU,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **changes,
    )
    data = datasets.Dataset.from_dict({"input_ids": rows.tolist()})
    trainer = trainer_class(
        deep_llama(), settings, train_dataset=data, processing_class=tokenizer()
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("offloading", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_sft_trains_within_less_than_a_cast_copy_of_the_model(device, tmp_path, offloading):
    expected = snapshot(trained(trl.SFTTrainer, tmp_path, activation_offloading=offloading).model)
    free_leftovers()
    workspaces = 96 << 20 if ON_GPU else 0
    limit = device.allocated_bytes + workspaces + weight_bytes(deep_llama()) * 2 // 5
    managed = twinmem.managed_trainer(trl.SFTTrainer, device=device, memory_limit=limit)
    trainer = trained(managed, tmp_path, activation_offloading=offloading)
    with trainer.twinmem:
        assert_same_bits(snapshot(trainer.model), expected)


ROWS = {
    "SFT": lambda i: {"text": f"w{i} w{i + 1} " * (1 + i % 2)},
    "DPO": lambda i: {"prompt": f"w{i} w1", "chosen": f" w{i + 2} w3", "rejected": " w4"},
    "GRPO": lambda i: {"prompt": f"w{i} w1"},
}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """A policy and a reward model, each by name."""
    import transformers

    folder = tmp_path_factory.mktemp("models")
    config = llama(num_hidden_layers=2, pad_token_id=0, num_labels=1).config
    reward = transformers.LlamaForSequenceClassification(config)
    return saved_model(folder / "policy"), saved_model(folder / "reward", reward)


def trainer_by_name(method, wrap, names, folder, lora, loading=None, **more):
    import datasets
    import peft
    import transformers

    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "save_steps": 1}
    settings |= {"learning_rate": 1e-2, "weight_decay": 0.1, "logging_steps": 1}
    if method == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        more["reward_funcs"] = names[1]
    transformers.set_seed(0)
    return wrap(getattr(trl, f"{method}Trainer"))(
        names[0],
        args=getattr(trl, f"{method}Config")(
            folder, model_init_kwargs=loading, **settings, **QUIET
        ),
        train_dataset=datasets.Dataset.from_list([ROWS[method](i) for i in range(8)]),
        peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        **more,
    )


@pytest.mark.parametrize(
    ("method", "lora", "optimizer"),
    [
        ("SFT", False, "adamw8bit"),
        ("SFT", True, "adamw"),
        ("DPO", False, None),
        ("DPO", False, "adamw"),
        ("DPO", True, "adamw8bit"),
        ("GRPO", False, "adamw8bit"),
        ("GRPO", True, "adamw"),
    ],
)
def test_models_by_name_train_and_resume_under_one_limit(
    device, tmp_path, names, method, lora, optimizer
):
    # Rotary frequencies that are computed on a GPU may differ in the last bit.
    on_cpu = {"device_map": None}
    reference = functools.partial(unmanaged, optimizer=optimizer)
    plain = trainer_by_name(method, reference, names, tmp_path / "plain", lora, on_cpu)
    before = snapshot(plain.model)
    plain.train()
    expected = results(plain, ["loss"])
    trainable = [name for name, weight in plain.model.named_parameters() if weight.requires_grad]
    assert not any(torch.equal(before[name], expected[name]) for name in trainable)
    most = weight_bytes(plain.model) // 2

    def wrap(trainer_class):
        options = {"optimizer": optimizer, "device": device, "model_data_limit": most}
        return twinmem.managed_trainer(trainer_class, **options)

    for resume in (None, str(tmp_path / "checkpoint-1")):
        trainer = trainer_by_name(method, wrap, names, tmp_path, lora)
        with trainer.twinmem as rt:
            models = [trainer.model, getattr(trainer, "ref_model", None)]
            models = [each for each in models + getattr(trainer, "reward_funcs", []) if each]
            assert len(models) == 1 + (method != "SFT" and not lora) + (method == "GRPO")
            assert all(rt._core.holds(w) for each in models for w in each.parameters())
            trainer.train(resume)
            assert_same_bits(results(trainer, ["loss"]), expected)
            assert rt.totals.peak_model_bytes <= most
        # They return to where they were loaded.
        assert all(weight.is_cpu for each in models for weight in each.parameters())


def test_a_model_by_name_is_loaded_on_the_cpu_whatever_its_device_map(device, tmp_path, names):
    import datasets

    everything_on_disk = {"device_map": {"": "disk"}, "offload_folder": str(tmp_path)}
    trainer = twinmem.managed_trainer(trl.SFTTrainer, device=device)(
        names[0],
        trl.SFTConfig(tmp_path, model_init_kwargs=everything_on_disk, **QUIET),
        train_dataset=datasets.Dataset.from_list([ROWS["SFT"](0)]),
    )
    trainer.twinmem.close()
    assert all(weight.is_cpu for weight in trainer.model.parameters())


def test_an_optimizer_from_before_the_adapters_is_refused(device, tmp_path, names):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(names[0])
    early = (twinmem.optim.AdamW(model.parameters()), None)

    def wrap(trainer_class):
        return twinmem.managed_trainer(trainer_class, device=device)

    trainer = trainer_by_name("SFT", wrap, [model], tmp_path, True, optimizers=early)
    with trainer.twinmem, pytest.raises(twinmem.InvalidArgumentError, match=r"lora_A.*never train"):
        trainer.train()


def test_qlora_by_name_has_the_bits_of_a_model_that_is_moved_whole(device, tmp_path, names):
    pytest.importorskip("bitsandbytes")
    import transformers

    def run(wrap, loading):
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        trainer = trainer_by_name(
            "SFT", wrap, names, tmp_path, True, loading, quantization_config=four_bits
        )
        if loading:
            trainer.model.to(trainer.args.device)
        trainer.train()
        return trainer

    expected = results(run(lambda c: unmanaged(c, "adamw"), {"device_map": "cpu"}), ["loss"])
    options = {"optimizer": "adamw", "device": device, "model_data_limit": "100KiB"}
    trainer = run(lambda c: twinmem.managed_trainer(c, **options), None)
    with trainer.twinmem as rt:
        assert_same_bits(results(trainer, ["loss"]), expected)
        assert rt.totals.h2d_bytes_by_kind["weight"] > 0
