"""Random programs give the same bits under a limit as without. `make fuzz` runs more of them."""

import os

import pytest
from hypothesis import HealthCheck, given, seed, settings

from programs import Run, programs
from support import assert_same_bits

SHARDS = int(os.environ.get("TWINMEM_FUZZ_SHARDS", "2"))
PROGRAMS = int(os.environ.get("TWINMEM_FUZZ_PROGRAMS", "400"))
SEED = int(os.environ.get("TWINMEM_FUZZ_SEED", "0"))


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
    def check(program):
        expected, actual = (Run(program, limited).play() for limited in (False, True))
        for seen, wanted in zip(actual, expected, strict=True):
            assert_same_bits(seen, wanted)

    check()
