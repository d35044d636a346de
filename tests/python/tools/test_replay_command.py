"""`twinmem replay`, and the table that compares the built-in policies."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import twinmem
from twinmem._cli import main

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests" / "data" / "trace-v1.json"


@pytest.fixture
def run(capsys):
    def call(*arguments):
        try:
            code = main(["replay", *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


def test_python_dash_m_reads_a_pipe_and_prints_json():
    command = [sys.executable, "-m", "twinmem", "replay", "/dev/stdin", "--policy=cpu", "--json"]
    done = subprocess.run(command, input=SAMPLE.read_bytes(), capture_output=True, check=True)
    (row,) = json.loads(done.stdout)
    # The weight, the chunk and the momentum come in. The two that the step wrote go out.
    assert (row["h2d_bytes"], row["d2h_bytes"], row["move_volume"]) == (1600, 1000, 2600)
    assert (row["memory_limit"], row["model_data_limit"]) == (8000, 3064)


def test_json_has_a_row_for_each_limit_and_policy_with_the_names_of_last_iteration(run):
    limits = ["--model-data-limit", "3.1KB", "--memory-limit", "50%"]
    code, out, _ = run(SAMPLE, "--policy", "auto", "--policy", "cuda", *limits, "--json")
    rows = json.loads(out)
    assert code == 0
    assert [(row["policy"], row["memory_limit"], row["model_data_limit"]) for row in rows] == [
        ("auto", None, 3100),
        ("cuda", None, 3100),
        ("auto", 8000, None),
        ("cuda", 8000, None),
    ]
    assert all(row.keys() == rows[0].keys() for row in rows)
    others = {"policy", "memory_limit", "model_data_limit", "step_seconds", "lower_bound_bytes"}
    assert rows[0].keys() - set(dir(twinmem.IterationStats)) == {*others, "error"}
    assert (rows[0]["move_volume"], rows[0]["lower_bound_bytes"]) == (600, 564)
    assert rows[0]["step_seconds"] - rows[0]["stall_seconds"] == pytest.approx(1.625)
    assert rows[1]["move_volume"] is None
    assert "evicts nothing" in rows[1]["error"]
    assert (rows[3]["move_volume"], rows[3]["error"]) == (0, None)


def test_the_table_shows_every_built_in(run):
    code, out, err = run(SAMPLE, "--link-rate", "100B/s")
    assert (code, err) == (0, "")
    title, _, *lines = out.splitlines()
    assert title.endswith("model_data_limit 2.99 KiB: any policy moves at least 600 B")
    names = {line.split()[0].rstrip(":") for line in lines}
    assert names == {"auto", "gemini", "lru", "const", "static", "cpu", "cuda"}
    (cpu,) = (line.split() for line in lines if "cpu" in line)
    assert cpu == ["cpu", "1.56", "KiB", "1000", "B", "4.33", "26.000", "s", "27.625", "s"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--help"], 0, "exit code"),
        ([], 2, "TRACE"),
        (["nowhere.json"], 1, "cannot read the trace nowhere.json: No such file"),
        ([SAMPLE, "--policy", "fastest"], 1, "fastest"),
        ([SAMPLE, "--memory-limit", "lots"], 2, 'cannot read the size "lots"'),
        ([SAMPLE, "--link-rate", "50%"], 2, "25GB/s"),
        ([SAMPLE, "--model-data-limit", "2KiB"], 1, "at least 3064 bytes"),
        ([SAMPLE, "--policy", "cuda"], 1, "evicts nothing"),
    ],
)
def test_exit_codes_and_messages(run, arguments, code, words):
    actual, out, err = run(*arguments)
    assert actual == code
    assert words in " ".join((out + err).split())


def test_a_cut_or_newer_trace_is_refused_with_its_name(run, tmp_path):
    text = SAMPLE.read_text(encoding="utf-8")
    for content, cause in [
        (text[:300], "cut short"),
        (text.replace('n": 1', 'n": 7'), "version 7"),
    ]:
        (tmp_path / "bad.json").write_text(content, encoding="utf-8")
        code, out, err = run(tmp_path / "bad.json", "--json")
        assert (code, out) == (1, "")
        assert "bad.json" in err
        assert cause in err


def test_a_failing_policy_fails_the_command_but_not_the_other_rows(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import twinmem\n"
        "class Broken(twinmem.PlacementPolicy):\n"
        "    def evict(self, request): raise KeyError('lost')\n"
    )
    code, out, _ = run(SAMPLE, "--policy", f"{tmp_path}/mine.py:Broken", "--policy=lru", "--json")
    broken, lru = json.loads(out)
    assert code == 1
    assert "lost" in broken["error"]
    assert lru["move_volume"] > 0


@pytest.fixture(scope="module")
def table():
    return runpy.run_path(str(ROOT / "bench" / "replay_table.py"))


@pytest.mark.parametrize("name", ["llama", "t5", "mixtral", "resnet50"])
def test_auto_is_fastest_and_near_the_lower_bound(table, name):
    rows = list(table["compare"](name, twinmem.Trace.load(ROOT / "bench/traces" / f"{name}.json")))
    assert len(rows) == 5
    for row in rows:
        assert 1 <= row["move_volume"]["auto"] / row["lower_bound_bytes"] <= 1.15
        assert row["step_seconds"].pop("auto") < min(row["step_seconds"].values())
        assert min(row["move_volume"].values()) >= row["lower_bound_bytes"]


def test_the_table_script_records_a_model(table, device, tmp_path):
    table["record"]("t5", device, 1, tmp_path / "t5.json")
    rows = list(table["compare"]("t5", twinmem.Trace.load(tmp_path / "t5.json")))
    assert [row["share"] for row in rows] == [0.1, 0.2, 0.35, 0.5, 0.7]
    assert all(row["move_volume"]["auto"] >= row["lower_bound_bytes"] > 0 for row in rows)
