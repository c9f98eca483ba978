"""The 2:4 sparse int8 matmul and its quantisers, on dense weights."""

import torch


def sparse_quant_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """`((x @ weight.T + offset) * w_scale) * x_scale + bias` for int8 `x` `[..., K]` and int8 `weight` `[N, K]`."""
    sums = (x.double() @ weight.double().T).to(torch.int32)  # exact, and unlike an int32 matmul it runs on CUDA
    if offset is not None:
        sums += offset
    if out_dtype == torch.int32:
        return sums
    y = sums.float()
    if w_scale is not None:
        y *= w_scale.float().flatten()
    if x_scale is not None:
        y *= x_scale.float().reshape(() if x_scale.numel() == 1 else (*x.shape[:-1], 1))
    if bias is not None:
        y += bias.float()
    return y.to(out_dtype)


def quantize_per_token(x: torch.Tensor, smooth: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Floats `[..., K]`, times `smooth` `[K]`, to int8 `[..., K]` and fp32 scales `[...]`."""
    x = x.float() if smooth is None else x.float() * smooth.float()
    peak = x.abs().amax(-1)
    scale = peak / torch.full_like(peak, 127)  # CUDA would multiply by a scalar's reciprocal
    scale = torch.where(scale == 0, 1, scale)
    return quantize_static(x, scale[..., None]), scale


def quantize_static(x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None = None) -> torch.Tensor:
    """`x / scale + zero_point` to the nearest int8."""
    steps = x.float() / scale.float()
    return (steps if zero_point is None else steps + zero_point).round().clamp(-128, 127).to(torch.int8)


def sparse_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    input_scale: torch.Tensor | None = None,
    input_zero_point: torch.Tensor | None = None,
) -> torch.Tensor:
    """A W8A8 layer on floats `[..., K]`, which are quantised per token unless there is an `input_scale`."""
    if input_scale is None:
        quantized, input_scale = quantize_per_token(x)
    else:
        quantized = quantize_static(x, input_scale, input_zero_point)
    offset = None if input_zero_point is None else -input_zero_point.int() * weight.sum(1, dtype=torch.int32)
    return sparse_quant_matmul(quantized, weight, input_scale, w_scale, bias, x.dtype, offset=offset)
