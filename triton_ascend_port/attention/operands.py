"""One call as flat tensors and scalars, and everything that the host can check about it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import FLOATS, INDICES, check_dtype, check_tensor
from .kernels.arguments import LengthTables
from .storage import BYTES, MAX_DIM, Stored, broadcast_strides, check_writable, describe_cache

FLAGS = (torch.bool, torch.int8, torch.uint8)
MAX_TOKENS = 2**29  # positions, diagonals and bands then add up within 32 bits


class Operands(NamedTuple):
    """The tensors of a call, under the names that errors use."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None
    lse: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    k_offset: Tensor | None
    v_scale: Tensor | None
    v_offset: Tensor | None
    q_rope: Tensor | None
    k_rope: Tensor | None
    page_table: Tensor | None
    query_starts: Tensor | None
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    query_lens: Tensor | None
    query_padding: Tensor | None
    kv_padding: Tensor | None
    prefix_key: Tensor | None
    prefix_value: Tensor | None
    prefix_length: Tensor | None
    prefix_pages: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    probability_scale: Tensor | None
    out_scale: Tensor | None
    out_offset: Tensor | None
    kv_capacities: Tensor | None  # of lists of tensors, whose first ones are then `k`, `v` and `k_rope`
    directories: Tensor | None


# Where the tensors of `LengthTables` are.
LENGTHS = tuple(map(Operands._fields.index, (*LengthTables._fields[:7], "prefix_length")))


class Options(NamedTuple):
    scale: float | None
    softcap: float | None
    band_first: int | None
    band_last: int | None
    top_left: bool
    mask_hides: bool
    mask_is_tree: bool
    k_by_position: bool
    v_by_position: bool
    max_query_len: int | None
    prefix_tokens: int | None
    out_dtype: torch.dtype | None  # of a quantised output
    wants_lse: bool
    empty_lse: float
    keyless_lse: float
    keyless_offset: bool
    ends_only: bool  # `query_starts` and `kv_starts` lack their leading 0


class Shapes(NamedTuple):
    """What the checks found. The first six members are the kernels' `Sizes`."""

    batch: int
    query_rows: int
    kv_rows: int
    prefix_rows: int
    max_queries: int | None
    max_positions: int | None
    heads: int
    key: Stored
    value: Stored
    rope: Stored | None
    has_prefix: bool
    plane_columns: int | None  # that the mask and the bias both have
    dtype: torch.dtype  # that the products are computed in
    out_dtype: torch.dtype
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]


def check(x: Operands, options: Options, listed: tuple[int, int] | None) -> Shapes:
    """Refuse what cannot run. `listed` is the number of tensors in lists of caches, and the most keys in one."""
    packed = x.query_starts is not None
    check_tensor("q", x.q, (*FLOATS, *BYTES))
    if x.q.ndim != (3 if packed else 4):
        raise ValueError(
            "q must be [batch, seq, heads, dim], or [tokens, heads, dim] with lengths.query_starts; "
            f"got {list(x.q.shape)} {'with' if packed else 'without'} query_starts"
        )
    batch = x.q.shape[0] if x.query_starts is None else x.query_starts.numel() - (not options.ends_only)
    query_rows, heads, dim = x.q.shape[-3:]

    key = describe_cache("k", x.k, x.k_scale, x.k_offset, options.k_by_position, batch)
    value = describe_cache("v", x.v, x.v_scale, x.v_offset, options.v_by_position, batch)
    if key.dim != dim:
        raise ValueError(f"k's head size is {key.dim} but q's is {dim}")
    if not key.heads or heads % key.heads:
        raise ValueError(
            f"q has {heads} heads, which must be a multiple of k's {key.heads}; q is {list(x.q.shape)} and k is "
            f"{list(x.k.shape)}. Heads come after tokens: pass a heads-first tensor as x.transpose(-3, -2)"
        )
    _check_same_slots("v", value, key)
    rope = _check_rope(x, key, batch)
    dtype = _check_dtypes(x)
    kv_rows = _check_lengths(x, batch, not options.ends_only, key, listed)
    prefix_rows = _check_prefix(x, options, key, value)
    has_prefix = x.prefix_key is not None or x.prefix_pages is not None
    if max(kv_rows + prefix_rows, x.q.shape[:-1].numel() // key.heads) > MAX_TOKENS:
        raise ValueError(f"q {list(x.q.shape)} or its {kv_rows + prefix_rows} keys pass the limit of {MAX_TOKENS} rows")

    # What the device's lengths will be checked against; without them, the check is made here.
    known_keys = None if x.kv_lens is not None or x.kv_starts is not None else kv_rows
    known_keys = None if known_keys is None or x.prefix_length is not None else known_keys + prefix_rows
    planes = _check_planes(x, options, batch, heads, has_prefix)
    columns = {name: plane.shape[-1] for name, plane in planes.items()}
    plane_columns = min(columns.values(), default=None)
    columns |= {name: cache.positions for name, cache in (("k_scale", key), ("v_scale", value)) if cache.positions >= 0}
    for name, count in columns.items():
        if known_keys is not None and count < known_keys:
            raise ValueError(f"{name} covers {count} keys, but there are {known_keys}")
    query_limits = [plane.shape[-2] for plane in planes.values() if plane.shape[-2] > 1]
    if options.mask_is_tree and x.mask is not None and x.mask.ndim == 3:
        query_limits.append(x.mask.shape[1])
    max_queries = min(query_limits, default=None)
    if not packed and max_queries is not None and max_queries < query_rows:
        raise ValueError(f"the mask and the bias must have a row for each of {query_rows} queries, got {max_queries}")

    out_shape, lse_shape = result_shapes(x.q, value.dim)
    return Shapes(
        batch,
        query_rows,
        kv_rows,
        prefix_rows,
        max_queries if packed else None,
        min(columns.values(), default=None) if known_keys is None else None,
        heads,
        key,
        value,
        rope,
        has_prefix,
        plane_columns,
        dtype,
        _check_outputs(x, options, dtype, out_shape, lse_shape),
        out_shape,
        lse_shape,
    )


def result_shapes(q: Tensor, value_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the output and of the log-sum-exp."""
    return (*q.shape[:-1], value_dim), (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def _check_same_slots(name: str, cache: Stored, key: Stored) -> None:
    if (cache.slots, cache.heads) != (key.slots, key.heads):
        wanted, got = [*key.slots, key.heads], [*cache.slots, cache.heads]
        raise ValueError(f"{name} must have k's tokens and heads, {wanted}, got {got}")


def _check_rope(x: Operands, key: Stored, batch: int) -> Stored | None:
    if x.q_rope is None and x.k_rope is None:
        return None
    if x.q_rope is None or x.k_rope is None:
        raise ValueError("rope must be a pair (q_rope, k_rope)")
    check_tensor("k_rope", x.k_rope, FLOATS)
    rope = describe_cache("k_rope", x.k_rope, None, None, False, batch)
    _check_same_slots("k_rope", rope, key)
    check_tensor("q_rope", x.q_rope, [x.k_rope.dtype], (*x.q.shape[:-1], rope.dim))
    if rope.dim > 128 or key.dim + rope.dim > MAX_DIM + 64:
        raise ValueError(f"k_rope's head size must be at most {min(128, MAX_DIM + 64 - key.dim)}, got {rope.dim}")
    if x.q.dtype in BYTES and key.scales == "channel":
        raise ValueError("with a quantised q the scales multiply the rope product, so k_scale cannot be per channel")
    return rope


def compute_dtype(x: Operands) -> torch.dtype:
    return x.q.dtype if x.q.dtype in FLOATS else torch.float16 if x.q_rope is None else x.q_rope.dtype


def _check_dtypes(x: Operands) -> torch.dtype:
    dtype = compute_dtype(x)
    if x.q.dtype not in FLOATS:
        check_dtype("k, with a quantised q,", x.k.dtype, (*BYTES, torch.int32))
    for name, data, scale in (("k", x.k, x.k_scale), ("v", x.v, x.v_scale)):
        if data.dtype not in FLOATS and scale is None:
            raise TypeError(f"{name} is {data.dtype} and needs a scale: pass Quantized({name}, scale)")
    for name, tensor in (("k", x.k), ("v", x.v), ("q_rope", x.q_rope)):
        if tensor is not None and tensor.dtype in FLOATS and tensor.dtype != dtype:
            raise TypeError(f"{name} must be {dtype} to go with q, or quantised; got {tensor.dtype}")
    if x.q_scale is not None:
        check_tensor("q_scale", x.q_scale, FLOATS)
        broadcast_strides("q_scale", x.q_scale, (*x.q.shape[:-1], 1))
    if x.probability_scale is not None:
        check_tensor("probability_scale", x.probability_scale, FLOATS)
        broadcast_strides("probability_scale", x.probability_scale, (1,))
    return dtype


def _check_lengths(x: Operands, batch: int, leading: int, key: Stored, listed: tuple[int, int] | None) -> int:
    """Returns the most keys that a length may count."""
    for name, tensor, size in (
        ("query_starts", x.query_starts, max(batch, 0) + leading),
        ("kv_starts", x.kv_starts, batch + leading),
        ("query_lens", x.query_lens, batch),
        ("kv_lens", x.kv_lens, batch),
    ):
        if tensor is not None:
            check_tensor(name, tensor, INDICES, (size,))
    for name in ("query_padding", "kv_padding", "prefix_length"):
        if (tensor := getattr(x, name)) is not None:
            check_tensor(name, tensor, INDICES)
            broadcast_strides(name, tensor, (1,))
    for name, rivals in (
        ("query_starts", ("query_lens", "query_padding")),
        ("kv_starts", ("kv_lens", "kv_padding", "page_table")),
        ("kv_padding", ("page_table", "prefix_key")),
        ("prefix_key", ("k_rope", "prefix_pages")),
    ):
        for rival in rivals if getattr(x, name) is not None else ():
            if getattr(x, rival) is not None:
                raise ValueError(f"{name} and {rival} cannot be used together")
    for name, needed in (("page_table", "kv_lens"), ("kv_padding", "kv_lens"), ("query_padding", "query_lens")):
        if getattr(x, name) is not None and getattr(x, needed) is None:
            raise ValueError(f"{name} needs lengths.{needed}")
    if batch == 0 and x.q.numel():
        raise ValueError(f"query_starts names no sequence, but q has {x.q.shape[0]} tokens")

    if (x.k.ndim == 3) != (x.kv_starts is not None):
        raise ValueError(
            "k must be [batch, seq, heads, dim], [pages, page_size, heads, dim] with a page_table, "
            f"or [tokens, heads, dim] with lengths.kv_starts; got {list(x.k.shape)}"
        )
    if listed:
        for name in ("page_table", "kv_padding"):
            if getattr(x, name) is not None:
                raise ValueError(f"{name} cannot be used with lists of k and v")
        if listed[0] != batch:
            raise ValueError(f"k must list a tensor for each of {batch} sequences, got {listed[0]}")
        return listed[1]
    if x.page_table is not None:
        check_tensor("page_table", x.page_table, INDICES, (batch, "pages"))
        return x.page_table.shape[1] * key.slots[1] if key.slots[0] else 0
    if x.k.ndim > 3 and key.slots[0] != batch:
        raise ValueError(f"k's batch size is {key.slots[0]} but q's is {batch}; a paged cache needs a page_table")
    return key.slots[-1]


def _check_prefix(x: Operands, options: Options, key: Stored, value: Stored) -> int:
    """Returns the most tokens that the prefix may have."""
    if x.prefix_pages is not None:
        if x.page_table is None:
            raise ValueError("prefix.pages needs a paged cache: pass a page_table, or prefix.key and prefix.value")
        check_tensor("prefix.pages", x.prefix_pages, INDICES, ("pages",))
        rows = x.prefix_pages.shape[0] * key.slots[1] if key.slots[0] else 0
    elif x.prefix_key is not None or x.prefix_value is not None:
        rows = 0 if x.prefix_key is None or x.prefix_key.ndim != 3 else x.prefix_key.shape[0]
        for name, tensor, own, cache in (("key", x.prefix_key, x.k, key), ("value", x.prefix_value, x.v, value)):
            stored_dim = cache.dim // 8 if own.dtype == torch.int32 else cache.dim
            check_tensor(f"prefix.{name}", tensor, [own.dtype], (rows or "tokens", cache.heads, stored_dim))
            if cache.scales == "slot":
                raise ValueError(f"prefix.{name} has no slot in the {name}s' scales; use by_position or prefix.pages")
        if x.prefix_value is not None and x.prefix_value.shape[0] != rows:
            raise ValueError(f"prefix.value has {x.prefix_value.shape[0]} tokens but prefix.key has {rows}")
    else:
        return 0
    if options.prefix_tokens is not None and options.prefix_tokens > rows:
        raise ValueError(f"prefix.length is {options.prefix_tokens}, but the prefix holds {rows} tokens")
    return rows if options.prefix_tokens is None else options.prefix_tokens


def _check_planes(x: Operands, options: Options, batch: int, heads: int, has_prefix: bool) -> dict[str, Tensor]:
    """Returns those of the mask and the bias that have a column for every key."""
    planes = {}
    if x.bias is not None:
        check_tensor("bias", x.bias, FLOATS)
        planes["bias"] = x.bias
    if x.mask is not None:
        if x.mask.dtype in FLOATS:
            raise TypeError(f"mask must be bool, int8 or uint8, got {x.mask.dtype}; pass an additive mask as bias")
        check_tensor("mask", x.mask, FLAGS)
        if not options.mask_is_tree:
            planes["mask"] = x.mask
        elif has_prefix:
            raise ValueError("a tree mask and a shared prefix cannot be used together")
        elif x.mask.ndim != 1 or x.query_starts is None:
            side = x.mask.shape[1] if x.mask.ndim == 3 else "queries"
            check_tensor("a tree mask", x.mask, shape=(batch, side, side))
    for name, plane in planes.items():
        if plane.ndim < 2:
            raise ValueError(f"{name} must be [batch, heads, queries, keys] or its last axes, got {list(plane.shape)}")
        broadcast_strides(name, plane, (batch, heads, *plane.shape[-2:]))
    return planes


def _check_outputs(
    x: Operands, options: Options, dtype: torch.dtype, out_shape: tuple, lse_shape: tuple
) -> torch.dtype:
    if x.sinks is not None:
        check_tensor("sinks", x.sinks, FLOATS, out_shape[-2:-1])
    for name, factor in (("quantize_out.scale", x.out_scale), ("quantize_out.offset", x.out_offset)):
        if factor is not None:
            check_tensor(name, factor, FLOATS)
            broadcast_strides(name, factor, out_shape[-2:])
    if options.out_dtype is not None:
        check_dtype("quantize_out.dtype", options.out_dtype, BYTES)
    if x.out is not None:
        check_tensor("out", x.out, FLOATS if options.out_dtype is None else [options.out_dtype], out_shape)
    if x.lse is not None:
        check_tensor("lse", x.lse, [torch.float32], lse_shape)
    for name, result in (("out", x.out), ("lse", x.lse)):
        if result is not None:
            check_writable(name, result)
    return options.out_dtype or dtype
