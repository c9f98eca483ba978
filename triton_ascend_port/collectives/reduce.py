"""Matmul + all-reduce and its relatives. Partial sums travel in the output dtype, and add in fp32 in rank order."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple

import torch

from ..runtime.checks import FLOATS, HALF_FLOATS, check_tensor, common_device
from ..sparse.quantize import as_rows
from ..symmetric import Collective, Group
from .blocks import cut, fold
from .entry import check_writable, entry
from .operands import Matmul, Mode, Operands, Weight, check_operands, flat_weight
from .reduce_launch import plan_call, reduce_partial, reduce_product
from .reduce_plan import Reduction
from .refusals import Refusable
from .summing import Finish, as_finish


class FlatReduction(NamedTuple):
    route: str | None = None
    turn_rows: int | None = None
    turns: Sequence[int] | None = None

    def built(self) -> Reduction:
        return Reduction(self.route, self.turn_rows if self.turns is None else self.turns)  # type: ignore[arg-type]


class Norm(NamedTuple):
    residual: torch.Tensor
    gamma: torch.Tensor
    eps: float


class WireScales(NamedTuple):
    partial_scale: torch.Tensor | None
    sum_scale: torch.Tensor | None


_DEFAULT = FlatReduction()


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
        timeout: seconds that a wait on the window may take.
    """
    with Refusable(group):
        matmul = x, *flat_weight(weight), bias, x_scale, w_scale, out_dtype
        options = addend, *_pair(wire_scales), bool(bias_per_rank), *_flat(reduction), mode
    return matmul_reduce(group, timeout, *matmul, *options)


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
    with Refusable(group):
        flat = x, *flat_weight(weight), bias, x_scale, w_scale, out_dtype, bool(bias_per_rank), *_flat(reduction), mode
    return matmul_scatter(group, timeout, *flat)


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
    with Refusable(group):
        matmul = x, *flat_weight(weight), bias, x_scale, w_scale, None
        options = residual, gamma, eps, bool(bias_per_rank), *_flat(reduction), mode
    return matmul_norm(group, timeout, *matmul, *options, inplace=bool(inplace))


def all_reduce(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    reduction: Reduction | None = None,
    timeout: float | None = None,
) -> torch.Tensor:
    """The sum over ranks of `x`, fp16, bf16 or fp32 of any shape, as a new tensor with the same bits on every rank."""
    with Refusable(group):
        options = _flat(reduction)
    return _reduce(group, timeout, x, *options)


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
    with Refusable(group):
        options = _flat(reduction)
    return _norm(group, timeout, x, residual, gamma, eps, *options, inplace=bool(inplace))


@entry("matmul_all_reduce")
def matmul_reduce(
    call: Collective,
    matmul: Matmul,
    addend: torch.Tensor | None,
    wire_scales: WireScales,
    bias_per_rank: bool,
    reduction: FlatReduction = _DEFAULT,
    mode: str = "fused",
) -> torch.Tensor:
    operands = check_operands(matmul, mode, addend)
    x, n = matmul.x, matmul.weight.shape[0]
    if any(scale is not None for scale in wire_scales):
        for scale in wire_scales:
            check_tensor("each of wire_scales", scale, FLOATS, (n,))
            common_device(x=x, wire_scales=scale)
    out = x.new_empty(*x.shape[:-1], n, dtype=operands.out_dtype)
    if call.open(x.device):
        finish = as_finish(as_rows(out), partial_scale=wire_scales.partial_scale, sum_scale=wire_scales.sum_scale)
        operands = _biased(operands, call, bias_per_rank)
        reduce_product(call, "matmul_all_reduce", operands, finish, reduction.built(), mode)
    return out


@entry("matmul_reduce_scatter")
def matmul_scatter(
    call: Collective, matmul: Matmul, bias_per_rank: bool, reduction: FlatReduction = _DEFAULT, mode: str = "fused"
) -> torch.Tensor:
    x, operands = matmul.x, check_operands(matmul, mode)
    if x.shape[0] % call.world:
        raise ValueError(f"x's first axis must be a multiple of the {call.world} ranks, got {x.shape[0]}; pad it")
    first = x.shape[0] if mode == "compute" else x.shape[0] // call.world
    out = x.new_empty(first, *x.shape[1:-1], matmul.weight.shape[0], dtype=operands.out_dtype)
    if call.open(x.device):
        operands = _biased(operands, call, bias_per_rank)
        reduce_product(call, "matmul_reduce_scatter", operands, as_finish(as_rows(out)), reduction.built(), mode)
    return out


@entry("matmul_all_reduce_rms_norm")
def matmul_norm(
    call: Collective,
    matmul: Matmul,
    norm: Norm,
    bias_per_rank: bool,
    reduction: FlatReduction = _DEFAULT,
    mode: str = "fused",
    *,
    inplace: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor("x", x := matmul.x)
    if x.dtype == torch.int8 and matmul.out_dtype is None:
        check_tensor("residual", norm.residual, HALF_FLOATS)
        matmul = matmul._replace(out_dtype=norm.residual.dtype)
    operands = check_operands(matmul, mode)
    y, normed = _norm_outputs(x, matmul.weight.shape[0], operands.out_dtype, norm, inplace)
    if call.open(x.device):
        with _norming(y, normed, norm) as finish:
            operands = _biased(operands, call, bias_per_rank)
            reduce_product(call, "matmul_all_reduce_rms_norm", operands, finish, reduction.built(), mode)
    return y, normed


@entry("all_reduce")
def _reduce(call: Collective, x: torch.Tensor, reduction: FlatReduction) -> torch.Tensor:
    check_tensor("x", x, FLOATS)
    out = x.new_empty(x.shape)
    if call.open(x.device):
        options, shape = reduction.built(), (math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)
        pieces = fold(shape)
        if options.turns or (call.relay is not None and len(pieces) > 1):
            pieces = (shape,)
        work = []
        for piece, source, target in zip(pieces, cut(x, pieces), cut(out, pieces), strict=True):
            finish = as_finish(target)
            work.append((plan_call(call, "all_reduce", shape, finish, options, None, piece), source, finish))
        for plan, source, finish in work:
            reduce_partial(call, plan, source, finish)
    return out


@entry("all_reduce_rms_norm")
def _norm(
    call: Collective, x: torch.Tensor, norm: Norm, reduction: FlatReduction, *, inplace: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., N], got []")
    y, normed = _norm_outputs(x, x.shape[-1], x.dtype, norm, inplace)
    if call.open(x.device):
        with _norming(y, normed, norm) as finish:
            rows = as_rows(x)
            plan = plan_call(call, "all_reduce_rms_norm", (rows.shape[0], rows.shape[1]), finish, reduction.built())
            reduce_partial(call, plan, rows, finish)
    return y, normed


def _flat(reduction: Reduction | None) -> tuple:
    if reduction is None:
        return _DEFAULT
    if not isinstance(reduction, Reduction):
        raise TypeError(f"reduction must be a tap.Reduction or None, got {reduction!r}")
    if isinstance(reduction.turns, tuple):
        return reduction.route, None, reduction.turns
    return reduction.route, reduction.turns, None


def _pair(scales: object) -> tuple:
    if scales is None:
        return None, None
    if not isinstance(scales, tuple | list) or len(scales) != 2:
        given = type(scales).__name__
        raise TypeError(f"wire_scales must be two [N] tensors, for partial sums and their sum, got {given}")
    return scales[0], scales[1]


def _biased(operands: Operands, call: Collective, per_rank: bool) -> Operands:
    return operands if operands.bias is None or per_rank or call.rank == 0 else operands._replace(bias=None)


def _norm_outputs(
    x: torch.Tensor, n: int, dtype: torch.dtype, norm: Norm, inplace: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    (residual, gamma, eps), shape = norm, (*x.shape[:-1], n)
    check_tensor("residual", residual, (dtype,), shape)
    check_tensor("gamma", gamma, FLOATS, (n,))
    common_device(x=x, residual=residual, gamma=gamma)
    if not (isinstance(eps, Real) and 0 <= float(eps) < math.inf):
        raise ValueError(f"eps must be a finite number, at least 0, got {eps!r}")
    if inplace:
        check_writable(residual)
    return residual if inplace else residual.new_empty(shape), residual.new_empty(shape)


@contextlib.contextmanager
def _norming(y: torch.Tensor, normed: torch.Tensor, norm: Norm) -> Iterator[Finish]:
    residual, gamma, eps = norm
    rows = as_rows(residual)
    yield as_finish(rows if y is residual else as_rows(y), rows, gamma, as_rows(normed), float(eps))
    if y is residual and rows.data_ptr() != y.data_ptr():  # its leading axes do not merge, so the kernel had a copy
        y.copy_(rows.view(y.shape))
