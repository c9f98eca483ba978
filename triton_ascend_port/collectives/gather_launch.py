"""Turns a checked all-gather into its launches."""

import functools
import itertools
import math

import torch
import triton.language as tl

from ..gemm.operands import Matrix, as_matrix, as_vector
from ..gemm.product import as_boxes, as_product, plan_product
from ..runtime import cdiv, describe, launch
from ..symmetric import Collective
from .blocks import BITS, COPY_OPTIONS, COPY_WARPS, Block, blank_of, block_of, cut, fold
from .gather_kernel import Gathered, gather_kernel
from .operands import Operands, prepare_products
from .overlap import Overlap
from .relayed import blank_if_faulted, gather_relayed
from .stream import Stream
from .stream_plan import TILE_ROWS, Shards, Streaming, StreamPlan, StreamRound, only_slots, plan_stream

_OVERLAP_ROWS = 256  # of a shard; with fewer, reading a sparse weight several times costs more than overlap hides
_RING = {"push": tl.constexpr(False), "ring": tl.constexpr(True)}
_NOWHERE = Gathered(None, 0, None, tl.constexpr(0))


def gather_shards(call: Collective, x: torch.Tensor, out: torch.Tensor, streaming: Streaming) -> None:
    """Fill the contiguous `out` with every rank's `x` `[m, ...]`."""
    shape, bits = (x.shape[0], math.prod(x.shape[1:])), BITS[x.element_size()]
    pieces = fold(shape)
    plans = [plan_call(call, "all_gather", x.dtype, False, shape, piece, streaming) for piece in pieces]
    if call.relay is not None:
        gather_relayed(call, plans[0].rounds[0].header, (out, x.view(bits)))
        blank_if_faulted(call, out)
        return
    target = out.view(bits)
    for plan, source in zip(plans, cut(x.view(bits), pieces), strict=True):
        _copy(call, plan, source, None, Gathered(target, x.numel(), None, blank_of(x.dtype)), streaming)
        if len(pieces) > 1:
            target = target.view(-1)[source.numel() :]


def gather_product(
    call: Collective, operands: Operands, out: torch.Tensor, rows: torch.Tensor | None, streaming: Streaming, mode: str
) -> None:
    """Multiply every rank's rows into `out` `[ranks * m, N]`. The contiguous `rows`, if given, gets the rows too."""
    x, wants_rows = operands.x, rows is not None
    shape = m, k = x.shape[0], x.shape[1]
    plan = plan_call(call, "all_gather_matmul", x.dtype, operands.x_scale is not None, shape, shape, streaming)
    if mode in ("fused", "compute") and operands.weight.format != "sparse" and call.relay is None:
        copies = Gathered(rows, m * k, None, blank_of(x.dtype)) if wants_rows and mode == "fused" else None
        _multiply(call, plan, operands, out, copies, streaming, mode)
        return

    rows = x.new_empty(call.world * m, k) if rows is None else rows
    # In a window int8 rows always get scales, since they have no NaN to carry a fault into the product.
    scaled = x.dtype == torch.int8 if call.relay is None else operands.x_scale is not None
    scales = x.new_empty(call.world * m, dtype=torch.float32) if scaled else None
    gathered = Gathered(rows, m * k, scales, blank_of(x.dtype))
    if mode == "fused" and call.world > 1 and m >= _OVERLAP_ROWS and call.relay is None:
        _multiply_by_source(call, plan, operands, out, gathered, streaming)
        return
    products = [] if mode == "communication" else [(operands._replace(x=rows, x_scale=scales), out)]
    matmuls = prepare_products(products, call.counters())
    if mode == "compute":
        matmuls.finish()
    elif call.relay is None:
        _copy(call, plan, x, operands.x_scale, gathered, streaming)
        matmuls.finish()
    else:
        pairs = [(rows, x)]
        if scales is not None and operands.x_scale is not None:
            pairs.append((scales, operands.x_scale.float().expand(m)))
        gather_relayed(call, plan.rounds[0].header, *pairs)
        matmuls.finish()
        for result in (out, rows)[: 1 + wants_rows]:
            blank_if_faulted(call, result)


def plan_call(
    call: Collective,
    operator: str,
    dtype: torch.dtype,
    scaled: bool,
    shape: tuple[int, int],
    folded: tuple[int, int],
    streaming: Streaming,
) -> StreamPlan:
    return plan_stream(Shards(operator, dtype, scaled, shape, *folded, call.world, call.capacity, streaming))


def as_stream(
    call: Collective,
    plan: StreamPlan,
    each: StreamRound,
    x: torch.Tensor,
    scales: torch.Tensor | None,
    streaming: Streaming,
    warps: int,
) -> Stream:
    columns, ring = x.shape[1], _RING[streaming.route]
    block = _copy_block(warps, columns, x.element_size())
    layout = columns, plan.pitch, plan.scales_at, each.chunks
    return Stream(call.round(each.header), as_matrix(x), as_vector(scales), *layout, ring, block)


@functools.lru_cache(1024)
def _copy_block(warps: int, columns: int, itemsize: int) -> Block:
    """Eight 128-bit loads in flight for each thread, across the width of a default chunk."""
    block = block_of(32 * warps * 8 * 16 // itemsize, columns, 1024)
    return block._replace(ROWS=tl.constexpr(min(block.ROWS.value, TILE_ROWS.value)))


def _copy(
    call: Collective,
    plan: StreamPlan,
    x: torch.Tensor,
    scales: torch.Tensor | None,
    gathered: Gathered,
    streaming: Streaming,
    programs: int | None = None,
) -> None:
    programs = programs or describe(x.device).sm_count
    for each in plan.rounds:
        stream = as_stream(call, plan, each, x, scales, streaming, COPY_WARPS)
        arguments = stream, None, None, None, None, gathered, None, False
        launch(gather_kernel, (min(each.duties + each.flags, programs),), x.device, *arguments, **COPY_OPTIONS)


def _multiply_by_source(
    call: Collective,
    plan: StreamPlan,
    operands: Operands,
    out: torch.Tensor,
    gathered: Gathered,
    streaming: Streaming,
) -> None:
    """For a matmul with a kernel of its own: multiply this rank's rows, then each run of shards as the next travels."""
    m, world = operands.x.shape[0], call.world
    assert gathered.data is not None
    landed = operands._replace(x=gathered.data, x_scale=gathered.scales)
    edges = sorted({0, 2, cdiv(world, 2), world} - {1})
    if streaming.route == "ring":
        # A launch ends when all senders have filled its slots, and a peer's later senders may be waiting for this rank.
        edges = [0, world]
    launches = [(each, range(*slots)) for each in plan.rounds for slots in itertools.pairwise(edges)]
    products = [[(operands, out[call.rank * m :][:m])]]
    for each, slots in launches:
        starts = sorted((call.rank - slot) % world * m + each.first for slot in slots if slot)
        runs = _runs(starts, each.rows // world)
        products.append([(landed.narrow(rows), out[rows.start : rows.stop]) for rows in runs])
    last = prepare_products(products.pop())
    with Overlap(call, out.device, share=8) as overlap:
        with overlap.sharing():
            matmuls = [prepare_products(ready) for ready in products]
        for number, (each, slots) in enumerate(launches):
            with overlap.communicating(after_matmuls=number == 0):
                part = plan._replace(rounds=(only_slots(each, slots),))
                _copy(call, part, operands.x, operands.x_scale, gathered, streaming, overlap.programs)
            matmuls[number].finish()
            overlap.join()
    last.finish()


def _runs(starts: list[int], length: int) -> list[range]:
    """The ranges of `length` from ascending `starts`, merged where they touch."""
    runs: list[range] = []
    for start in starts:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, start + length))
    return runs


def _multiply(
    call: Collective,
    plan: StreamPlan,
    operands: Operands,
    out: torch.Tensor,
    gathered: Gathered | None,
    streaming: Streaming,
    mode: str,
) -> None:
    x, weight, card = operands.x, operands.weight.built(), describe(out.device)
    gemm = plan_product(card, out.shape[0], x, weight)
    tiles = [cdiv(each.rows, gemm.block_m) * cdiv(out.shape[1], gemm.block_n) for each in plan.rounds]
    landed_scales = None if operands.x_scale is None else call.data(torch.float32)[plan.scales_at // 4 :]
    epilogue = operands._replace(x_scale=landed_scales).epilogue()
    product = as_product(Matrix(call.data(x.dtype), plan.pitch, 1), weight, epilogue, gemm, tiles[0], call.counters())
    boxes = as_boxes(product, gemm, plan.rounds[0].rows, 2, call.half_bytes // x.element_size())
    for each, count in zip(plan.rounds, tiles, strict=True):
        items = each.duties + count * gemm.splits + (each.flags if gathered else 0)
        stream = as_stream(call, plan, each, x, operands.x_scale, streaming, gemm.warps)
        arguments = stream, product, *boxes, as_matrix(out), gathered or _NOWHERE, gemm.tiles, mode == "compute"
        grid = (min(items, card.sm_count * gemm.residents),)
        launch(gather_kernel, grid, x.device, *arguments, num_warps=gemm.warps, num_stages=gemm.stages)
