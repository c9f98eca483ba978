"""The collectives in plain torch, on lists that hold every rank's tensor."""

from collections.abc import Sequence

import torch


def hifloat8(codes: torch.Tensor) -> torch.Tensor:
    """The fp32 values of uint8 HiFloat8 codes."""
    code = codes.long()
    r = code & 0x7F
    d = (r[..., None] >= torch.tensor([0x10, 0x20, 0x40, 0x60], device=code.device)).sum(-1)
    f = torch.tensor([3, 3, 3, 2, 1], device=code.device)[d]
    e, half = (r >> f) % 2**d, 2**d // 2
    exponent = torch.where(e >= half, -e, half + e)
    magnitude = torch.where(r < 8, 2.0 ** (r - 23), 2.0**exponent * (1 + r % 2**f / 2**f))
    magnitude = magnitude.masked_fill(r == 0, 0).masked_fill(r == 0x6F, torch.inf).masked_fill(code == 0x80, torch.nan)
    return torch.where(code >= 0x80, -magnitude, magnitude)


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor | None, group_size: int, dtype: torch.dtype
) -> torch.Tensor:
    """`(values + offset) * scale` for unpacked values `[N, K]`, in fp32 and rounded once to `dtype`."""

    def spread(factors: torch.Tensor) -> torch.Tensor:
        if group_size:
            return factors.float().repeat_interleave(group_size, 1)[:, : values.shape[1]]
        return factors.float().reshape(-1, 1)

    return ((values.float() + (0 if offset is None else spread(offset))) * spread(scale)).to(dtype)


def partial_product(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """One rank's `x @ weight.T` for a dense `[N, K]` weight, scaled, shifted and rounded."""
    product = x.double() @ weight.double().T
    if bias is not None and bias.dtype == torch.int32:
        product, bias = product + bias, None
    product = product.float()
    if w_scale is not None:
        product = product * w_scale.float().flatten()
    if x_scale is not None:
        product = product * x_scale.float().reshape((*x.shape[:-1], 1) if x_scale.numel() != 1 else ())
    if bias is not None:
        product = product + bias.float()
    product = product.to(out_dtype or (torch.bfloat16 if x.dtype == torch.int8 else x.dtype))
    return product if addend is None else product + addend


def all_reduce(
    partials: Sequence[torch.Tensor], wire_scales: tuple[torch.Tensor, torch.Tensor] | None = None
) -> torch.Tensor:
    """The sum in fp32 in rank order, rounded once; with `wire_scales`, by way of int8."""
    dtype = partials[0].dtype
    if wire_scales is None:
        return sum((partial.float() for partial in partials[1:]), partials[0].float()).to(dtype)

    def int8(value: torch.Tensor) -> torch.Tensor:
        return value.half().float().round().clamp(-128, 127)

    first, second = (scale.float() for scale in wire_scales)
    total = all_reduce([int8(partial.float() / first) for partial in partials])
    return (int8(total * (first / second)) * second).to(dtype)


def add_rms_norm(
    total: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(y, normed)` for a rounded sum."""
    value = total.float() + residual.float()
    scaled = (value / (value.square().mean(-1, keepdim=True) + eps).sqrt()).to(total.dtype)
    return value.to(total.dtype), (scaled.float() * gamma.float()).to(total.dtype)
