"""The built-in policies, and those that users write in Python or load from a file."""

import gc
import itertools
import math
import os
import random
import runpy
import subprocess
import threading
import weakref
from pathlib import Path

import pytest
import torch

import twinmem
from support import (
    TORCH_DEVICE,
    assert_same_bits,
    free_leftovers,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)
from twinmem import Order, TensorState, policies
from twins import stressed

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "docs" / "examples"
BUILT_IN = ["auto", "const", "cpu", "cuda", "gemini", "lru", "static"]
MIB = 1 << 20
GIB = 1 << 30


class Scripted(twinmem.PlacementPolicy):
    def __init__(self, evict):
        self.answer = evict

    def evict(self, request):
        return self.answer(request)


def in_order(request):
    return [candidate.id for candidate in request.candidates]


class Loop:
    """Tensors of one size under a manager."""

    def __init__(self, device, policy, count=3, size=4096, **limits):
        self.manager = twinmem.StatefulTensorManager(device, policy, **limits)
        self.tensors = [
            twinmem.StatefulTensor(torch.zeros(size // 4), name=f"w{i}", kind="weight")
            for i in range(count)
        ]
        for tensor in self.tensors:
            self.manager.register(tensor)

    def on_device(self):
        return "".join(str(i) for i, tensor in enumerate(self.tensors) if tensor.on_device)

    def use(self, i):
        self.tensors[i].trans_state(TensorState.COMPUTE)
        try:
            self.manager.adjust_layout()
        finally:
            self.tensors[i].trans_state(TensorState.HOLD)
        return self.on_device()

    def iterate(self, order=(0, 1, 2, 0, 1)):
        places = " ".join(self.use(i) for i in order)
        volume = self.manager.cpu_gpu_move_volume
        self.manager.reset()
        return places, volume


def compile_plugin(source, path):
    include = path.parent / "include"
    include.mkdir()
    (include / "twinmem").symlink_to(ROOT)
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-I", include, source, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return compile_plugin(EXAMPLES / "look_ahead.c", tmp_path_factory.mktemp("a b") / "ahead.so")


class WrapAround(policies.Gemini):
    def evict(self, request):
        return request.candidates.by(Order.FURTHEST_NEXT_USE).take(request.needed_bytes)


@pytest.mark.parametrize(
    ("policy", "scale", "rows"),
    [
        ("gemini", 1, [("0 01 12 02 12", 1024), ("01 01 02 02 12", 768)]),
        (
            WrapAround(),
            8,
            [("0 01 12 02 12", 1024), ("01 01 02 02 01", 768), *[("01 01 02 02 01", 512)] * 2],
        ),
    ],
)
def test_geminis_case(device, policy, scale, rows):
    free_leftovers()
    device.set_memory_fraction(1.26 * GIB / scale / device.total_bytes)
    loop = Loop(device, policy, size=128 * MIB // scale)
    other = device.allocated_bytes
    for places, volume in rows:
        assert loop.iterate() == (places, volume * MIB // scale)
        device.set_memory_fraction((0.26 * GIB / scale + other) / 0.9 / device.total_bytes)


@pytest.mark.parametrize(
    ("policy", "places"),
    [
        (policies.Const("8KiB"), "0 01 12 23"),
        ("const:budget=12KiB", "0 01 012 123"),
        (policies.Static(offload_param_frac=0.5), "0 1 12 13"),
        (policies.Static(), "0 01 012 0123"),
        (policies.Gemini(warmup_non_model_ratio=1), "0 1 2 3"),
    ],
)
def test_options_take_effect(device, policy, places):
    assert Loop(device, policy, count=4).iterate(range(4))[0] == places


@pytest.fixture(scope="module")
def plain():
    model = mlp(4).to(TORCH_DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, mlp_loss)
    return snapshot(model, optimizer)


class Erratic(twinmem.PlacementPolicy):
    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def evict(self, request):
        return self.random.sample(request.candidates, len(request.candidates))

    def budget_bytes(self, context):
        return self.random.choice([-1, context.room_bytes / 2, math.inf, twinmem.NEVER])

    def prefetch(self, context):
        ids = range(context.id_count)
        fetch, write_back = (self.random.choices(ids, k=min(3, len(ids))) for _ in "ab")
        return self.random.choice([None, fetch, twinmem.Prefetch(fetch, write_back)])


@pytest.mark.parametrize(
    "policy",
    ["const", "gemini", "lru", "static", "plugin", Erratic(), EXAMPLES / "clean_first.py"],
    ids=lambda policy: getattr(policy, "name", policy),
)
def test_a_checked_policy_trains_bit_for_bit(device, plain, plugin, policy):
    policy = plugin if policy == "plugin" else policy
    assert not any(result.refused for result in twinmem.check_policy(policy))
    model = mlp(4)
    optimizer = torch.optim.AdamW(model.parameters())
    limit = 2 * weight_bytes(model)
    with twinmem.manage(model, optimizer, device, model_data_limit=limit, policy=policy) as rt:
        train(model, optimizer, mlp_loss)
        assert rt.last_iteration.evictions > 0
        assert rt.totals.peak_model_bytes <= limit
    assert_same_bits(snapshot(model, optimizer), plain)


@pytest.mark.parametrize("cpu_share", [0, 0.5])
def test_no_policy_changes_what_deferred_updates_compute(device, cpu_share):
    def run(policy, limit):
        model = mlp(4).bfloat16()
        optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=cpu_share)
        limit *= weight_bytes(model)
        with twinmem.manage(model, optimizer, device, model_data_limit=limit, policy=policy):
            train(model, optimizer, mlp_loss)
        return snapshot(model, optimizer)

    expected = run("cuda", 100)
    for policy in ("const", "gemini", "lru", policies.Static(0.5, 0.5), *map(Erratic, range(4))):
        assert_same_bits(run(policy, 4), expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_is_the_same_by_name_as_a_class_and_through_python(name):
    class Relayed(getattr(policies, name.title())):
        def evict(self, request):
            return super().evict(request)

    forms = (name, getattr(policies, name.title())(), Relayed())
    results = [repr(twinmem.check_policy(form)) for form in forms]
    assert results[0] == results[1] == results[2]
    assert name in twinmem.policy_names()


def test_the_python_example_runs(capsys):
    runpy.run_path(str(EXAMPLES / "clean_first.py"), run_name="__main__")
    assert "training where half fits: " in capsys.readouterr().out


def test_a_request_describes_the_tensors_and_stays_readable(device):
    seen = []
    policy = Scripted(lambda request: seen.append(request) or in_order(request))
    loop = Loop(device, policy, count=4, model_data_limit=3 * 4096)
    for _ in range(2):
        loop.iterate([2, 1, 0, 3])
    del loop
    first, *_, last = seen
    assert (first.warmup, first.compute_index, first.needed_bytes) == (True, 3, 4096)
    assert (first.demand, first.held_bytes, first.trace) == ([3], 3 * 4096, None)
    assert first.limits.model_data_bytes == first.room_bytes == 3 * 4096
    assert [
        (c.id, c.name, c.kind, c.bytes, c.dirty, c.last_use, c.next_use) for c in first.candidates
    ] == [(i, f"w{i}", "weight", 4096, True, 2 - i, twinmem.NEVER) for i in range(3)]
    assert first.candidates.by(Order.LEAST_RECENTLY_USED).take(4097) == [2, 1]
    assert first.candidates[-1] == first.tensor(2) == next(reversed(first.candidates))
    assert first.tensor(3).pinned
    assert (last.warmup, last.on_trace, last.compute_index) == (False, True, 2)
    assert {c.id: c.next_use for c in last.candidates} == {1: 5, 2: 4, 3: 3}
    assert [use.id for use in last.trace.uses] == [2, 1, 0, 3]


def test_a_generator_is_read_only_as_far_as_needed(device):
    def lazily(request):
        yield request.candidates[0].id
        raise AssertionError

    assert Loop(device, Scripted(lazily), model_data_limit=8192).iterate()[0] == "0 01 12 02 12"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _: [0, 1, 7], "unknown id 7"),
        (lambda _: [2**70], "unknown id"),
        (lambda _: ["w0"], "'w0', which is an unknown id"),
        (lambda _: [0.0, 1.0], "unknown id"),
        (lambda _: [0, 2], r"w2 \(id 2\), which is pinned"),
        (lambda _: [0, 0], "twice"),
        (lambda _: itertools.repeat(0), "twice"),
        (lambda _: [1], "freed 4096 of the 8192 bytes needed"),
        (lambda _: None, "must return ids, not None"),
        (lambda request: request.tensor(9), "no tensor has the id 9"),
        (lambda _: 1 / 0, 'policy "Scripted" failed: ZeroDivisionError'),
    ],
)
def test_a_wrong_answer_moves_nothing(device, answer, message):
    policy = Scripted(answer)
    loop = Loop(device, policy, model_data_limit=8192)
    loop.tensors[2].payload_reset(torch.ones(2048))
    loop.use(0)
    loop.use(1)
    with pytest.raises(twinmem.PolicyError, match=message):
        loop.use(2)
    assert (loop.on_device(), loop.manager.cpu_gpu_move_volume) == ("01", 8192)
    policy.answer = in_order
    assert loop.use(2) == "2"


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("budget_bytes", None, "number of bytes, not None"),
        ("budget_bytes", "1GiB", "number of bytes"),
        ("budget_bytes", math.nan, "number of bytes"),
        ("prefetch", [3], "unknown id 3"),
        ("prefetch", twinmem.Prefetch(write_back=[-1]), "unknown id -1"),
    ],
)
def test_a_wrong_optional_answer_moves_nothing(device, method, answer, message):
    policy = Scripted(in_order)
    setattr(policy, method, lambda _: answer)
    loop = Loop(device, policy)
    with pytest.raises(twinmem.PolicyError, match=f"{method}.*{message}"):
        loop.use(0)
    assert loop.on_device() == ""
    setattr(policy, method, getattr(super(Scripted, policy), method))
    assert loop.use(0) == "0"


def test_a_call_back_into_the_manager_is_refused(device):
    policy = Scripted(lambda _: loop.use(0))
    loop = Loop(device, policy, model_data_limit=8192)
    with pytest.raises(twinmem.PolicyError, match="called back into its manager"):
        loop.iterate()
    assert loop.on_device() == "01"
    policy.answer = in_order
    assert loop.use(2) == "12"


@pytest.mark.parametrize(
    "call",
    [
        lambda rt, model: model[0][0].weight.sum(),
        lambda rt, model: mlp_loss(model),
        lambda rt, model: rt.use(model).__enter__(),
        lambda rt, model: rt.end_iteration(),
        lambda rt, model: rt.suspend(),
        lambda rt, model: rt.close(),
    ],
    ids=["op", "forward", "use", "end_iteration", "suspend", "close"],
)
def test_a_call_back_into_the_runtime_is_refused_and_training_goes_on(device, plain, call):
    model = mlp(4)
    optimizer = torch.optim.AdamW(model.parameters())
    policy = Scripted(lambda _: call(rt, model))
    policy.budget_bytes = lambda _: 0
    with twinmem.manage(model, optimizer, device, policy=policy) as rt:
        with pytest.raises(twinmem.PolicyError, match="called back into its manager"):
            mlp_loss(model)
        assert rt.totals.evictions == 0
        policy.answer = in_order
        train(model, optimizer, mlp_loss)
    assert_same_bits(snapshot(model, optimizer), plain)


@pytest.mark.parametrize("error", [KeyError("lost"), KeyboardInterrupt()])
def test_an_exception_in_backward_keeps_its_cause_and_training_goes_on(device, plain, error):
    def fail(_):
        raise error

    model, policy = mlp(4), Scripted(in_order)
    optimizer = torch.optim.AdamW(model.parameters())
    limit = 2 * weight_bytes(model)
    policy.budget_bytes = lambda _: 0
    with twinmem.manage(model, optimizer, device, model_data_limit=limit, policy=policy):
        loss = mlp_loss(model)
        policy.answer = fail
        with pytest.raises((twinmem.PolicyError, KeyboardInterrupt)) as raised:
            loss.backward()
        assert error is (raised.value.__cause__ if isinstance(error, KeyError) else raised.value)
        policy.answer = in_order
        train(model, optimizer, mlp_loss)
    assert_same_bits(snapshot(model, optimizer), plain)


def test_the_conformance_suite_names_the_scenario_and_the_cause():
    with pytest.raises(twinmem.PolicyError, match="training where half fits") as raised:
        twinmem.check_policy(Scripted(lambda request: request.trace.uses))
    assert isinstance(raised.value.__cause__, AttributeError)


def test_a_policy_on_a_backward_thread_does_not_deadlock(device):
    """The policy needs the GIL under the manager's lock, while the GIL's holder wants the lock."""
    inside, asking = threading.Event(), threading.Event()

    def evict(request):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            asking.wait()
        return in_order(request)

    model = mlp(4)
    limit = weight_bytes(model) // 2
    with twinmem.manage(model, None, device, model_data_limit=limit, policy=Scripted(evict)) as rt:
        thread = threading.Thread(target=mlp_loss(model).backward, daemon=True)
        before = rt.cpu_gpu_move_volume
        thread.start()
        assert inside.wait(60)
        asking.set()
        while thread.is_alive():
            assert rt.cpu_gpu_move_volume >= before
        assert all(weight.grad is not None for weight in model.parameters())


def test_a_policy_lives_as_long_as_its_manager(device):
    policy = Scripted(in_order)
    alive = weakref.ref(policy)
    loop = Loop(device, policy, model_data_limit=8192)
    del policy
    gc.collect()
    assert loop.iterate()[0] == "0 01 12 02 12"
    del loop
    assert alive() is None


def test_a_policy_that_refers_to_its_manager_is_collected(device):
    first, second = Scripted(in_order), Scripted(in_order)
    first.loop = Loop(device, first, model_data_limit=8192)
    second.model = mlp(2)
    second.runtime = twinmem.manage(second.model, device=device, policy=second)
    gc.collect()
    assert first.loop.iterate()[0] == "0 01 12 02 12"
    mlp_loss(second.model).backward()
    alive, before = [weakref.ref(first), weakref.ref(second)], device.allocated_bytes
    del first, second
    gc.collect()
    assert [each() for each in alive] == [None, None]
    assert device.allocated_bytes < before - 8192


def test_a_registered_name_stands_for_a_policy(device):
    twinmem.register_policy("test-last", policies.Cpu, replace=True)
    with pytest.raises(twinmem.InvalidArgumentError, match="already registered"):
        twinmem.register_policy("test-last", policies.Cpu)
    twinmem.register_policy("test-last", lambda: Scripted(lambda r: r.candidates[::-1]), True)
    assert Loop(device, "test-last", model_data_limit=8192).iterate()[0] == "0 01 02 02 01"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: twinmem.check_policy(Scripted), "instance of PlacementPolicy"),
        (lambda: twinmem.check_policy(None), "instance of PlacementPolicy"),
        (lambda: twinmem.check_policy("Gemini\udc80"), "no policy named"),
        (lambda: twinmem.register_policy("test-object", policies.Lru()), "its class or a function"),
        (lambda: policies.Const("lots"), "budget"),
        (lambda: policies.Gemini(steady_cap_ratio=90), "steady_cap_ratio"),
        (lambda: policies.Static(-1), "offload_param_frac"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(twinmem.InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize("asks", [False, True])
def test_a_plugin_sees_activations_only_if_it_asks(device, plugin, tmp_path, asks):
    if asks:
        source = tmp_path / "asks.c"
        source.write_text(
            (EXAMPLES / "look_ahead.c").read_text()
            + "bool twinmem_plugin_places_activations(void) { return true; }"
        )
        plugin = compile_plugin(source, tmp_path / "asks.so")
    model = mlp(4)
    with stressed(twinmem.manage(model, device=device, policy=plugin)) as rt:
        mlp_loss(model).backward()
        assert (rt.totals.peak_activation_bytes > 0) == asks


def test_a_plugin_is_found_by_any_form_of_its_path(plugin, monkeypatch):
    monkeypatch.chdir(plugin.parent)
    forms = [plugin, "ahead.so", "./ahead.so:2", policies.Plugin(plugin, "2"), "ahead.so:0"]
    *same, other = (repr(twinmem.check_policy(form)) for form in forms)
    assert len(set(same)) == 1
    assert other != same[0]
    assert forms[3].name == "look_ahead"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("int other;", "does not export twinmem_plugin"),
        ("void* twinmem_plugin(void) { return 0; }", "returned NULL"),
        ("int version = 2; void* twinmem_plugin(void) { return &version; }", "is of version 2"),
    ],
)
def test_a_library_that_is_no_plugin_of_this_version_is_refused(tmp_path, code, message):
    (tmp_path / "odd.c").write_text(code)
    with pytest.raises(twinmem.PolicyError, match=message):
        policies.Plugin(compile_plugin(tmp_path / "odd.c", tmp_path / "odd.so"))


def test_a_python_file_stands_for_its_policy(tmp_path):
    path = tmp_path / "mine.py"
    with pytest.raises(twinmem.PolicyError, match="no such file"):
        twinmem.check_policy(path)
    for code, message in [("def", "SyntaxError"), ("import twinmem", "defines no subclass")]:
        path.write_text(code)
        with pytest.raises(twinmem.PolicyError, match=message):
            twinmem.check_policy(path)
    lines = ["from twinmem.policies import Cpu, Lru", "class A(Cpu): pass", "class B(Lru): pass"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with pytest.raises(twinmem.PolicyError, match=r"defines A, B\. Name one"):
        twinmem.check_policy(path)
    assert repr(twinmem.check_policy(f"{path}:B")) == repr(twinmem.check_policy("lru"))
