"""Counters at their limits, and windows too large for 32-bit offsets."""

import pytest
import torch

import triton_ascend_port as tap
from tests.dispatch.rig import exchanges, expected, serve, tokens_of
from tests.serving.operators import COLLECTIVES, PROTOCOLS, member, opened
from tests.support.marks import quick
from tests.support.memory import lazy_zeros
from triton_ascend_port.symmetric import host_barrier, run_local, window_of
from triton_ascend_port.symmetric.device import EPOCH, REFUSALS, TICKETS

pytestmark = pytest.mark.interpreter

# A fault word keeps 29 bits of the round.
LIMITS = [2**29, 2**31, 2**32, 2**63]


@pytest.mark.parametrize("limit", quick(LIMITS, [2**31]), ids=hex)
def test_rounds_and_refusals_count_past(limit):
    def main(group):
        with opened("all_gather", group) as operator:
            control = operator.buffer.control(group.rank())
            control[EPOCH.value], control[REFUSALS.value] = limit - 2, limit - 1
            for seed, name in enumerate(["all_gather", "all_reduce two-shot", "all_gather ring"]):
                COLLECTIVES[name](member(group, seed))
                with pytest.raises(TypeError):
                    tap.all_reduce(None, group)
            assert (control[[EPOCH.value, REFUSALS.value]].numpy().view("u8") - limit).tolist() == [1, 2]
            with pytest.raises(tap.PeerMismatchError, match=r"(?=.*rows=2,)(?=.*rows=3,)"):
                tap.all_reduce(torch.ones(2 + group.rank(), 4), group)
            host_barrier(group)

    run_local(main, 2, "cpu")


def test_ranks_whose_refusals_differ_by_two_to_the_32_disagree():
    def main(group):
        with opened("all_reduce", group) as operator:
            operator.buffer.control(group.rank())[REFUSALS.value] = group.rank() << 32
            with pytest.raises(tap.PeerMismatchError, match="rank 1 alone had a call refused"):
                operator.step(0)
            host_barrier(group)

    run_local(main, 2, "cpu")


@pytest.mark.parametrize("name", quick(PROTOCOLS, PROTOCOLS[1:]))
def test_no_32_bit_word_counts_calls(name, monkeypatch):
    """Two more calls like the last two leave every int32 that a rank keeps as it was, so none can wrap."""
    made, zeros, to = [], torch.zeros, torch.Tensor.to

    def noting(make):
        return lambda *args, **options: made.append(tensor := make(*args, **options)) or tensor

    monkeypatch.setattr(torch, "zeros", noting(zeros))
    monkeypatch.setattr(torch.Tensor, "to", noting(to))  # how an exchange makes its state

    def main(group):
        with opened(name, group) as operator:
            states, count = [], None
            for _ in range(2):
                for seed in range(2):
                    operator.step(seed)
                host_barrier(group)
                count = count or len(made)
                words = [tensor.flatten() for tensor in made[:count] if tensor.dtype == torch.int32]
                states.append([torch.cat(words), operator.buffer.control(group.rank())[TICKETS.value :].clone()])
                if name not in COLLECTIVES:  # whose flags are 64 bits wide
                    states[-1].append(operator.buffer.local.clone())
                host_barrier(group)
            assert all(map(torch.equal, *states))

    run_local(main, 2, "cpu")


@pytest.fixture
def lazy_windows(monkeypatch):
    zeros = torch.zeros

    def lazy_if_huge(size, *more, **options):
        if isinstance(size, int) and size > 2**31:
            return lazy_zeros(size, dtype=options["dtype"], device=torch.device("cpu"))
        return zeros(size, *more, **options)

    monkeypatch.setattr(torch, "zeros", lazy_if_huge)


@pytest.mark.usefixtures("lazy_windows")
@pytest.mark.parametrize("half_bytes", quick([2**32 + 1024, 2**34 + 1024], [2**32 + 1024]), ids=hex)
@pytest.mark.parametrize("name", quick(COLLECTIVES, ["all_gather_matmul ring", "matmul_all_reduce two-shot"]))
def test_a_half_that_starts_past_two_to_the_31_elements(name, half_bytes):
    def main(group):
        tap.prepare(group, window_bytes=2 * half_bytes, device="cpu")
        window_of(group).control(group.rank())[EPOCH.value] = 1
        COLLECTIVES[name](member(group))
        assert not window_of(group).local[: 1 << 20].any()  # where a wrapped offset would land
        tap.release(group)

    run_local(main, 2, "cpu")


@pytest.mark.usefixtures("lazy_windows")
@pytest.mark.parametrize("int8", [False, True])
def test_slots_that_start_past_two_to_the_31_elements(int8):
    pitch, tokens = 2**30, tokens_of(0, 2, "cpu")
    options = {"capacity": 2, "int8": int8, "send_pitch": pitch, "return_pitch": pitch}
    with exchanges([0], [1], torch.device("cpu"), **options) as ([worker], [server]):
        worker.dispatch(tokens.x, tokens.ids)
        serve(server)
        assert torch.equal(worker.combine(tokens.weights), expected(tokens, int8=int8))
