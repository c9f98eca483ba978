"""Turns a checked call, given as stand-ins, into a script of launches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import Card, cdiv, next_power_of_2
from ..runtime.script import Script, stand_in
from . import plan
from .kernels.arguments import Band, Cache, KeysAndValues, LengthTables, Output, Pages, Query, Scoring, Spec, View
from .kernels.attend import attention_kernel
from .kernels.parts import Scratch, merge_parts_kernel, record_size
from .operands import Operands, Options, Shapes
from .schedule import Demand
from .storage import BYTES, broadcast_strides, cache_argument, lse_view, packing_of, plain_output, token_view

_TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class _Call(NamedTuple):
    """What every launch of one call shares."""

    shapes: Shapes
    query: Query
    scoring: Scoring
    lengths: LengthTables
    band: Band
    status: Tensor
    card: Card
    script: Script


class Listings(NamedTuple):
    """Keys, values and rope keys that come as a tensor for each sequence."""

    count: int  # type: ignore[assignment]
    longest: int
    k: tuple[str, int]  # the packing, and the unit of the directory
    v: tuple[str, int]
    k_rope: tuple[str, int] | None
    alike: bool  # each tensor of `v` starts where its tensor of `k` does, and has its strides


def write_launches(
    x: Operands, options: Options, shapes: Shapes, shared: tuple[bool, bool], lists: Listings | None, card: Card
) -> tuple[Script, Demand | None]:
    """The script, and the tables that it needs. Its inputs are the operands, the status word, and those tables.

    `shared` says whether `v` starts where `k` does, and the same of the prefix.
    """
    assert x.out is not None
    main_dim = _main_dim(x, shapes) if lists is None else shapes.key.dim
    kv = _keys_and_values(x, shapes, x.k, x.v, x.page_table, main_dim, shared[0], lists)
    lengths = LengthTables(
        *(x.query_starts, x.query_lens, x.query_padding, x.kv_starts, x.kv_lens, x.kv_padding),
        *(x.kv_capacities, x.prefix_length, tl.constexpr(shapes.has_prefix)),
    )
    band = Band(options.band_first, options.band_last, tl.constexpr(options.top_left))
    scoring, group = _scoring(x, options, shapes, main_dim), shapes.heads // shapes.key.heads
    demand = None
    if any(isinstance(member, Tensor) for member in lengths):
        packed = x.query_starts is not None
        max_rows = group * min(shapes.query_rows, (packed and options.max_query_len) or shapes.query_rows)
        mean_rows = group * cdiv(shapes.query_rows, shapes.batch)
        footprint = _footprint(shapes, scoring, kv, False)
        heights = plan.heights(max_rows, mean_rows, group, packed and shapes.batch > 1, footprint, card)
        demand = Demand(heights, group, packed, shapes.has_prefix, shapes[:6], (*band[:2], options.top_left))
    extras = 1 if demand is None else 1 + len(demand.heights)
    status, *tables = (stand_in(len(x) + extra, (1,), (1,), torch.int64) for extra in range(extras))
    call = _Call(shapes, _query(x, main_dim), scoring, lengths, band, status, card, Script([*x, status, *tables]))

    prefix_out, prefix_lse = _attend_to_prefix(call, x, main_dim, shared) if shapes.prefix_rows else (None, None)
    output = Output(
        token_view(x.out),
        None if x.lse is None else lse_view(x.lse),
        None if x.sinks is None else View(x.sinks, x.sinks.stride()),
        prefix_out,
        prefix_lse,
        _broadcast(x.out_scale, shapes.out_shape[-2:]),
        _broadcast(x.out_offset, shapes.out_shape[-2:]),
        options.empty_lse,
        options.keyless_lse,
        tl.constexpr(options.keyless_offset),
    )

    if demand is not None:
        table_stride = 0 if x.page_table is None else x.page_table.stride(0)
        scratch = None
        for height, table in zip(demand.heights, tables, strict=True):
            scratch = _launch(call, kv, output, height.tiling, table, table_stride, earlier=scratch)
        _merge(call, kv, output, scratch)
    else:
        first, last = options.band_first, options.band_last
        span = shapes.kv_rows if first is None or last is None else max(last - first + 1, 0)
        _attend_uniformly(call, kv, output, shapes.batch, group * shapes.query_rows, shapes.kv_rows, span, False)
    return call.script, demand


def _main_dim(x: Operands, shapes: Shapes) -> int:
    """A head of 192 or 576 is read as a power of two and a tail, which takes the place of the rope inputs."""
    dim = shapes.key.dim
    main = next_power_of_2(dim) // 2
    whole = x.k_rope is not None or x.k_offset is not None or shapes.key.scales == "channel" or x.k.dtype == torch.int32
    if whole or main < 64 or dim - main > main // 2 or (x.k.ndim == 5 and main % x.k.shape[4]):
        return dim
    return main


def _query(x: Operands, main_dim: int) -> Query:
    rope = x.q[..., main_dim:] if main_dim < x.q.shape[-1] else x.q_rope
    rows = x.q.shape[:-1] if x.q.ndim == 4 else (1, *x.q.shape[:-1])
    return Query(token_view(x.q), None if rope is None else token_view(rope), _broadcast(x.q_scale, (*rows, 1)))


def _keys_and_values(
    x: Operands,
    shapes: Shapes,
    k: Tensor,
    v: Tensor,
    page_table: Tensor | None,
    main_dim: int,
    shared: bool,
    lists: Listings | None = None,
) -> KeysAndValues:
    of_k: tuple[Tensor | None, int] = None, 1
    of_v = of_rope = of_k
    k_packing, v_packing = packing_of(k, shapes.dtype), packing_of(v, shapes.dtype)
    if lists is not None and x.directories is not None:
        directories = x.directories.split(3 * lists.count)
        (k_packing, k_unit), (v_packing, v_unit), shared = lists.k, lists.v, lists.alike
        of_k, of_v = (directories[0], k_unit), (directories[1], v_unit)
        if lists.k_rope is not None:
            of_rope = directories[2], lists.k_rope[1]
    key = cache_argument(k, shapes.key, k_packing, main_dim, x.k_scale, x.k_offset, *of_k)
    value = cache_argument(v, shapes.value, v_packing, shapes.value.dim, x.v_scale, x.v_offset, *of_v)
    rope = pages = None
    if x.k_rope is not None and shapes.rope is not None:
        rope = cache_argument(x.k_rope, shapes.rope, "none", shapes.rope.dim, None, None, *of_rope)
    elif main_dim < shapes.key.dim:
        tail = k[:, :, :, main_dim // k.shape[4] :] if k.ndim == 5 else k[..., main_dim:]
        rope = cache_argument(tail, shapes.key, "none", shapes.key.dim - main_dim)
    if page_table is not None:
        pages = Pages(page_table, page_table.stride(-1), k.shape[0], tl.constexpr(max(k.shape[1], 1)))
    same = shared and key.words.strides == value.words.strides and key.format[:5] == value.format[:5]
    return KeysAndValues(key, value, rope, pages, tl.constexpr(same))


def _scoring(x: Operands, options: Options, shapes: Shapes, main_dim: int) -> Scoring:
    scale = options.scale
    if scale is None:
        scale = (shapes.key.dim + (shapes.rope.dim if shapes.rope else 0)) ** -0.5

    def plane(tensor: Tensor | None) -> View | None:
        return None if tensor is None else _broadcast(tensor, (shapes.batch, shapes.heads, *tensor.shape[-2:]))

    tree = View(x.mask, x.mask.stride()) if x.mask is not None and options.mask_is_tree else None
    if x.k_rope is None:
        rope = "scaled" if main_dim < shapes.key.dim else "none"
    else:
        rope = "scaled" if x.k_scale is None or x.q.dtype in BYTES else "apart"
    late = scale > 0 and x.bias is None and options.softcap is None and x.k_scale is None and x.q_scale is None
    return Scoring(
        scale,
        options.softcap,
        plane(x.bias),
        None if tree else plane(x.mask),
        shapes.plane_columns,
        tree,
        x.mask.shape[0] if x.mask is not None and x.mask.ndim == 1 else None,
        x.probability_scale,
        tl.constexpr(options.mask_hides),
        tl.constexpr(rope),
        tl.constexpr(late),
    )


def _broadcast(tensor: Tensor | None, shape: Sequence[int]) -> View | None:
    return None if tensor is None else View(tensor, broadcast_strides("", tensor, shape))


def _width(cache: Cache | None) -> int:
    return 0 if cache is None else cache.format.BLOCK.value * cache.format.PIECES.value


def _footprint(shapes: Shapes, scoring: Scoring, kv: KeysAndValues, is_prefix: bool) -> plan.Footprint:
    operand = shapes.dtype.itemsize
    caches = [cache for cache in (kv.key, kv.rope, None if kv.VALUE_IS_KEY else kv.value) if cache is not None]
    planes = [plane for plane in (scoring.bias, scoring.mask) if plane is not None]
    for cache in (kv.key, kv.value) if is_prefix else ():
        if cache.format.SCALES.value == "position":
            planes += [factors for factors in (cache.scale, cache.offset) if factors is not None]
    converted = [cache for cache in caches if cache.words.data.dtype != shapes.dtype or operand == 4]
    return plan.Footprint(
        query_bytes=(_width(kv.key) + _width(kv.rope)) * operand * (operand // 2),  # fp32 is split into two tf32
        value_width=_width(kv.value),
        key_bytes=sum(cache.format.BLOCK.value * cache.words.data.element_size() for cache in caches),
        widened_bytes=sum(_width(cache) * operand * (operand // 2) for cache in converted),
        score_bytes=sum(plane.data.element_size() for plane in planes),
        unaligned=any(
            plane.strides[3] != 1 or math.gcd(*plane.strides[:3], scoring.extent or 0) % 16 for plane in planes
        ),
        paged=kv.pages is not None,
        value_is_key=bool(kv.VALUE_IS_KEY),
        plain=bool(scoring.SCALE_LATE) and not planes and scoring.tree is None and not converted and not is_prefix,
    )


def _attend_to_prefix(call: _Call, x: Operands, main_dim: int, shared: tuple[bool, bool]) -> tuple[View, View]:
    """Run all the batch's queries against the prefix as one sequence. The main pass folds the result into its own."""
    shapes = call.shapes
    if x.prefix_key is not None and x.prefix_value is not None:
        kv = _keys_and_values(x, shapes, x.prefix_key, x.prefix_value, None, main_dim, shared[1])
    else:
        kv = _keys_and_values(x, shapes, x.k, x.v, x.prefix_pages, main_dim, shared[0])
    out = token_view(call.script.scratch(*shapes.out_shape))
    lse = token_view(call.script.scratch(*shapes.out_shape[:-1], 1))
    output = plain_output(out, lse, -math.inf)
    rows = math.prod(shapes.out_shape[:-1]) // shapes.key.heads
    _attend_uniformly(call, kv, output, 1, rows, shapes.prefix_rows, shapes.prefix_rows, True)
    return out, lse


def _attend_uniformly(
    call: _Call, kv: KeysAndValues, output: Output, sequences: int, rows: int, keys: int, span: int, is_prefix: bool
) -> None:
    footprint = _footprint(call.shapes, call.scoring, kv, is_prefix)
    tiling = plan.tiling(min(rows, 128), footprint, call.card)
    line = plan.line(sequences, rows, call.shapes.key.heads, keys, span, tiling, footprint.key_bytes)
    _merge(call, kv, output, _launch(call, kv, output, tiling, line, 0, is_prefix))


def _launch(
    call: _Call,
    kv: KeysAndValues,
    output: Output,
    tiling: plan.Tiling,
    work: Tensor | plan.Line,
    table_stride: int,
    is_prefix: bool = False,
    earlier: Scratch | None = None,
) -> Scratch | None:
    """Launch attention over a table's tiles or a uniform line. Returns the parts that are left to merge.

    Given an `earlier` launch's parts, it merges those and its own.
    """
    shapes, block_v = call.shapes, _width(kv.value)
    table, line = (work, plan.Line(0, 0, 0, 0, tiling.programs, True)) if isinstance(work, Tensor) else (None, work)
    scratch = None
    if line.cut:
        records = call.script.scratch(line.programs, record_size.fn(tiling.block_m, block_v))
        per_head = line.programs // (shapes.key.heads * (1 if is_prefix else shapes.batch))
        at_a_time = plan.merge_tile(tiling.block_m, block_v, per_head)
        scratch = Scratch(records, line.programs, *map(tl.constexpr, (tiling.block_m, *at_a_time)))
    group, dtype = shapes.heads // shapes.key.heads, _TRITON_DTYPES[shapes.dtype]
    spec = Spec._make(map(tl.constexpr, (*tiling[:2], group, dtype, shapes.value.dim, block_v, is_prefix)))
    call.script.launch(
        attention_kernel,
        (line.programs,),
        *(call.query, kv, call.scoring, output, call.lengths, call.band),
        *(
            table,
            scratch and scratch.records,
            earlier and (earlier, scratch),
            call.status,
            table_stride,
            shapes.key.heads,
        ),
        *line[:4],
        *shapes[:6],
        SPEC=spec,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return None if earlier else scratch


def _merge(call: _Call, kv: KeysAndValues, output: Output, scratch: Scratch | None) -> None:
    if scratch is not None:
        grid = (scratch.BLOCK_M.value // scratch.ROWS.value, scratch.programs)
        sizes = {"DIM": call.shapes.value.dim, "BLOCK_V": _width(kv.value)}
        call.script.launch(merge_parts_kernel, grid, scratch, output, **sizes)
