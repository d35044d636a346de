"""Threads, signal handlers, forks and the exit, beside training."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
import threading

import pytest
import torch

import twinmem
from support import DEVICE, TORCH_DEVICE, WIDTH, assert_same_bits, mlp, snapshot, weight_bytes
from twins import adamw, assert_like_plain, deferred_adamw, steps

each_optimizer = pytest.mark.parametrize("make", [adamw, deferred_adamw])


@contextlib.contextmanager
def repeating(job):
    """Calls `job` on another thread again and again, at least once."""
    stop, errors = threading.Event(), []

    def work():
        try:
            job()
            while not stop.wait(0.0005):
                job()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors


def reads_state(_model, optimizer, rt):
    for state in list(optimizer.state.values()):
        _ = state["step"].item(), state["exp_avg"].norm().item()
    _ = optimizer.state_dict(), rt.history[-1].stall_seconds, rt.totals.move_volume


def runs_forward(model, _optimizer, _rt):
    model(torch.ones(2, WIDTH, device=TORCH_DEVICE))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("make", "job"),
    [(deferred_adamw, reads_state), (deferred_adamw, runs_forward), (adamw, runs_forward)],
)
def test_a_second_thread_changes_no_result(device, make, job, set_to_none):
    def run(model, optimizer, rt):
        steps(model, optimizer, 1)
        managed = isinstance(rt, twinmem.Runtime)
        with repeating(lambda: job(model, optimizer, rt) if managed else None):
            for _ in range(25):
                optimizer.zero_grad(set_to_none)
                model(torch.ones(4, WIDTH, device=TORCH_DEVICE)).square().mean().backward()
                optimizer.step()

    assert_like_plain(device, run, weight_bytes(mlp()), optimizer=make)


class Job:
    """Trains with one optimizer or two, and knows the state after each step."""

    def __init__(self, device, make, count):
        self.model = mlp(2)
        self.optimizers = [make(part) for part in (self.model[i::count] for i in range(count))]
        self.rt = twinmem.manage(self.model, device=device, model_data_limit=80_000)
        for optimizer in self.optimizers:
            self.rt.manage_optimizer(optimizer)

    def step(self):
        self.model.zero_grad()
        self.model(torch.ones(4, WIDTH, device=TORCH_DEVICE)).square().mean().backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def state(self):
        states = [snapshot(self.model, optimizer) for optimizer in self.optimizers]
        return {k: v for state in states for k, v in state.items() if not k.endswith(".grad")}


def assert_whole_steps(folders, device, make, count):
    assert folders
    reader, reference, taken = Job(device, make, count), Job(device, make, count), 0
    for folder in folders:
        reader.rt.load(folder)
        state = reader.state()
        while taken < state["0.0.weight.step"]:
            reference.step()
            taken += 1
        assert_same_bits(state, reference.state())
    reader.rt.close()
    reference.rt.close()


@each_optimizer
@pytest.mark.parametrize("count", [1, 2])
def test_a_save_on_another_thread_holds_a_whole_step(device, make, count, tmp_path):
    job, folders = Job(device, make, count), []
    job.step()

    def save():
        job.rt.save(folder := tmp_path / str(len(folders)))
        folders.append(folder)

    with job.rt, repeating(save):
        for _ in range(12):
            job.step()
    assert_whole_steps(folders, device, make, count)


@each_optimizer
@pytest.mark.parametrize("count", [1, 2])
def test_a_save_in_a_signal_handler_is_whole_or_refused(device, make, count, tmp_path):
    """The signal comes at every 29th line of twinmem and of
    PyTorch's optimizers, so the test does not depend on time."""
    job, folders, refusals, lines = Job(device, make, count), [], [], iter(range(10**9))
    job.step()

    def handler(*_):
        try:
            job.rt.save(folder := tmp_path / str(len(folders)))
            folders.append(folder)
        except twinmem.StateError as refusal:
            refusals.append(str(refusal))

    def trace(frame, event, _argument):
        if not frame.f_globals["__name__"].startswith(("twinmem._optim", "torch.optim.adam")):
            return None
        if event == "line" and next(lines) % 29 == 0:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    former = signal.signal(signal.SIGUSR1, handler)
    with job.rt:
        sys.settrace(trace)
        try:
            job.step()
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGUSR1, former)
    assert refusals
    assert all("nothing was changed" in each for each in refusals)
    assert_whole_steps(folders, device, make, count)


class Unknown(torch.optim.SGD):
    def step(self):
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad)


@pytest.mark.parametrize("make", [adamw, deferred_adamw, lambda model: Unknown(model.parameters())])
def test_a_hook_after_the_step_may_save(device, make, tmp_path):
    job = Job(device, make, 1)
    job.optimizers[0].register_step_post_hook(lambda *_: job.rt.save(tmp_path))
    with job.rt:
        job.step()
        expected = job.state()
        job.rt.load(tmp_path)
        assert_same_bits(job.state(), expected)


def test_a_process_forked_during_a_save_keeps_no_lock(device, tmp_path):
    context = multiprocessing.get_context("fork")
    end = context.Event()
    child = context.Process(target=end.wait)

    class Forks(torch.nn.Linear):
        def get_extra_state(self):
            if child.pid is None:
                child.start()

    with twinmem.manage(Forks(2, 2), device=device) as rt:
        rt.save(tmp_path)
        try:
            assert subprocess.run(["flock", "--nonblock", tmp_path, "true"]).returncode == 0
            assert child.is_alive()
        finally:
            end.set()
            child.join()


EXITS = f"""
import threading, time, torch, twinmem
model = torch.nn.Linear(8, 8)
optimizer = twinmem.optim.AdamW(model.parameters())
rt = twinmem.manage(model, optimizer, "{DEVICE}")
model(torch.ones(8, device=rt.device)).sum().backward()
optimizer.step()
def poll():
    while True:
        rt.last_iteration.stall_seconds, rt.totals.evictions, optimizer.loss_scale
for _ in range(4):
    threading.Thread(target=poll, daemon=True).start()
time.sleep(0.05)
"""


def test_daemon_threads_do_not_abort_the_exit():
    done = subprocess.run(
        [sys.executable, "-c", EXITS], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
