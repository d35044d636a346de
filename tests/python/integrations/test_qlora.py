"""Adapters on a transformers model that bitsandbytes has quantised as it was loaded."""

import pytest
import torch

import twinmem
from support import TORCH_DEVICE, assert_same_bits, llama, llama_loss, snapshot, train

pytest.importorskip("bitsandbytes")

LIMIT = 100 * 1024
SETTINGS = {
    "4 bits": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    },
    "8 bits": {"load_in_8bit": True},
}


def load(folder, bits=None):
    import transformers

    options = {"device_map": "cpu", "dtype": torch.bfloat16}
    if bits is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**SETTINGS[bits])
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def with_adapters(model):
    import peft

    torch.manual_seed(0)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
    return model, torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)


def move_whole(model):
    """`Module.to` leaves the scales of 8-bit weights behind."""
    for weight in (weight for weight in model.parameters() if hasattr(weight, "SCB")):
        weight.data = weight.CB = weight.data.to(TORCH_DEVICE)
        weight.SCB = weight.SCB.to(TORCH_DEVICE)
    model.to(TORCH_DEVICE)


@pytest.mark.parametrize("bits", SETTINGS)
def test_adapters_train_to_the_same_bits_and_no_frozen_weight_goes_back(device, tmp_path, bits):
    llama().save_pretrained(tmp_path / "whole")
    plain, plain_optimizer = with_adapters(load(tmp_path / "whole", bits))
    move_whole(plain)
    train(plain, plain_optimizer, llama_loss)

    base = load(tmp_path / "whole", bits)
    base.save_pretrained(tmp_path / "quantised")
    for source in (base, load(tmp_path / "quantised")):
        model, optimizer = with_adapters(source)
        with twinmem.manage(model, optimizer, device, model_data_limit=LIMIT) as rt:
            train(model, optimizer, llama_loss)
            assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))
            assert rt.totals.peak_model_bytes <= LIMIT
            assert rt.last_iteration.h2d_bytes_by_kind["weight"] > LIMIT // 2
            trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
            assert rt.last_iteration.d2h_bytes_by_kind["weight"] <= 2 * trained
