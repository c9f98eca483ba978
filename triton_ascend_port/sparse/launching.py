"""Turns a plan into its one launch."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..runtime import Card, launch, round_up
from ..runtime.steps import Run, at_once
from .mma import sparse_mma
from .output import Output
from .packing import STEP
from .plan import Plan, resident_warps
from .portable import sparse_portable
from .split_k import MARK, workspace_words
from .wgmma import sparse_wgmma

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
_ALIGNMENT = {"portable": 1, "mma": 4, "wgmma": 16}  # of the activations' rows


def launch_plan(
    plan: Plan,
    card: Card,
    x: torch.Tensor,
    packed: torch.Tensor,
    out: torch.Tensor,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    offset: torch.Tensor | None,
    run: Run = at_once,
) -> None:
    device, (m, k), n = x.device, x.shape, out.shape[1]
    x, x_stride = _aligned_rows(x, _ALIGNMENT[plan.kernel], run)
    vectors = *_vector(x_scale, m), *_vector(w_scale, n), *_vector(bias, n), *_vector(offset, n)
    output = Output._make((out, *out.stride(), *vectors))
    tiles = plan.tiles(m, n)
    if plan.kernel == "portable":
        run(launch, sparse_portable, (tiles,), device, x, x_stride, packed, output, m, n, k, plan.tokens, plan.rows)
        return

    workspace = None
    if plan.splits > 1:
        words = workspace_words(tiles, plan.splits, plan.tokens * plan.rows)
        workspace = torch.empty(words, dtype=torch.int32, device=device)
    sharing, items, early = (workspace, plan.splits, MARK), tiles * plan.splits, card.arch >= 90
    if plan.kernel == "mma":
        constants = plan.tokens, plan.rows, plan.k_warps, "evict_first" if m <= plan.tokens else "", early
        arguments: tuple = x, x_stride, packed, output, m, n, k, *sharing, *constants
        registers = min(255, 2048 // resident_warps(plan))
        run(launch, sparse_mma, (items,), device, *arguments, num_warps=plan.warps, maxnreg=registers, launch_pdl=early)
    else:
        boxes = TensorDescriptor(x, [m, k], [x_stride, 1], [plan.tokens, STEP.value], _SWIZZLED)
        arguments = boxes, packed, output, m, n, packed.shape[1], *sharing, items, plan.rows, plan.tokens, plan.stages
        programs = min(items, card.sm_count) if workspace is None else items
        run(launch, sparse_wgmma, (programs,), device, *arguments, num_warps=plan.warps, launch_pdl=True)


def _vector(vector: torch.Tensor | None, size: int) -> tuple[torch.Tensor | None, int]:
    return vector, 0 if vector is None or vector.numel() < size else vector.stride(0)


def _aligned_rows(x: torch.Tensor, alignment: int, run: Run) -> tuple[torch.Tensor, int]:
    """`x` and its row stride, or a copy if its rows are not contiguous, distinct and aligned."""
    (m, k), (row_stride, column_stride) = x.shape, x.stride()
    if m == 1:
        row_stride = round_up(k, 16)
    if column_stride == 1 and row_stride >= k and (row_stride | x.data_ptr()) % alignment == 0:
        return x, row_stride
    aligned = x.new_empty(m, round_up(k, 16))[:, :k]
    run(aligned.copy_, x)
    return aligned, round_up(k, 16)
