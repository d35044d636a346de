"""docs/examples/finetune.py. It runs in this process, which has imported transformers already."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from support import DEVICE, llama

SCRIPT = Path(__file__).parents[3] / "docs" / "examples" / "finetune.py"
TEXT = "The tide comes in, and the tide goes out.\nA naïve gull waits for both.\n" * 8


@pytest.fixture
def finetune(monkeypatch, capsys):
    """Runs the script, and returns its exit code or message, its output and its progress bar."""

    def run(*arguments):
        common = ["--device", DEVICE, "--model", "tiny", "--steps", "4", "--length", "16"]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *common, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("options", ["", "--checkpointing", "--dtype bfloat16"])
@pytest.mark.parametrize(
    ("optimizer", "whose"), [("torch", "plain PyTorch's"), ("twinmem", "the unmanaged run's")]
)
def test_a_built_in_shape_trains_to_the_same_bits(finetune, options, optimizer, whose):
    chosen = ["--model-data-limit", "512KiB", "--optimizer", optimizer, *options.split()]
    code, output, bar = finetune(*chosen, "--compare")
    assert code == 0
    assert f"are {whose}, bit for bit" in output
    assert float(re.search(r"Peak on the device: ([\d.]+) KiB", output)[1]) <= 512
    assert re.search(r"loss [\d.]+, [\d,]+ tokens/s, memory [\d.]+ .iB, moved [\d.]+ MiB", bar)


def test_8_bit_state_trains_to_the_same_bits_in_less_memory(finetune):
    peaks = []
    for optimizer in ("twinmem", "adamw8bit"):
        code, output, _ = finetune("--optimizer", optimizer, "--dtype", "bfloat16", "--compare")
        assert code == 0
        peaks.append(float(re.search(r"Peak on the device: ([\d.]+) MiB", output)[1]))
    assert peaks[1] < 0.55 * peaks[0]


def test_a_folder_trains_and_is_saved(finetune, tmp_path):
    from transformers import AutoModelForCausalLM, ByT5Tokenizer

    before = llama(vocab_size=384)
    before.save_pretrained(tmp_path / "in")
    ByT5Tokenizer().save_pretrained(tmp_path / "in")
    folders = ["--model", tmp_path / "in", "--output", tmp_path / "out", "--dtype", "float32"]
    code, output, _ = finetune(*folders, "--model-data-limit", "1MiB", "--compare")
    assert code == 0
    assert "are the unmanaged run's" in output
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


def test_text_is_read_however_it_was_saved(finetune, tmp_path):
    path, losses = tmp_path / "my notes.txt", set()
    for encoding, newline in [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("cp1252", "\r"),
    ]:
        path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
        losses.add(re.search("Loss.*", finetune("--text", path, "--steps", "1")[1])[0])
    assert len(losses) == 1


def test_bad_input_ends_with_one_message(finetune, tmp_path):
    (tmp_path / "short.txt").write_text("Hello")
    assert "absent.txt" in finetune("--text", tmp_path / "absent.txt")[0]
    assert "has 5 tokens; --length is 16" in finetune("--text", tmp_path / "short.txt")[0]
    assert 'cannot read the size "much"' in finetune("--memory-limit", "much")[0]
    assert "Raise it to at least" in finetune("--model-data-limit", "1KiB")[0]
