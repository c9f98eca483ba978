"""`merge_attention`: attention over several sets of keys, from attention over each."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import cdiv, launch, next_power_of_2
from ..runtime.checks import FLOATS, check_tensor, common_device
from .kernels.arguments import Output
from .kernels.output import finish
from .kernels.rows import ABSENT, ATTENDS, Rows, row_pointers
from .kernels.softmax import combine
from .storage import lse_view, plain_output, token_view


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None, empty_lse: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """Merge the results of `fused_attention` over disjoint sets of keys, as context parallelism needs.

    Args:
        outs: float tensors of one dtype, each `[batch, seq, heads, dim]` or `[tokens, heads, dim]`.
        lses: their fp32 log-sum-exps, each `[batch, heads, seq]` or `[heads, tokens]`. An infinity of either sign
            marks a row that saw no key, whose output is then not read.
        out: where to write the result, in any float dtype. It may be one of `outs`.
        empty_lse: the log-sum-exp of a row that is empty in every part. Its output is 0.

    Returns:
        `(out, lse)`, shaped like one part.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must list the same parts, at least one; got {len(outs)} and {len(lses)}")
    check_tensor("outs[0]", outs[0], FLOATS)
    shape = outs[0].shape
    if len(shape) not in (3, 4):
        raise ValueError(f"outs[0] must be [batch, seq, heads, dim] or [tokens, heads, dim], got {list(shape)}")
    tokens, heads, dim = shape[-3:]
    lse_shape = (*shape[:-3], heads, tokens)
    for index, (part, part_lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{index}]", part, [outs[0].dtype], shape)
        check_tensor(f"lses[{index}]", part_lse, [torch.float32], lse_shape)
        device = common_device(**{"outs[0]": outs[0], f"outs[{index}]": part, f"lses[{index}]": part_lse})
    if out is None:
        out = torch.empty(shape, dtype=outs[0].dtype, device=device)
    check_tensor("out", out, FLOATS, shape)
    common_device(outs=outs[0], out=out)
    lse = torch.empty(lse_shape, dtype=torch.float32, device=device)

    block_dim = next_power_of_2(dim)
    block_rows, count = max(2048 // block_dim, 1), shape[:-1].numel()
    parts = tuple(map(token_view, outs)), tuple(map(lse_view, lses))
    output = plain_output(token_view(out), lse_view(lse), float(empty_lse))
    constants = {"DIM": dim, "BLOCK_DIM": block_dim, "BLOCK_ROWS": block_rows}
    launch(merge_kernel, (cdiv(count, block_rows),), device, *parts, output, count, tokens, heads, **constants)
    return out, lse


@triton.jit(do_not_specialize=["count", "tokens"])
def merge_kernel(
    outs: tl.tuple,
    lses: tl.tuple,
    output: Output,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = Rows(row // heads // tokens, row // heads % tokens, row % heads, tl.where(row < count, ATTENDS, ABSENT))
    channels = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    out = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    lse = tl.full((BLOCK_ROWS,), -float("inf"), tl.float32)
    for part in tl.static_range(len(outs)):
        part_lse = tl.load(row_pointers(lses[part], rows), mask=row < count, other=float("inf"))
        empty = tl.abs(part_lse) == float("inf")
        pointers = row_pointers(outs[part], rows)[:, None] + channels * outs[part].strides[3]
        part_out = tl.load(pointers, mask=~empty[:, None] & (channels < DIM), other=0.0).to(tl.float32)
        out, lse = combine(out, lse, part_out, tl.where(empty, -float("inf"), part_lse))
    finish(output, rows, out, lse, DIM)
