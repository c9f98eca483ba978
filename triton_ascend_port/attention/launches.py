"""The flat entry point: checks a call, turns it into the kernels' arguments, and launches them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import cdiv, describe, launch, next_power_of_2, raise_reported, status_word
from . import plan
from .kernels.arguments import Band, Cache, KeysAndValues, LengthTables, Output, Pages, Query, Scoring, Spec, View
from .kernels.attend import attention_kernel
from .kernels.parts import Scratch, merge_parts_kernel, record_size
from .operands import Operands, Options, Shapes, check
from .schedule import AttentionSchedule, Demand, Tables, dense
from .storage import (
    BYTES,
    broadcast_strides,
    cache_argument,
    directory_of,
    lse_view,
    packing_of,
    plain_output,
    token_view,
)

_TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


class _Call(NamedTuple):
    """What every launch of one call shares."""

    shapes: Shapes
    query: Query
    scoring: Scoring
    lengths: LengthTables
    band: Band
    device: torch.device


class _Listing(NamedTuple):
    """One of the two lists of tensors, as `cache_argument` takes it."""

    packing: str
    directory: Tensor | None = None
    unit: int = 1


def attend(
    x: Operands,
    options: Options,
    k_list: Sequence[Tensor] = (),
    v_list: Sequence[Tensor] = (),
    schedule: AttentionSchedule | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_attention` without its option objects. With lists, `x.k` and `x.v` are their first tensors, as batches."""
    shapes = check(x, options, [tensor.shape[0] for tensor in k_list])
    device = x.q.device
    out = torch.empty(shapes.out_shape, dtype=shapes.out_dtype, device=device) if x.out is None else x.out
    lse = x.lse
    if lse is None and options.wants_lse:
        lse = torch.empty(shapes.lse_shape, dtype=torch.float32, device=device)
    if out.numel() == 0:
        return out, lse

    capacities, listings = _list(k_list, v_list, shapes.dtype) if k_list else (None, None)
    main_dim = _main_dim(x, shapes) if listings is None else shapes.key.dim
    kv = _keys_and_values(x, shapes, x.k, x.v, x.page_table, main_dim, listings)
    lengths = LengthTables(
        *(x.query_starts, x.query_lens, x.query_padding, x.kv_starts, x.kv_lens, x.kv_padding),
        *(capacities, x.prefix_length, _constant(shapes.has_prefix)),
    )
    band = Band(options.band_first, options.band_last, _constant(options.top_left))
    call = _Call(shapes, _query(x, main_dim), _scoring(x, options, shapes, main_dim), dense(lengths), band, device)
    prefix_out, prefix_lse = _attend_to_prefix(call, x, main_dim) if shapes.prefix_rows else (None, None)
    output = Output(
        token_view(out),
        None if lse is None else lse_view(lse),
        None if x.sinks is None else View(x.sinks, x.sinks.stride()),
        prefix_out,
        prefix_lse,
        _broadcast(x.out_scale, shapes.out_shape[-2:]),
        _broadcast(x.out_offset, shapes.out_shape[-2:]),
        options.empty_lse,
        options.keyless_lse,
        _constant(options.keyless_offset),
    )

    group = shapes.heads // shapes.key.heads
    table_stride = 0 if x.page_table is None else x.page_table.stride(0)
    if any(isinstance(member, Tensor) for member in lengths):
        packed = x.query_starts is not None
        max_rows = group * min(shapes.query_rows, (packed and options.max_query_len) or shapes.query_rows)
        mean_rows = group * cdiv(shapes.query_rows, shapes.batch)
        footprint = _footprint(call, kv, False)
        heights = plan.heights(max_rows, mean_rows, group, packed and shapes.batch > 1, footprint, describe(device))
        demand = Demand(heights, group, packed, shapes[:6], band)
        tables = (Tables if schedule is None or k_list else schedule.tables)(demand, lengths, device)
        scratches = [
            _launch(call, kv, output, height.tiling, words, table_stride)
            for height, words in zip(heights, tables.words, strict=True)
        ]
        _merge(call, kv, output, scratches)
    else:
        first, last = options.band_first, options.band_last
        span = shapes.kv_rows if first is None or last is None else max(last - first + 1, 0)
        _attend_uniformly(call, kv, output, shapes.batch, group * shapes.query_rows, shapes.kv_rows, span, False)
    raise_reported(device)
    return out, lse


def upload(name: str, values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host integers on the device, without waiting for it."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name} is on the host, so every replay of this graph would reuse it; pass a tensor on {device}"
        )
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True).to(device, non_blocking=True)


def _list(k_list: Sequence[Tensor], v_list: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[_Listing]]:
    k_entries, k_packing, k_unit = directory_of("k", k_list, dtype)
    v_entries, v_packing, v_unit = directory_of("v", v_list, dtype)
    capacities = [tensor.shape[0] for tensor in k_list]
    if capacities != [tensor.shape[0] for tensor in v_list]:
        raise ValueError(f"v's tensors must have the lengths of k's, {capacities}, got {[len(v) for v in v_list]}")
    words = upload("a list of k or v", k_entries + v_entries + capacities, torch.int64, k_list[0].device)
    of_k, of_v, uploaded = words.split(len(k_entries))
    return uploaded, [_Listing(k_packing, of_k, k_unit), _Listing(v_packing, of_v, v_unit)]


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
    listings: Sequence[_Listing] | None = None,
) -> KeysAndValues:
    of_k, of_v = listings or (_Listing(packing_of(k, shapes.dtype)), _Listing(packing_of(v, shapes.dtype)))
    key = cache_argument(k, shapes.key, of_k.packing, main_dim, x.k_scale, x.k_offset, *of_k[1:])
    value = cache_argument(v, shapes.value, of_v.packing, shapes.value.dim, x.v_scale, x.v_offset, *of_v[1:])
    rope = pages = None
    if x.k_rope is not None and shapes.rope is not None:
        rope = cache_argument(x.k_rope, shapes.rope, "none", shapes.rope.dim)
    elif main_dim < shapes.key.dim:
        tail = k[:, :, :, main_dim // k.shape[4] :] if k.ndim == 5 else k[..., main_dim:]
        rope = cache_argument(tail, shapes.key, "none", shapes.key.dim - main_dim)
    if page_table is not None:
        pages = Pages(page_table, page_table.stride(-1), k.shape[0], _constant(max(k.shape[1], 1)))
    # Meta tensors all have address 0, so there storage tells them apart.
    same_start = k.data_ptr() == v.data_ptr() and (not k.is_meta or k.untyped_storage() is v.untyped_storage())
    same = (
        same_start and not listings and key.words.strides == value.words.strides and key.format[:5] == value.format[:5]
    )
    return KeysAndValues(key, value, rope, pages, _constant(same and k.dtype == v.dtype))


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
        _constant(options.mask_hides),
        _constant(rope),
        _constant(late),
    )


def _broadcast(tensor: Tensor | None, shape: Sequence[int]) -> View | None:
    return None if tensor is None else View(tensor, broadcast_strides("", tensor, shape))


def _width(cache: Cache | None) -> int:
    return 0 if cache is None else cache.format.BLOCK.value * cache.format.PIECES.value


def _footprint(call: _Call, kv: KeysAndValues, is_prefix: bool) -> plan.Footprint:
    scoring, operand = call.scoring, call.shapes.dtype.itemsize
    caches = [cache for cache in (kv.key, kv.rope, None if kv.VALUE_IS_KEY else kv.value) if cache is not None]
    planes = [plane for plane in (scoring.bias, scoring.mask) if plane is not None]
    for cache in (kv.key, kv.value) if is_prefix else ():
        if cache.format.SCALES.value == "position":
            planes += [factors for factors in (cache.scale, cache.offset) if factors is not None]
    converted = [cache for cache in caches if cache.words.data.dtype != call.shapes.dtype or operand == 4]
    return plan.Footprint(
        query_bytes=(_width(kv.key) + _width(kv.rope)) * operand * (operand // 2),  # fp32 is split into two tf32
        value_width=_width(kv.value),
        key_bytes=sum(cache.format.BLOCK.value * cache.words.data.element_size() for cache in caches),
        widened_bytes=sum(_width(cache) * operand * (operand // 2) for cache in converted),
        score_bytes=sum(plane.data.element_size() for plane in planes),
        paged=kv.pages is not None,
        plain=bool(scoring.SCALE_LATE) and not planes and scoring.tree is None and not converted and not is_prefix,
    )


def _attend_to_prefix(call: _Call, x: Operands, main_dim: int) -> tuple[View, View]:
    """Run all the batch's queries against the prefix as one sequence. The main pass folds the result into its own."""
    shapes = call.shapes
    if x.prefix_key is not None and x.prefix_value is not None:
        kv = _keys_and_values(x, shapes, x.prefix_key, x.prefix_value, None, main_dim)
    else:
        kv = _keys_and_values(x, shapes, x.k, x.v, x.prefix_pages, main_dim)
    out = token_view(torch.empty(shapes.out_shape, dtype=torch.float32, device=call.device))
    lse = token_view(torch.empty((*shapes.out_shape[:-1], 1), dtype=torch.float32, device=call.device))
    output = plain_output(out, lse, -math.inf)
    rows = math.prod(shapes.out_shape[:-1]) // shapes.key.heads
    _attend_uniformly(call, kv, output, 1, rows, shapes.prefix_rows, shapes.prefix_rows, True)
    return out, lse


def _attend_uniformly(
    call: _Call, kv: KeysAndValues, output: Output, sequences: int, rows: int, keys: int, span: int, is_prefix: bool
) -> None:
    footprint = _footprint(call, kv, is_prefix)
    tiling = plan.tiling(min(rows, 128), footprint, describe(call.device))
    line = plan.line(sequences, rows, call.shapes.key.heads, keys, span, tiling, footprint.key_bytes)
    _merge(call, kv, output, [_launch(call, kv, output, tiling, line, 0, is_prefix)])


def _launch(
    call: _Call,
    kv: KeysAndValues,
    output: Output,
    tiling: plan.Tiling,
    work: Tensor | plan.Line,
    table_stride: int,
    is_prefix: bool = False,
) -> Scratch | None:
    """Launch attention over a table's tiles or a uniform line. Returns the parts that are left to merge."""
    shapes, block_v = call.shapes, _width(kv.value)
    table, line = (work, plan.Line(0, 0, 0, 0, tiling.programs, True)) if isinstance(work, Tensor) else (None, work)
    scratch = None
    if line.cut:
        size = line.programs * record_size.fn(tiling.block_m, block_v)
        records = torch.empty(size, dtype=torch.float32, device=call.device)
        scratch = Scratch(
            records, line.programs, *map(_constant, (tiling.block_m, *plan.merge_tile(tiling.block_m, block_v)))
        )
    spec = _spec(
        *tiling[:2],
        shapes.heads // shapes.key.heads,
        _TRITON_DTYPES[shapes.dtype],
        shapes.value.dim,
        block_v,
        is_prefix,
    )
    launch(
        attention_kernel,
        (line.programs,),
        call.device,
        *(call.query, kv, call.scoring, output, call.lengths, call.band),
        *(table, scratch and scratch.records, status_word(call.device), table_stride, shapes.key.heads),
        *line[:4],
        *shapes[:6],
        SPEC=spec,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return scratch


@functools.cache
def _spec(*members: object) -> Spec:
    return Spec(*map(tl.constexpr, members))


def _merge(call: _Call, kv: KeysAndValues, output: Output, scratches: Sequence[Scratch | None]) -> None:
    if cut := tuple(scratch for scratch in scratches if scratch is not None):
        programs = max(scratch.programs for scratch in cut)
        chunks = max(scratch.BLOCK_M.value // scratch.ROWS.value for scratch in cut)
        grid = (programs, chunks, len(cut))
        launch(merge_parts_kernel, grid, call.device, cut, output, DIM=call.shapes.value.dim, BLOCK_V=_width(kv.value))
