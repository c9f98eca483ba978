"""Ranks that disagree, refuse or stay away. They are threads here; `tests/symmetric` kills real processes."""

import pytest
import torch

import triton_ascend_port as tap
from tests.collectives import calls
from triton_ascend_port.runtime import interleaved
from triton_ascend_port.symmetric import LocalRank, host_barrier, run_local
from triton_ascend_port.symmetric.buffer import SymmetricBuffer
from triton_ascend_port.symmetric.rounds import SLOT_WORDS

pytestmark = pytest.mark.interpreter

BF16, FP16, INT8 = torch.bfloat16, torch.float16, torch.int8


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype)


def reduce(group, m=4, n=32, dtype=BF16, **options):
    return tap.matmul_all_reduce(ones(m, 16, dtype=dtype), ones(n, 16, dtype=dtype), group, **options)


def gather(group, m=4, k=300, **options):
    return tap.all_gather_matmul(ones(m, k), ones(8, k), group, **options)


def norm(group, **options):
    return tap.matmul_all_reduce_rms_norm(ones(4, 16), ones(32, 16), ones(4, 32), ones(32), group, **options)


def sparse():
    return tap.SparseWeight.from_dense(tap.prune_2_4(ones(8, 8, dtype=INT8)))


TWO = tap.Reduction("two_shot")

DISAGREEMENTS = {
    "dtype=torch.float16": (reduce, lambda group: reduce(group, dtype=FP16)),
    "rows=0": (reduce, lambda group: reduce(group, m=0)),
    "rows=2, columns=64": (reduce, lambda group: reduce(group, m=2, n=64)),
    "route=two_shot": (reduce, lambda group: reduce(group, reduction=TWO)),
    "turn_rows=2": (reduce, lambda group: reduce(group, reduction=tap.Reduction(turns=2))),
    "int8=True": (reduce, lambda group: reduce(group, wire_scales=(ones(32), ones(32)))),
    "matmul_all_reduce_rms_norm": (reduce, norm),
    "columns=299": (gather, lambda group: gather(group, k=299)),
    "chunk_tiles=1": (gather, lambda group: gather(group, streaming=tap.Streaming(chunk_tiles=1))),
    "ring_senders=1": (gather, lambda group: gather(group, streaming=tap.Streaming("ring"))),
    "all_gather_matmul": (reduce, gather),
    "rows=2, columns=4,": (
        lambda group: tap.all_reduce(ones(4, 2), group),
        lambda group: tap.all_reduce(ones(2, 4), group),
    ),
}


@pytest.mark.parametrize("difference", DISAGREEMENTS)
def test_a_disagreement_is_an_error_on_every_rank(difference):
    def main(group):
        for _ in range(2):
            with pytest.raises(tap.PeerMismatchError, match=rf"rank 1 called [^)]*{difference}"):
                DISAGREEMENTS[difference][group.rank()](group)
        host_barrier(group)
        tap.release(group)

    run_local(main, 2, "cpu")


@pytest.mark.parametrize(
    "call",
    [
        reduce,
        lambda group: reduce(group, reduction=TWO, wire_scales=(ones(32), ones(32))),
        lambda group: torch.cat(norm(group, reduction=TWO)),
        lambda group: tap.matmul_reduce_scatter(ones(4, 16), ones(32, 16), group),
        lambda group: gather(group, k=1100),
        lambda group: gather(group, return_gathered=True, streaming=tap.Streaming("ring"))[1],
        lambda group: tap.all_gather_matmul(
            ones(2, 8, dtype=INT8), ones(8, 8, dtype=INT8), group, x_scale=ones(2), mode="serial"
        ),
        lambda group: tap.all_gather_matmul(ones(2, 8, dtype=INT8), sparse(), group),
        lambda group: tap.all_gather_matmul(ones(256, 8, dtype=INT8), sparse(), group),
        lambda group: tap.matmul_all_reduce(ones(4, 8, dtype=INT8), sparse(), group, reduction=tap.Reduction(turns=2)),
        lambda group: tap.all_gather(ones(4, 8, dtype=torch.float32), group),
    ],
)
def test_an_absent_peer_leaves_nan_and_is_named(call, monkeypatch):
    """As on a GPU, the error comes after the call has returned its outputs."""
    check = SymmetricBuffer.check
    monkeypatch.setattr(SymmetricBuffer, "check", lambda _: None)

    def main(group):
        tap.prepare(group, device="cpu", timeout=120)
        if group.rank() == 0:
            tap.prepare(group, timeout=0.05)
            with interleaved(0):
                assert call(group)[-2:].isnan().all()
            with pytest.raises(tap.PeerTimeoutError, match="from rank 1"):
                check(tap.symmetric.window_of(group))
        tap.release(group)

    run_local(main, 2, "cpu")


@pytest.mark.parametrize(
    "call", [lambda group: reduce(group, reduction=TWO), lambda group: gather(group, streaming=tap.Streaming("ring"))]
)
def test_a_wait_for_data_names_the_absent_rank_and_not_the_one_it_holds_up(call, monkeypatch):
    for module in ("reduce_kernel", "stream"):  # so that only waits for data can time out
        monkeypatch.setattr(f"triton_ascend_port.collectives.{module}.handshake", lambda call, now: None)

    def main(group):
        tap.prepare(group, device="cpu", timeout=120)
        if group.rank() == 0:
            tap.prepare(group, timeout=0.05)
            headers = tap.symmetric.window_of(group).local.view(torch.int64)
            headers[2 * SLOT_WORDS.value] = 1  # rank 2 has made the call, and is waiting for rank 1
            with interleaved(1), pytest.raises(tap.PeerTimeoutError, match="from rank 1"):
                call(group)
        tap.release(group)

    run_local(main, 3, "cpu")


REFUSALS = [
    (lambda g: tap.all_reduce(ones(4).to("meta"), g), "must be on a CUDA device or the CPU"),  # and makes no window
    (lambda g: tap.matmul_all_reduce(ones(4, 16), ones(16, 32), g), r"\[M, \.\.\., 32\].* pass weight\.T"),
    (lambda g: tap.matmul_all_reduce(ones(4, 16), ones(8, 16, dtype=INT8), g), "goes in a QuantizedWeight"),
    (lambda g: tap.matmul_all_reduce(ones(4, 16).float(), ones(8, 16).float(), g), "x must be torch.float16"),
    (lambda g: tap.matmul_all_reduce(ones(4, 16), ones(8, 16).to("meta"), g), "weight is on meta"),
    (lambda g: tap.matmul_all_reduce(ones(4, 16), None, g), "weight must be a tensor"),
    (lambda g: reduce(g, bias=ones(4)), r"bias must have shape \[32\]"),
    (lambda g: reduce(g, w_scale=ones(32)), "w_scale are for int8 x"),
    (lambda g: reduce(g, addend=ones(4, 32, dtype=FP16)), "addend must be torch.bfloat16"),
    (lambda g: reduce(g, wire_scales=ones(32)), "wire_scales must be two"),
    (lambda g: reduce(g, mode="fast"), "mode must be one of"),
    (lambda g: reduce(g, reduction="two_shot"), "reduction must be a tap.Reduction"),
    (lambda g: reduce(g, reduction=tap.Reduction(turns=[1, 2])), "turns must add up to the 4 rows"),
    (lambda g: reduce(g, n=1 << 21), "pass a larger window_bytes"),
    (lambda g: reduce(g, timeout=0), "timeout must be a positive"),
    (lambda g: norm(g, eps=-1), "eps must be"),
    (lambda g: tap.matmul_reduce_scatter(ones(3, 16), ones(8, 16), g), "multiple of the 2 ranks, got 3"),
    (lambda g: tap.matmul_reduce_scatter(ones(4, 16), ones(8, 16), g, reduction=TWO), "route must be None"),
    (lambda g: tap.all_reduce(ones(4, dtype=INT8), g), "x must be"),
    (lambda g: tap.all_reduce_rms_norm(ones(4, 8), ones(3, 8), ones(8), g), r"residual must have shape \[4, 8\]"),
    (lambda g: tap.all_reduce_rms_norm(ones(4, 8), ones(8).expand(4, 8), ones(8), g, inplace=True), "distinct rows"),
    (lambda g: tap.all_reduce_rms_norm(ones(4, 8), ones(11).unfold(0, 8, 1), ones(8), g, inplace=True), "distinct"),
    (lambda g: tap.all_reduce([ones(4)], g), "x must be a torch.Tensor, got list"),
    (lambda g: tap.matmul_all_reduce(ones(4, 16), torch.nn.Linear(16, 8), g), r"pass its \.weight"),
    (lambda g: tap.all_gather(ones(), g), r"x must have shape \[m"),
    (lambda g: gather(g, streaming="ring"), "streaming must be a tap.Streaming"),
]


def test_calls_that_every_rank_refuses_leave_the_group_usable():
    def main(group):
        for seed, (call, message) in enumerate(REFUSALS):
            with pytest.raises((TypeError, ValueError), match=message):
                call(group)
            if seed % 10 == 1:
                calls.all_reduce(calls.Rank(group.rank(), 2, torch.device("cpu"), seed, group), 8)

    run_local(main, 2, "cpu")


def test_a_call_that_one_rank_refuses_is_not_mixed_with_the_next():
    def main(group):
        reduce(group)
        if group.rank() == 1:
            with pytest.raises(ValueError, match="bias"):
                reduce(group, bias=ones(1))
        with pytest.raises(tap.PeerMismatchError, match="rank 1 alone had a call refused"):
            reduce(group)
        host_barrier(group)
        tap.release(group)

    run_local(main, 2, "cpu")


@pytest.mark.parametrize(
    "make",
    [
        lambda: tap.Reduction("ring"),
        lambda: tap.Reduction(turns=[4, 0]),
        lambda: tap.Streaming("mesh"),
        lambda: tap.Streaming(senders=0),
        lambda: tap.all_reduce(ones(4), LocalRank(0, 33)),
    ],
)
def test_bad_options(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_data_from_another_call_is_never_read_however_late_the_handshake_is(monkeypatch):
    monkeypatch.setattr("triton_ascend_port.collectives.reduce_kernel.handshake", lambda call, now: None)

    def main(group):
        tap.prepare(group, device="cpu")
        with pytest.raises(tap.PeerTimeoutError):
            tap.all_reduce(ones(8, dtype=(BF16, FP16)[group.rank()]), group, timeout=0.5)
        tap.release(group)

    run_local(main, 2, "cpu")
