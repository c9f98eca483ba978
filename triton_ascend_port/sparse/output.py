"""The epilogue of all three kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..gemm.epilogue import scale_and_shift


class Output(NamedTuple):
    """The result, `[M, N]`, and the optional vectors that go into it. A scale with one element has the stride 0."""

    y: tl.tensor
    token_stride: tl.tensor
    row_stride: tl.tensor
    x_scale: tl.tensor | None
    x_scale_stride: tl.tensor
    w_scale: tl.tensor | None
    w_scale_stride: tl.tensor
    bias: tl.tensor | None
    bias_stride: tl.tensor
    offset: tl.tensor | None
    offset_stride: tl.tensor


@triton.jit
def store_tile(sums: tl.tensor, token: tl.tensor, row: tl.tensor, out: Output, m: tl.tensor, n: tl.tensor) -> None:
    """Finish the int32 `sums` of a vector of tokens by a vector of weight rows."""
    is_token, is_row = token < m, row < n
    token, row = token.to(tl.int64), row.to(tl.int64)
    if out.offset is not None:
        sums += tl.load(out.offset + row * out.offset_stride, is_row)[None, :]
    if out.y.dtype.element_ty == tl.int32:
        result = sums
    else:
        result = scale_and_shift(
            sums,
            None if out.w_scale is None else tl.load(out.w_scale + row * out.w_scale_stride, is_row)[None, :],
            None if out.x_scale is None else tl.load(out.x_scale + token * out.x_scale_stride, is_token)[:, None],
            None if out.bias is None else tl.load(out.bias + row * out.bias_stride, is_row)[None, :],
        ).to(out.y.dtype.element_ty)
    targets = out.y + token[:, None] * out.token_stride + row[None, :] * out.row_stride
    tl.store(targets, result, is_token[:, None] & is_row[None, :])
