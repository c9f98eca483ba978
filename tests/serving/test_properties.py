"""Each protocol on rank counts, shapes, delays and an order of calls that are drawn from a seed.

Ranks are threads with no barrier between calls, and their programs are interleaved. Besides exact results, every run
must be free of data races by the GPU's memory model, and must leave the guard bytes round windows and results alone.
"""

import contextlib
import random
from functools import partial

import pytest
import torch

import triton_ascend_port as tap
from tests.collectives import calls
from tests.dispatch.rig import expected, serve, tokens_of
from tests.npu.test_tokens import BS
from tests.npu.test_tokens import Rank as NpuRank
from tests.serving.operators import OPERATORS, PROTOCOLS, member, opened, streamed
from tests.support.marks import quick
from tests.support.memory import guarded
from tests.support.races import race_detector
from triton_ascend_port import npu
from triton_ascend_port.runtime.interleaving import Interleaver
from triton_ascend_port.symmetric import run_local
from triton_ascend_port.symmetric.channel import MIN_WINDOW_BYTES

pytestmark = pytest.mark.interpreter

SEEDS = range(24)


def run_watched(main, world, seed):
    """`main(group)` on each rank, with its own share of the SMs and its own delays."""

    def run(group):
        own = random.Random(f"{seed} {group.rank()}")
        with watched(group.rank(), Interleaver(own, own.choice([1, 2, 8]), own.choice([0, 0, 0.01]))), guarded():
            return main(group)

    with race_detector() as watched:
        return run_local(run, world, "cpu")


@pytest.mark.parametrize("name", quick(OPERATORS, PROTOCOLS))
def test_a_window_is_reused_with_no_race(name):
    def main(group):
        with opened(name, group) as operator:
            for seed in range(3):
                operator.step(seed)

    run_watched(main, 2, 0)


def refused(me):
    with pytest.raises(TypeError, match="x must be"):
        tap.all_reduce(torch.ones(4, dtype=torch.int8), me.group)


def draw_collective(rng):
    m, n, k = rng.choice([0, 1, 2, 3, 7, 18]), rng.choice([1, 20, 33, 130]), 8 * rng.randint(1, 5)
    streaming = tap.Streaming(rng.choice(["push", "ring"]), rng.choice([None, 1]), rng.choice([None, 1, 3]))
    reduction = tap.Reduction(rng.choice([None, "one_shot", "two_shot"]), rng.choice([None, 2]))
    kind = rng.choice(["plain", "a8w8", "sparse"])
    return rng.choice(
        [
            refused,
            lambda me: calls.all_gather(me, m, 4 * n, streaming=streaming),
            lambda me: calls.all_reduce(me, m, n, reduction=reduction),
            partial(streamed, m=m, k=k),
            partial(calls.all_gather_matmul, m=m, n=n, k=k, kind=kind, streaming=streaming),
            partial(calls.all_reduce_rms_norm, m=m, n=n, inplace=rng.random() < 0.5, reduction=reduction),
            partial(calls.matmul_all_reduce, m=m, n=n, k=k, kind=kind, int8=rng.random() < 0.3, reduction=reduction),
            partial(calls.matmul_all_reduce_rms_norm, m=m, n=n, k=k, kind=kind, reduction=reduction),
            partial(calls.matmul_reduce_scatter, rows_each=m // 2, n=n, k=k, kind=kind),
        ]
    )


@pytest.mark.parametrize("seed", quick(SEEDS, [0]))
def test_collectives(seed):
    rng = random.Random(seed)
    world, steps = [3, 2, 4, 1, 5][seed % 5], [draw_collective(rng) for _ in range(5)]

    def main(group):
        tap.prepare(group, window_bytes=MIN_WINDOW_BYTES + (1 << 19), device="cpu")
        bits = [step(member(group, nth)) for nth, step in enumerate(steps)]
        tap.release(group)
        return bits

    first, *others = run_watched(main, world, seed)
    assert all(bits == first for bits in others)


def draw_messages(rng, micro_batches, count):
    """A worker's calls as (micro-batch, whether it is a dispatch), with up to all micro-batches in flight."""
    order, in_flight = [], []
    while count or in_flight:
        free = [nth for nth in range(micro_batches) if nth not in in_flight]
        if count and free and (not in_flight or rng.random() < 0.7):
            in_flight.append(rng.choice(free))
            order.append((in_flight[-1], True))
            count -= 1
        else:
            order.append((in_flight.pop(rng.randrange(len(in_flight))), False))
    return order


@pytest.mark.parametrize("seed", quick(SEEDS, [0]))
def test_token_exchange(seed):
    rng = random.Random(seed)
    workers, servers = [(2, 1), (1, 2), (2, 2), (3, 1), (1, 1), (1, 3)][seed % 6]
    ranks = rng.sample(range(workers + servers), workers + servers)
    experts = rng.randint(3, 6)
    sizes = {
        "hidden": rng.choice([1, 33, 48]),
        "capacity": rng.randint(1, 5),
        "experts": experts,
        "top_k": rng.randint(1, 3),
        "shared_experts": rng.randint(0, 1),
        "micro_batches": rng.randint(1, 3),
        "int8": rng.random() < 0.3,
        "synchronous": rng.random() < 0.5,
    }
    common_order = draw_messages(rng, sizes["micro_batches"], 3)

    def attend(exchange, own):
        in_flight = {}
        order = common_order if sizes["synchronous"] else draw_messages(own, sizes["micro_batches"], own.randint(0, 4))
        for micro_batch, dispatches in order:
            if dispatches:
                count, layer = own.randint(0, sizes["capacity"]), own.randint(0, 1)
                tokens = tokens_of(own.getrandbits(30), count, "cpu", **sizes)
                exchange.dispatch(tokens.x, tokens.ids, layer=layer, micro_batch=micro_batch)
                in_flight[micro_batch] = tokens, layer
            else:
                tokens, layer = in_flight.pop(micro_batch)
                y = exchange.combine(tokens.weights, micro_batch=micro_batch)
                assert torch.equal(y, expected(tokens, layer, **sizes))

    def main(group):
        with tap.TokenExchange(group, ranks[:workers], ranks[workers:], device="cpu", **sizes) as exchange:
            if exchange.worker is not None:
                return attend(exchange, random.Random(f"{seed} {exchange.worker}"))
            while exchange.wait_for_work():
                serve(exchange)

    run_watched(main, workers + servers, seed)


@pytest.mark.parametrize("seed", quick(SEEDS, [0]))
def test_npu_tokens(seed):
    rng = random.Random(seed)
    workers, servers = [(1, 2), (2, 1), (2, 2), (1, 1), (3, 1)][seed % 5]
    options = {"ffn_first": rng.random() < 0.5, "int8": rng.random() < 0.3, "micro_batches": rng.randint(1, 2)}
    messages, ahead = 3, rng.randint(1, options["micro_batches"])

    def attend(me, own):
        sent = []
        for nth in range(messages + ahead - 1):
            if nth < messages:
                tokens = tokens_of(own.getrandbits(30), own.randint(1, BS), "cpu")
                active = torch.arange(len(tokens.x)) < own.randint(0, BS)
                me.send(tokens, micro_batch=nth % options["micro_batches"], active_mask=active[None])
                sent.append((tokens, active))
            if nth >= ahead - 1:
                tokens, active = sent.pop(0)
                assert torch.equal(me.combine(tokens.weights), expected(tokens, **options) * active[:, None])

    def main(group):
        with contextlib.ExitStack() as stack:
            me = NpuRank(group, npu.open_window(group, 1 << 15, device="cpu"), workers, **options)
            stack.callback(npu.close_window, group)
            if me.attends:
                return attend(me, random.Random(f"{seed} {me.worker}"))
            for _ in range(messages):
                me.serve()

    run_watched(main, workers + servers, seed)
