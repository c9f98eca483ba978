"""What weeks in a server need: no stray store, any thread, and nothing that grows."""

import contextlib
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map_only

import triton_ascend_port as tap
from tests.support.marks import quick
from tests.support.memory import guarded
from triton_ascend_port.runtime import compiled, dry_run
from triton_ascend_port.runtime.launcher import diverted

from .calls import CALLS, assert_same, copied, drawn, tensors


def between_guards(args):
    return tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor).copy_(tensor), args)


def settle(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    tap.check()


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_stored_outside_a_tensor(device, name):
    call, args = drawn(name, 3, device)
    expected = call(*copied(args))
    with guarded():
        assert_same(call(*between_guards(args)), expected)


def indices(args):
    """The lengths, starts, pages and slots."""
    return [x for x in tensors(args) if x.dtype in (torch.int32, torch.int64) and x.ndim < 3]


def places_of_indices():
    for name in CALLS:
        yield from ((name, place) for place in range(len(indices(drawn(name, 3, "cpu")[1]))))


@pytest.mark.parametrize("value", quick([-9, 1000, 2**31 - 1], [-9, 2**31 - 1]))
@pytest.mark.parametrize(("name", "place"), list(places_of_indices()))
def test_a_value_out_of_range_is_reported_once_and_harms_nothing(device, name, place, value):
    call, args = drawn(name, 3, device)
    expected = call(*copied(args))

    def run(bad):
        indices(bad)[place].fill_(value)
        call(*bad)
        settle(device)

    with guarded():
        if value < 0 and indices(args)[place].dtype == torch.int64:
            run(between_guards(args))  # a negative slot is padding
        else:
            with pytest.raises(tap.DeviceValueError):
                run(between_guards(args))
    if device.type == "cuda":  # launches that were still running may have reported it again
        torch.cuda.synchronize()
        tap.runtime.status_word(device).zero_()
    assert_same(call(*args), expected)
    settle(device)


def test_threads_share_the_plans(device):
    jobs = [drawn(name, 4, device) for name in CALLS for _ in range(2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda job: job[0](*copied(job[1])), jobs))
    finally:
        sys.setswitchinterval(interval)
    for (call, args), result in zip(jobs, results, strict=True):
        assert_same(result, call(*args))


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def test_repeated_calls_leave_nothing_behind(device):
    """On the CPU only the host's side runs."""
    jobs = [drawn(name, 3, device) for name in CALLS]

    def held_after(rounds):
        for call, args in jobs * rounds:
            call(*args)
        settle(device)
        return live_objects(), torch.cuda.memory_allocated() if device.type == "cuda" else 0

    with diverted(lambda *_: None) if device.type == "cpu" else contextlib.nullcontext():
        (objects, memory), (later_objects, later_memory) = held_after(2), held_after(150)
    assert later_objects - objects < 100
    assert later_memory <= memory


@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.parametrize("name", CALLS)
def test_thousands_of_sizes_fill_no_cache_and_compile_little(name):
    peaks, variants = [], len(compiled._variants)
    with dry_run(90):
        for first in (2, 4502):
            counts = []
            for n in range(first, first + 4500):
                with torch.device("cpu" if name == "sparse_quant_matmul" else "meta"):
                    call, args = drawn(name, n, "meta")
                call(*args)
                if n % 128 == 0:  # which divides every capacity, so both halves catch the caches equally full
                    counts.append(live_objects())
            peaks.append(max(counts))
    assert peaks[1] - peaks[0] < 2000
    assert len(compiled._variants) - variants <= 16
