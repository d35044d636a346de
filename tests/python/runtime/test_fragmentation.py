"""A large allocation where the free memory under the limit lies in many smaller holes."""

import gc

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, free_leftovers

pytestmark = pytest.mark.gpu

MIB = 2**20
# A hole is no whole number of the allocator's 20 MiB pages.
HOLE, HOLES, LARGE = 110 * MIB, 8, 400 * MIB


def filled(nbytes, value):
    return torch.full((nbytes // 4,), value, dtype=torch.int32, device=TORCH_DEVICE)


def holds(tensor, value):
    return [int(end) for end in tensor.aminmax()] == [value, value]


def flushes():
    return torch.cuda.memory_stats()["num_alloc_retries"]


def is_mapped(address):
    from cuda.bindings import driver

    status, handle = driver.cuMemRetainAllocationHandle(address)
    if status == driver.CUresult.CUDA_SUCCESS:
        driver.cuMemRelease(handle)
    return status == driver.CUresult.CUDA_SUCCESS


@pytest.fixture
def walls(device, request):
    """Fills the limit with walls and holes in turn, on a stream whose cache starts empty."""
    hole, count = getattr(request, "param", (HOLE, HOLES))
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2 * count * hole + 60 * MIB
    with torch.cuda.Stream(), twinmem.manage(nn.Linear(4, 4), device=device, memory_limit=limit):
        tensors = [filled(hole, index // 2) for index in range(2 * count)]
        del tensors[::2]
        torch.cuda.reset_peak_memory_stats()
        yield tensors
        assert all(holds(wall, index) for index, wall in enumerate(tensors))
        assert torch.cuda.max_memory_reserved() <= limit
    del tensors[:]
    torch.cuda.empty_cache()


def test_it_needs_no_flush(walls):
    before, allocated = flushes(), torch.cuda.memory_allocated()
    for value in range(-5, 0):
        large = filled(LARGE, value)
        assert torch.cuda.memory_allocated() == allocated + LARGE
        beside = filled(HOLE // 2, 99)
        assert holds(large, value)
        assert holds(beside, 99)
        del large, beside
    assert (flushes(), torch.cuda.memory_allocated()) == (before, allocated)


def test_a_freed_one_serves_the_next_request(walls):
    address = filled(LARGE, 1).data_ptr()
    smaller = filled(LARGE - 30 * MIB, 2)
    beside = filled(LARGE - 150 * MIB, 3)
    assert smaller.data_ptr() == address
    assert holds(smaller, 2)
    assert holds(beside, 3)


@pytest.mark.parametrize("walls", [(22 * MIB, 40)], indirect=True)
def test_holes_that_hold_no_whole_page_stay_free(walls):
    def taken():
        return torch.cuda.memory_stats()["allocated_bytes.large_pool.current"]

    before = taken()
    three_pages = filled(60 * MIB, -1)
    assert taken() - before <= 3 * 22 * MIB
    assert holds(three_pages, -1)


def test_work_in_flight_outlives_the_tensor(walls):
    sums = []
    for value in range(1, 5):
        large = filled(LARGE, value)
        torch.cuda._sleep(20_000_000)
        sums.append(large[:: MIB // 4].sum())
        del large
    assert [int(total) for total in sums] == [value * LARGE // MIB for value in range(1, 5)]


def test_record_stream_keeps_the_memory_for_the_other_stream(walls):
    large, other = filled(LARGE, 7), torch.cuda.Stream()
    sample = torch.empty(LARGE // MIB, dtype=torch.int32, device=TORCH_DEVICE)
    other.wait_stream(torch.cuda.current_stream())
    with other:
        torch.cuda._sleep(200_000_000)
        sample.copy_(large[:: MIB // 4])
    large.record_stream(other)
    del large
    again = filled(LARGE, -1)
    torch.cuda.synchronize()
    assert holds(sample, 7)
    assert holds(again, -1)


def test_empty_cache_lets_go_of_its_pages(walls):
    large = filled(LARGE, 1)
    address = large.data_ptr()
    del large
    assert is_mapped(address)
    torch.cuda.empty_cache()
    assert not is_mapped(address)


def test_more_than_the_holes_hold_is_out_of_memory(walls):
    allocated = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        filled((HOLES + 1) * HOLE, 1)
    assert torch.cuda.memory_allocated() <= allocated
    assert holds(filled(LARGE, 1), 1)


def test_sharing_it_with_another_process_names_the_way_out(walls):
    with pytest.raises(RuntimeError, match="Send a copy on the CPU"):
        filled(LARGE, 1).untyped_storage()._share_cuda_()


def test_the_part_of_a_page_past_the_limit_stays_unused(device):
    free_leftovers()
    with torch.cuda.Stream(), twinmem.manage(nn.Linear(4, 4), device=device):
        kept = [filled(42 * MIB, 0)]
        limit = torch.cuda.memory_allocated() + 8 * MIB
        device.set_memory_fraction(limit / device.total_bytes)
        assert torch.cuda.memory_reserved() >= limit + 10 * MIB
        kept.append(filled(6 * MIB, 1))
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            filled(6 * MIB, 2)
        assert torch.cuda.memory_allocated() <= limit


def test_capturing_a_graph_beside_a_full_runtime_evicts_nothing(device):
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 512 * MIB
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16)))
    with twinmem.manage(model, device=device, memory_limit=limit) as rt, torch.no_grad():
        model(torch.ones(1, 2048, device=TORCH_DEVICE))
        held = rt.model_bytes()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            filled(MIB, 1)
            with pytest.raises(torch.OutOfMemoryError):
                filled(400 * MIB, 1)
        assert rt.model_bytes() == held == 256 * MIB
        assert holds(filled(400 * MIB, 1), 1)
