"""Plans, bytes on the wire, and what a consumer waits for."""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

import triton_ascend_port as tap
from tests.collectives import calls
from tests.support.memory import lazy_zeros
from tests.support.traffic import count_traffic
from triton_ascend_port.collectives import stream as streams
from triton_ascend_port.collectives.reduce_plan import Problem, choose_route, cut_into_rounds
from triton_ascend_port.collectives.stream_plan import Shards, default_chunk_tiles, plan_stream
from triton_ascend_port.gemm.operands import span
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.runtime import cdiv, launch
from triton_ascend_port.symmetric import LocalRank, begin_round, first_item, next_item, run_local, window_of
from triton_ascend_port.symmetric.rounds import DATA_AT, TALLY_COUNT

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def test_the_default_chunk_table():
    table = {1: (4, 1), 64: (4, 16), 512: (4, 128), 513: (8, 65), 1025: (12, 86), 8192: (64, 128), 10000: (64, 157)}
    assert {tiles: (size := default_chunk_tiles(tiles), cdiv(tiles, size)) for tiles in table} == table


def test_the_route_follows_the_size():
    def route(rows, world):
        return choose_route(Problem("all_reduce", BF16, False, (rows, 8192), rows, 8192, world, 0, tap.Reduction()))

    assert [route(8, 8), route(16, 8), route(32, 4), route(16384, 2)] == [
        "one_shot",
        "two_shot",
        "one_shot",
        "one_shot",
    ]


def test_rounds_cover_every_row_and_fit_the_window():
    rng = random.Random(0)
    for _ in range(300):
        world, columns, capacity = rng.randint(1, 32), rng.choice([1, 100, 8192]), rng.choice([2 << 20, 127 << 20])
        heights = [rng.choice([1, 7, 128, 128, 3000]) for _ in range(rng.randint(0, 9))]
        rows, pitch = sum(heights), cdiv(columns, 16) * 16
        route, turns = rng.choice(["one_shot", "two_shot"]), rng.choice([None, heights])
        problem = Problem(
            "all_reduce", BF16, False, (rows, columns), rows, columns, world, capacity, tap.Reduction(route, turns)
        )
        rounds = cut_into_rounds(problem, route)
        assert set(itertools.accumulate(turns or [rows], initial=0)) <= set(
            itertools.accumulate(itertools.chain(*rounds), initial=0)
        )
        assert sum(map(sum, rounds)) == rows
        for each in filter(None, rounds):
            room = world * max(each) if route == "one_shot" else 2 * world * cdiv(max(each), world)
            assert len(each) * room * pitch * 2 <= capacity
            assert set(each[1:-1]) <= {max(each)}

        streaming = tap.Streaming(chunk_tiles=rng.choice([None, 1, 5]))
        plan = plan_stream(Shards("all_gather", BF16, True, (rows, columns), rows, columns, world, capacity, streaming))
        assert sum(each.rows for each in plan.rounds) == world * rows
        for each in plan.rounds:
            assert each.rows * pitch * 2 <= plan.scales_at <= capacity - 4 * each.rows
            assert each.flags + world <= TALLY_COUNT.value


M, N = 24, 48  # over three ranks


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("call", "bytes_to"),  # the next rank, and the one after
    [
        (lambda me: calls.all_gather_matmul(me, M, 8, N), [2 * M * N] * 2),
        (lambda me: calls.all_gather_matmul(me, M, 8, N, "a8w8"), [M * N + 4 * M] * 2),
        (lambda me: calls.all_gather_matmul(me, M, 8, N, streaming=tap.Streaming("ring")), [4 * M * N, 0]),
        (lambda me: calls.matmul_reduce_scatter(me, M // 3, N, 16), [2 * M * N // 3] * 2),
        (lambda me: calls.matmul_all_reduce(me, M, N, 16), [2 * M * N] * 2),
        (
            lambda me: calls.matmul_all_reduce_rms_norm(me, M, N, 16, reduction=tap.Reduction("two_shot")),
            [4 * M * N // 3] * 2,
        ),
        (
            lambda me: calls.matmul_all_reduce(me, M, N, 16, int8=True, reduction=tap.Reduction("two_shot")),
            [2 * M * N // 3] * 2,
        ),
    ],
)
def test_only_the_algorithms_bytes_cross_the_wire(call, bytes_to):
    def main(group):
        tap.prepare(group, device=CPU)
        with count_traffic() as traffic:
            call(calls.Rank(group.rank(), 3, CPU, 0, group))
        theirs = [window_of(group).view((group.rank() + step) % 3)[8 * DATA_AT.value :] for step in (1, 2)]
        assert [traffic.stored(window) for window in theirs] == bytes_to
        assert [traffic.loaded(window) for window in theirs] == [0, 0]
        assert len(traffic.kernels) == 1

    run_local(main, 3, CPU)


@triton.jit
def row_sum_kernel(stream, out, COLS: tl.constexpr):
    now = begin_round(stream.call)
    items = streams.duties(stream) + tl.cdiv(streams.landed_rows(stream), 64)
    item, ok = first_item(stream.call)
    while item < items:
        if item < streams.duties(stream):
            streams.do_duty(stream, now, item, ok)
        else:
            start = (item - streams.duties(stream)) * 64
            ok = streams.wait_for_rows(stream, now, start, start + 64, ok)
            rows = span(start, streams.landed_rows(stream), 64)
            tile = streams.load_landed(stream, now, rows, span(0, stream.columns, COLS))
            tl.store(
                out + streams.gathered_rows(stream, now, rows).at,
                tl.where(ok, tl.sum(tile, 1), float("nan")),
                rows.inside,
            )
        item, ok = next_item(stream.call, items)
    streams.end_stream(stream, now)


@pytest.mark.interpreter
def test_a_kernel_of_ones_own_consumes_a_stream():
    shards = torch.randint(0, 9, (2, 100, 300)).float()

    def main(group):
        tap.prepare(group, window_bytes=1 << 19 | 1 << 17, device=CPU)
        out = torch.empty(200)
        with tap.streamed(shards[group.rank()], group) as rounds:
            for stream in rounds:
                launch(row_sum_kernel, (3,), CPU, stream, out, 512)
        assert len(rounds) > 1
        assert torch.equal(out, shards.sum(2).flatten())

    run_local(main, 2, CPU)


@triton.jit
def probe_kernel(stream, ready, start, end):
    tl.store(ready, streams.wait_for_rows(stream, begin_round(stream.call), start, end, tl.full((), True, tl.int1)))


@triton.jit
def send_kernel(stream, slot, chunk):
    streams._send_chunk(stream, begin_round(stream.call), slot, chunk)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("landed", "rows", "expected"),
    [
        ([1, 2], (128, 256), True),  # tiles 3..5 of nine, in chunks of two
        ([0, 2, 3, 4], (128, 256), False),  # the doorbell says four, but not which
        ([0, 1, 3, 4], (128, 256), False),
        ([0, 1], (0, 128), True),
        ([0, 1], (64, 192), False),
    ],
)
def test_rows_wait_for_their_own_chunks_and_no_others(landed, rows, expected):
    group, ready = LocalRank(0, 1), torch.empty(1, dtype=torch.bool)
    x, streaming = torch.ones(300, 600, dtype=torch.int8), tap.Streaming(chunk_tiles=2)
    scope = tap.streamed(x, group, streaming=streaming, timeout=0.01)
    (stream,) = scope.__enter__()
    for chunk in landed:
        launch(send_kernel, (1,), CPU, stream, 0, chunk)
    launch(probe_kernel, (1,), CPU, stream, ready, *rows)
    assert ready.item() == expected
    scope.__exit__(KeyError, KeyError("the round is left unfinished"), None)
    tap.release(group)


@pytest.mark.interpreter
def test_the_debugging_modes():
    def main(group):
        me = calls.Rank(group.rank(), 2, CPU, 0, group)
        x, weight, options, partials = me.row_parallel("plain", 4, 16, 16, BF16, bias=True)
        if me.rank == 0:  # which needs no peer, once there is a window
            tap.prepare(group, device=CPU)
            calls.assert_equal(tap.matmul_all_reduce(x, weight, group, **options, mode="compute"), partials[0])
            calls.assert_equal(tap.matmul_reduce_scatter(x, weight, group, **options, mode="compute"), partials[0])
            assert tap.all_gather_matmul(x, weight, group, mode="compute").shape == (8, 16)
        staged = tap.matmul_all_reduce(x, weight, group, addend=partials[me.rank], mode="communication")
        calls.assert_equal(staged, reference.all_reduce(partials))
        _, gathered = tap.all_gather_matmul(
            partials[me.rank], weight[:, :16], group, return_gathered=True, mode="communication"
        )
        calls.assert_equal(gathered, torch.cat(partials))
        assert min(tap.time_phases(tap.matmul_all_reduce, x, weight, group)) > 0

    run_local(main, 2, CPU)
    assert tap.Phases(compute=100, communication=40, serial=140, fused=110).overlap == 0.75
    assert tap.Phases(compute=100, communication=40, serial=140, fused=150).overlap == 0


@pytest.mark.interpreter
def test_leading_axes_and_thirty_two_ranks():
    def batched(group):
        x, weight = torch.arange(48).view(4, 3, 4).transpose(1, 2).to(BF16), torch.eye(3, dtype=BF16)
        calls.assert_equal(tap.all_gather_matmul(x, weight, group), torch.cat([x, x]))
        calls.assert_equal(tap.matmul_all_reduce(x, weight, group), 2 * x)
        calls.assert_equal(tap.matmul_reduce_scatter(x, weight, group), 2 * x.chunk(2)[group.rank()])

    def many(group):
        calls.all_reduce(calls.Rank(group.rank(), 32, CPU, 0, group), 33, 256, reduction=tap.Reduction("two_shot"))

    run_local(batched, 2, CPU)
    run_local(many, 32, CPU)


@pytest.mark.parametrize(
    "view",
    [lambda t: t.transpose(0, 1), lambda t: t[:, 1:], lambda t: t[..., ::2], lambda t: t[0].T, lambda t: t[0, 0]],
)
def test_an_inplace_norm_writes_into_any_view(view, device):
    group, whole = LocalRank(0, 1), torch.arange(96.0).view(3, 4, 8).to(device, BF16)
    expected, residual = whole.clone(), view(whole)
    x, gamma = torch.ones_like(residual), torch.ones(residual.shape[-1], device=device)
    assert tap.all_reduce_rms_norm(x, residual, gamma, group, inplace=True)[0] is residual
    view(expected).add_(1)
    if x.ndim > 1:
        tap.matmul_all_reduce_rms_norm(x, gamma.diag().to(BF16), residual, gamma, group, inplace=True)
        view(expected).add_(1)
    calls.assert_equal(whole, expected)


def test_rows_past_two_to_the_31(device):
    x = lazy_zeros(3, 2**30 + 16, dtype=torch.int8, device=device)[:, :256].copy_(torch.randint(-2, 3, (3, 256)))
    group, scales = LocalRank(0, 1), (torch.full((3,), 8.0, device=device),) * 2
    product = reference.partial_product(x, x)
    calls.assert_equal(tap.all_gather_matmul(x, x, group, return_gathered=True), (product, x))
    calls.assert_equal(tap.matmul_all_reduce(x, x, group, wire_scales=scales), reference.all_reduce([product], scales))
