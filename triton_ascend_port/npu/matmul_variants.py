"""Tells from its arguments which variant of upstream's matmul a collective has, and gives the native one."""

from typing import Any, NamedTuple

import torch

from ..collectives.operands import FlatWeight, Matmul
from ..runtime import cdiv
from ..runtime.checks import FLOATS, HALF_FLOATS, check_tensor, common_device
from .quantization import require

hifloat8 = "hifloat8"  # as `x2_dtype`, marks the bytes of `x2` as HiFloat8

_INPUTS = (*HALF_FLOATS, torch.int8)
_PACKED = (torch.int64, torch.uint64)
_NARROW = (torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


class ShardedMatmul(NamedTuple):
    """The matmul of a gather or a reduce-scatter."""

    x1: torch.Tensor
    x2: torch.Tensor
    bias: torch.Tensor | None
    x1_scale: torch.Tensor | None
    x2_scale: torch.Tensor | None
    output_dtype: torch.dtype | None

    def native(self, name: str) -> Matmul:
        """`name` is what the operator calls `x1`."""
        x1, x2, bias, x1_scale, x2_scale, output_dtype = self
        check_tensor(name, x1, _INPUTS, ("M", "K"))
        _check_dense(x2, x1)
        if x1.dtype != torch.int8:
            refuse(f"int8 {name}", x1_scale=x1_scale, x2_scale=x2_scale)
            require("output_dtype", output_dtype, None, x1.dtype)
            common_device(**{name: x1}, x2=x2)
            return Matmul(x1, FlatWeight(x2.T), bias)
        w_scale = per_channel("x2_scale", x2_scale, (torch.float32, *_PACKED), x2.shape[1])
        if x1_scale is not None:
            check_tensor("x1_scale", x1_scale, (torch.float32,), (x1.shape[0], 1))
        if w_scale.dtype in _PACKED:
            require("output_dtype", output_dtype, None, torch.float16)
            output_dtype = torch.float16
        require("output_dtype", output_dtype, None, *HALF_FLOATS)
        common_device(**{name: x1}, x2=x2, x1_scale=x1_scale, x2_scale=w_scale)
        return Matmul(x1, FlatWeight(x2.T), bias, x1_scale, _unpacked(w_scale), output_dtype)


class Antiquant(NamedTuple):
    scale: torch.Tensor | None
    offset: torch.Tensor | None
    group_size: int


class ReducedMatmul(NamedTuple):
    """The matmul of an all-reduce."""

    x1: torch.Tensor
    x2: torch.Tensor
    bias: torch.Tensor | None
    dequant_scale: torch.Tensor | None
    antiquant: Antiquant

    def native(self, x2_dtype: str | None = None) -> tuple[Matmul, torch.dtype]:
        """With the output's dtype."""
        x1, x2, bias, dequant_scale, (scale, offset, group_size) = self
        check_tensor("x1", x1, _INPUTS)
        if x1.ndim not in (2, 3):
            raise ValueError(f"x1 must have shape [M, K] or [b, s, K], got {list(x1.shape)}")
        check_tensor("x2", x2, shape=("K", "N"))
        common_device(x1=x1, x2=x2)
        if x1.dtype != torch.int8:
            refuse("int8 x1", dequant_scale=dequant_scale)
            if x2.dtype not in FLOATS:
                return Matmul(x1, _quantized_weight(x2, x1.shape[-1], *self.antiquant, x2_dtype), bias), x1.dtype

        antiquant = {"antiquant_scale": scale, "antiquant_offset": offset, "antiquant_group_size": group_size or None}
        refuse("float x1 with a quantised x2", **antiquant, x2_dtype=x2_dtype)
        _check_dense(x2, x1)
        if x1.dtype != torch.int8:
            return Matmul(x1, FlatWeight(x2.T), bias), x1.dtype
        if bias is not None:
            check_tensor("bias", bias, (torch.int32,))
        w_scale = per_channel("dequant_scale", dequant_scale, (*FLOATS, *_PACKED), x2.shape[1], or_one=True)
        common_device(x1=x1, dequant_scale=w_scale)
        dtype = torch.bfloat16 if w_scale.dtype == torch.bfloat16 else torch.float16
        return Matmul(x1, FlatWeight(x2.T), bias, None, _unpacked(w_scale), dtype), dtype


def _check_dense(x2: torch.Tensor, x1: torch.Tensor) -> None:
    check_tensor("x2", x2, (x1.dtype,), ("K", "N"))
    _check_depth(x2, x1.shape[-1])


def _check_depth(x2: torch.Tensor, k: int) -> None:
    if x2.shape[0] != k:
        hint = "; if it is [N, K], as nn.Linear's weight is, pass x2.T" if x2.shape[1] == k else ""
        raise ValueError(f"x2 must have shape [{k}, N], got {list(x2.shape)}{hint}")


def _quantized_weight(
    x2: torch.Tensor, k: int, scale: Any, offset: torch.Tensor | None, group_size: int, format: str | None
) -> FlatWeight:
    check_tensor("x2", x2, (torch.int8, torch.uint8) if format else _NARROW)
    n = x2.shape[1]
    if x2.dtype != torch.int32:
        _check_depth(x2, k)
    elif x2.shape[0] == k:
        format, n = "int4_n", 8 * n
    elif 8 * x2.shape[0] != k:
        packed = f", or [{k // 8}, N] if packed along K" if k % 8 == 0 else ""
        raise ValueError(f"x2 must have shape [{k}, N]{packed}, got {list(x2.shape)}")
    check_tensor("antiquant_scale", scale, FLOATS)
    if offset is not None:
        check_tensor("antiquant_offset", offset, (scale.dtype,), scale.shape)
        if format == hifloat8 or x2.is_floating_point():
            refuse("an int8 or int4 x2", antiquant_offset=offset)
    common_device(x2=x2, antiquant_scale=scale, antiquant_offset=offset)
    if not group_size:
        scale = per_channel("antiquant_scale", scale, FLOATS, n, or_one=True)
        return FlatWeight(x2.T, scale, None if offset is None else offset.flatten(), format or "", 0, n, k)
    if group_size % 32 or group_size >= k:
        raise ValueError(f"antiquant_group_size must be a multiple of 32 below K = {k}, or 0, got {group_size}")
    check_tensor("antiquant_scale", scale, shape=(cdiv(k, group_size), n))
    return FlatWeight(x2.T, scale.T, None if offset is None else offset.T, format or "", group_size, n, k)


def per_channel(name: str, scale: Any, dtypes: tuple[torch.dtype, ...], n: int, or_one: bool = False) -> torch.Tensor:
    check_tensor(name, scale, dtypes)
    if scale.shape not in ((n,), (1, n)) and not (or_one and scale.numel() == 1):
        raise ValueError(f"{name} must have shape {'[1], ' * or_one}[{n}] or [1, {n}], got {list(scale.shape)}")
    return scale.flatten()


def _unpacked(scale: torch.Tensor) -> torch.Tensor:
    """A packed scale's low 32 bits are an fp32. This is a view, so it costs no launch."""
    return scale[:, None].view(torch.float32)[:, 0] if scale.dtype in _PACKED else scale


def refuse(belongs_to: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is only for {belongs_to}; leave it out")
