"""The collectives of a group with no window: local kernels around torch.distributed's all-gather and all-to-all.

torch.distributed only moves bytes. The roundings and the order of addition are those of the window's kernels, and so
are the results' bits. Each function takes all its memory before its round begins.
"""

import torch
import triton
import triton.language as tl

from ..gemm.operands import Matrix, as_matrix, load_tile, span, store_tile
from ..runtime import cdiv, describe, launch, round_up
from ..symmetric import Collective
from .blocks import BITS, COPY_WARPS, Block, blank_of, block_of
from .reduce_plan import ONE_SHOT, SCATTER, ReducePlan
from .summing import Finish, Stack, sum_ranks, sum_stack, to_wire

_RUN = Block(tl.constexpr(1), tl.constexpr(4096))  # for elements whose rows and columns mean nothing


def gather_relayed(call: Collective, header: tuple[int, ...], *pairs: tuple[torch.Tensor, torch.Tensor]) -> None:
    """For each `(out, shard)`, fill the contiguous `out` with every rank's shard. Follow with `blank_if_faulted`."""
    shards = [shard.contiguous() for _, shard in pairs]
    relay = call.relayed_round(header)
    for (out, _), shard in zip(pairs, shards, strict=True):
        relay.all_gather(out, shard, call.group)


def blank_if_faulted(call: Collective, out: torch.Tensor) -> None:
    """`out` is contiguous. If the ranks' calls have differed, floats become NaN and integers 0."""
    assert call.relay is not None
    grid = (min(cdiv(out.numel(), _RUN.COLS.value), describe(out.device).sm_count),)
    arguments = call.relay.fault, out.view(BITS[out.itemsize]), out.numel(), blank_of(out.dtype), _RUN.COLS
    launch(_blank_kernel, grid, out.device, *arguments)


def reduce_relayed(call: Collective, plan: ReducePlan, partial: torch.Tensor, finish: Finish) -> None:
    """Sum every rank's `partial` `[M, N]` into `finish`."""
    (m, n), world, route = partial.shape, call.world, plan.stages.ROUTE.value
    header, int8 = plan.rounds[0].header, finish.sum_scale is not None
    wire = _quantized(partial, finish) if int8 else partial.contiguous()
    if route == ONE_SHOT:
        stack = wire.new_empty(world, m, n)
        relay = call.relayed_round(header)
        relay.all_gather(stack, wire, call.group)
        sum_stack(stack, finish, relay.fault)
    elif route == SCATTER:
        stack = wire.new_empty(world, m // world, n)
        relay = call.relayed_round(header)
        relay.all_to_all(stack, wire, [m // world * n] * world, call.group)
        sum_stack(stack, finish, relay.fault)
    else:
        # Each rank owns a run of elements, so that few rows spread as well as many. int8 scales need whole rows.
        share = round_up(cdiv(m * n, world), max(n, 1) if int8 else 128)
        counts = [min(max(m * n - rank * share, 0), share) for rank in range(world)]
        owned = counts[call.rank]
        shape, block = ((owned // max(n, 1), n), _block_for(n)) if int8 else ((1, owned), _RUN)
        stack, total, totals = wire.new_empty(world, *shape), wire.new_empty(share), wire.new_empty(world * share)
        relay = call.relayed_round(header)
        relay.all_to_all(stack, wire, counts, call.group)
        arguments = Stack(stack, owned, shape[1], shape[1]), finish, total, *shape, world, block
        launch(_total_kernel, _grid(shape, block), wire.device, *arguments, num_warps=COPY_WARPS)
        relay.all_gather(totals, total, call.group)
        sum_stack(totals[: m * n].view(1, m, n), finish, relay.fault, summed=True)


def _quantized(partial: torch.Tensor, finish: Finish) -> torch.Tensor:
    (m, n), wire = partial.shape, partial.new_empty(partial.shape, dtype=torch.int8)
    arguments = as_matrix(partial), finish, wire, m, n, _block_for(n)
    launch(_quantize_kernel, _grid((m, n), _block_for(n)), wire.device, *arguments, num_warps=COPY_WARPS)
    return wire


def _block_for(columns: int) -> Block:
    return block_of(4096, columns, 2048)


def _grid(shape: tuple[int, int], block: Block) -> tuple[int]:
    return (cdiv(shape[0], block.ROWS.value) * cdiv(shape[1], block.COLS.value),)


@triton.jit
def _corner(n: tl.tensor, BLOCK: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    block, across = tl.program_id(0).to(tl.int64), tl.cdiv(tl.cast(n, tl.int64), BLOCK.COLS)
    return block // across * BLOCK.ROWS, block % across * BLOCK.COLS


@triton.jit(do_not_specialize=["m"])
def _quantize_kernel(
    partial: Matrix, finish: Finish, wire: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, col = _corner(n, BLOCK)
    rows, cols = span(row, m, BLOCK.ROWS), span(col, n, BLOCK.COLS)
    store_tile(Matrix(wire, n, 1), rows, cols, to_wire(load_tile(partial, rows, cols), finish, cols))


@triton.jit(do_not_specialize=["m"])
def _total_kernel(
    stack: Stack, finish: Finish, total: tl.tensor, m: tl.tensor, n: tl.tensor, RANKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The owner's sum, as it travels on."""
    row, col = _corner(n, BLOCK)
    rows = span(row, m, BLOCK.ROWS)
    tile = sum_ranks(stack, finish, rows, col, n, RANKS, BLOCK.COLS)
    store_tile(Matrix(total, n, 1), rows, span(col, n, BLOCK.COLS), tile)


@triton.jit(do_not_specialize=["count"])
def _blank_kernel(fault: tl.tensor, out: tl.tensor, count: tl.tensor, BLANK: tl.constexpr, BLOCK: tl.constexpr) -> None:
    if tl.load(fault) != 0:
        for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
            run = span(start, count, BLOCK)
            tl.store(out + run.at, BLANK, run.inside)
