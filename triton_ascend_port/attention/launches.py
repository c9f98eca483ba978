"""Turns a checked call into a script of launches."""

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
from .operands import LENGTHS, Operands, Options, Shapes
from .schedule import Demand, Kind
from .storage import (
    BYTES,
    broadcast_strides,
    cache_argument,
    lse_view,
    packing_of,
    plain_output,
    token_view,
    with_fixed_strides,
)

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


class _Pass(NamedTuple):
    """What one launch is compiled for."""

    tiling: plan.Tiling
    merge_tile: tuple[int, int] | None  # None if no tile is cut


class Family:
    """The calls that differ from one, given as stand-ins, only in their counts of sequences, queries and keys.

    A script's inputs are the operands, the status word and the tables. `shared` says whether `v` starts where `k` does,
    and the same of the prefix.
    """

    def __init__(
        self,
        x: Operands,
        options: Options,
        shapes: Shapes,
        shared: tuple[bool, bool],
        lists: Listings | None,
        card: Card,
    ) -> None:
        self._x, self._options, self._shapes, self._shared, self._card = x, options, shapes, shared, card
        self._main_dim = _main_dim(x, shapes) if lists is None else shapes.key.dim
        self._kv = _keys_and_values(x, shapes, x.k, x.v, x.page_table, self._main_dim, shared[0], lists)
        self._scoring = _scoring(x, options, shapes, self._main_dim)
        self._footprint = _footprint(shapes, self._scoring, self._kv, False)
        self._length_dtypes = tuple(getattr(x[place], "dtype", None) for place in LENGTHS)
        self._scripts: dict[tuple[_Pass, ...], Script] = {}

    def fit(
        self, shapes: Shapes, table_stride: int, max_query_len: int | None
    ) -> tuple[Script, tuple[int, ...], Demand | None]:
        """The script for a member of the family, its numbers, and the tables that it needs."""
        options, footprint, group = self._options, self._footprint, shapes.heads // shapes.key.heads
        numbers: tuple[int, ...] = (table_stride, *shapes[:3])
        band, demand = (options.band_first, options.band_last, options.top_left), None
        if any(self._length_dtypes):
            packed = self._x.query_starts is not None
            max_rows = group * min(shapes.query_rows, (packed and max_query_len) or shapes.query_rows)
            mean_rows = group * cdiv(shapes.query_rows, shapes.batch)
            heights = plan.heights(max_rows, mean_rows, group, packed and shapes.batch > 1, footprint, self._card)
            kind = Kind(heights, group, shapes.has_prefix, options.ends_only, band, shapes[3:6], self._length_dtypes)
            demand, pairs = Demand(kind, *shapes[:3]), shapes.batch * shapes.key.heads
            passes = tuple([_pass(height.tiling, True, footprint, pairs) for height in heights])
        else:
            span = shapes.kv_rows if band[0] is None or band[1] is None else max(band[1] - band[0] + 1, 0)
            work = shapes.batch, group * shapes.query_rows, shapes.key.heads, shapes.kv_rows, span
            only, line = _uniformly(footprint, self._card, *work)
            passes, numbers = (only,), (*numbers, *line[:5])
        if (script := self._scripts.get(passes)) is None:
            script = self._scripts[passes] = self._write(passes, listed=demand is not None)
        return script, numbers, demand

    def _write(self, passes: tuple[_Pass, ...], listed: bool) -> Script:
        x, options, shapes, kv = self._x, self._options, self._shapes, self._kv
        assert x.out is not None
        extras = range(len(x), len(x) + 1 + listed * len(passes))
        status, *tables = (stand_in(index, (1,), (1,), torch.int64) for index in extras)
        script = Script([*x, status, *tables], numbers=4 if listed else 9)
        constants = map(tl.constexpr, (shapes.has_prefix, options.ends_only))
        lengths = LengthTables._make((*(x[place] for place in LENGTHS), *constants))
        band = Band(options.band_first, options.band_last, tl.constexpr(options.top_left))
        call = _Call(shapes, _query(x, self._main_dim), self._scoring, lengths, band, status, self._card, script)

        prefix_out = prefix_lse = None
        if shapes.prefix_rows:
            prefix_out, prefix_lse = _attend_to_prefix(call, x, self._main_dim, self._shared)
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
        works: Sequence[Tensor | Sequence[int]] = tables if listed else [script.numbers[4:]]
        scratch = None
        for each, work in zip(passes, works, strict=True):
            scratch = _launch(call, kv, output, each, work, earlier=scratch)
        _merge(call, kv, output, scratch)
        return script


def _pass(tiling: plan.Tiling, cut: bool, footprint: plan.Footprint, pairs: int) -> _Pass:
    """For so many pairs of a sequence and a KV head."""
    return _Pass(
        tiling, plan.merge_tile(tiling.block_m, footprint.value_width, tiling.programs // pairs) if cut else None
    )


def _uniformly(
    footprint: plan.Footprint, card: Card, sequences: int, rows: int, heads: int, keys: int, span: int
) -> tuple[_Pass, plan.Line]:
    tiling = plan.tiling(min(rows, 128), footprint, card)
    line = plan.line(sequences, rows, heads, keys, span, tiling, footprint.key_bytes)
    return _pass(tiling, line.cut, footprint, sequences * heads), line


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
        pages = Pages(page_table, page_table.stride(-1), k.shape[0] - 1, tl.constexpr(max(k.shape[1], 1)))
    same = shared and key.words.strides == value.words.strides and key.format[:5] == value.format[:5]
    key, value = (with_fixed_strides(cache, pages is not None) for cache in (key, value))
    return KeysAndValues(key, value, rope and with_fixed_strides(rope, pages is not None), pages, tl.constexpr(same))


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
    footprint = _footprint(shapes, call.scoring, kv, True)
    only, line = _uniformly(footprint, call.card, 1, rows, shapes.key.heads, shapes.prefix_rows, shapes.prefix_rows)
    _merge(call, kv, output, _launch(call, kv, output, only, line, is_prefix=True))
    return out, lse


def _launch(
    call: _Call,
    kv: KeysAndValues,
    output: Output,
    each: _Pass,
    work: Tensor | Sequence[int],
    is_prefix: bool = False,
    earlier: Scratch | None = None,
) -> Scratch | None:
    """Launch attention over a table's tiles or a uniform `Line`. Returns the parts that are left to merge.

    Given an `earlier` launch's parts, it merges those and its own.
    """
    shapes, block_v, tiling = call.shapes, _width(kv.value), each.tiling
    table, line = (work, (0, 0, 0, 0, tiling.programs)) if isinstance(work, Tensor) else (None, work)
    table_stride, *sizes = call.script.numbers[:4]
    scratch = None
    if each.merge_tile:
        records = call.script.scratch(tiling.programs, record_size.fn(tiling.block_m, block_v))
        scratch = Scratch(records, tiling.programs, *map(tl.constexpr, (tiling.block_m, *each.merge_tile)))
    group, dtype = shapes.heads // shapes.key.heads, _TRITON_DTYPES[shapes.dtype]
    chained = call.card.chains and scratch is not None
    constants = *tiling[:2], group, dtype, shapes.value.dim, block_v, is_prefix, tiling.warps, chained
    call.script.launch(
        attention_kernel,
        (line[4],),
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
        *sizes,
        *shapes[3:6],
        SPEC=Spec._make(map(tl.constexpr, constants)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=plan.register_cap(tiling, call.card),
    )
    return None if earlier else scratch


def _merge(call: _Call, kv: KeysAndValues, output: Output, scratch: Scratch | None) -> None:
    if scratch is not None:
        grid = (scratch.BLOCK_M.value // scratch.ROWS.value, scratch.programs)
        sizes, early = {"DIM": call.shapes.value.dim, "BLOCK_V": _width(kv.value)}, call.card.chains
        call.script.launch(merge_parts_kernel, grid, scratch, output, **sizes, CHAINED=early, launch_pdl=early)
