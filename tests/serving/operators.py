"""Every communicating operator, on every route, as one step that all ranks take and that checks its own results."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.test_work import row_sum_kernel
from tests.dispatch.rig import SIZES, expected, serve, tokens_of
from tests.npu.test_tokens import Rank as NpuRank
from triton_ascend_port import npu
from triton_ascend_port.npu.windows import window_of_group
from triton_ascend_port.runtime import launch
from triton_ascend_port.symmetric import window_of

WINDOW_BYTES = 1 << 20
ONE, TWO, RING = tap.Reduction("one_shot"), tap.Reduction("two_shot"), tap.Streaming("ring")


class Operator(NamedTuple):
    step: Callable[[int], object]  # of a seed
    buffer: tap.SymmetricBuffer


def streamed(me, m, k):
    shards = me.integers(me.world, m, k, dtype=torch.float32)
    out = torch.empty(me.world * m, device=me.device)
    with tap.streamed(shards[me.rank], me.group) as rounds:
        for stream in rounds:
            launch(row_sum_kernel, (2,), me.device, stream, out, 64)
    calls.assert_equal(out, shards.sum(2).flatten())


COLLECTIVES = {
    "all_gather": lambda me: calls.all_gather(me, 3, 20, dtype=torch.int32),
    "all_gather ring": lambda me: calls.all_gather(me, 3, 20, streaming=RING),
    "all_gather_matmul": partial(calls.all_gather_matmul, m=3, n=20, k=24, return_gathered=True),
    "all_gather_matmul ring": partial(calls.all_gather_matmul, m=3, n=20, k=24, kind="a8w8", streaming=RING),
    "all_gather_matmul sparse": partial(calls.all_gather_matmul, m=3, n=20, k=32, kind="sparse"),
    "streamed": partial(streamed, m=3, k=20),
    "all_reduce": lambda me: calls.all_reduce(me, 3, 20, reduction=ONE),
    "all_reduce two-shot": lambda me: calls.all_reduce(me, 5, 260, reduction=TWO),
    "all_reduce_rms_norm": partial(calls.all_reduce_rms_norm, m=3, n=20, reduction=ONE),
    "all_reduce_rms_norm two-shot": partial(calls.all_reduce_rms_norm, m=5, n=20, inplace=True, reduction=TWO),
    "matmul_all_reduce": partial(calls.matmul_all_reduce, m=3, n=20, k=16, reduction=ONE),
    "matmul_all_reduce two-shot": partial(calls.matmul_all_reduce, m=5, n=20, k=16, int8=True, reduction=TWO),
    "matmul_all_reduce sparse": partial(
        calls.matmul_all_reduce, m=4, n=20, k=32, kind="sparse", reduction=tap.Reduction(turns=2)
    ),
    "matmul_all_reduce_rms_norm": partial(calls.matmul_all_reduce_rms_norm, m=3, n=20, k=16, reduction=ONE),
    "matmul_all_reduce_rms_norm two-shot": partial(calls.matmul_all_reduce_rms_norm, m=5, n=20, k=16, reduction=TWO),
    "matmul_reduce_scatter": partial(calls.matmul_reduce_scatter, rows_each=2, n=20, k=16),
}


def member(group, seed=0, device="cpu"):
    return calls.Rank(group.rank(), group.size(), torch.device(device), seed, group)


@contextlib.contextmanager
def _collective(call, group, device, timeout):
    tap.prepare(group, window_bytes=WINDOW_BYTES, device=device, timeout=timeout)
    try:
        yield Operator(lambda seed: call(member(group, seed, device)), window_of(group))
    finally:
        tap.release(group)


@contextlib.contextmanager
def _exchange(group, device, timeout):
    """The last rank is the FFN rank."""
    last = group.size() - 1
    exchange = tap.TokenExchange(group, range(last), [last], device=device, timeout=timeout, **SIZES)

    def step(seed):
        if group.rank() == last:
            serve(exchange)
        else:
            tokens = tokens_of(seed * group.size() + group.rank(), 2, device)
            exchange.dispatch(tokens.x, tokens.ids, layer=seed)
            assert torch.equal(exchange.combine(tokens.weights), expected(tokens, seed))

    with contextlib.closing(exchange):
        yield Operator(step, exchange._window.buffer)


@contextlib.contextmanager
def _npu_loop(group, device, timeout):
    """The last rank is the FFN rank. Odd steps go through the two schedulers."""
    me = NpuRank(group, npu.open_window(group, 16_384, device=device, timeout=timeout), group.size() - 1)

    def step(seed):
        scheduled = seed % 2
        if me.attends:
            tokens = tokens_of(seed * group.size() + group.rank(), 2, device)
            me.send(tokens)
            if scheduled:
                npu.attention_worker_scheduler_(me.context)
            assert torch.equal(me.combine(tokens.weights, need_schedule=1 - scheduled), expected(tokens))
        else:
            if scheduled:
                npu.ffn_worker_scheduler_(me.context, sync_group_size=me.workers)
            me.serve(need_schedule=1 - scheduled)

    try:
        yield Operator(step, window_of_group(group.group_name).window.buffer)
    finally:
        del me.window  # the caller's tensor keeps its memory
        npu.close_window(group)


OPERATORS = {
    **{name: partial(_collective, call) for name, call in COLLECTIVES.items()},
    "TokenExchange": _exchange,
    "npu tokens": _npu_loop,
}

# Between them they take every kind of wait. The rest differ in what they compute.
PROTOCOLS = ["all_gather ring", "all_reduce two-shot", "TokenExchange", "npu tokens"]


def opened(name, group, device="cpu", timeout=None):
    """Collective. A context that makes the operator's window, and yields an `Operator`."""
    return OPERATORS[name](group, torch.device(device), timeout)
