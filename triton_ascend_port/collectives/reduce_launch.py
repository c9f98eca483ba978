"""Turns a checked reduction into its launches."""

import torch

from ..gemm.operands import as_matrix
from ..gemm.plan import TilePlan
from ..gemm.product import as_boxes, as_product, plan_product
from ..runtime import describe, launch
from ..runtime.steps import Steps
from ..symmetric import Call, Collective
from .blocks import COPY_OPTIONS
from .operands import Operands, multiply, prepare_products
from .overlap import Overlap
from .reduce_kernel import reduce_kernel
from .reduce_plan import SCATTER, Problem, ReducePlan, Reduction, Schedule, plan_reduction
from .relayed import reduce_relayed
from .summing import Finish, sum_stack


def plan_call(
    call: Collective,
    operator: str,
    shape: tuple[int, int],
    finish: Finish,
    reduction: Reduction,
    gemm: TilePlan | None = None,
    folded: tuple[int, int] | None = None,
) -> ReducePlan:
    out, int8 = finish.out.data, finish.sum_scale is not None
    problem = Problem(operator, out.dtype, int8, shape, *(folded or shape), call.world, call.capacity, reduction)
    return plan_reduction(problem, describe(out.device), gemm)


def reduce_partial(call: Collective, plan: ReducePlan, partial: torch.Tensor, finish: Finish) -> None:
    """Sum every rank's `partial` `[M, N]` into `finish`. An element is read before its sum is written."""
    if call.relay is not None:
        reduce_relayed(call, plan, partial, finish)
        return
    for header, schedule, grid in plan.rounds:
        _launch_copies(call.round(header), plan, schedule, grid, partial, finish)


def reduce_product(
    call: Collective, operator: str, operands: Operands, finish: Finish, reduction: Reduction, mode: str
) -> None:
    """Sum every rank's product into `finish`. The mode and the weight's kind are each rank's own choice."""
    x, out = operands.x, finish.out.data
    shape = m, n = x.shape[0], operands.weight.shape[0]
    alone = mode == "compute" or (call.world == 1 and finish.sum_scale is None)
    overlapped = mode == "fused" and not alone and call.relay is None
    if overlapped and operands.weight.format != "sparse":
        weight = operands.weight.built()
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
    if overlapped and len(plan.slices) > 1:
        _reduce_in_slices(call, plan, operands, partial, finish)
        return
    if mode != "communication":
        multiply(operands, partial, call.counters())
    elif operands.addend is not None:
        partial.copy_(operands.addend)
    if not alone:
        reduce_partial(call, plan, partial, finish)
    elif partial is not out:
        sum_stack(partial[None], finish)


def _reduce_in_slices(
    call: Collective, plan: ReducePlan, operands: Operands, partial: torch.Tensor, finish: Finish
) -> None:
    """Multiply each slice of rows while the one before travels."""
    shards = call.world if plan.stages.ROUTE.value == SCATTER else 1

    def prepare(rows: range) -> Steps:
        return prepare_products([(operands.narrow(rows, shards), partial[shards * rows.start : shards * rows.stop])])

    prepare(plan.slices[0].rows).finish()  # the GPU has work while the host prepares the rest
    with Overlap(call, partial.device, share=4) as overlap:
        with overlap.sharing():
            matmuls = [Steps(), *(prepare(each.rows) for each in plan.slices[1:])]
        for each, matmul in zip(plan.slices, matmuls, strict=True):
            matmul.finish()
            # The kernel looks for the slice's first row at `rows.start`.
            source = partial[(shards - 1) * each.rows.start :]
            grid = (
                min(each.items, describe(partial.device).sm_count if each is plan.slices[-1] else overlap.programs),
            )
            with overlap.communicating(after_matmuls=True):
                _launch_copies(call.round(each.header), plan, each.schedule, grid, source, finish)


def _launch_copies(
    call: Call, plan: ReducePlan, schedule: Schedule, grid: tuple[int], partial: torch.Tensor, finish: Finish
) -> None:
    arguments = call, None, None, None, as_matrix(partial), finish, schedule, partial.shape[1], plan.pitch, plan.stages
    launch(reduce_kernel, grid, partial.device, *arguments, None, **COPY_OPTIONS)
