"""The 2:4 sparse int8 matmul."""

import math

import torch

from ..runtime import describe
from ..runtime.checks import FLOATS, check_dtype, check_tensor, common_device
from ..runtime.steps import Run, at_once
from .launching import launch_plan
from .plan import plan_matmul
from .self_check import usable_kernels
from .weight import SparseWeight

# K / 2 products of a weight, at most 128 in size, by an activation less its zero point, at most 255, fit in int32.
MAX_K = 131072

_OUT_DTYPES = (*FLOATS, torch.int32)


def sparse_quant_matmul(
    x: torch.Tensor,
    weight: SparseWeight,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """`((x @ weight.T + offset) * w_scale) * x_scale + bias`: exact int32 sums, then fp32, rounded once.

    Args:
        x: int8 `[..., K]`, with K at most 131072.
        weight: `[N, K]`.
        x_scale: float `[...]` or `[..., 1]` for each token, one element for all, or None.
        w_scale: float `[N]` or `[N, 1]` for each channel, one element for all, or None.
        bias: float `[N]`.
        out_dtype: bf16, fp16 or fp32; or int32 for the sums themselves, with no scale or bias.
        offset: int32 `[N]`. For activations with a zero point, `-zero_point * weight.row_sums()`.

    Returns:
        `[..., N]` in `out_dtype`.
    """
    if not isinstance(weight, SparseWeight):
        raise TypeError(f"weight must be a SparseWeight, got {type(weight).__name__}; see SparseWeight.from_dense")
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        raise TypeError(f"x must be torch.int8, got {x.dtype}; quantize_per_token(x) gives x and x_scale")
    check_tensor("x", x, (torch.int8,))
    (n, k), batch = weight.shape, x.shape[:-1]
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x must have shape [..., {k}] for a weight of [N, K] = [{n}, {k}], got {list(x.shape)}")
    x_scale, w_scale = flat_scale("x_scale", x_scale, batch), flat_scale("w_scale", w_scale, (n,))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (n,))
    if offset is not None:
        check_tensor("offset", offset, (torch.int32,), (n,))
    check_dtype("out_dtype", out_dtype, _OUT_DTYPES)
    if out_dtype == torch.int32 and not (x_scale is None and w_scale is None and bias is None):
        raise ValueError("out_dtype=torch.int32 gives the plain sums, so x_scale, w_scale and bias must be None")
    device = common_device(x=x, weight=weight.packed, x_scale=x_scale, w_scale=w_scale, bias=bias, offset=offset)

    rows = x if x.ndim == 2 else x.reshape(math.prod(batch), k)
    out = torch.empty(rows.shape[0], n, dtype=out_dtype, device=device)
    sparse_matmul_into(out, rows, weight.packed, x_scale, w_scale, bias, offset)
    return out if x.ndim == 2 else out.view(*batch, n)


def sparse_matmul_into(
    out: torch.Tensor,
    x: torch.Tensor,
    packed: torch.Tensor,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    run: Run = at_once,
) -> None:
    """The flat entry point, for callers that have checked their arguments. Every tensor may have any strides.

    `out` is `[M, N]`, `x` int8 `[M, K]`, and `packed` that of an `[N, K]` SparseWeight. The others are 1-D or None,
    and a scale may have one element. An int32 `out` takes no scale or bias.
    """
    m, k = x.shape
    if k > MAX_K:
        raise ValueError(f"K must be at most {MAX_K}, or the int32 sums could overflow, got {k}; narrow the weight")
    if out.numel():
        device = x.device
        card = describe(device)
        plan = plan_matmul(m, out.shape[1], k, card, usable_kernels(device))
        launch_plan(plan, card, x, packed, out, x_scale, w_scale, bias, offset, run)


def flat_scale(name: str, scale: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Check a scale of `shape`, or of one element, and return it in one dimension."""
    if scale is None:
        return None
    check_tensor(name, scale, FLOATS)
    if scale.shape != shape and scale.shape != (*shape, 1) and scale.numel() != 1:
        raise ValueError(f"{name} must have shape {list(shape)}, or one element, got {list(scale.shape)}")
    return scale if scale.ndim == 1 else scale.reshape(-1)
