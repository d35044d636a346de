"""Reports: the diagnosis, the page, the Perfetto timeline, flat statistics and profiler ranges."""

import json
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch

import twinmem
from support import mlp, mlp_loss, train, weight_bytes
from twinmem._cli import main

GB = 10**9
HOSTILE = '</title></svg><script>alert(1)</script> & "größe" <img src=x>'


def layers(seconds, rate=50e9, state=None, non_model_bytes=0, name="layer"):
    """Sixteen weights of 1 GB. Their state is used "before" each in forward, or "after" all."""
    builder = twinmem.TraceBuilder(rate)
    weights = [builder.add_tensor(name, GB, "weight") for _ in range(16)]
    gradient = builder.add_tensor("gradient", GB, "gradient")
    moments = [
        builder.add_tensor("moment", 4 * GB, "optimizer_state") for _ in range(16 * bool(state))
    ]
    for index, weight in enumerate(weights):
        if state == "before":
            builder.add_period(write=[moments[index]])
        builder.add_period(read=[weight], seconds=seconds, non_model_bytes=non_model_bytes)
    for weight in reversed(weights):
        builder.add_period(read=[weight], seconds=2 * seconds, non_model_bytes=non_model_bytes)
    builder.add_period(create=[gradient])
    for moment in moments if state == "after" else []:
        builder.add_period(write=[moment])
    builder.free(gradient)
    return builder.build()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("trace", "policy", "limit", "bottleneck", "advice"),
    [
        (layers(0.1), "auto", 2.5, "compute", "Nothing in the placement"),
        (layers(0.1), "auto", 16, "compute", "with a memory_limit of 3.73 GiB"),
        (layers(0.03), "lru", 4, "the link to the device", 'Use the policy "auto"'),
        (layers(0.01, state="after"), "auto", 26, "the link to the", "twinmem.optim.AdamW"),
        (
            layers(0.001, non_model_bytes=6 * GB),
            "auto",
            10,
            "the link to the device",
            "checkpointing",
        ),
        (layers(0.001, rate=3e9), "auto", 4, "the link to the device", "only 3.0 GB/s"),
        (layers(0.001), "auto", 12, "the link to the device", "Raise memory_limit to 13.97 GiB"),
        (layers(0.001), "auto", 3, "the link to the device", "more tokens in a batch"),
        (layers(0.001, state="before"), "auto", 10, "the link to the", "Accumulate gradients"),
    ],
)
def test_the_bottleneck_and_the_advice(trace, policy, limit, bottleneck, advice):
    report = twinmem.report(trace, policy, memory_limit=limit * GB)
    assert report.bottleneck.startswith(bottleneck)
    assert advice in report.advice
    assert str(report).splitlines()[:2] == [f"Bottleneck: {report.bottleneck}.", report.advice]


def test_a_slow_way_back_is_named(tmp_path):
    layers(0.001, state="before").save(tmp_path / "trace.json")
    fields = json.loads((tmp_path / "trace.json").read_text()) | {"d2h_bytes_per_second": 5e9}
    (tmp_path / "trace.json").write_text(json.dumps(fields))
    assert (
        twinmem.report(tmp_path / "trace.json", memory_limit=30 * GB).bottleneck
        == "the link to the host"
    )


def test_names_stay_text_in_a_page_that_needs_nothing_else(tmp_path):
    policy = type(
        "<b>Mine",
        (twinmem.PlacementPolicy,),
        {"evict": lambda _, request: [each.id for each in request.candidates]},
    )
    twinmem.report(layers(0.01, name=HOSTILE), policy(), memory_limit=4 * GB).save_html(
        tmp_path / "page.html"
    )
    page = Page(tmp_path / "page.html")
    assert page.texts.count(f"{HOSTILE} (953.67 MiB)") == 16
    assert page.texts.count("<b>Mine") == 2
    assert (page.tags["svg"], page.tags["b"]) == (4, 1)
    assert not page.tags.keys() & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert "memory_limit 3.73 GiB" in page.texts


def test_the_perfetto_timeline_adds_up_to_the_replay(tmp_path):
    trace = layers(0.01, state="before", name=HOSTILE)
    twinmem.report(trace, memory_limit=12 * GB).save_perfetto(tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    tracks = {
        name: [each for each in events if each["ph"] == "X" and each["tid"] == tid]
        for name, tid in names.items()
    }
    result = twinmem.replay(trace, memory_limit=12 * GB)
    assert sum(each["args"]["bytes"] for each in tracks["to device"]) == result.h2d_bytes
    assert sum(each["args"]["bytes"] for each in tracks["to host"]) == result.d2h_bytes
    assert sum(each["dur"] for each in tracks["stalls"]) == pytest.approx(
        result.stall_seconds * 1e6
    )
    assert sum(each["dur"] for each in tracks["compute"]) == pytest.approx(16 * 0.03e6)
    assert HOSTILE in {each["name"] for each in tracks["compute"]}
    for spans in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(spans))


def test_a_trace_with_no_times_moves_or_limits_still_gives_a_page(tmp_path):
    fields = {
        "format": "twinmem-trace",
        "version": 1,
        "tensors": [{"bytes": 0}],
        "uses": [[0, "read", 1]],
        "periods": [[1, 0, None]],
    }
    (tmp_path / "trace.json").write_text(json.dumps(fields))
    report = twinmem.report(tmp_path / "trace.json")
    report.save_html(tmp_path / "page.html")
    assert "no compute times" in str(report)
    assert "Bottleneck: compute" in Page(tmp_path / "page.html").texts


def test_the_command(tmp_path, capsys):
    trace, page, timeline = (str(tmp_path / name) for name in ("trace.json", "a.html", "b.json"))
    layers(0.01).save(trace)
    limit = ["--model-data-limit", "4GB"]
    assert main(["report", trace, *limit, "--html", page, "--perfetto", timeline, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures == twinmem.report(trace, model_data_limit=4 * GB).to_dict()
    assert figures["policies"].keys() == {"auto", "gemini", "lru", "static", "cpu"}
    assert sum(figures["homes"]["weight"].values()) == 16 * GB
    assert Page(tmp_path / "a.html").tags["svg"] == 4
    assert json.loads((tmp_path / "b.json").read_text())["traceEvents"]
    for options, words in [
        (["--html", trace], "different files"),
        (["--html", str(tmp_path / "no" / "a.html")], "cannot write"),
        (["--memory-limit", "1MB"], "Raise it to at least"),
    ]:
        assert main(["report", trace, *options]) == 1
        assert words in capsys.readouterr().err
    assert twinmem.Trace.load(trace) == layers(0.01)


@pytest.fixture
def job(device):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    limit = weight_bytes(model) * 3 // 2
    with twinmem.manage(model, optimizer, device, model_data_limit=limit, policy="lru") as runtime:
        yield runtime, model, optimizer


def test_a_runtime_reports_on_its_own_policy_and_iterations(job, tmp_path):
    runtime, model, optimizer = job
    with pytest.raises(twinmem.StateError, match="no iteration has ended"):
        runtime.report()
    train(model, optimizer, mlp_loss, steps=5)
    report = runtime.report()
    figures = report.to_dict()
    assert figures["policy"] == "lru"
    assert figures["measured"] == runtime.last_iteration.to_dict()
    assert figures["move_volume"] == runtime.last_iteration.move_volume
    assert "as measured" in str(report)
    report.save_html(tmp_path / "page.html")
    assert Page(tmp_path / "page.html").tags["rect"] == 2 * 5
    runtime.close()
    assert runtime.report().to_dict()["move_volume"] == figures["move_volume"]


def test_a_loop_that_never_repeats_is_named(job):
    runtime, model, optimizer = job
    for skipped in (1, 2, 1, 2, 1, 2):
        mlp_loss(model[skipped:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert runtime.report().bottleneck == "an order of uses that changes"


def test_the_page_draws_passes_host_memory_and_the_cpu_share(device, tmp_path):
    model = mlp()
    optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=0.5)
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model)) as runtime:
        for passes in [3, 1, 2] * 4:
            with torch.no_grad():
                for _ in range(passes):
                    mlp_loss(model)
            train(model, optimizer, mlp_loss, steps=1)
        report = runtime.report()
    assert "which differ in their passes" in str(report)
    report.save_html(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.tags["polyline"] == 2
    assert {"Passes", "Inference", "Forward and backward", "Step"} <= set(page.texts)
    assert "The share of the updates that ran on the CPU" in page.texts


def test_inference_is_not_told_to_checkpoint(tmp_path):
    path = tmp_path / "trace.json"
    layers(0.001, non_model_bytes=6 * GB).save(path)
    assert "checkpointing" in twinmem.report(path, memory_limit=10 * GB).advice
    path.write_text(json.dumps(json.loads(path.read_text()) | {"passes": [["inference", "", 0]]}))
    assert "Shorter inputs" in twinmem.report(path, memory_limit=10 * GB).advice


def test_statistics_flatten_to_numbers(job):
    runtime, model, optimizer = job
    train(model, optimizer, mlp_loss, steps=3)
    stats = runtime.last_iteration
    flat = stats.to_dict("twinmem/")
    assert all(type(value) in (int, float) for value in flat.values())
    for name in (name for name in dir(stats) if not name.startswith("_") and name != "to_dict"):
        value = getattr(stats, name)
        parts = (
            {f"{name}/{key}": each for key, each in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
        assert {key: flat.pop(f"twinmem/{key}") for key in parts} == parts
    assert not flat


def test_the_profiler_shows_twinmems_work(device):
    model = mlp()
    optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=0)
    with twinmem.manage(model, optimizer, device, model_data_limit=2 * weight_bytes(model)):
        train(model, optimizer, mlp_loss, steps=2)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
        ) as profiler:
            train(model, optimizer, mlp_loss, steps=1)
    names = Counter(event.name for event in profiler.events())
    assert names["twinmem::update"] == len(list(model.parameters()))
    assert min(names[f"twinmem::{name}"] for name in ("adjust", "fetch", "write_back")) > 0
