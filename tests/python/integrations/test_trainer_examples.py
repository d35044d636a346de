"""The examples for TRL, Lightning and Accelerate. They run in this process."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import twinmem
from support import DEVICE, ON_GPU, TORCH_DEVICE, assert_same_bits, snapshot
from trainers import saved_chats, saved_model

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "quick_collections")

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example under a limit, and returns its names."""

    def run_example(name, *arguments):
        script = str(DOCS / "examples" / name)
        monkeypatch.setattr(
            sys, "argv", [script, "--model-data-limit=200KiB", *map(str, arguments)]
        )
        names = runpy.run_path(script, run_name="__main__")
        assert 0 < float(re.search(r"peaked at ([\d.]+) KiB", capsys.readouterr().out)[1]) <= 200
        return names

    return run_example


@pytest.mark.parametrize("lora", [[], ["--lora", 4]], ids=["full", "lora"])
def test_trl_learns_the_chats_resumes_and_reloads(run, tmp_path, lora):
    pytest.importorskip("trl")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start, output = saved_model(tmp_path / "start"), tmp_path / "output"
    arguments = [saved_chats(tmp_path / "data"), "--model", start, "--output", output, *lora]
    arguments += ["--steps", 3, "--save-steps", 2, "--learning-rate", 0.01]
    arguments += [] if ON_GPU else ["--cpu"]
    run("trl_chat.py", *arguments)
    model = AutoModelForCausalLM.from_pretrained(output)
    expected = snapshot(model)
    (output / "checkpoint-3").rename(tmp_path / "set-aside")
    run("trl_chat.py", *arguments, "--resume")
    assert_same_bits(snapshot(AutoModelForCausalLM.from_pretrained(output)), expected)

    chat = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4 w5"}]
    tokenizer = AutoTokenizer.from_pretrained(output)
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    untrained = AutoModelForCausalLM.from_pretrained(start)
    assert model(tokens, labels=tokens).loss < untrained(tokens, labels=tokens).loss - 0.1


def test_lightning_resumes_to_the_bits_of_its_own_strategy(run, tmp_path):
    lightning = pytest.importorskip("lightning")
    common = ["lightning_fit.py", "--device", DEVICE, "--output", tmp_path]
    run(*common, "--epochs", 1)
    names = run(*common, "--epochs", 2, "--resume", tmp_path / "checkpoints/epoch=0-step=4.ckpt")
    saved = torch.load(tmp_path / "checkpoints/epoch=1-step=8.ckpt", map_location="cpu")

    def fitted(module_class, **options):
        torch.manual_seed(0)
        module = module_class()
        options |= {"accelerator": TORCH_DEVICE.type, "devices": 1, "max_epochs": 2}
        trainer = lightning.Trainer(**options, logger=False, enable_checkpointing=False)
        trainer.fit(module, names["batches"](), names["batches"]())
        (scores,) = trainer.validate(module, names["batches"]())
        return snapshot(module), scores

    assert_same_bits(saved["state_dict"], fitted(names["Regressor"])[0])

    class Stock(names["Regressor"]):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "precision": "bf16-mixed"}
    strategy = names["TwinmemStrategy"](DEVICE, model_data_limit="300KiB")
    actual, expected = fitted(Stock, strategy=strategy, **options), fitted(Stock, **options)
    assert_same_bits(actual[0], expected[0])
    assert actual[1] == expected[1]
    assert strategy.runtime.closed


def test_lightnings_trainer_is_pointed_to_the_page_that_has_its_strategy():
    lightning = pytest.importorskip("lightning")
    with pytest.raises(twinmem.InvalidArgumentError, match=r"docs/lightning\.md"):
        twinmem.managed_trainer(lightning.Trainer)
    shown = re.search(
        r"class TwinmemStrategy.*?\n(?=\n\n|```)", (DOCS / "lightning.md").read_text(), re.S
    )
    assert shown[0] in (DOCS / "examples" / "lightning_fit.py").read_text()


def test_accelerate_resumes_to_the_bits_of_a_plain_loop(run, tmp_path):
    common = ["accelerate_loop.py", "--device", DEVICE, "--output", tmp_path]
    run(*common, "--epochs", 1)
    names = run(*common, "--epochs", 2, "--resume")

    model = names["build_model"]().to(TORCH_DEVICE)
    optimizer = twinmem.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for index, batch in enumerate(2 * list(names["batches"]())):
        inputs, targets = (each.to(TORCH_DEVICE) for each in batch)
        (torch.nn.functional.mse_loss(model(inputs), targets) / 2).backward()
        if index % 2:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    saved = names["build_model"]()
    with twinmem.manage(saved, device=DEVICE, weights=tmp_path):
        assert_same_bits(snapshot(saved), snapshot(model))
