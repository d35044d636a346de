"""The rules of the benchmarks' results file, and the tables that are written from it.

The figures in this file are made up, and stand in for the measurements of a GPU.
"""

import importlib
import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import twinmem

BENCH = Path(__file__).parents[3] / "bench"
ORIGIN = {
    "host": {"id": "0a1b", "gpu": "Some card", "cpu": "Some CPU", "cores": 16, "ram_gib": 125},
    "rates": {f"{name}_bytes_per_second": 4e10 for name in ("h2d", "d2h", "two_way", "memory")},
    "packages": {"torch": "2.11.0", "deepspeed": "0.20.4"},
    "commit": "1234abc",
    "tiny": False,
}


@pytest.fixture
def bench(monkeypatch):
    """The modules of bench/, as attributes."""
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    names = ("harness", "publish", "render", "replay_table", "results", "runner")
    return types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def timed(seconds, tokens=8192):
    return {
        "step_seconds": seconds,
        "each_seconds": [seconds * share for share in (0.9, 1, 1, 1, 1.1)],
        "tokens_per_second": tokens / seconds,
        "peak_device_bytes": 2**33,
        "peak_host_bytes": 2**35,
        "losses": [11, 7, 2.5],
    }


def failed(failure):
    return {"failure": failure, "error": "The error's text"}


class Job:
    """A table whose rows give set results. Each key is SYSTEM/SETTING, or that and @TOKENS."""

    def __init__(self, bench, path, outcomes, **options):
        self.bench, self.path, self.outcomes, self.asked = bench, path, outcomes, []
        self.table = bench.runner.Table("A job", [self.row(key) for key in outcomes], **options)

    def row(self, key):
        name, _, tokens = key.partition("@")
        system, _, setting = name.partition("/")
        role = "ours" if system == "twinmem" else "peer"
        length = int(tokens) if tokens else None
        return self.bench.runner.Row(key, system, role, setting, dict, 10, tokens=length)

    def measure(self, row):
        self.asked.append(row.key)
        if isinstance(self.outcomes[row.key], BaseException):
            raise self.outcomes[row.key]
        return dict(self.outcomes[row.key])

    def run(self, origin=ORIGIN, only=None, **options):
        runner, self.asked = self.bench.runner, []
        record = runner.open_table(self.path, "job", self.table, origin, whole=only is None)
        rows = [self.row(only)] if only else runner.lacking(record, self.table.rows)
        runner.run_rows(self.path, "job", self.table, record, rows, self.measure, **options)
        return self.asked

    @property
    def saved(self):
        return self.bench.results.load(self.path)["job"]

    def lines(self):
        return self.bench.render.markdown(self.saved).splitlines()


@pytest.fixture
def job(bench, tmp_path):
    return lambda outcomes, **options: Job(bench, tmp_path / "results.json", outcomes, **options)


def test_a_run_that_was_cut_short_goes_on_where_it_ended(job):
    each = job({"twinmem": timed(1), "a": failed("out of memory"), "b": KeyboardInterrupt()})
    with pytest.raises(KeyboardInterrupt):
        each.run()
    assert each.lines()[6].startswith("| b | Not run |")
    each.outcomes["b"] = timed(2)
    assert each.run() == ["b"]
    assert each.run() == []
    each.outcomes["twinmem"] = timed(0.5)
    assert each.run(only="twinmem") == ["twinmem"]
    assert [row.get("step_seconds") for row in each.saved["rows"].values()] == [0.5, None, 2]


def test_a_row_that_would_end_too_late_is_left_for_the_next_run(job):
    each = job({"twinmem": timed(1)})
    assert each.run(deadline=time.monotonic() + 5) == []
    assert each.run(deadline=time.monotonic() + 500) == ["twinmem"]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"host": ORIGIN["host"] | {"id": "ffff"}}, "host"),
        ({"commit": "5678def"}, "commit"),
        ({"tiny": True}, "tiny"),
        ({"packages": {"torch": "2.11.0", "deepspeed": "0.21"}}, "deepspeed"),
    ],
)
def test_a_table_never_mixes_origins(bench, job, change, word):
    each = job({"twinmem": timed(1), "a": timed(2)})
    each.run()
    before = each.path.read_text()
    with pytest.raises(bench.runner.MixedOriginError, match=f"another {word}"):
        each.run(ORIGIN | change, only="a")
    assert each.path.read_text() == before
    each.outcomes["a"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        each.run(ORIGIN | change)
    assert each.saved["origin"] == ORIGIN | change
    assert [row["status"] for row in each.saved["rows"].values()] == ["measured", "not run"]


def test_a_peer_that_was_missing_is_tried_again(job):
    each = job({"twinmem": timed(1), "a": failed("not installed")})
    each.run()
    each.outcomes["a"] = timed(2)
    assert each.run(ORIGIN | {"packages": {"a": "1.0"}}) == ["a"]
    assert each.saved["origin"]["packages"] == ORIGIN["packages"] | {"a": "1.0"}


def test_saving_keeps_the_other_tables_and_refuses_other_files(bench, tmp_path):
    path, tables = tmp_path / "results.json", {"a": {"each": [1e-05, -2.5]}, "b": {"each": []}}
    for name, table in tables.items():
        bench.results.save(path, name, table)
    assert bench.results.load(path) == tables
    for change, message in (({"version": 2}, "has version 2"), ({"format": "other"}, "not a file")):
        text = json.dumps(json.loads(path.read_text()) | change)
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            bench.results.save(path, "c", {})
        assert path.read_text() == text


def test_the_best_setting_is_shown_and_the_others_are_listed(job):
    outcomes = {
        "compute": timed(0.25) | {"forward_seconds": 0.1},
        "twinmem": timed(0.5),
        "a/slow": timed(3),
        "a/fast": timed(2),
        "a/large": failed("out of memory"),
        "b": failed("timed out"),
        "c": failed("not installed"),
    }
    each = job(outcomes, floor=lambda compute, _rates: 1.6 * compute["step_seconds"])
    each.run()
    lines = each.lines()
    assert lines[4].endswith("| 0.50 | 8.0 GiB | 32.0 GiB |  |")
    assert lines[5:9] == [
        "| **twinmem** |  | 0.500 s | 0.450 to 0.550 s, of 5 | 1.00 "
        "| 8.0 GiB | 32.0 GiB | 2.5000 |",
        "| a | fast | 2.000 s | 1.800 to 2.200 s, of 5 | 4.00 | 8.0 GiB | 32.0 GiB | 2.5000 |",
        "| b |  | Timed out |  |  |  |  |  |",
        "| c |  | Not installed |  |  |  |  |  |",
    ]
    assert "The floor is 0.400 s, and twinmem takes 1.25 times that." in lines[10]
    assert "a (slow): 3.000 s; a (large): out of memory." in lines[10]
    assert lines[12].startswith("Commit 1234abc on host 0a1b: Some card, 16 cores")
    first = [row.key for row in each.table.first_settings()]
    assert first == ["compute", "twinmem", "a/slow", "b", "c"]


LENGTHS = {
    "twinmem@1024": timed(1, 1024),
    "twinmem@2048": timed(4, 2048),
    "twinmem@4096": timed(16, 4096),
    "a/fast@1024": timed(2, 1024),
    "a/fast@2048": failed("out of memory"),
    "a/fast@4096": timed(1),
    "a/lean@2048": timed(8, 2048),
    "a/lean@4096": failed("out of memory"),
    "a/slow@1024": timed(4, 1024),
    "a/slow@2048": failed("out of RAM"),
}


def test_each_setting_goes_on_until_it_runs_out_of_memory(job):
    each = job(LENGTHS, kind="lengths")
    assert set(LENGTHS) - set(each.run()) == {"a/fast@4096"}
    assert each.run() == []
    lines = each.lines()
    assert lines[2] == "| Tokens a second | 1K | 2K | 4K |"
    assert lines[4:6] == [
        "| **twinmem** | 1,024 (20%) | 512 (20%) | 256 (20%) |",
        "| a | 512 (20%) | 256 (20%) | Out of memory |",
    ]
    assert "fast at 1K; lean at 2K" in lines[7]
    assert lines[7].endswith("2K. Also tried: a (slow): 256 at 1K, out of RAM at 2K.")


def test_a_trace_under_a_memory_limit_is_replayed_at_multiples_of_it(bench, job):
    trace = twinmem.Trace.load(BENCH / "traces" / "3B-24GiB.json")
    replays = list(bench.replay_table.compare("3B", trace))
    assert [row["memory_limit"] / 2**30 for row in replays] == [24, 36, 48, 72]
    assert replays[0]["move_volume"]["auto"] > replays[1]["move_volume"]["auto"] > 0
    each = job({"3B": {"replays": replays}, "long": failed("timed out")}, kind="policies")
    each.run()
    lines = each.lines()
    assert lines[4].startswith("| 3B | 24.00 GiB |")
    assert lines[9] == "long: timed out."


def test_publishing_writes_only_between_the_markers(bench, job):
    each = job({"twinmem": timed(1)})
    each.run()
    blocks = {
        name: f"<!-- table {name} -->\nOld\n<!-- end of table -->\n" for name in ("job", "later")
    }
    page = f"# Title\n{blocks['job']}Prose\n<!-- table unclosed -->\nMore\n{blocks['later']}"
    tables = dict.fromkeys(("job", "unclosed"), each.saved)
    filled, problems = bench.publish.fill(page, tables)
    assert filled == page.replace("Old", bench.render.markdown(each.saved), 1)
    assert problems == ["The page has no markers for unclosed", "The results have no table later"]
    assert bench.publish.fill(filled, tables)[0] == filled


def test_the_manual_shows_the_results_that_are_kept(bench):
    page = bench.publish.PAGE.read_text(encoding="utf-8")
    tables = bench.results.load(bench.results.PATH)
    assert tables
    assert bench.publish.fill(page, tables) == (page, [])


def test_tiny_results_stay_out_of_the_docs(bench, job, monkeypatch, tmp_path):
    each = job({"twinmem": timed(1)})
    each.run(ORIGIN | {"tiny": True})
    page = tmp_path / "page.md"
    page.write_text("<!-- table job -->\n<!-- end of table -->\n")
    arguments = ["--results", str(each.path), "--page", str(page), "--no-pictures"]
    monkeypatch.setattr(sys, "argv", ["publish.py", *arguments])
    assert bench.publish.main() == 0
    assert "the figures mean nothing" in page.read_text()
    monkeypatch.setattr(bench.publish, "PAGE", page)
    with pytest.raises(SystemExit, match="2"):
        bench.publish.main()


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("measure", "options", "failure"),
    [
        (lambda: importlib.import_module("no_such_peer"), {}, "not installed"),
        (lambda: fail(torch.OutOfMemoryError()), {}, "out of memory"),
        (lambda: fail(twinmem.HostMemoryError()), {}, "out of RAM"),
        (lambda: time.sleep(60), {"spare_ram_bytes": 2**60}, "out of RAM"),
        (lambda: time.sleep(60), {"most_seconds": 0.1}, "timed out"),
        (lambda: os._exit(3), {}, "failed"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_process_that_fails_gives_the_reason(bench, measure, options, failure):
    assert bench.harness.in_own_process(measure, **options)["failure"] == failure


def test_the_tables_are_well_formed_and_their_parent_imports_no_peer():
    program = """
import pathlib, sys, run, systems, tables, train
every = tables.all_tables(tables.Options(False, pathlib.Path()))
run.import_ahead()
for table in every.values():
    assert len({row.key for row in table.rows}) == len(table.rows)
    for row in table.rows:
        if row.measure.func is train.measure:
            systems.by_name(row.measure.args[0])
assert [row.key for row in run.select(every, ["trainer:adamw"])["trainer"]] == ["adamw"]
print([name for name in systems.PACKAGES.values() if sys.modules.get(name)])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=BENCH, text=True) == "[]\n"


def test_the_halved_link_repeats_only_copies_between_the_host_and_the_gpu(tmp_path):
    runtime = """
    extern "C" int cudaMemcpyAsync(int* calls, void*, long bytes, int, void*) {
      ++*calls;
      return bytes < 0;
    }"""
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "runtime.so"]
    subprocess.run(compiler, input=runtime, text=True, check=True)
    copies = f"""
import ctypes
ctypes.CDLL({str(tmp_path / "runtime.so")!r}, ctypes.RTLD_GLOBAL)
for size, kind in ((8, 1), (8, 2), (8, 3), (-8, 1)):
    calls = ctypes.c_int()
    arguments = ctypes.byref(calls), None, ctypes.c_long(size), kind, None
    print(ctypes.CDLL(None).cudaMemcpyAsync(*arguments), calls.value)
"""
    program = f"""
import subprocess, sys, half_link
with half_link.preloaded():
    subprocess.run([sys.executable, "-c", {copies!r}], check=True)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=BENCH, text=True)
    assert printed.splitlines() == ["0 2", "0 2", "0 1", "1 1"]
