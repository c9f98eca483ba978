"""The device functions: among concurrent programs, and in compiled PTX."""

import re

import pytest
import torch
import triton
import triton.language as tl

import triton_ascend_port as tap
from tests.support import ptx
from tests.symmetric.gather import A_CHUNK, gather
from triton_ascend_port.runtime import capture, interleaved, launch
from triton_ascend_port.symmetric import LocalRank, leave, local_ptr, signal, take_ticket, wait_all
from triton_ascend_port.symmetric.device import keep_bits, set_bits, signal_locally


@triton.jit
def tally_kernel(counters, done, tally, BY_TICKET: tl.constexpr):
    ticket = take_ticket(counters)
    tl.store(done + ticket, 1)
    last = leave(counters)
    if BY_TICKET:
        last = ticket == 7
    if last:
        tl.store(tally, tl.sum(tl.load(done + tl.arange(0, 8))))


def tallies(by_ticket):
    counters = torch.zeros(2, dtype=torch.int32)
    for seed in range(20):
        done, tally = torch.zeros(8, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        with interleaved(seed):
            launch(tally_kernel, (8,), done.device, counters, done, tally, by_ticket)
        assert counters.tolist() == [0, 0]
        yield int(tally)


@pytest.mark.interpreter
def test_the_last_to_leave_sees_all_work_and_the_last_ticket_does_not():
    assert set(tallies(by_ticket=False)) == {8}
    assert min(tallies(by_ticket=True)) < 8


@triton.jit
def wait_all_kernel(peers, arrived, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(arrived, wait_all(peers, local_ptr(peers, tl.int32) + at, 1, at < 3, at, A_CHUNK))


def test_wait_all_names_the_sender_that_is_missing(device):
    with tap.SymmetricBuffer(16, LocalRank(0, 4), device=device, timeout=0.05) as buffer:
        arrived = torch.zeros(1, dtype=torch.int32, device=device)
        for flags, expected in ([1, 1, 1, 0], 1), ([1, 1, 0, 1], 0):
            buffer.local.view(torch.int32).copy_(torch.tensor(flags))
            launch(wait_all_kernel, (1,), device, buffer.peers(), arrived, 4)
            assert int(arrived) == expected
        with pytest.raises(tap.PeerTimeoutError, match="rank 0 timed out waiting for a toy chunk from rank 2"):
            tap.check()


def compiled_gather(arch, rank=0, count=4096):
    with capture(arch) as launches:
        gather(torch.empty(count, dtype=torch.bfloat16, device="meta"), LocalRank(rank, 8))
    return launches[0].binary


@pytest.mark.compiles
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_ordering_and_width_in_ptx(arch):
    code = compiled_gather(arch).ptx
    assert sum(".sys" in opcode for opcode in ptx.releases(code)) == 2  # the header and the chunk
    assert ptx.unfenced_releases(code) == []
    assert re.search(r"ld\.[\w.]*(sys\.acquire|acquire\.sys)", code)
    assert set(ptx.store_widths(code)) == {128, 64}  # data, and control words


@triton.jit
def releasing_kernel(data, flag, RELEASE: tl.constexpr):
    tl.store(data + tl.arange(0, 512), 1)
    RELEASE(flag, 1)


@pytest.mark.compiles
@pytest.mark.parametrize("release", [signal, signal_locally, set_bits, keep_bits, leave], ids=lambda f: f.__name__)
def test_a_release_brings_its_own_barrier(release):
    data = torch.empty(512, dtype=torch.int32, device="meta")
    with capture(90) as launches:
        launch(releasing_kernel, (2,), data.device, data, torch.empty_like(data), release)
    assert ptx.releases(launches[0].binary.ptx)
    assert ptx.unfenced_releases(launches[0].binary.ptx) == []


@pytest.mark.compiles
def test_the_ordering_check_sees_a_missing_barrier():
    assert ptx.unfenced_releases(re.sub(r"bar(rier)?(\.cta)?\.sync[^;]*;", "", compiled_gather(90).ptx))


@pytest.mark.compiles
def test_rank_and_header_cause_no_new_compile():
    assert len({compiled_gather(90, rank, count).compiled.hash for rank, count in [(0, 16), (1, 4096), (7, 0)]}) == 1


@pytest.mark.compiles
@pytest.mark.parametrize("size", [4, 32, 1024])
def test_all_warps_of_wait_all_see_the_same_flags(size):
    """Each poll must pass through shared memory before anything branches on it, or warps could part ways."""
    meta = torch.device("meta")
    with capture(90) as launches, tap.SymmetricBuffer(4096, LocalRank(0, 4), device=meta) as buffer:
        launch(wait_all_kernel, (1,), meta, buffer.peers(), torch.empty(1, dtype=torch.int32, device=meta), size)
    opcodes = [opcode for _, opcode, _ in ptx.instructions(launches[0].binary.ptx)[0]]
    polls = [at for at, opcode in enumerate(opcodes) if "acquire" in opcode]
    assert polls
    for poll in polls:
        until_branch = " ".join(opcodes[poll:]).split(" bra")[0]
        assert re.search(r"st\.shared.* bar(rier)?(\.cta)?\.sync.* ld\.shared", until_branch)
