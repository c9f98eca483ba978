"""Ranks whose calls differ, or fall out of step."""

import itertools

import pytest
import torch

import triton_ascend_port as tap
from tests.collectives.test_work import row_sum_kernel
from tests.dispatch.rig import expected, tokens_of
from tests.npu.test_tokens import H, windows
from tests.npu.test_tokens import Rank as NpuRank
from tests.serving.operators import COLLECTIVES, member, opened
from tests.support.marks import quick
from triton_ascend_port import npu
from triton_ascend_port.nn import ColumnParallelLinear, RowParallelLinear, SparseLinear
from triton_ascend_port.runtime import launch, message_code, status_word
from triton_ascend_port.symmetric import LocalRank, host_barrier, run_local, window_of
from triton_ascend_port.symmetric.device import EPOCH, REFUSALS

pytestmark = pytest.mark.interpreter

PAIRS = list(itertools.combinations(COLLECTIVES, 2))
PLANTED = message_code("planted")


@pytest.mark.parametrize(
    "names",
    quick(PAIRS, [("all_gather", "streamed"), ("all_reduce_rms_norm", "matmul_reduce_scatter")]),
    ids=" / ".join,
)
def test_different_operators_or_routes_are_both_named(names):
    def main(group):
        with opened(names[group.rank()], group) as operator:
            with pytest.raises(tap.PeerMismatchError) as raised:
                operator.step(0)
            host_barrier(group)
        for rank, name in enumerate(names):
            assert f"rank {rank} called {name.split()[0]}(" in str(raised.value)

    run_local(main, 2, "cpu")


def test_hosts_that_meet_for_different_things_say_so():
    def main(group):
        with pytest.raises(tap.PeerMismatchError, match=r"(?=.*make a window)(?=.*reach a barrier)"):
            tap.SymmetricBuffer(8, group, device="cpu") if group.rank() else host_barrier(group)

    run_local(main, 2, "cpu")


def send_with(me, tokens, dtype=torch.bfloat16, hidden=H, pitch=None):
    me.inbox[-1] = pitch or me.inbox[-1]
    me.send(tokens._replace(x=tokens.x[:, :hidden].to(dtype)))


@pytest.mark.parametrize(
    ("difference", "shown"),
    [({"dtype": torch.float16}, "torch.float16"), ({"hidden": 40}, "hidden=40"), ({"pitch": 64}, "3, 64]")],
)
def test_npu_tokens_that_were_sent_in_another_layout_are_never_read(difference, shown):
    with windows([1 << 14] * 2, torch.device("cpu")) as ranks:
        worker, server = (NpuRank(*rank, 1) for rank in zip(*ranks, strict=True))
        send_with(worker, tokens := tokens_of(0, 1, "cpu"), **difference)
        for _ in range(2):
            with pytest.raises(tap.PeerMismatchError, match=rf"the tokens, rank 1 has .* rank 0 has .*{shown}"):
                server.serve()
        with pytest.raises(tap.PeerMismatchError, match="ranks 1 and 0 made different calls"):
            worker.combine(tokens.weights)


def test_npu_results_that_were_returned_in_another_layout_are_never_read():
    with windows([1 << 14] * 2, torch.device("cpu")) as ranks:
        worker, server = (NpuRank(*rank, 1) for rank in zip(*ranks, strict=True))
        server.returns[-1] = 56
        worker.send(tokens := tokens_of(0, 1, "cpu"))
        server.serve()
        with pytest.raises(tap.PeerMismatchError, match=r"the results, rank 0 has .*3, 64\].* rank 1 has .*3, 56\]"):
            worker.combine(tokens.weights)


def test_npu_ranks_may_change_layout_together_and_with_a_new_window():
    def main(group):
        for layouts in [(False, True), (True,)]:
            window = npu.open_window(group, 1 << 14, device="cpu")
            for int8 in layouts:
                me, tokens = NpuRank(group, window, 1, int8=int8), tokens_of(0, 1, "cpu")
                if me.attends:
                    me.send(tokens)
                    assert torch.equal(me.combine(tokens.weights), expected(tokens, int8=int8))
                else:
                    me.serve()
        npu.close_window(group)

    run_local(main, 2, "cpu")


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def linear(sparse):
    dense = torch.nn.Linear(16, 16, dtype=torch.bfloat16).requires_grad_(False)
    dense.weight.copy_(tap.prune_2_4(dense.weight))
    return SparseLinear.from_linear(dense) if sparse else dense


def enter_streamed(x, group):
    with tap.streamed(x, group) as rounds:
        for stream in rounds:
            launch(row_sum_kernel, (1,), x.device, stream, torch.empty(len(x)), 16)


ENTRIES = {
    "all_gather": tap.all_gather,
    "streamed": enter_streamed,
    "all_reduce": tap.all_reduce,
    "all_reduce_rms_norm": lambda x, g: tap.all_reduce_rms_norm(x, ones(2, 16), ones(16), g),
    "all_gather_matmul": lambda x, g: tap.all_gather_matmul(x, ones(16, 16), g),
    "matmul_all_reduce": lambda x, g: tap.matmul_all_reduce(x, ones(16, 16), g),
    "matmul_reduce_scatter": lambda x, g: tap.matmul_reduce_scatter(x, ones(16, 16), g),
    "matmul_all_reduce_rms_norm": lambda x, g: tap.matmul_all_reduce_rms_norm(x, ones(16, 16), x, ones(16), g),
    "npu_all_gather_base_mm": lambda x, g: npu.npu_all_gather_base_mm(x, ones(16, 16), g, g.size()),
    "npu_mm_reduce_scatter_base": lambda x, g: npu.npu_mm_reduce_scatter_base(x, ones(16, 16), g, g.size()),
    "npu_mm_all_reduce_base": lambda x, g: npu.npu_mm_all_reduce_base(x, ones(16, 16), g),
    "npu_mm_all_reduce_add_rms_norm": lambda x, g: npu.npu_mm_all_reduce_add_rms_norm(
        x, ones(16, 16), ones(1, 2, 16), ones(16), g
    ),
    "RowParallelLinear": lambda x, g: RowParallelLinear(linear(False), g)(x),
    "sparse RowParallelLinear": lambda x, g: RowParallelLinear(linear(True), g)(x),
    "sparse ColumnParallelLinear": lambda x, g: ColumnParallelLinear(linear(True), g, sequence_parallel=True)(x),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_a_call_that_raises_has_either_run_or_been_counted(name):
    """Otherwise this rank's next call would meet its peers' last, and return a mix of the two."""
    group = LocalRank(0, 2)
    tap.prepare(group, window_bytes=1 << 20, device="cpu", timeout=0.01)

    def counts():
        return window_of(group).control(0)[[EPOCH.value, REFUSALS.value]].tolist()

    for refusals, x in enumerate([None, ones(2, 16).to(torch.complex64)], 1):
        with pytest.raises((TypeError, ValueError)):
            ENTRIES[name](x, group)
        assert counts() == [0, refusals]

    status_word(torch.device("cpu"))[0] = PLANTED.value  # as on a GPU, where an earlier kernel reports late
    with pytest.raises((tap.DeviceValueError, tap.PeerTimeoutError)):
        ENTRIES[name](ones(2, 16), group)
    status_word(torch.device("cpu"))[0] = 0
    assert sum(counts()) == 3
    tap.release(group)


def test_another_windows_fault_in_the_middle_of_a_stream_faults_this_one():
    def main(group):
        with opened("streamed", group) as operator:
            if group.rank() == 1:
                with pytest.raises(tap.PeerTimeoutError), tap.streamed(ones(2, 16), group):
                    raise tap.PeerTimeoutError("on another group")
            with pytest.raises(tap.CommunicationError, match="rank 1 raised an exception in the middle of a call"):
                operator.step(0)

    run_local(main, 2, "cpu")


def test_a_first_call_that_fails_on_every_rank_leaves_them_in_step(monkeypatch):
    """One rank raises its own error and the other that of its peer, and both must count the call."""
    zeros, failures = torch.zeros, [MemoryError("planted")]

    def failing_once(size, **options):
        if options.get("dtype") == torch.uint8 and failures:
            raise failures.pop()
        return zeros(size, **options)

    def main(group):
        with pytest.raises((MemoryError, tap.CommunicationError), match="planted"):
            COLLECTIVES["all_reduce"](member(group))
        COLLECTIVES["all_reduce"](member(group))
        tap.release(group)

    monkeypatch.setattr(torch, "zeros", failing_once)
    run_local(main, 2, "cpu")
