"""Turns a plan into its one launch. The number of tokens is not part of the script, so a new one costs little."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..runtime import Card, cdiv, round_up
from ..runtime.script import Script, stand_in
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


class Prepared(NamedTuple):
    """A launch, for any tensors with the same layouts. Its inputs are `x`, `packed`, `out` and the four vectors."""

    script: Script
    numbers: tuple[int, int, int]  # tokens, items of work, programs
    workspace_words: int

    def launch(self, inputs: tuple, device: torch.device, run: Run = at_once) -> None:
        words = self.workspace_words
        workspace = torch.empty(words, dtype=torch.int32, device=device) if words else None
        run(self.script.run, (*inputs, workspace), device, self.numbers)


def launch_plan(
    plan: Plan, card: Card, x: Tensor, packed: Tensor, out: Tensor, *vectors: Tensor | None, run: Run = at_once
) -> Prepared | None:
    """`vectors` are `x_scale`, `w_scale`, `bias` and `offset`. Returns how to do it again, unless `x` was copied."""
    (m, k), n = x.shape, out.shape[1]
    rows, x_stride = _aligned_rows(x, _ALIGNMENT[plan.kernel], run)
    forms = tuple(map(_vector_form, vectors, (m, n, n, n)))
    script = _script(plan, card.arch, n, k, m <= plan.tokens, x_stride, out.dtype, out.stride(), forms)
    tiles = plan.tiles(m, n)
    items = tiles * plan.splits
    programs = min(items, card.sm_count) if plan.kernel == "wgmma" and plan.splits == 1 else items
    words = workspace_words(tiles, plan.splits, plan.tokens * plan.rows) if plan.splits > 1 else 0
    prepared = Prepared(script, (m, items, programs), words)
    prepared.launch((rows, packed, out, *vectors), x.device, run)
    return prepared if rows is x else None


@functools.lru_cache(maxsize=1024)
def _script(
    plan: Plan,
    arch: int,
    n: int,
    k: int,
    reads_weights_once: bool,
    x_stride: int,
    out_dtype: torch.dtype,
    out_strides: tuple[int, ...],
    vector_forms: Sequence[tuple[torch.dtype | None, int]],
) -> Script:
    dtypes, strides = zip(*vector_forms, strict=True)
    dtypes = (torch.int8, torch.int32, out_dtype, *dtypes, torch.int32 if plan.splits > 1 else None)
    inputs: list = [dtype and stand_in(index, (1,), (1,), dtype) for index, dtype in enumerate(dtypes)]
    script = Script(inputs, numbers=3)
    (x, packed, out, *vectors, workspace), (m, items, programs) = inputs, script.numbers
    output = Output(out, *out_strides, *(member for pair in zip(vectors, strides, strict=True) for member in pair))
    sharing, early = (workspace, plan.splits, MARK), arch >= 90
    if plan.kernel == "portable":
        script.launch(sparse_portable, (programs,), x, x_stride, packed, output, m, n, k, plan.tokens, plan.rows)
    elif plan.kernel == "mma":
        constants: tuple = plan.tokens, plan.rows, plan.k_warps, "evict_first" if reads_weights_once else "", early
        arguments: tuple = x, x_stride, packed, output, m, n, k, *sharing, *constants
        registers = min(255, 2048 // resident_warps(plan))
        script.launch(sparse_mma, (programs,), *arguments, num_warps=plan.warps, maxnreg=registers, launch_pdl=early)
    else:
        boxes = TensorDescriptor(x, [m, k], [x_stride, 1], [plan.tokens, STEP.value], _SWIZZLED)
        arguments = boxes, packed, output, m, n, cdiv(k, STEP.value), *sharing, items
        constants = plan.rows, plan.tokens, plan.stages
        script.launch(sparse_wgmma, (programs,), *arguments, *constants, num_warps=plan.warps, launch_pdl=True)
    return script


def _vector_form(vector: Tensor | None, size: int) -> tuple[torch.dtype | None, int]:
    return (None, 0) if vector is None else (vector.dtype, 0 if vector.numel() < size else vector.stride(0))


def _aligned_rows(x: Tensor, alignment: int, run: Run) -> tuple[Tensor, int]:
    """`x` and its row stride, or a copy if its rows are not contiguous, distinct and aligned."""
    (m, k), (row_stride, column_stride) = x.shape, x.stride()
    if m == 1:
        row_stride = round_up(k, 16)
    if column_stride == 1 and row_stride >= k and (row_stride | x.data_ptr()) % alignment == 0:
        return x, row_stride
    aligned = x.new_empty(m, round_up(k, 16))[:, :k]
    run(aligned.copy_, x)
    return aligned, round_up(k, 16)
