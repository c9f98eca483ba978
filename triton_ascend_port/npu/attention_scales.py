"""Ascend's quantisation arguments, as the `Quantized` tensors that `fused_attention` takes."""

import torch
from torch import Tensor

from ..attention import Quantized
from ..runtime.checks import FLOATS, check_tensor
from .attention_layouts import native


def per_channel(name: str, factors: Tensor, heads: int, dim: int) -> Tensor:
    """One value, or `[heads, dim]` from any shape that lists the channels head by head."""
    check_tensor(name, factors, FLOATS)
    if factors.numel() == 1:
        return factors.reshape(1)
    sizes = [size for size in factors.shape if size != 1]
    if sizes not in ([heads * dim], [heads, dim]):
        raise ValueError(
            f"{name} must have one element, or {heads} x {dim} for the channels; got {list(factors.shape)}"
        )
    return factors.reshape(heads, dim)


def output_factors(name: str, factors: Tensor, heads: int, dim: int) -> Tensor:
    """The output's scale or offset, which is read flat whatever its shape."""
    check_tensor(name, factors, FLOATS)
    return factors.reshape(heads, dim) if factors.numel() == heads * dim else per_channel(name, factors, heads, dim)


def quantized_cache(
    data: Tensor | list[Tensor], factors: dict[str, Tensor | None], mode: int, batch: int, dim: int
) -> Quantized:
    """`factors` holds the scale and the offset under their names. `data` is a native view with a head size of `dim`."""
    sample = data[0] if isinstance(data, list) else data
    heads = sample.shape[1 if sample.ndim == 3 else 2]

    def translated(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if mode == 0:
            return per_channel(name, tensor, heads, dim)
        pages = sample.shape[:2]
        shape: tuple = {
            1: (batch, "S"),
            2: (heads,),
            3: (batch, heads, "S"),
            4: pages,
            5: (pages[0], heads, pages[1]),
        }[mode]
        check_tensor(name, tensor, FLOATS)
        if tensor.ndim == len(shape) + 1 and tensor.shape[0] == 1:
            tensor = tensor[0]
        check_tensor(f"{name} in mode {mode}", tensor, shape=shape)
        if mode == 2:
            return tensor[:, None]
        return tensor[..., None, None] if mode in (1, 4) else tensor.transpose(1, 2)[..., None]

    scale, offset = (translated(*each) for each in factors.items())
    assert scale is not None
    return Quantized(data, scale, offset, by_position=mode in (1, 3))


def query_scale(scale: Tensor, mode: int, q: Tensor, layout: str) -> Tensor:
    """`dequant_scale_query`, which is shaped like the query without its last axis, for the native `q`."""
    check_tensor("dequant_scale_query", scale, FLOATS)
    if mode == 0 and scale.numel() == 1:
        return scale.reshape(1)
    if mode != 3:
        raise ValueError(f"query_quant_mode must be 3, a scale for each token and head, got {mode}")
    if layout == "BSH" or (q.ndim == 4 and q.shape[1] == 1 and scale.shape == q.shape[:3]):
        layout = "BSND"  # a decode step's scale is [B, 1, N] in every layout
    if scale.ndim == len(layout) - 1:
        scale = scale[..., None]
    scale = native("dequant_scale_query, with a last size of 1,", scale, layout, q.shape[-2])
    check_tensor("dequant_scale_query, as batch, tokens and heads,", scale, shape=(*q.shape[:-1], 1))
    return scale


def single_scale(name: str, scale: Tensor | None) -> Tensor:
    """One of the three scales of all-int8 attention. A 64-bit integer holds fp32 bits in its low half."""
    if scale is None:
        raise ValueError(f"an int8 query needs dequant_scale1, quant_scale1 and dequant_scale2; {name} is None")
    check_tensor(name, scale, (*FLOATS, torch.uint64, torch.int64))
    if scale.numel() != 1:
        raise ValueError(f"{name} must have one element, got {list(scale.shape)}")
    scale = scale.as_strided((1,), (1,))
    return scale if scale.is_floating_point() else scale.view(torch.float32)[:1]
