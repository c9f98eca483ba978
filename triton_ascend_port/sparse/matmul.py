"""The 2:4 sparse int8 matmul."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import describe, round_up
from ..runtime.checks import FLOATS, check_dtype, check_tensor, common_device
from ..runtime.operators import register
from ..runtime.script import Memo, layouts_of
from ..runtime.steps import Run, at_once
from .launching import Prepared, launch_plan
from .plan import plan_matmul
from .quantize import as_rows, is_view_of
from .self_check import usable_kernels
from .weight import SparseWeight, check_packed

# K / 2 products of a weight, at most 128 in size, by an activation less its zero point, at most 255, fit in int32.
MAX_K = 131072

_OUT_DTYPES = (*FLOATS, torch.int32)
_INPUTS = ("x", "weight", "x_scale", "w_scale", "bias", "offset")

_known = Memo(4096)


def sparse_quant_matmul(
    x: Tensor,
    weight: SparseWeight,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    offset: Tensor | None = None,
) -> Tensor:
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
    check_weight(weight)
    return packed_matmul(x, weight.packed, *weight.shape, x_scale, w_scale, bias, offset, out_dtype)


def _fake(x: Tensor, packed: Tensor, n: int, k: int, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], n), dtype=others[-1])


@register("sparse_quant_matmul", fake=_fake)
def packed_matmul(
    x: Tensor,
    packed: Tensor,
    n: int,
    k: int,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`sparse_quant_matmul` on the `packed` of an `[n, k]` weight. It is checked once for each set of layouts."""
    layouts: Any = layouts_of(_INPUTS, (x, packed, x_scale, w_scale, bias, offset))
    if layouts[0] is None:
        check_tensor("x", x)
    device = layouts[0][3]
    key = layouts, x.data_ptr() & 15, n, k, out_dtype, describe(device), usable_kernels(device)
    if (known := _known.get(key)) is not None:
        out = torch.empty(*known[1], dtype=out_dtype, device=device)
        known[0].launch((x, packed, out, x_scale, w_scale, bias, offset), device)
        return out

    scales = _check(x, packed, n, k, x_scale, w_scale, bias, offset, out_dtype)
    shape = (*x.shape[:-1], n)
    out = torch.empty(*shape, dtype=out_dtype, device=device)
    rows, out_rows = as_rows(x), as_rows(out)
    prepared = sparse_matmul_into(out_rows, rows, packed, *scales, bias, offset)
    if prepared and is_view_of(rows, x) and is_view_of(scales[0], x_scale):
        _known.keep(key, (prepared, shape))
    return out


def _check(
    x: Tensor,
    packed: Tensor,
    n: int,
    k: int,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    out_dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the two scales, flat."""
    if x.is_floating_point():
        raise TypeError(f"x must be torch.int8, got {x.dtype}; quantize_per_token(x) gives x and x_scale")
    check_dtype("x", x.dtype, (torch.int8,))
    check_width("x", x, n, k)
    check_packed(packed, n, k)
    scales = flat_scale("x_scale", x_scale, x.shape[:-1]), flat_scale("w_scale", w_scale, (n,))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (n,))
    if offset is not None:
        check_tensor("offset", offset, (torch.int32,), (n,))
    check_dtype("out_dtype", out_dtype, _OUT_DTYPES)
    if out_dtype == torch.int32 and not (x_scale is None and w_scale is None and bias is None):
        raise ValueError("out_dtype=torch.int32 gives the plain sums, so x_scale, w_scale and bias must be None")
    common_device(x=x, weight=packed, x_scale=x_scale, w_scale=w_scale, bias=bias, offset=offset)
    return scales


def sparse_matmul_into(
    out: Tensor,
    x: Tensor,
    packed: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    run: Run = at_once,
) -> Prepared | None:
    """For callers that have checked their arguments. Every tensor may have any strides.

    `out` is `[M, N]`, `x` int8 `[M, K]`, and `packed` that of an `[N, K]` SparseWeight. The others are 1-D or None,
    and a scale may have one element. An int32 `out` takes no scale or bias.
    """
    m, k = x.shape
    if k > MAX_K:
        raise ValueError(f"K must be at most {MAX_K}, or the int32 sums could overflow, got {k}; narrow the weight")
    if not out.numel():
        return None
    device = x.device
    card = describe(device)
    # Past 32 tokens every tile is a multiple of 32 tall, so one search serves 32 sizes.
    plan = plan_matmul(m if m <= 32 else round_up(m, 32), out.shape[1], k, card, usable_kernels(device))
    return launch_plan(plan, card, x, packed, out, x_scale, w_scale, bias, offset, run=run)


def check_weight(weight: object) -> None:
    if not isinstance(weight, SparseWeight):
        floats = isinstance(weight, Tensor) and weight.is_floating_point()
        raise TypeError(
            f"weight must be a SparseWeight, got {type(weight).__name__}; "
            + "quantize_per_token(weight) gives an int8 weight and its scales, and " * floats
            + "SparseWeight.from_dense packs a 2:4 int8 [N, K] tensor"
        )


def check_width(name: str, x: Tensor, n: int, k: int) -> None:
    if x.ndim == 0 or x.shape[-1] != k:
        transposed = x.ndim > 0 and x.shape[-1] == n
        raise ValueError(
            f"{name} must have shape [..., {k}] for a weight of [N, K] = [{n}, {k}], got {list(x.shape)}"
            + "; if the weight was [K, N], prune and pack its transpose" * transposed
        )


def flat_scale(name: str, scale: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Check a scale of `shape`, or of one element, and return it in one dimension."""
    if scale is None:
        return None
    check_tensor(name, scale, FLOATS)
    if scale.shape != shape and scale.shape != (*shape, 1) and scale.numel() != 1:
        raise ValueError(f"{name} must have shape {list(shape)}, or one element, got {list(scale.shape)}")
    return scale if scale.ndim == 1 else scale.reshape(-1)
