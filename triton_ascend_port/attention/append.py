"""`append_kv`: writes new tokens into any cache that attention reads, quantising on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.quantized import peak_magnitude, round_to_int8
from ..runtime import message_code, next_power_of_2, raise_reported, report, status_word
from ..runtime.checks import FLOATS, INDICES, check_tensor
from ..runtime.operators import register, watched
from ..runtime.script import Layout, Memo, Script, layouts_of, stand_in, stand_ins
from .kernels.arguments import Cache, View
from .kernels.cache import slot_pointers, word_offsets
from .options import Quantized, unpack_quantized
from .storage import cache_argument, check_writable, describe_cache, is_per_token

_BAD_SLOT = message_code("slots[{index}] is {value}, past the end of the cache")
_INPUTS = ("slots", *(side + part for side in "kv" for part in ("", "_cache", "_cache_scale", "_cache_offset")))
_TOKENS = tuple(map(_INPUTS.index, ("slots", "k", "v")))

_scripts = Memo(256)


def append_kv(
    k: Tensor, v: Tensor | None, k_cache: Tensor | Quantized, v_cache: Tensor | Quantized | None, slots: Tensor
) -> None:
    """Write token `i` of `k` and `v` to page `slots[i] // page_size`, place `slots[i] % page_size`, in one launch.

    Args:
        k, v: `[tokens, kv_heads, dim]`. For MLA pass the latent and the rope keys, or one tensor and None.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]` with any strides and `dim` perhaps split in two, or
            `[slots, kv_heads, dim]`. A dense cache counts as one page for each sequence. A plain tensor has the
            tokens' dtype. A `Quantized` one takes floats: a scale for the tensor, its heads or its channels is read,
            and a scale (and offset) for each token is chosen to fit that token and written.
        slots: int32 or int64 `[tokens]`, all different. Negative ones are skipped, as are tokens past the last slot.

    Raises:
        DeviceValueError: a slot is past the end of the cache. That token is skipped.
    """
    if (v is None) != (v_cache is None):
        raise ValueError("v and v_cache must both be given, or both be None")
    (*of_k, k_by_position), (*of_v, v_by_position) = unpack_quantized(k_cache), unpack_quantized(v_cache)
    if k_by_position or v_by_position:
        raise ValueError("a slot does not tell a token's position, so a cache's scale cannot be by_position")
    inputs = [slots, k, *of_k, v, *of_v]
    if not watched(*inputs):
        _append(inputs)
        return
    _operator(slots, k, *_written_then_read(*of_k), v, *_written_then_read(*of_v))


def _written_then_read(cache: Any, scale: Any, offset: Any) -> tuple[Any, Any, Any, Any, Any]:
    """torch must be told which factors are written: those of each token."""
    if isinstance(scale, Tensor) and is_per_token(scale):
        return cache, scale, offset, None, None
    return cache, None, None, scale, offset


def _keys_then_values(slots: Tensor, *sides: Any) -> list[tuple[Any, ...]]:
    return [(slots, *side, *[None] * 6) for side in (sides[:6], sides[6:]) if side[0] is not None]


@register(
    "append_kv",
    writes=["k_cache", "k_scale", "k_offset", "v_cache", "v_scale", "v_offset"],
    split=_keys_then_values,
)
def _operator(
    slots: Tensor,
    k: Tensor,
    k_cache: Tensor,
    k_scale: Tensor | None,
    k_offset: Tensor | None,
    k_fixed_scale: Tensor | None,
    k_fixed_offset: Tensor | None,
    v: Tensor | None,
    v_cache: Tensor | None,
    v_scale: Tensor | None,
    v_offset: Tensor | None,
    v_fixed_scale: Tensor | None,
    v_fixed_offset: Tensor | None,
) -> None:
    k_factors = (k_fixed_scale, k_fixed_offset) if k_scale is None else (k_scale, k_offset)
    v_factors = (v_fixed_scale, v_fixed_offset) if v_scale is None else (v_scale, v_offset)
    _append([slots, k, k_cache, *k_factors, v, v_cache, *v_factors])


def _append(inputs: list[Any]) -> None:
    run_append(append_script(inputs), inputs)


def append_script(inputs: list[Any]) -> Script:
    """`inputs` are the slots, and for the keys and then the values: tokens, cache, scale and offset."""
    layouts = layouts_of(_INPUTS, inputs)
    key, counts = list[Any](layouts), []
    for place in _TOKENS:  # their number is not part of the script
        if (layout := layouts[place]) and layout[0]:
            key[place] = layout[0][1:], *layout[1:], None
            counts.append(layout[0][0])
    if (script := _scripts.get(tuple(key))) is None or min(counts) < counts[0]:
        script = _plan(layouts)
        if counts[0]:
            _scripts.keep(tuple(key), script)
    return script


def run_append(script: Script, inputs: list[Any]) -> None:
    device, count = inputs[0].device, inputs[0].shape
    if count[0]:
        script.run([*inputs, status_word(device)], device, count)
    raise_reported(device)


def _plan(layouts: tuple[Layout | None, ...]) -> Script:
    inputs = stand_ins(_INPUTS, layouts)
    slots, k, v, status = inputs[0], inputs[1], inputs[5], stand_in(len(inputs), (1,), (1,), torch.int64)
    check_tensor("slots", slots, INDICES, ("tokens",))
    named: list[Any] = [("k", *inputs[1:5]), ("v", *inputs[5:])][: 1 + (v is not None)]
    sources, caches, pagings = zip(*(_destination(slots, *each) for each in named), strict=True)
    if pagings[0] != pagings[-1]:
        raise ValueError(f"v_cache must have k_cache's pages, page size and heads, {pagings[0]}, got {pagings[-1]}")
    pages, page_size, heads = pagings[0]
    script, block_heads = Script([*inputs, status], numbers=1), next_power_of_2(heads)
    script.launch(
        append_kernel,
        script.numbers,
        *(sources, caches, View(slots, slots.stride()), status, pages * page_size, page_size),
        HEADS=heads,
        BLOCK_HEADS=block_heads,
        num_warps=4 if block_heads * k.shape[2] <= 4096 else 16,
    )
    return script


def _destination(
    slots: Tensor, name: str, tokens: Tensor, data: Tensor, scale: Tensor | None, offset: Tensor | None
) -> tuple[View, Cache, tuple[int, ...]]:
    cache_name = f"{name}_cache"
    stored = describe_cache(cache_name, data, scale, offset, False, 0)
    check_writable(cache_name, data)
    packing, dim = "none", stored.dim
    if scale is None:
        dim //= 8 if data.dtype == torch.int32 else 1
    elif data.dtype == torch.int32:
        packing = "int4"
    check_tensor(name, tokens, None if scale is None else FLOATS)
    if scale is None and tokens.dtype != data.dtype:
        quantising = tokens.dtype in FLOATS and data.dtype not in FLOATS
        fix = f"; to quantise it, pass Quantized({cache_name}, scale)" * quantising
        raise TypeError(f"{name} must be {data.dtype} like {cache_name}, got {tokens.dtype}{fix}")
    if tokens.shape[1:] != (stored.heads, dim):
        raise ValueError(
            f"{name} must have shape [tokens, {stored.heads}, {dim}], as {cache_name} is read as "
            f"[pages, page_size, heads, dim]; got {list(tokens.shape)} and {list(data.shape)}"
        )
    if tokens.shape[0] < slots.shape[0]:
        raise ValueError(f"{name} has {tokens.shape[0]} tokens, but there are {slots.shape[0]} slots")
    if scale is not None and stored.scales == "slot" and scale.shape[:-2] != stored.slots:
        raise ValueError(f"{cache_name}'s scale must start with {list(stored.slots)}, got {list(scale.shape)}")
    paging = (*(1, *stored.slots)[-2:], stored.heads)
    return View(tokens, tokens.stride()), cache_argument(data, stored, packing, dim, scale, offset), paging


@triton.jit(do_not_specialize=["capacity"])
def append_kernel(
    sources: tl.tuple,
    caches: tl.tuple,
    slots: View,
    status: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots.data + token * slots.strides[0]).to(tl.int64)
    report(status, _BAD_SLOT, token, slot, slot >= capacity)
    if (slot >= 0) & (slot < capacity):
        for which in tl.static_range(len(sources)):
            _write(sources[which], caches[which], token, slot // page_size, slot % page_size, HEADS, BLOCK_HEADS)


@triton.jit
def _write(
    source: View,
    cache: Cache,
    token: tl.tensor,
    page: tl.tensor,
    place: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = cache.format.PIECES
    head = tl.arange(0, BLOCK_HEADS).to(tl.int64)[:, None]
    channel = tl.arange(0, cache.format.BLOCK * PIECES).to(tl.int64)[None, :]
    live = (head < HEADS) & (channel < cache.format.WORDS * PIECES)
    offsets = token * source.strides[0] + head * source.strides[1] + channel * source.strides[2]
    x = tl.load(source.data + offsets, mask=live, other=0.0)

    if cache.scale is not None:
        x = _in_stored_units(x.to(tl.float32), cache, page, place, head, channel, live, HEADS)
        if cache.format.PACKING == "int4":
            nibbles = round_to_int8(tl.clamp(x, -8.0, 7.0)).to(tl.int32) & 15
            x = tl.sum((nibbles << (channel % 4 * 4).to(tl.int32)).reshape(BLOCK_HEADS, cache.format.BLOCK, 4), 2)
        elif cache.words.data.dtype.element_ty == tl.int8:
            x = round_to_int8(x)
    pointers = slot_pointers(cache.words, page, place, head) + word_offsets(cache.words, cache.format)[None, :]
    present = (head < HEADS) & (tl.arange(0, cache.format.BLOCK) < cache.format.WORDS)[None, :]
    tl.store(pointers, x.to(cache.words.data.dtype.element_ty), mask=present)


@triton.constexpr_function
def _largest(packing: str, dtype: tl.dtype) -> float:
    return 7.0 if packing == "int4" else {"int8": 127.0, "fp8e4nv": 448.0, "fp8e5": 57344.0}[dtype.name]


@triton.jit
def _in_stored_units(
    x: tl.tensor,
    cache: Cache,
    page: tl.tensor,
    place: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """`x / scale - offset`, with a token's own scale and offset chosen and stored first."""
    LARGEST: tl.constexpr = _largest(cache.format.PACKING, cache.words.data.dtype.element_ty)
    offset = 0.0
    if cache.format.SCALES == "slot":
        shared = cache.scale.strides[2] == 0  # type: ignore[union-attr]
        writes = head < tl.where(shared, 1, HEADS)
        middle = 0.0
        if cache.offset is not None:
            high = tl.max(tl.where(live, x, -float("inf")), 1, keep_dims=True)
            low = tl.min(tl.where(live, x, float("inf")), 1, keep_dims=True)
            middle = tl.where(shared, tl.max(high) + tl.min(low), high + low) / 2
        peak = peak_magnitude(tl.where(live, x - middle, 0.0), 1)[:, None]
        peak = tl.where(shared, peak_magnitude(peak, 0)[:, None], peak)
        # Keep a nearly constant token's offset small enough for its dtype to hold.
        peak = tl.where(peak < tl.abs(middle) / 4, tl.abs(middle) / 4, peak)
        scale = _stored(cache.scale, page, place, head, tl.div_rn(peak, LARGEST), writes)
        scale = tl.where(scale == 0, 1.0, scale)
        if cache.offset is not None:
            offset = _stored(cache.offset, page, place, head, middle / scale, writes)
    else:
        scale = _per_channel(cache.scale, head, channel, live)
        if cache.offset is not None:
            offset = _per_channel(cache.offset, head, channel, live)
    return tl.div_rn(x, tl.broadcast_to(scale, x.shape)) - offset


@triton.jit
def _stored(
    view: View, page: tl.tensor, place: tl.tensor, head: tl.tensor, factors: tl.tensor, writes: tl.tensor
) -> tl.tensor:
    """Store a token's factors, and return them as attention will read them."""
    factors = factors.to(view.data.dtype.element_ty)
    tl.store(slot_pointers(view, page, place, head), factors, mask=writes)
    return factors.to(tl.float32)


@triton.jit
def _per_channel(view: View, head: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(view.data + head * view.strides[2] + channel * view.strides[3], mask=live, other=1.0).to(tl.float32)
