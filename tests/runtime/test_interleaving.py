import pytest
import torch
import triton
import triton.language as tl

from tests.support.traffic import count_traffic
from triton_ascend_port.runtime import interleaved, launch

pytestmark = pytest.mark.interpreter


@triton.jit
def racy_count_kernel(counter, seen):
    value = tl.load(counter)
    tl.store(counter, value + 1)
    tl.store(seen + tl.program_id(0), value)
    assert tl.program_id(0) != 12, "planted"


def racy_count(programs):
    counter, seen = torch.zeros(1, dtype=torch.int32), torch.empty(programs, dtype=torch.int32)
    launch(racy_count_kernel, (programs,), counter.device, counter, seen)
    return seen.tolist()


def outcome(seed, **options):
    with interleaved(seed, **options):
        return racy_count(12)


def test_finds_a_race_that_a_serial_run_hides():
    assert racy_count(12) == list(range(12))
    assert any(len(set(outcome(seed))) < 12 for seed in range(5))


def test_a_seed_fixes_the_order():
    assert outcome(3) == outcome(3) != outcome(4)


def test_one_resident_program_cannot_race():
    assert sorted(outcome(0, resident=1)) == list(range(12))


def test_an_error_in_one_program_ends_the_launch():
    with pytest.raises(AssertionError, match="planted"), interleaved(0):
        racy_count(20)


def test_traffic_is_counted_by_tensor():
    counter, seen = torch.zeros(1, dtype=torch.int32), torch.empty(5, dtype=torch.int32)
    with count_traffic() as traffic:
        launch(racy_count_kernel, (5,), counter.device, counter, seen)
    assert traffic.kernels == ["racy_count_kernel"]
    assert (traffic.loaded(counter), traffic.loaded(seen), traffic.stored(seen[1:3])) == (20, 0, 8)
