"""The forms in which keys and values are stored, as attention reads them and `append_kv` writes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..gemm.operands import in_words
from ..runtime import next_power_of_2
from ..runtime.checks import FLOATS, HALF_FLOATS, check_tensor
from .kernels.arguments import Cache, Format, Output, View

BYTES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
MAX_DIM = 576

_PACKINGS = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.int32: "int4"}


class Stored(NamedTuple):
    slots: tuple[int, ...]  # (tokens,), (batch, tokens) or (pages, page_size)
    heads: int
    dim: int
    scales: str  # as in `Format`
    positions: int  # that scales by position cover, else -1
    scale_strides: tuple[int, ...] = ()
    offset_strides: tuple[int, ...] = ()


def broadcast_strides(name: str, tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of `tensor.expand(shape)`, with 0 for every size of 1."""
    missing = len(shape) - tensor.ndim
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(tensor.shape, shape[missing:], strict=True)):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got {list(tensor.shape)}")
    return (0,) * missing + tuple(
        stride * (size != 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def check_writable(name: str, result: Tensor) -> None:
    if result.numel() and any(size > 1 and not step for size, step in zip(result.shape, result.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded tensor, with strides {result.stride()}; pass a real one")


def head_size(data: Tensor) -> int:
    """Of a tensor of keys or values, whose dim may be split in two or hold int4."""
    words = data.shape[3] * data.shape[4] if data.ndim == 5 else data.shape[-1] if data.ndim else 0
    return words * (8 if data.dtype == torch.int32 else 1)


def is_per_token(scale: Tensor) -> bool:
    return scale.ndim > 2 and (scale.shape[-1] == 1 or max(scale.shape[:-2]) > 1) and scale.numel() != 1


def describe_cache(
    name: str, data: Tensor, scale: Tensor | None, offset: Tensor | None, by_position: bool, batch: int
) -> Stored:
    """Check a tensor of keys or values together with its scales."""
    check_tensor(name, data, (*FLOATS, *BYTES, torch.int32))
    if data.ndim not in (3, 4, 5):
        raise ValueError(f"{name} must be [batch or pages, tokens, heads, dim], got {list(data.shape)}")
    (*slots, heads, _), dim = data.shape[:4], head_size(data)
    if not 0 < dim <= MAX_DIM:
        raise ValueError(f"{name}'s head size must be in 1..{MAX_DIM}, got {dim}")
    if data.ndim == 5 and data.dtype == torch.int32 and data.stride(4) != 1:
        raise ValueError(
            f"{name} is int4 with its dim split in two, so its last stride must be 1, got {data.stride(4)}"
        )
    if scale is None:
        if offset is not None:
            raise ValueError(f"{name} has an offset but no scale")
        return Stored(tuple(slots), heads, dim, "none", -1)

    if data.dtype in FLOATS:
        raise TypeError(f"{name} has a scale, so it must be int8, float8 or int4 in int32; got {data.dtype}")
    check_tensor(f"{name}_scale", scale, FLOATS)
    if by_position:
        check_tensor(f"{name}_scale, by position,", scale, shape=("batch", "positions", "heads", 1))
        scales, shape = "position", [batch, scale.shape[1], heads, 1]
    elif is_per_token(scale):
        scales, shape = "slot", [*slots, heads, 1]
    else:
        scales, shape = "channel" if scale.ndim and scale.shape[-1] > 1 else "head", [*slots, heads, dim]
    leading = (0,) * (4 - len(shape))
    scale_strides = offset_strides = leading + broadcast_strides(f"{name}_scale", scale, shape)
    if offset is not None:
        check_tensor(f"{name}_offset", offset, FLOATS, scale.shape)
        offset_strides = leading + broadcast_strides(f"{name}_offset", offset, shape)
    return Stored(tuple(slots), heads, dim, scales, shape[1] if by_position else -1, scale_strides, offset_strides)


def token_view(tensor: Tensor) -> View:
    """`[batch, token, head, dim]`, of which a packed tensor lacks the first."""
    return View(tensor, (0, *tensor.stride()) if tensor.ndim == 3 else tensor.stride())


def lse_view(lse: Tensor) -> View:
    """`[batch, token, head]` of a tensor that is `[batch, head, token]`, or lacks the first."""
    return View(lse, (lse.stride(0) if lse.ndim == 3 else 0, lse.stride(-1), lse.stride(-2)))


def plain_output(out: View, lse: View, empty_lse: float) -> Output:
    return Output(out, lse, None, None, None, None, None, empty_lse, empty_lse, tl.constexpr(True))


def packing_of(data: Tensor, dtype: torch.dtype) -> str:
    """What a 16-bit word of `data` would hold, or "none" if it must be read element by element."""
    packing = _PACKINGS.get(data.dtype, "none")
    if packing in ("int8", "e4m3") and not (in_words(data) and dtype in HALF_FLOATS):
        return "none"
    return packing


def as_words(data: Tensor, packing: str) -> Tensor:
    if packing == "none":
        return data
    if data.stride(-1) != 1:  # int4: the two halves of each int32 become a split dim
        return (data[None] if data.ndim == 3 else data).unsqueeze(-1).view(torch.int16)
    return data.view(torch.int16)


def cache_argument(
    data: Tensor,
    stored: Stored,
    packing: str,
    dim: int,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    directory: Tensor | None = None,
    unit: int = 1,
) -> Cache:
    """The first `dim` channels of `data`, for a kernel."""
    words = as_words(data, packing)
    view = token_view(words)
    if data.ndim == 3 and words.ndim == 5:
        view = View(words, (0, *words.stride()[1:]))
    return Cache(
        view,
        directory,
        None if scale is None else View(scale, stored.scale_strides),
        None if offset is None else View(offset, stored.offset_strides),
        _format(
            packing, dim, words.shape[4] if words.ndim == 5 else 0, "none" if scale is None else stored.scales, unit
        ),
    )


def with_fixed_strides(cache: Cache, paged: bool) -> Cache:
    """Makes constants of the strides that change with neither length nor batch, so that addresses cost no multiply."""
    outer, token, *others = cache.words.strides
    if paged or not 0 < outer < token:
        token = tl.constexpr(token)
    return cache._replace(words=View(cache.words.data, (tl.constexpr(outer) if paged else outer, token, *others)))


def _format(packing: str, dim: int, run: int, scales: str, unit: int) -> Format:
    pieces = {"none": 1, "int4": 4}.get(packing, 2)
    words = dim // pieces
    return Format(*map(tl.constexpr, (packing, pieces, words, max(next_power_of_2(words), 16), run, scales, unit)))


def directory_of(name: str, tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[list[int], str, int]:
    """For a list of `[tokens, heads, dim]` tensors: the directory's entries, their packing, and the entries' unit."""
    first = tensors[0]
    for index, tensor in enumerate(tensors):
        check_tensor(f"{name}[{index}]", tensor, [first.dtype], ("tokens", *first.shape[1:]))
        if tensor.device != first.device or (tensor.numel() and tensor.stride(-1) != first.stride(-1)):
            raise ValueError(f"{name}[{index}] must have the device and the last stride of {name}[0]")
    packings = {packing_of(tensor, dtype) for tensor in tensors}
    packing = packings.pop() if len(packings) == 1 else "none"
    size = first.element_size()
    word = size if packing == "none" else 2
    distances = [
        distance if tensor.numel() else 0
        for tensor in tensors
        for distance in (tensor.data_ptr() - first.data_ptr(), tensor.stride(0) * size, tensor.stride(1) * size)
    ]
    unit = word if any(distance % 16 for distance in distances) else 16
    return [distance // unit for distance in distances], packing, unit // word
