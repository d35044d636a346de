"""`twinmem run`. It runs in this process, which has imported transformers, where it can."""

import contextlib
import json
import os
import pickle
import re
import subprocess
import sys
import textwrap

import pytest
from safetensors.torch import load_file

from support import DEVICE, ON_GPU, assert_same_bits, snapshot
from trainers import (
    own_main_module,
    saved_chats,
    saved_model,
    small_llama,
    trained,
    trainer_of,
    unmanaged,
)
from twinmem._cli import main

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "quick_collections")

LIMIT_KIB = 200
OPTIONS = ["--device", DEVICE, "--model-data-limit", f"{LIMIT_KIB}KiB"]


@pytest.fixture(autouse=True)
def main_module_comes_back():
    with own_main_module():
        yield


def script_in(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def assert_managed(errors, steps):
    summary = re.search(r"run: (\d+) steps .* were ([\d.]+) KiB of model data", errors)
    assert summary, errors
    assert int(summary[1]) == steps
    assert float(summary[2]) <= LIMIT_KIB
    assert "nothing was managed" not in errors


@pytest.mark.parametrize("as_module", [False, True])
def test_arguments_and_the_exit_code_pass_through(tmp_path, monkeypatch, capsys, as_module):
    script_in(tmp_path, "CODE = 7", "beside_the_script.py")
    text = """
        import json, sys, beside_the_script
        print(json.dumps([__name__, *sys.argv]))
        sys.exit(beside_the_script.CODE)
    """
    script = script_in(tmp_path, text)
    if as_module:
        monkeypatch.chdir(tmp_path)
    own, environment = ["--device", "a b", "-m", "--", "--help"], dict(os.environ)
    with pytest.raises(SystemExit) as ended:
        main(["run", *OPTIONS, *(["-m", "script"] if as_module else [script]), *own])
    del sys.modules["beside_the_script"]
    output, errors = capsys.readouterr()
    assert ended.value.code == 7
    assert json.loads(output) == ["__main__", script, *own]
    assert "nothing was managed" in errors
    assert os.environ == environment


def test_a_script_ends_as_it_does_under_python(tmp_path):
    text = """
        import atexit, os, pickle, sys

        class Own:
            pass

        @atexit.register
        def at_exit():
            print(type(pickle.loads(pickle.dumps(Own()))), sys.argv, sys.path[0])

        print(__file__, __spec__, __package__, type(__builtins__), type(__loader__))
        reader, writer = os.pipe()
        os.close(reader)
        os.write(writer, b"lost")
    """
    script_in(tmp_path, text)
    plain, managed = (
        subprocess.run(
            [sys.executable, *command, "script.py", "own"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        for command in ([], ["-m", "twinmem", "run"])
    )
    assert "__main__.Own" in plain.stdout
    assert (managed.returncode, managed.stdout) == (1, plain.stdout)
    assert "BrokenPipeError" in plain.stderr
    assert managed.stderr.endswith(plain.stderr.partition("\n")[2])


def test_a_package_stays_the_main_module_and_may_close_its_output(tmp_path, monkeypatch):
    (package := tmp_path / "runnable").mkdir()
    text = """
        import sys

        class Own:
            pass

        sys.stdout.close()
    """
    script = script_in(package, text, "__main__.py")
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "output").open("w") as output, contextlib.redirect_stdout(output):
        assert main(["run", "-m", "runnable"]) == 0
    del sys.modules["runnable"]
    module = sys.modules["__main__"]
    assert (module.__file__, module.__package__, sys.argv) == (script, "runnable", [script])
    assert pickle.loads(pickle.dumps(module.Own)) is module.Own


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "give a SCRIPT"),
        (["--optimizer", "sgd", "a.py"], 2, "invalid choice"),
        (["--memory-limit", "much", "a.py"], 2, "--memory-limit"),
        (["no-such-script.py"], 1, "there is no script"),
        (["-m", "no_such_module"], 1, "there is no module"),
        (["-m", "json.no_such_module"], 1, "there is no module"),
        ([sys.executable, "a.py"], 1, "is no Python script"),
        ([pickle.__cached__], 1, "is no Python script"),
    ],
)
def test_wrong_usage_is_named(capsys, arguments, code, words):
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(["run", *arguments]))
    assert ended.value.code == code
    assert words in capsys.readouterr().err


def test_a_child_process_still_runs_its_own_sitecustomize(tmp_path, monkeypatch, capfd):
    script_in(tmp_path, "print('customised')", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    text = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"])
    """
    assert main(["run", script_in(tmp_path, text)]) == 0
    assert capfd.readouterr().out.split() == ["customised", "False"]


def test_a_script_that_torchrun_starts_is_managed(tmp_path, monkeypatch, capfd):
    """`trl sft` starts its script in this way. That imports the Trainer only once it is running."""
    from transformers import Trainer

    text = """
        import sys, torch
        assert "transformers" not in sys.modules
        from transformers import Trainer
        from trainers import trained

        class Own(Trainer):
            pass

        torch.use_deterministic_algorithms(True)
        trainer = trained(Own, sys.argv[1], eval_strategy="no")
        assert trainer.model_wrapped is trainer.model
    """
    worker = script_in(tmp_path, text, "worker.py")
    text = """
        import subprocess, sys
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *sys.argv[1:]], check=True)
    """
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = ["run", "--optimizer", "adamw", *OPTIONS, script_in(tmp_path, text)]
    assert main([*command, *loopback, worker, str(tmp_path)]) == 0
    assert_managed(capfd.readouterr().err, steps=4)
    trained(unmanaged(Trainer, "adamw"), tmp_path / "plain", eval_strategy="no")
    files = (folder / "checkpoint-4/model.safetensors" for folder in (tmp_path, tmp_path / "plain"))
    assert_same_bits(*map(load_file, files))


def test_a_refusal_is_one_line_and_later_trainers_are_plain(tmp_path, monkeypatch, capsys):
    from transformers import Trainer, TrainingArguments

    text = f"""
        import trainers, transformers
        trainers.trainer_of(transformers.Trainer, {str(tmp_path)!r})
    """
    with monkeypatch.context() as patch:
        patch.setattr(TrainingArguments, "n_gpu", 2)
        assert main(["run", script_in(tmp_path, text)]) == 1
    assert capsys.readouterr().err.startswith("twinmem run: a managed Trainer runs on one GPU")
    assert type(trainer_of(Trainer, tmp_path, small_llama())) is Trainer


def test_its_options_override_those_of_a_scripts_own_managed_class(tmp_path, capsys):
    text = f"""
        import torch, trainers, transformers, twinmem

        class Own(twinmem.managed_trainer(transformers.Trainer, model_data_limit="1GiB")):
            def create_optimizer(self):
                self.optimizer = torch.optim.AdamW(self.model.parameters())

        trainer = trainers.trained(Own, {str(tmp_path)!r}, max_steps=2, save_strategy="no")
        trainer.twinmem.close()
        assert type(trainer.optimizer.optimizer) is twinmem.optim.AdamW
    """
    assert main(["run", "--optimizer", "adamw", *OPTIONS, script_in(tmp_path, text)]) == 0
    assert_managed(capsys.readouterr().err, steps=2)


def test_trls_command_line_trains_resumes_exactly_and_reloads(tmp_path, capsys):
    pytest.importorskip("trl")
    from transformers import AutoModelForCausalLM

    model, data = saved_model(tmp_path / "model"), saved_chats(tmp_path / "data").parent

    def run(output, *more):
        own = f"""--model_name_or_path {model} --dataset_name {data} --dtype bfloat16
            --output_dir {tmp_path / output} --max_steps 4 --save_steps 2 --learning_rate 0.01
            --per_device_train_batch_size 2 --use_cpu {not ON_GPU} --report_to none"""
        command = ["run", "--optimizer", "adamw8bit", *OPTIONS, "-m", "trl.scripts.sft"]
        assert main([*command, *own.split(), *more]) == 0
        assert_managed(capsys.readouterr().err, steps=2 if more else 4)
        return snapshot(AutoModelForCausalLM.from_pretrained(tmp_path / output))

    whole = run("whole")
    resumed = run("resumed", "--resume_from_checkpoint", str(tmp_path / "whole/checkpoint-2"))
    assert_same_bits(resumed, whole)
    start = load_file(f"{model}/model.safetensors")
    assert not any(whole[name].equal(weight.bfloat16()) for name, weight in start.items())
