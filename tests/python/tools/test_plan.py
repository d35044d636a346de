"""`twinmem plan`, beside live runs and the trace of a real GPU."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import twinmem
from support import TORCH_DEVICE, llama, llama_loss
from twinmem import _core
from twinmem._cli import main

ROOT = Path(__file__).parents[3]
GIB = 2**30
SMALL = {"model_type": "llama", "vocab_size": 4000, "hidden_size": 1024, "intermediate_size": 2816,
         "num_hidden_layers": 6, "num_attention_heads": 8}  # fmt: skip


@pytest.fixture(autouse=True)
def spare_ram(monkeypatch):
    """No answer may depend on the machine that runs the tests."""

    def set_to(size):
        monkeypatch.setattr(_core.ArenaForecast, "room_bytes", lambda: size)

    set_to(2048 * GIB)
    return set_to


@pytest.fixture
def run(capsys):
    def call(*arguments):
        try:
            code = main(["plan", *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def small(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    return tmp_path


@pytest.fixture(scope="module")
def shape_3b():
    return runpy.run_path(str(ROOT / "bench" / "shapes.py"))["config"]("3B")


def test_the_plan_for_3b_agrees_with_a_trace_from_a_gpu(shape_3b, tmp_path):
    fields = json.loads((ROOT / "bench" / "traces" / "3B-24GiB.json").read_text())
    fields["limits"]["slack_bytes"] = 24 * GIB // 25
    (tmp_path / "trace.json").write_text(json.dumps(fields))
    measured = twinmem.Trace.load(tmp_path / "trace.json")
    answer = twinmem.plan(shape_3b, "24GiB", 8192, cpu_share=0)
    replayed = twinmem.replay(measured, bytes_per_second=45e9)
    assert answer.parameters == 3_015_355_392
    assert answer.non_model_bytes == pytest.approx(max(measured.non_model_bytes), rel=0.02)
    assert answer.peak_device_bytes == pytest.approx(replayed.peak_device_bytes, rel=0.1)
    assert answer.move_volume == pytest.approx(replayed.move_volume, rel=0.1)
    assert answer.step_seconds == pytest.approx(replayed.step_seconds, rel=0.2)
    assert answer.bottleneck == "the link to the device"


def test_the_benchmarks_jobs_are_predicted(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    accuracy = runpy.run_path(str(ROOT / "bench" / "plan_accuracy.py"))

    def line(shape, limit_gib, passes, system, device_gib, ram_gib, seconds):
        job = {"shape": shape, "limit_gib": limit_gib, "tokens": 8192, "sequence": 2048,
               "micro_batches": passes, "checkpointing": True, "liger": False}  # fmt: skip
        return json.dumps(
            {"benchmark": "train", "system": system, "gpu": "NVIDIA H100 80GB HBM3", "options": job}
            | {"peak_device_bytes": device_gib * GIB, "peak_host_bytes": ram_gib * GIB}
            | {"step_seconds": seconds}
        )

    # These are results of bench/train.py on GPUs, with the rates of their hosts.
    lines = [
        "A warning, and then:",
        line("3B", 24, 1, "fsdp2", 12.3, 55.5, 3.409),
        line("12B", 78, 1, "twinmem:0", 77.9, 122.1, 4.572),
    ]
    host = {"bytes_per_second": 28.3e9, "cpu_elements_per_second": 2.85e9, "host_limit": "120GiB"}
    rows = list(accuracy["rows"](lines, **host))
    host |= {"bytes_per_second": 42e9, "cpu_elements_per_second": 3.8e9}
    rows += accuracy["rows"]([line("3B", 24, 4, "twinmem", 23.9, 32.7, 2.067)], **host)
    assert [row[0][:3] for row in rows] == ["12B", "3B,"]
    for _, *cells in rows:
        device, ram, step = (abs(int(cell.split("(")[1].strip("%)"))) for cell in cells)
        assert device <= 10
        assert ram <= 10
        assert step <= 20


def test_the_cpu_takes_the_share_that_shortens_the_step(shape_3b):
    plans = {
        share: twinmem.plan(shape_3b, "24GiB", 8192, cpu_share=share) for share in (0, "auto", 1)
    }
    assert plans["auto"].step_seconds < 0.9 * min(plans[0].step_seconds, plans[1].step_seconds)
    assert plans[1].bottleneck == "the updates on the CPU"
    # Only the gradients go out, and the weights come back.
    assert plans[1].move_volume == 4 * plans[1].parameters
    assert plans[1].homes["optimizer_state"]["host"] == 10 * plans[1].parameters
    assert twinmem.plan(shape_3b, "24GiB", 8192, cpu_elements_per_second=1e7).cpu_share == 0


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_planned_order_of_updates_is_the_optimizers(device, micro_batches):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        **SMALL
        | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "use_cache": False}
    )
    planned = twinmem.plan(config, "1GiB", 8, micro_batches=micro_batches).trace
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=0)
    with twinmem.manage(model, optimizer, device=device) as runtime:
        tokens = torch.zeros(1, 8, dtype=torch.long, device=TORCH_DEVICE)
        for _ in range(4):
            for _ in range(micro_batches):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        live = runtime.trace

    def writes(trace):
        tensors = trace.tensors
        uses = [(tensors[use.id], use.access) for use in trace.uses if use.access != "read"]
        state = sum(tensor.bytes for tensor, _ in uses if tensor.kind == "optimizer_state")
        others = [(each.name, access) for each, access in uses if each.kind != "optimizer_state"]
        return state, others

    assert writes(planned) == writes(live)


def test_the_least_memory_is_where_the_answer_turns(small):
    least = twinmem.plan(small, "8GiB", 2048).least_device_bytes
    tight = twinmem.plan(small, least, 2048)
    assert tight.fits
    assert tight.peak_device_bytes <= least
    assert sum(sum(row.values()) for row in tight.homes.values()) == 14 * tight.parameters
    assert 14 * tight.parameters - least <= tight.least_host_bytes < 14 * tight.parameters
    refused = twinmem.plan(small, least - 4096, 2048)
    assert (refused.fits, refused.step_seconds, refused.least_device_bytes) == (False, None, least)
    assert twinmem.plan(small, least, 2048, host_limit=tight.least_host_bytes).fits
    assert not twinmem.plan(small, least, 2048, host_limit=tight.least_host_bytes - 1).fits


def test_each_option_moves_the_answer_its_way(small):
    base = twinmem.plan(small, "700MiB", 2048)
    assert base.bottleneck != "compute"
    assert twinmem.plan(small, "8GiB", 2048).move_volume == 0
    assert (
        twinmem.plan(small, "700MiB", 2048, bytes_per_second=10e9).step_seconds
        > 1.3 * base.step_seconds
    )
    assert twinmem.plan(small, "700MiB", 2048, tflops=5).bottleneck == "compute"
    assert (
        twinmem.plan(small, "8GiB", 2048, checkpointing=False).non_model_bytes
        > 2 * base.non_model_bytes
    )
    many = twinmem.plan(small, "700MiB", 2048, micro_batches=4)
    assert base.step_seconds < many.step_seconds < 4 * base.step_seconds


def test_a_model_after_lora_is_not_taken_for_a_rank(run, small):
    code, _, errors = run("--lora", small)
    assert code == 2
    assert "If that is the model, put it before --lora" in errors


def test_a_70b_model_is_planned_with_its_largest_state_in_slices():
    from transformers import LlamaConfig

    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    answer = twinmem.plan(config, "12GiB", 2048)
    assert (answer.fits, answer.parameters) == (True, 70_553_706_496)
    # The embedding with all its state would take 13.7 GiB.
    assert answer.least_device_bytes < 9 * GIB
    assert 14 * answer.parameters - 12 * GIB < answer.least_host_bytes < 14 * answer.parameters


@pytest.mark.parametrize(
    ("fields", "model"),
    [
        (
            {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0},
            "T5ForConditionalGeneration",
        ),
        ({"model_type": "mixtral", "num_hidden_layers": 1}, "MixtralForCausalLM"),
        ({"model_type": "gpt2", "n_layer": 1}, "GPT2LMHeadModel"),
        (
            {"model_type": "bert", "num_hidden_layers": 1, "architectures": ["BertForMaskedLM"]},
            "BertForMaskedLM",
        ),
    ],
)
def test_other_architectures(tmp_path, fields, model):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    answer = twinmem.plan(tmp_path, "64GiB", 1024)
    assert (answer.model, answer.fits) == (model, True)
    assert sum(answer.homes["gradient"].values()) == 2 * answer.parameters


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_config_as_people_save_it(run, small, encoding):
    expected = twinmem.plan(small, "1GiB", 2048, cpu_share=0)
    text = json.dumps(SMALL, indent=1).replace("\n", "\r\n")
    (small / "saved as.json").write_bytes(text.encode(encoding))
    options = ["--memory-limit", "1 gib", "--tokens", "2k", "--save-trace", small / "trace.json"]
    code, out, _ = run(small / "saved as.json", *options, "--cpu-share", "0", "--json")
    assert (code, json.loads(out)) == (0, expected.to_dict())
    assert twinmem.replay(small / "trace.json").move_volume == expected.move_volume


@pytest.mark.parametrize(
    ("config", "options", "code", "words"),
    [
        (SMALL, [], 0, "It fits in 1.00 GiB. Least device memory"),
        (SMALL, ["--memory-limit", "50MiB"], 3, "does not fit in 50.00 MiB"),
        (SMALL, ["--host-limit", "1MiB"], 3, "the host limit is 1.00 MiB"),
        (SMALL, ["--memory-limit", "80%"], 1, "not a fraction"),
        (SMALL, ["--sequence", "1000"], 1, "no whole number of sequences"),
        (SMALL, ["--tflops", "nan"], 1, "tflops must be above zero"),
        (SMALL, ["--tokens", "8,192"], 2, "like 8192 or 8k"),
        (SMALL, ["--link-rate", "25"], 2, "like 25GB/s"),
        (SMALL, ["--cpu-share", "2"], 1, "cpu_share is in [0, 1]"),
        (SMALL, ["--gpu", "RTX 4090"], 0, "GPU: RTX 4090: 125 TFLOPS"),
        (SMALL, ["--gpu", "mi300"], 1, "gpu is one of l4,"),
        (SMALL, ["--gpu", "l4", "--memory-limit", "24GiB"], 1, "the L4 has only 21.00 GiB"),
        (SMALL, ["--gpus", "0"], 2, "a count is written"),
        (SMALL, ["--gpus", "2", "--quantization", "nf4"], 1, "Plan one GPU"),
        (SMALL, ["--lora-targets", "nonesuch"], 1, "PEFT cannot add these adapters"),
        (SMALL | {"quantization_config": {"quant_method": "x"}}, [], 1, "not known ('x')"),
        ({"_class_name": "AutoencoderKL"}, [], 1, "AutoencoderKL are not known"),
        (SMALL, ["--help"], 0, "exit code"),
        (None, [], 1, "config.json: No such file"),
        ([1], [], 1, 'no "model_type"'),
        ({"model_type": "nonesuch"}, [], 1, "no model of type 'nonesuch'"),
        ({"model_type": "vit"}, [], 1, "takes no tokens"),
        (SMALL | {"hidden_size": "wide"}, [], 1, "hidden_size"),
    ],
)
def test_exit_codes_and_messages(run, tmp_path, config, options, code, words):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    actual, out, err = run(tmp_path, "--memory-limit", "1GiB", "--tokens", "2048", *options)
    assert actual == code
    assert words in " ".join((out + err).split())


@pytest.mark.download
def test_a_name_on_the_hub():
    assert twinmem.plan("distilbert/distilgpt2", "4GiB", 1024).parameters == 81_912_576


def test_8_bit_state_halves_the_model_data(run, small):
    options = [small, "--memory-limit", "768MiB", "--tokens", "512", "--host-limit", "384MiB"]
    code, out, _ = run(*options)
    assert code == 3
    assert "--optimizer adamw8bit" in out
    code, out, _ = run(*options, "--optimizer", "adamw8bit", "--json")
    answer = json.loads(out)
    assert code == 0
    total = sum(size for homes in answer["homes"].values() for size in homes.values())
    assert total / answer["parameters"] == pytest.approx(7.03, abs=0.01)
    with pytest.raises(twinmem.InvalidArgumentError, match="adamw or adamw8bit, not 'sgd'"):
        twinmem.plan(small, "1GiB", 512, optimizer="sgd")


class TestMachine:
    def test_this_machines_ram_is_checked_unless_told_otherwise(self, run, small, spare_ram):
        options = [small, "--memory-limit", "700MiB", "--optimizer", "adamw8bit", "--tokens", "4k"]
        spare_ram(GIB)
        assert not twinmem.plan(small, "700MiB", 2048).fits
        code, out, _ = run(*options, "--host-limit", "none")
        assert code == 0
        assert "GPU: H100 by default" in out
        assert "its memory is not checked" in out
        spare_ram(4 * GIB)
        code, out, _ = run(*options)
        assert code == 0
        assert "this machine, which can spare 2.70 GiB" in out

    def test_the_ram_that_is_checked_is_the_ram_that_is_free(self, small, monkeypatch):
        monkeypatch.undo()
        limit = twinmem.plan(small, "8GiB", 64).host_limit
        assert 0 < limit < _core.describe_machine()["physical_host_bytes"] - GIB

    def test_a_run_takes_more_ram_than_it_needs_if_it_may(self, small):
        roomy = twinmem.plan(small, "900MiB", 2048, cpu_share=0)
        assert roomy.peak_host_bytes > 1.2 * roomy.least_host_bytes
        assert roomy.peak_ram_bytes > roomy.peak_host_bytes + GIB
        limit = int(1.1 * roomy.least_host_bytes)
        tight = twinmem.plan(small, "900MiB", 2048, cpu_share=0, host_limit=limit)
        assert (tight.fits, tight.peak_host_bytes) == (True, limit)

    def test_weights_that_start_in_ram_count_even_if_all_fits(self, small):
        loaded = twinmem.plan(small, "8GiB", 64)
        assert loaded.peak_host_bytes == pytest.approx(2 * loaded.parameters, rel=0.01)
        assert twinmem.plan(small, "8GiB", 64, built_on_gpu=True).peak_host_bytes == 0

    @pytest.mark.emulated
    def test_the_pinned_peak_is_that_of_a_live_run(self):
        shape = {"hidden_size": 640, "intermediate_size": 1536, "tie_word_embeddings": False}
        model, room = llama(**shape).bfloat16(), 140 << 20
        # A plan leaves room for a GPU's workspaces and slack, which the emulated device lacks.
        options = {"checkpointing": False, "cpu_share": 0.2, "memory_bytes_per_second": 1e10}
        limit = (room + (64 << 20)) * 10 // 9
        planned = twinmem.plan(model.config, limit, 2, bytes_per_second=2e9, **options)
        optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=0.2)
        device = twinmem.Device("emulated", bytes_per_second=2e9)
        with twinmem.manage(model, optimizer, device=device, memory_limit=room) as runtime:
            for _ in range(5):
                llama_loss(model, length=2).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert planned.peak_host_bytes == pytest.approx(runtime.totals.peak_host_bytes, rel=0.2)

    def test_a_named_card_sets_the_limit_and_the_rates(self, small):
        fast, slow = (twinmem.plan(small, gpu=name) for name in ("h100", "3090"))
        assert (slow.gpu, slow.memory_limit, slow.tokens) == ("RTX 3090", 22.5 * GIB, 2048)
        assert slow.step_seconds > 3 * fast.step_seconds

    def test_several_gpus_divide_the_model_data_and_each_builds_the_model(self, small):
        one, four = (twinmem.plan(small, "8GiB", 2048, gpu="l4", gpus=count) for count in (1, 4))
        assert sum(sum(row.values()) for row in four.homes.values()) == 14 * one.parameters / 4
        assert (one.least_host_bytes, four.least_host_bytes) == (0, 4 * 2 * one.parameters)
        assert four.non_model_bytes > one.non_model_bytes
        slow = twinmem.plan(small, "8GiB", 2048, gpu="l4", gpus=4, bytes_per_second=1e9)
        # The weights are gathered twice, and the gradients are reduced.
        assert slow.step_seconds == pytest.approx(3 * 2 * one.parameters * 0.75 / 1e9, rel=0.1)


class TestRemedies:
    TWO_LAYERS = SMALL | {"num_hidden_layers": 2}

    @pytest.mark.parametrize(
        ("fields", "options", "changes"),
        [
            (
                {"vocab_size": 64_000},
                "--memory-limit 2GiB --tokens 8k --sequence 1k",
                ["smaller micro-batches", "a fused loss", "more device memory"],
            ),
            (
                {},
                "--memory-limit 260MiB --tokens 256 --host-limit 150MiB --built-on-gpu",
                ["8-bit state", "LoRA", "8 GPUs", "a disk below the RAM", "more RAM"],
            ),
            (
                {},
                "--gpu l4 --tokens 512k --sequence 512k --liger --host-limit 1MiB",
                ["shorter sequences", "more device memory and more RAM"],
            ),
        ],
    )
    def test_each_one_turns_the_answer(self, run, tmp_path, fields, options, changes):
        (tmp_path / "config.json").write_text(json.dumps(self.TWO_LAYERS | fields))
        options = [tmp_path, *options.split(), "--cpu-share", "0"]
        code, out, _ = run(*options)
        assert code == 3
        offered = dict(line.strip().split(": ") for line in out.split("\n\n")[1].splitlines()[1:])
        assert list(offered) == changes
        for flags in offered.values():
            assert run(*options, *shlex.split(flags))[0] == 0

    def test_a_change_that_the_model_cannot_take_is_not_offered(self):
        fields = {"model_type": "openai-gpt", "n_layer": 1}
        with pytest.raises(twinmem.InvalidArgumentError, match="no activation checkpointing"):
            twinmem.plan(fields)
        answer = twinmem.plan(fields, "100MiB", 64, checkpointing=False, fused_loss=True, lora=1)
        assert [each["change"] for each in answer.remedies] == ["more device memory"]

    def test_changes_are_combined_when_none_is_enough(self):
        job = {"memory_limit": "420MiB", "tokens": 8192, "sequence": 1024, "cpu_share": 0}
        fields = self.TWO_LAYERS | {"vocab_size": 32_000}
        first = twinmem.plan(fields, **job).remedies[0]
        assert first["change"] == "smaller micro-batches and Liger's kernels"
        answer = twinmem.plan(fields, **job | first["options"])
        assert (answer.fits, answer.remedies, answer.micro_batches) == (True, [], 8)


class TestActivations:
    WIDE = SMALL | {"vocab_size": 64_000, "num_hidden_layers": 2}

    def test_the_longest_sequence_is_where_the_answer_turns(self, small):
        def fits(length, **limits):
            return twinmem.plan(small, "2GiB", length, sequence=length, cpu_share=0, **limits).fits

        longest = twinmem.plan(small, "2GiB", 2048, cpu_share=0).longest_sequence
        assert fits(longest)
        assert not fits(longest + 2048)
        within = twinmem.plan(small, "2GiB", 2048, host_limit="768MiB").longest_sequence
        assert 0 < within < longest
        assert fits(within - 1024, host_limit="768MiB")
        assert not fits(longest, host_limit="768MiB")

    def test_logits_that_do_not_fit_are_named_and_a_fused_loss_helps(self, run, tmp_path):
        (tmp_path / "config.json").write_text(json.dumps(self.WIDE))
        options = [tmp_path, "--memory-limit", "2GiB", "--tokens", "8k", "--cpu-share", "0"]
        code, out, _ = run(*options)
        assert code == 3
        assert "logits alone take 1.95 GiB" in out
        assert "--fused-loss" in out
        code, out, _ = run(*options, "--fused-loss")
        assert code == 0
        assert "logits" not in out

    def test_ligers_other_kernels_allow_the_sequence_that_trained_on_a_gpu(self):
        config = runpy.run_path(str(ROOT / "bench" / "shapes.py"))["config"]("8B")
        # The longest sequence is set by one block, however many there are.
        config.num_hidden_layers = 2
        loss_alone = twinmem.plan(config, "24GiB", 8192, fused_loss=True, cpu_share=0)
        all_kernels = twinmem.plan(config, "24GiB", 8192, liger=True, cpu_share=0)
        assert loss_alone.longest_sequence < 98_304 < all_kernels.longest_sequence
        assert all_kernels.fused_loss

    def test_they_are_offloaded_or_kept_and_the_report_says_which_is_faster(self, small):
        roomy = twinmem.plan(small, "8GiB", 8192, sequence=8192)
        assert roomy.kept_bytes > 0 == roomy.offloaded_bytes
        assert "It also keeps" in str(twinmem.report(roomy.trace))
        tight = twinmem.plan(small, "1GiB", 8192, checkpointing=False, cpu_share=0)
        assert tight.fits
        assert tight.offloaded_bytes > tight.non_model_bytes - GIB > 0 == tight.kept_bytes
        assert twinmem.report(tight.trace).advice.startswith("Turn on activation checkpointing: ")


def test_a_disk_takes_what_the_host_cannot_hold(small, run):
    job = {"memory_limit": "400MiB", "tokens": 256, "host_limit": "64MiB"}
    without = twinmem.plan(small, **job)
    missing = without.least_host_bytes - 64 * 2**20
    (remedy,) = [each["options"] for each in without.remedies if "disk" in each["change"]]
    answer = twinmem.plan(small, **job, **remedy, disk_bytes_per_second=1e9)
    assert (without.fits, answer.fits, answer.bottleneck) == (False, True, "the disk")
    assert answer.disk_read_bytes == answer.disk_written_bytes == answer.least_disk_bytes == missing
    assert answer.step_seconds == pytest.approx(2 * missing / 1e9)
    assert not twinmem.plan(small, **job, disk_limit=missing - 1).fits

    flags = "--memory-limit 200MiB --tokens 256 --host-limit 16MiB --lora --disk-limit 1MiB"
    code, out, _ = run(small, *flags.split())
    assert code == 0
    assert "and writes 0 B" in out
