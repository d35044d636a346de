"""TRL's trainer with its own defaults: fp32 weights, bf16 autocast and checkpointing."""

import pytest
import torch

import twinmem
from support import ON_GPU, assert_same_bits, free_leftovers, llama, snapshot, weight_bytes

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def deep_llama():
    width = 1024 if ON_GPU else 64
    return llama(num_hidden_layers=16, hidden_size=width, intermediate_size=4 * width)


def trained(trainer_class, folder, **changes):
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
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
    trainer = trainer_class(deep_llama(), settings, train_dataset=data, processing_class=tokenizer)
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
