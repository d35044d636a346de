"""Random programs give the same bits under a limit as without. `make fuzz` runs more of them."""

import os

import pytest
import torch
from hypothesis import HealthCheck, example, given, seed, settings

from programs import Program, Run, programs
from support import assert_same_bits

SHARDS = int(os.environ.get("TWINMEM_FUZZ_SHARDS", "2"))
PROGRAMS = int(os.environ.get("TWINMEM_FUZZ_PROGRAMS", "400"))
SEED = int(os.environ.get("TWINMEM_FUZZ_SEED", "0"))
TRAIN = ("train", {})
WRITE = {"which": 0, "how": "view"}
READ_BESIDE = ("train", {"skipped": 0, "beside": "reader"})
ASSIGN = ("write", {"which": 2, "how": "assign"})


def run_out(free):
    return "run_out", {"free": free}


def small(dtype, optimizer, *actions):
    """For programs that once failed."""
    return Program(["plain", "norm"], dtype, optimizer, 12, "auto", 0, list(actions))


@pytest.mark.timeout(600 + PROGRAMS)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(shard):
    @seed(1000 * SEED + shard)
    @settings(
        max_examples=-(-PROGRAMS // SHARDS),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    @example(small(torch.float32, "sgd", run_out(4), TRAIN, run_out(2)))
    @example(small(torch.bfloat16, "adamw", TRAIN, ("suspend", {}), TRAIN, run_out(3)))
    @example(small(torch.bfloat16, "twinmem", TRAIN, ("write", WRITE), run_out(0)))
    @example(small(torch.bfloat16, "twinmem", TRAIN, ("reopen", {}), READ_BESIDE, ASSIGN))
    def check(program):
        expected, actual = (Run(program, limited).play() for limited in (False, True))
        for seen, wanted in zip(actual, expected, strict=True):
            assert_same_bits(seen, wanted)

    check()
