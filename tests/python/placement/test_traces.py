"""Traces of live runs: saving, replay beside the run itself, and standing in for the warm-up."""

import json
from pathlib import Path

import pytest
import torch

import twinmem
from support import (
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)

SAMPLE = Path(__file__).parents[2] / "data" / "trace-v1.json"
MOVES = ("h2d_bytes", "d2h_bytes", "move_volume", "h2d_bytes_by_kind", "d2h_bytes_by_kind")
MOVING_POLICIES = ["auto", "gemini", "lru", "const", "static:offload_optim_frac=0.5", "cpu"]


def managed(device, model, share=1.5, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    if share is not None:
        options["model_data_limit"] = int(share * weight_bytes(model))
    return twinmem.manage(model, optimizer, device=device, **options), optimizer


def moves(stats):
    return {name: getattr(stats, name) for name in (*MOVES, "evictions")}


def train_and_replay(runtime, optimizer, model, loss, policy, path, steps=3):
    train(model, optimizer, loss, steps=4)
    # Saving waits for the times, so the iterations that follow are planned from the saved trace.
    runtime.save_trace(path)
    train(model, optimizer, loss, steps=steps)
    predicted = twinmem.replay(path, policy)
    assert predicted.steady
    assert runtime.last_iteration.steady
    assert predicted.move_volume >= twinmem.lower_bound_bytes(path)
    return predicted


@pytest.mark.parametrize("policy", [*MOVING_POLICIES, "cuda"])
@pytest.mark.parametrize(("make", "loss"), [(mlp, mlp_loss), (llama, llama_loss)])
def test_replay_moves_what_the_live_run_moves(device, tmp_path, make, loss, policy):
    model = make()
    runtime, optimizer = managed(device, model, None if policy == "cuda" else 1.5, policy=policy)
    with runtime:
        path = tmp_path / "trace.json"
        predicted = train_and_replay(runtime, optimizer, model, loss, policy, path)
    assert moves(predicted) == moves(runtime.last_iteration)
    assert (predicted.move_volume > 0) == (policy != "cuda")


@pytest.mark.emulated
@pytest.mark.parametrize("policy", MOVING_POLICIES)
def test_replay_moves_the_same_under_a_memory_limit(device, tmp_path, policy):
    model = mlp()
    limit = 3 * weight_bytes(model)
    runtime, optimizer = managed(device, model, None, policy=policy, memory_limit=limit)
    with runtime:
        path = tmp_path / "trace.json"
        predicted = train_and_replay(runtime, optimizer, model, mlp_loss, policy, path, steps=14)
    # Under some policies the layout returns only after several iterations. Replay gives their mean.
    volumes = [stats.move_volume for stats in runtime.history[-12:]]
    assert 0 < min(volumes) <= predicted.move_volume <= max(volumes)
    assert predicted.peak_device_bytes <= limit


def test_a_saved_trace_holds_what_the_run_measured(device, tmp_path):
    model = mlp()
    runtime, optimizer = managed(device, model)
    with runtime:
        assert runtime.trace is None
        with pytest.raises(twinmem.StateError, match="no iteration has ended"):
            runtime.save_trace(tmp_path / "early.json")
        train(model, optimizer, mlp_loss)
        runtime.save_trace(tmp_path / "trace.json")
        assert twinmem.Trace.load(tmp_path / "trace.json") == runtime.trace
        with pytest.raises(twinmem.Error, match=r"cannot write .*missing"):
            runtime.save_trace(tmp_path / "missing" / "trace.json")
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]

    saved = json.loads((tmp_path / "trace.json").read_text())
    assert (saved["format"], saved["version"]) == ("twinmem-trace", 2)
    assert saved["limits"]["model_data_limit_bytes"] == int(1.5 * weight_bytes(model))
    assert min(saved["h2d_bytes_per_second"], saved["d2h_bytes_per_second"]) > 0
    names = [tensor["name"] for tensor in saved["tensors"]]
    for name, kind, accesses in [
        ("0.0.weight", "weight", {"read", "write"}),
        ("0.0.weight.grad", "gradient", {"create", "read", "write"}),
    ]:
        index = names.index(name)
        assert saved["tensors"][index] == {"name": name, "kind": kind, "bytes": 64 * 64 * 4}
        assert {access for tensor, access, _ in saved["uses"] if tensor == index} == accesses
    counts, non_model_bytes, seconds = zip(*saved["periods"], strict=True)
    assert sum(counts) == len(saved["uses"])
    assert max(non_model_bytes) > 0
    assert min(seconds) >= 0
    assert sum(seconds) > 0


@pytest.fixture
def earlier_run(device, tmp_path):
    model = mlp()
    runtime, optimizer = managed(device, model)
    with runtime:
        train(model, optimizer, mlp_loss)
        runtime.save_trace(tmp_path / "trace.json")
        assert [stats.steady for stats in runtime.history] == [False, False, True, True]
        assert any(tensor.members for tensor in runtime.trace.tensors)
        return tmp_path / "trace.json", snapshot(model, optimizer)


@pytest.mark.parametrize("share", [1.5, 0.5, None])
def test_a_saved_trace_stands_in_for_the_warm_up(device, earlier_run, share):
    path, expected = earlier_run
    model = mlp()
    runtime, optimizer = managed(device, model, share)
    with runtime:
        runtime.load_trace(path)
        assert not runtime.warmup
        train(model, optimizer, mlp_loss)
        assert_same_bits(snapshot(model, optimizer), expected)
        # The first iteration creates the optimizer's state, so it is like no other.
        # Under another limit, the optimizer steps in other batches than the traced ones.
        assert [stats.steady for stats in runtime.history] == [False, share == 1.5, True, True]
        with pytest.raises(twinmem.StateError, match="before the first iteration"):
            runtime.load_trace(path)


def test_a_trace_of_another_model_is_refused_and_nothing_changes(device, earlier_run):
    path, _ = earlier_run
    for model, cause in [(mlp(width=32), "0.0.weight has 16384 bytes"), (llama(), "none of the")]:
        with managed(device, model)[0] as runtime:
            with pytest.raises(twinmem.InvalidArgumentError, match=f"trace.json is of.*{cause}"):
                runtime.load_trace(path)
            assert runtime.warmup


def test_a_loaded_trace_is_only_a_hint(device, earlier_run):
    def run(path):
        model = mlp(layers=11)
        runtime, optimizer = managed(device, model)
        with runtime:
            if path:
                runtime.load_trace(path)
            train(model, optimizer, mlp_loss)
            assert runtime.last_iteration.steady
            return snapshot(model, optimizer)

    assert_same_bits(run(earlier_run[0]), run(None))


def test_a_loaded_trace_matches_tensors_by_name_in_any_order(device, tmp_path):
    def run(names, load):
        manager = twinmem.StatefulTensorManager(device, model_data_limit=2048)
        if load:
            manager.load_trace(tmp_path / "trace.json")
        tensors = {name: twinmem.StatefulTensor(torch.ones(256), name=name) for name in names}
        for tensor in tensors.values():
            manager.register(tensor)
        for name in "abcab":
            tensors[name].trans_state(twinmem.TensorState.COMPUTE)
            manager.adjust_layout()
            tensors[name].trans_state(twinmem.TensorState.HOLD)
        manager.end_iteration()
        manager.save_trace(tmp_path / "trace.json")
        return manager.last_iteration.steady

    assert not run("abc", load=False)
    assert run("cba", load=True)


def test_a_built_trace_replays_with_a_timeline():
    builder = twinmem.TraceBuilder(bytes_per_second=1)
    weight = builder.add_tensor("w", 10, "weight")
    gradient = builder.add_tensor("g", 4, twinmem.TensorKind.GRADIENT)
    builder.add_period(read=[weight], seconds=2, non_model_bytes=7)
    builder.add_period(create=[gradient], seconds=3)
    builder.free(gradient)
    trace = builder.build()
    assert [(use.id, use.access) for use in trace.uses] == [(0, "read"), (1, "create")]

    result = twinmem.replay(trace, "cpu", timeline=True)
    assert (result.move_volume, result.peak_device_bytes) == (10, 17)
    assert result.step_seconds == pytest.approx(15, abs=1e-3)
    assert result.timeline.fetches == result.timeline.stalls
    assert result.timeline.fetches[0] == pytest.approx((weight, 0, 10), abs=1e-3)
    assert result.timeline.periods[1] == pytest.approx((12, 15, 4, 0), abs=1e-3)
    assert twinmem.replay(trace, "cpu").timeline is None


def test_a_python_policy_is_replayed_and_its_faults_are_named():
    class Largest(twinmem.PlacementPolicy):
        def evict(self, request):
            assert request.trace.uses[request.compute_index].adjusts
            return [each.id for each in sorted(request.candidates, key=lambda each: -each.bytes)]

    class Idle(twinmem.PlacementPolicy):
        def evict(self, request):
            return []

    assert twinmem.replay(SAMPLE, Largest()).move_volume >= twinmem.lower_bound_bytes(SAMPLE) > 0
    with pytest.raises(twinmem.PolicyError, match="freed 0 of"):
        twinmem.replay(SAMPLE, Idle())
    with pytest.raises(twinmem.InvalidArgumentError, match="no trace until"):
        twinmem.replay(None)
