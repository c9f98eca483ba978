"""`merge_attention`: attention over several sets of keys, from attention over each."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import cdiv, next_power_of_2
from ..runtime.checks import FLOATS, check_dtype, check_tensor, common_device
from ..runtime.operators import register
from ..runtime.script import Memo, Script, layouts_of, stand_in
from .kernels.arguments import Output, View
from .kernels.output import finish
from .kernels.rows import ABSENT, ATTENDS, Rows, row_pointers
from .kernels.softmax import combine
from .storage import check_writable, lse_view, plain_output, token_view

_known = Memo()


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None, empty_lse: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """Merge the results of `fused_attention` over disjoint sets of keys, as context parallelism needs.

    Args:
        outs: float tensors of one dtype, each `[batch, seq, heads, dim]`, `[tokens, heads, dim]` or `[rows, dim]`.
        lses: their fp32 log-sum-exps, each `[batch, heads, seq]`, `[heads, tokens]` or `[rows]`. An infinity of either
            sign marks a row that saw no key, whose output is then not read.
        out: where to write the result, in any float dtype. It may be one of `outs`.
        empty_lse: the log-sum-exp of a row that is empty in every part. Its output is 0.

    Returns:
        `(out, lse)`, shaped like one part.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must list the same parts, at least one; got {len(outs)} and {len(lses)}")
    check_tensor("outs[0]", outs[0])
    check_tensor("lses[0]", lses[0])
    if out is None:
        out = torch.empty(size=outs[0].shape, dtype=outs[0].dtype, device=outs[0].device)
    lse = torch.empty(size=lses[0].shape, dtype=torch.float32, device=lses[0].device)
    _merge(outs, lses, out, lse, float(empty_lse))
    return out, lse


@register("merge_attention", writes=["out", "lse"])
def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor, empty_lse: float) -> None:
    inputs = [*outs, out, *lses, lse]
    key = layouts_of(_names(len(outs)), inputs), empty_lse
    script, numbers = _known.get(key) or _known.keep(key, _plan(inputs, empty_lse))
    if numbers[0]:
        script.run(inputs, out.device, numbers)


@functools.lru_cache(maxsize=64)
def _names(parts: int) -> tuple[str, ...]:
    return tuple(f"{name}s[{part}]" if part < parts else name for name in ("out", "lse") for part in range(parts + 1))


def _plan(inputs: list[Tensor], empty_lse: float) -> tuple[Script, tuple[int, ...]]:
    parts, first = len(inputs) // 2 - 1, inputs[0]
    named = dict(zip(_names(parts), inputs, strict=True))
    check_dtype("outs[0]", first.dtype, FLOATS)
    if first.ndim not in (2, 3, 4):
        raise ValueError(
            f"outs[0] must be [batch, seq, heads, dim], [tokens, heads, dim] or [rows, dim], got {list(first.shape)}"
        )
    tokens, heads, dim = first.shape[-3:] if first.ndim > 2 else (len(first), 1, first.shape[1])
    lse_shape = (*first.shape[:-3], heads, tokens) if first.ndim > 2 else (tokens,)
    lse_axes = ("[rows]", "[heads, tokens]", "[batch, heads, seq]")[first.ndim - 2]
    strides: list[int] = []
    for place, (name, tensor) in enumerate(named.items()):
        if place <= parts:
            check_tensor(name, tensor, FLOATS if name == "out" else [first.dtype], first.shape)
            strides += token_view(tensor if tensor.ndim > 2 else tensor[:, None]).strides
        else:
            check_tensor(f"{name}, {lse_axes},", tensor, [torch.float32], lse_shape)
            strides += lse_view(tensor if tensor.ndim > 1 else tensor[None]).strides
    check_writable("out", named["out"])
    common_device(**named)
    script, block_rows = _script(parts, first.dtype, named["out"].dtype, heads, dim, empty_lse)
    count = first.shape[:-1].numel()
    return script, (cdiv(count, block_rows), count, tokens, *strides)


@functools.lru_cache(maxsize=256)
def _script(
    parts: int, dtype: torch.dtype, out_dtype: torch.dtype, heads: int, dim: int, empty_lse: float
) -> tuple[Script, int]:
    """For any number of rows and any strides. Also returns how many rows a program takes."""
    dtypes = [*[dtype] * parts, out_dtype, *[torch.float32] * (parts + 1)]
    inputs = [stand_in(index, (1,), (1,), each) for index, each in enumerate(dtypes)]
    script = Script(inputs, numbers=3 + 7 * (parts + 1))
    (programs, *sizes), strides = script.numbers[:3], iter(script.numbers[3:])
    *outs, out = (View(tensor, tuple(itertools.islice(strides, 4))) for tensor in inputs[: parts + 1])
    *lses, lse = (View(tensor, tuple(itertools.islice(strides, 3))) for tensor in inputs[parts + 1 :])
    block_dim = next_power_of_2(dim)
    block_rows = max(2048 // block_dim, 1)
    arguments = tuple(outs), tuple(lses), plain_output(out, lse, empty_lse), *sizes, heads
    script.launch(merge_kernel, (programs,), *arguments, DIM=dim, BLOCK_DIM=block_dim, BLOCK_ROWS=block_rows)
    return script, block_rows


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
