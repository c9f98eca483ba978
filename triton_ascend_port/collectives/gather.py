"""The streaming all-gather: alone, under a matmul, or under a kernel of the caller's."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, overload

import torch
import triton.language as tl

from ..gemm.operands import Matrix, as_matrix, as_vector
from ..gemm.product import as_boxes, as_product, plan_product
from ..runtime import cdiv, describe, launch
from ..runtime.checks import check_tensor
from ..sparse import SparseWeight
from ..symmetric import Collective, Group
from .blocks import COPY_OPTIONS, COPY_WARPS, Block, block_of, cut, fold
from .gather_kernel import Gathered, gather_kernel
from .operands import Mode, Operands, Weight, check_operands, prepare_products
from .overlap import Overlap
from .stream import Stream
from .stream_plan import DTYPES, TILE_ROWS, Shards, Streaming, StreamPlan, StreamRound, only_slots, plan_stream

_DEFAULT = Streaming()
_OVERLAP_ROWS = 256  # of a shard; with fewer, reading a sparse weight several times costs more than overlap hides
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ZERO, _ONES = tl.constexpr(0), tl.constexpr(-1)  # all ones is a NaN in every float
_RING = {"push": tl.constexpr(False), "ring": tl.constexpr(True)}
_NOWHERE = Gathered(None, 0, None, _ZERO)


def all_gather(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    streaming: Streaming | None = None,
    timeout: float | None = None,
) -> torch.Tensor:
    """Every rank's `x`, float, integer or bool `[m, ...]`, bit for bit and in rank order: `[ranks * m, ...]`."""
    with Collective(group, timeout) as call:
        check_tensor("x", x, DTYPES)
        if x.ndim == 0:
            raise ValueError("x must have shape [m, ...], got []")
        call.open(x.device)
        out = x.new_empty(call.world * x.shape[0], *x.shape[1:])
        shape, bits = (x.shape[0], math.prod(x.shape[1:])), _BITS[x.element_size()]
        pieces, blank = fold(shape), _ONES if x.is_floating_point() else _ZERO
        plans = [_plan(call, "all_gather", x.dtype, False, shape, piece, streaming) for piece in pieces]
        target = out.view(bits)
        for plan, source in zip(plans, cut(x.view(bits), pieces), strict=True):
            _copy(call, plan, source, None, Gathered(target, x.numel(), None, blank), streaming)
            if len(pieces) > 1:
                target = target.view(-1)[source.numel() :]
    return out


@overload
def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: Literal[False] = False,
    streaming: Streaming | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> torch.Tensor: ...


@overload
def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: Literal[True],
    streaming: Streaming | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...


def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: bool = False,
    streaming: Streaming | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`all_gather(x) @ weight.T + bias`: `[ranks * m, ..., N]`. A tile starts as soon as its rows have landed.

    Args:
        x: this rank's shard, fp16, bf16 or int8 `[m, ..., K]`, of one shape on all ranks.
        weight: `[N, K]`: a tensor of x's dtype, a `QuantizedWeight` for float x, or a `SparseWeight` for int8 x.
            Ranks may differ in N.
        group: a process group or its name; by default the default group.
        bias: float `[N]`; with int8 x also int32, added before the scales.
        x_scale: for int8 x, float `[m, ...]` or one element. It is gathered with the rows.
        w_scale: for int8 x, float `[N]` or one element.
        out_dtype: for int8 x, bf16 (the default) or fp16. Otherwise it is x's.
        return_gathered: return `(product, all_gather(x))`.
        streaming: the route, the chunk size and the sending programs.
        mode: `"serial"` communicates and then multiplies, with the same result. For timing, `"compute"` and
            `"communication"` run one of the two, and the product means nothing.
        timeout: seconds that a wait may take.
    """
    with Collective(group, timeout) as call:
        operands = check_operands(x, weight, bias, x_scale, w_scale, out_dtype, mode)
        call.open(x.device)
        shape = m, k = operands.x.shape[0], operands.x.shape[1]
        plan = _plan(call, "all_gather_matmul", x.dtype, x_scale is not None, shape, shape, streaming)
        out = x.new_empty(call.world * m, weight.shape[0], dtype=operands.out_dtype)
        fused = mode in ("fused", "compute") and not isinstance(weight, SparseWeight)
        rows = x.new_empty(call.world * m, k) if return_gathered or not fused else out[:0]
        # int8 rows have no NaN, so they always get scales to carry a fault into the product.
        scales = None if fused or x.dtype != torch.int8 else x.new_empty(call.world * m, dtype=torch.float32)
        gathered = Gathered(rows, m * k, scales, _ZERO if x.dtype == torch.int8 else _ONES)
        if fused:
            _multiply(
                call, plan, operands, out, gathered if return_gathered and mode == "fused" else None, streaming, mode
            )
        elif mode == "fused" and call.world > 1 and m >= _OVERLAP_ROWS:
            _multiply_by_source(call, plan, operands, out, gathered, streaming)
        else:
            products = [] if mode == "communication" else [(operands._replace(x=rows, x_scale=scales), out)]
            matmuls = prepare_products(products, call.counters())
            if mode != "compute":
                _copy(call, plan, operands.x, operands.x_scale, gathered, streaming)
            matmuls.finish()
    batch = (call.world * x.shape[0], *x.shape[1:-1])
    out = out if x.ndim == 2 else out.view(*batch, out.shape[1])
    return (out, rows.view(*batch, k)) if return_gathered else out


@contextlib.contextmanager
def streamed(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    streaming: Streaming | None = None,
    timeout: float | None = None,
) -> Iterator[list[Stream]]:
    """Gather `x` `[m, K]` under your own kernel. Launch it once for each `Stream` yielded, in order, on a 1-D grid.

    There is one unless the shards outgrow the window.
    `triton_ascend_port.collectives.stream` has the device functions.
    """
    with Collective(group, timeout) as call:
        check_tensor("x", x, DTYPES, ("m", "K"))
        call.open(x.device)
        shape = x.shape[0], x.shape[1]
        plan = _plan(call, "streamed", x.dtype, False, shape, shape, streaming)
        yield [_stream(call, plan, each, x, None, streaming, 4) for each in plan.rounds]


def _plan(
    call: Collective,
    operator: str,
    dtype: torch.dtype,
    scaled: bool,
    shape: tuple[int, int],
    folded: tuple[int, int],
    streaming: Streaming | None,
) -> StreamPlan:
    if streaming is not None and not isinstance(streaming, Streaming):
        raise TypeError(f"streaming must be a tap.Streaming or None, got {streaming!r}")
    return plan_stream(
        Shards(operator, dtype, scaled, shape, *folded, call.world, call.capacity, streaming or _DEFAULT)
    )


def _stream(
    call: Collective,
    plan: StreamPlan,
    each: StreamRound,
    x: torch.Tensor,
    scales: torch.Tensor | None,
    streaming: Streaming | None,
    warps: int,
) -> Stream:
    columns, ring = x.shape[1], _RING[(streaming or _DEFAULT).route]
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
    streaming: Streaming | None,
    programs: int | None = None,
) -> None:
    programs = programs or describe(x.device).sm_count
    for each in plan.rounds:
        stream = _stream(call, plan, each, x, scales, streaming, COPY_WARPS)
        arguments = stream, None, None, None, None, gathered, None, False
        launch(gather_kernel, (min(each.duties + each.flags, programs),), x.device, *arguments, **COPY_OPTIONS)


def _multiply_by_source(
    call: Collective,
    plan: StreamPlan,
    operands: Operands,
    out: torch.Tensor,
    gathered: Gathered,
    streaming: Streaming | None,
) -> None:
    """For a matmul with a kernel of its own: multiply this rank's rows, then each run of shards as the next travels."""
    m, world = operands.x.shape[0], call.world
    assert gathered.data is not None
    landed = operands._replace(x=gathered.data, x_scale=gathered.scales)
    edges = sorted({0, 2, cdiv(world, 2), world} - {1})
    if (streaming or _DEFAULT).route == "ring":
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
    streaming: Streaming | None,
    mode: str,
) -> None:
    x, weight, card = operands.x, operands.weight, describe(out.device)
    assert not isinstance(weight, SparseWeight)
    gemm = plan_product(card, out.shape[0], x, weight)
    tiles = [cdiv(each.rows, gemm.block_m) * cdiv(out.shape[1], gemm.block_n) for each in plan.rounds]
    landed_scales = None if operands.x_scale is None else call.data(torch.float32)[plan.scales_at // 4 :]
    epilogue = operands._replace(x_scale=landed_scales).epilogue()
    product = as_product(Matrix(call.data(x.dtype), plan.pitch, 1), weight, epilogue, gemm, tiles[0], call.counters())
    boxes = as_boxes(product, gemm, plan.rounds[0].rows, 2, call.half_bytes // x.element_size())
    for each, count in zip(plan.rounds, tiles, strict=True):
        items = each.duties + count * gemm.splits + (each.flags if gathered else 0)
        stream = _stream(call, plan, each, x, operands.x_scale, streaming, gemm.warps)
        arguments = stream, product, *boxes, as_matrix(out), gathered or _NOWHERE, gemm.tiles, mode == "compute"
        grid = (min(items, card.sm_count * gemm.residents),)
        launch(gather_kernel, grid, x.device, *arguments, num_warps=gemm.warps, num_stages=gemm.stages)
