"""Turns a checked reduction into its launches."""

import torch

from ..gemm.operands import as_matrix
from ..gemm.plan import TilePlan
from ..gemm.product import as_boxes, as_product, plan_product
from ..runtime import describe, launch
from ..sparse import SparseWeight
from ..symmetric import Collective
from .blocks import COPY_OPTIONS
from .operands import Operands, multiply
from .reduce_kernel import reduce_kernel
from .reduce_plan import Problem, ReducePlan, Reduction, plan_reduction
from .summing import Finish, sum_stack

_DEFAULT = Reduction()


def plan_call(
    call: Collective,
    operator: str,
    shape: tuple[int, int],
    finish: Finish,
    reduction: Reduction | None,
    gemm: TilePlan | None = None,
    folded: tuple[int, int] | None = None,
) -> ReducePlan:
    if reduction is None:
        reduction = _DEFAULT
    elif not isinstance(reduction, Reduction):
        raise TypeError(f"reduction must be a tap.Reduction or None, got {reduction!r}")
    out, int8 = finish.out.data, finish.sum_scale is not None
    problem = Problem(operator, out.dtype, int8, shape, *(folded or shape), call.world, call.capacity, reduction)
    return plan_reduction(problem, describe(out.device), gemm)


def reduce_partial(call: Collective, plan: ReducePlan, partial: torch.Tensor, finish: Finish) -> None:
    """Sum every rank's `partial` `[M, N]` into `finish`. An element is read before its sum is written."""
    source, sizes = as_matrix(partial), (partial.shape[1], plan.pitch, plan.stages)
    for header, schedule, grid in plan.rounds:
        arguments = call.round(header), None, None, None, source, finish, schedule, *sizes, None
        launch(reduce_kernel, grid, partial.device, *arguments, **COPY_OPTIONS)


def reduce_product(
    call: Collective, operator: str, operands: Operands, finish: Finish, reduction: Reduction | None, mode: str
) -> None:
    """Sum every rank's product into `finish`. The mode and the weight's kind are each rank's own choice."""
    x, weight, out = operands.x, operands.weight, finish.out.data
    shape = m, n = x.shape[0], weight.shape[0]
    alone = mode == "compute" or (call.world == 1 and finish.sum_scale is None)
    if mode == "fused" and not alone and not isinstance(weight, SparseWeight):
        gemm = plan_product(describe(x.device), m, x, weight, paired=True)
        plan = plan_call(call, operator, shape, finish, reduction, gemm)
        product = as_product(as_matrix(x), weight, operands.epilogue(), gemm, plan.tiles, call.counters())
        boxes = as_boxes(product, gemm, m) if plan.consecutive else (None, None)
        for header, schedule, grid in plan.rounds:
            arguments = call.round(header), product, *boxes, None, finish, schedule, n, plan.pitch, plan.stages
            launch(reduce_kernel, grid, x.device, *arguments, gemm.tiles, num_warps=gemm.warps, num_stages=gemm.stages)
        return

    plan = plan_call(call, operator, shape, finish, reduction)
    partial = out if finish.gamma is None and out.shape[0] == m else out.new_empty(shape)
    if mode != "communication":
        multiply(operands, partial, call.counters())
    elif operands.addend is not None:
        partial.copy_(operands.addend)
    if not alone:
        reduce_partial(call, plan, partial, finish)
    elif partial is not out:
        sum_stack(partial[None], finish)
