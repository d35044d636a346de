"""A run that passes from Python to C++ and back has the bits of one that never stopped."""

import subprocess

import pytest
import torch
from torch import nn

import twinmem
from support import DEVICE


class Run:
    def __init__(self, device, seed):
        torch.manual_seed(seed)
        self.model = nn.Linear(8, 8).bfloat16()
        groups = [
            {"params": [self.model.weight], "betas": (0.8, 0.9)},
            {"params": [self.model.bias], "weight_decay": 0.0},
        ]
        self.optimizer = twinmem.optim.AdamW(
            groups, lr=0.1, max_grad_norm=0.5, loss_scale="dynamic", loss_scale_growth_interval=3
        )
        self.rt = twinmem.manage(self.model, self.optimizer, device)

    def lap(self):
        """What tests/cpp/programs/resume.cpp does between its load and its save."""
        for _ in range(2):
            inputs = torch.randn(4, 8).to(self.rt.device, torch.bfloat16)
            noise = torch.randn(4, 8, device=self.rt.device)
            self.optimizer.scale_loss((self.model(inputs) - noise).square().mean()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        for group in self.optimizer.param_groups:
            group["lr"] /= 2

    def end(self):
        self.rt.close()
        saved = self.optimizer.state_dict()
        state = [
            {key: value.tolist() for key, value in own.items()} for own in saved["state"].values()
        ]
        weights = [weight.tolist() for weight in self.model.parameters()]
        return weights, state, saved["param_groups"], saved["twinmem"]


@pytest.fixture
def resume_in_cpp(build_dir):
    program = build_dir / "tests" / "resume"
    if not program.exists():
        pytest.skip("needs the programs that `make test` builds")
    return lambda folder: subprocess.run([program, folder, DEVICE], capture_output=True, text=True)


def test_python_and_cpp_resume_each_others_checkpoints(device, resume_in_cpp, tmp_path):
    whole = Run(device, seed=0)
    whole.lap()
    whole.rt.save(tmp_path, {"epoch": 1})
    whole.lap()
    whole.lap()
    expected = whole.end()

    done = resume_in_cpp(tmp_path)
    assert done.returncode == 0, done.stderr
    resumed = Run(device, seed=1)
    assert resumed.rt.load(tmp_path) is None
    resumed.lap()
    assert resumed.end() == expected
    assert resumed.optimizer.loss_scale == 4 * 65536


def test_cpp_refuses_the_checkpoint_of_another_optimizer(device, resume_in_cpp, tmp_path):
    model = nn.Linear(8, 8).bfloat16()
    with twinmem.manage(model, torch.optim.RMSprop(model.parameters()), device) as rt:
        rt.save(tmp_path)
    assert "of a torch RMSprop, not a twinmem AdamW" in resume_in_cpp(tmp_path).stderr
