"""What happens once to each finished row: the prefix's result, the sink, quantisation and the marks of empty rows."""

import triton
import triton.language as tl

from ...gemm.quantized import round_to_int8
from .arguments import Output, View
from .rows import ABSENT, ATTENDS, KEYLESS, Rows, row_pointers
from .softmax import combine


@triton.jit
def _per_channel(view: View, rows: Rows, channels: tl.tensor, live: tl.tensor) -> tl.tensor:
    pointers = view.data + rows.head[:, None] * view.strides[0] + channels[None, :] * view.strides[1]
    return tl.load(pointers, mask=live, other=0.0).to(tl.float32)


@triton.jit
def finish(output: Output, rows: Rows, out: tl.tensor, lse: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, out.shape[1])
    present = rows.kind != ABSENT
    live = present[:, None] & (channels < DIM)[None, :]
    if output.prefix_out is not None:
        prefix_out = tl.load(row_pointers(output.prefix_out, rows)[:, None] + channels[None, :], mask=live, other=0.0)
        out, lse = combine(
            out, lse, prefix_out, tl.load(row_pointers(output.prefix_lse, rows), mask=present, other=0.0)
        )
    empty = lse == -float("inf")
    if output.sinks is not None:
        sinks = tl.load(output.sinks.data + rows.head * output.sinks.strides[0], mask=present, other=0.0)
        out, lse = combine(out, lse, 0.0, sinks.to(tl.float32))

    if output.scale is not None:
        out *= _per_channel(output.scale, rows, channels, live)
        if output.offset is not None:
            shifted = rows.kind >= (KEYLESS if output.KEYLESS_OFFSET else ATTENDS)
            out += _per_channel(output.offset, rows, channels, live & shifted[:, None])
    if output.out.data.dtype.element_ty == tl.int8:
        out = round_to_int8(out)
    pointers = row_pointers(output.out, rows)[:, None] + channels.to(tl.int64)[None, :] * output.out.strides[3]
    tl.store(pointers, out.to(output.out.data.dtype.element_ty), mask=live)

    if output.lse is not None:
        mark = tl.where(rows.kind == KEYLESS, output.keyless_lse, output.empty_lse)
        tl.store(row_pointers(output.lse, rows), tl.where(empty, mark, lse), mask=present)
