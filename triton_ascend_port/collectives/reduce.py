"""Matmul + all-reduce and its relatives. Partial sums travel in the output dtype, and add in fp32 in rank order."""

import math
from numbers import Real

import torch

from ..runtime.checks import FLOATS, HALF_FLOATS, check_tensor, common_device
from ..symmetric import Collective, Group
from .blocks import cut, fold
from .operands import Mode, Operands, Weight, as_rows, check_operands
from .reduce_launch import plan_call, reduce_partial, reduce_product
from .reduce_plan import Reduction
from .summing import Finish, as_finish


def matmul_all_reduce(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    addend: torch.Tensor | None = None,
    wire_scales: tuple[torch.Tensor, torch.Tensor] | None = None,
    bias_per_rank: bool = False,
    reduction: Reduction | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> torch.Tensor:
    """The sum over ranks of `x @ weight.T`, plus `bias`: `[..., N]`, with the same bits on every rank.

    Args:
        x: fp16, bf16 or int8 `[M, ..., K]`. Ranks may differ in K.
        weight: `[N, K]`: a tensor of x's dtype, a `QuantizedWeight` for float x, or a `SparseWeight` for int8 x.
        group: a process group or its name; by default the default group.
        bias: float `[N]`; with int8 x also int32, added before the scales. Only rank 0's is added.
        x_scale: for int8 x, float `[M, ...]` or one element.
        w_scale: for int8 x, float `[N]` or one element.
        out_dtype: for int8 x, bf16 (the default) or fp16. Otherwise it is x's.
        addend: like the output. Each rank that passes one adds it to its rounded product.
        wire_scales: two float `[N]`, equal on all ranks. Partial sums then travel as int8 multiples of the first, and
            their sum as multiples of the second. Both saturate, and neither keeps a NaN.
        bias_per_rank: add the bias of every rank that passes one.
        reduction: the route and the turns.
        mode: `"serial"` multiplies and then communicates, with the same result. For timing, `"compute"` returns this
            rank's partial sum, and `"communication"` sums `addend`, or else uninitialised memory.
        timeout: seconds that a wait may take.
    """
    with Collective(group, timeout) as call:
        operands = check_operands(x, weight, bias, x_scale, w_scale, out_dtype, mode, addend)
        scales = _check_wire_scales(wire_scales, x, weight.shape[0])
        call.open(x.device)
        out = x.new_empty(operands.x.shape[0], weight.shape[0], dtype=operands.out_dtype)
        finish = as_finish(out, None, None, None, 0.0, *scales)
        reduce_product(call, "matmul_all_reduce", _biased(operands, call, bias_per_rank), finish, reduction, mode)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def matmul_reduce_scatter(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias_per_rank: bool = False,
    reduction: Reduction | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> torch.Tensor:
    """This rank's rows of `matmul_all_reduce`, which describes the arguments: `[M / ranks, ..., N]`.

    The first axis of `x` `[M, ..., K]` must divide by the ranks. `mode="compute"` returns all M rows.
    """
    with Collective(group, timeout) as call:
        operands = check_operands(x, weight, bias, x_scale, w_scale, out_dtype, mode)
        if x.shape[0] % call.world:
            raise ValueError(f"x's first axis must be a multiple of the {call.world} ranks, got {x.shape[0]}; pad it")
        call.open(x.device)
        parts = 1 if mode == "compute" else call.world
        out = x.new_empty(operands.x.shape[0] // parts, weight.shape[0], dtype=operands.out_dtype)
        operands = _biased(operands, call, bias_per_rank)
        reduce_product(call, "matmul_reduce_scatter", operands, as_finish(out), reduction, mode)
    return out if x.ndim == 2 else out.view(x.shape[0] // parts, *x.shape[1:-1], out.shape[1])


def matmul_all_reduce_rms_norm(
    x: torch.Tensor,
    weight: Weight,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    group: Group | str | None = None,
    *,
    eps: float = 1e-6,
    inplace: bool = False,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    bias_per_rank: bool = False,
    reduction: Reduction | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`matmul_all_reduce`, then the add and the norm of `all_reduce_rms_norm`. Returns `(y, normed)`.

    `residual` is `[M, ..., N]`, in x's dtype or, for int8 x, in fp16 or bf16. Both results are like it.
    `mode="compute"` adds and normalises this rank's partial sum.
    """
    with Collective(group, timeout) as call:
        check_tensor("x", x)
        check_tensor("residual", residual, (x.dtype,) if x.dtype in HALF_FLOATS else HALF_FLOATS)
        operands = check_operands(x, weight, bias, x_scale, w_scale, residual.dtype, mode)
        y, normed, finish = _norm_outputs(x, weight.shape[0], residual, gamma, eps, inplace)
        call.open(x.device)
        operands = _biased(operands, call, bias_per_rank)
        reduce_product(call, "matmul_all_reduce_rms_norm", operands, finish, reduction, mode)
    return _written_back(y, finish), normed


def all_reduce(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    reduction: Reduction | None = None,
    timeout: float | None = None,
) -> torch.Tensor:
    """The sum over ranks of `x`, fp16, bf16 or fp32 of any shape, as a new tensor with the same bits on every rank."""
    with Collective(group, timeout) as call:
        check_tensor("x", x, FLOATS)
        call.open(x.device)
        out, shape = x.new_empty(x.shape), (math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)
        pieces = (shape,) if getattr(reduction, "turns", None) else fold(shape)
        work = []
        for piece, source, target in zip(pieces, cut(x, pieces), cut(out, pieces), strict=True):
            finish = as_finish(target)
            work.append((plan_call(call, "all_reduce", shape, finish, reduction, None, piece), source, finish))
        for plan, source, finish in work:
            reduce_partial(call, plan, source, finish)
    return out


def all_reduce_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    group: Group | str | None = None,
    *,
    eps: float = 1e-6,
    inplace: bool = False,
    reduction: Reduction | None = None,
    timeout: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`y = all_reduce(x) + residual` and `normed = rms_norm(y) * gamma`, in one launch. Returns `(y, normed)`.

    `x`, `residual` and both results are fp16, bf16 or fp32 `[..., N]`, and `gamma` is float `[N]`. The norm sees `y`
    before its rounding. With `inplace`, `y` is `residual`. Ranks with equal `residual` and `gamma` get the same bits.
    """
    with Collective(group, timeout) as call:
        check_tensor("x", x, FLOATS)
        if x.ndim == 0:
            raise ValueError("x must have shape [..., N], got []")
        check_tensor("residual", residual, (x.dtype,))
        y, normed, finish = _norm_outputs(x, x.shape[-1], residual, gamma, eps, inplace)
        call.open(x.device)
        rows = as_rows(x)
        plan = plan_call(call, "all_reduce_rms_norm", (rows.shape[0], rows.shape[1]), finish, reduction)
        reduce_partial(call, plan, rows, finish)
    return _written_back(y, finish), normed


def _biased(operands: Operands, call: Collective, per_rank: bool) -> Operands:
    return operands if operands.bias is None or per_rank or call.rank == 0 else operands._replace(bias=None)


def _check_wire_scales(scales: object, x: torch.Tensor, n: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if scales is None:
        return None, None
    if not isinstance(scales, tuple | list) or len(scales) != 2:
        raise TypeError(f"wire_scales must be two [N] tensors, for partial sums and their sum, got {type(scales)}")
    for scale in scales:
        check_tensor("each of wire_scales", scale, FLOATS, (n,))
        common_device(x=x, wire_scales=scale)
    return scales[0], scales[1]


def _norm_outputs(
    x: torch.Tensor, n: int, residual: torch.Tensor, gamma: torch.Tensor, eps: float, inplace: bool
) -> tuple[torch.Tensor, torch.Tensor, Finish]:
    shape = (*x.shape[:-1], n)
    if residual.shape != shape:
        check_tensor("residual", residual, shape=shape)
    check_tensor("gamma", gamma, FLOATS, (n,))
    common_device(x=x, residual=residual, gamma=gamma)
    if not (isinstance(eps, float | Real) and 0 <= eps < math.inf):
        raise ValueError(f"eps must be a finite number, at least 0, got {eps!r}")
    if inplace and not residual.is_contiguous() and _overlaps_itself(residual):
        raise ValueError(f"with inplace, residual must have distinct rows and columns, got strides {residual.stride()}")
    rows = as_rows(residual)
    normed = residual.new_empty(shape)
    y = residual if inplace else residual.new_empty(shape)
    return y, normed, as_finish(rows if inplace else as_rows(y), rows, gamma, as_rows(normed), float(eps))


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _written_back(y: torch.Tensor, finish: Finish) -> torch.Tensor:
    """Where the leading axes of an in-place `y` do not merge, the kernel has worked on a copy."""
    if y.ndim > 2 and finish.out.data.data_ptr() != y.data_ptr():
        y.copy_(finish.out.data.view(y.shape))
    return y
