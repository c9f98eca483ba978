"""What the two sparse-tensor-core kernels share: operands seen as threads and registers, and the end of a tile.

An instruction's operands are tensors of shape `[thread, fragment, octet, 4]`, whose last axis is four registers of one
thread. `inline_asm_elementwise` then hands an instruction exactly its registers, and an operand that is the same for
every fragment, or for every octet of tokens, is a free broadcast.

The weights are the instruction's left operand, the only one that may be sparse, so it computes the result transposed:
lane `4g + t` holds, in accumulator `2h + c`, row `g + 8h` of the fragment by token `2t + c` of the octet.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gemm.order import locate_tile
from . import ptx
from .output import Output, store_tile
from .split_k import combine

_BAND_TOKENS = gl.constexpr(2048)  # tiles in flight span this many tokens, and so share their operands in L2


class Work(NamedTuple):
    """One split of one tile."""

    tile: gl.tensor
    tiles: gl.tensor
    split: gl.tensor
    first_token: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


@gluon.jit
def locate_work(
    item: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    splits: gl.tensor,
    rows: gl.tensor,
    TOKENS: gl.constexpr,
) -> Work:
    token_tiles, row_tiles = gl.cdiv(m, TOKENS), gl.cdiv(gl.to_tensor(n), rows)
    tile, split = item // splits, item % splits
    token_tile, row_tile = locate_tile(tile, token_tiles, row_tiles, _BAND_TOKENS // TOKENS)
    first_step, end_step = split * steps // splits, (split + 1) * steps // splits
    first_row = row_tile * rows
    end_row = first_row + gl.minimum(rows, n - first_row)
    return Work(tile, token_tiles * row_tiles, split, token_tile * TOKENS, first_row, end_row, first_step, end_step)


@gluon.constexpr_function
def operand_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, 4], [32, 1, 1, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _line_layout(warps: int, axis: int) -> gl.SliceLayout:
    layout = operand_layout(warps)
    for other in (3, 2, 1, 0):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """0 to `SIZE - 1` along one axis of an operand."""
    index = gl.arange(0, SIZE, _line_layout(gl.num_warps(), AXIS))
    for other in gl.static_range(4):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.constexpr_function
def registers(first: int, count: int) -> str:
    """A vector of consecutive operands of an inline asm."""
    return "{" + ", ".join(f"${first + each}" for each in range(count)) + "}"


@gluon.constexpr_function
def accumulating(count: int, others: str) -> str:
    """Constraints for `count` accumulators updated in place, and then `count` inputs of each kind in `others`."""
    return ",".join(["=r"] * count + [str(each) for each in range(count)] + [c for c in others for _ in range(count)])


@gluon.jit
def untangle(sums: gl.tensor, K_WARPS: gl.constexpr) -> gl.tensor:
    """Accumulators as `[K_WARPS, tokens, weight rows]`, with no data moved. The other warps own successive strips."""
    ROW_WARPS: gl.constexpr = gl.num_warps() // K_WARPS
    STRIPS: gl.constexpr = sums.shape[1] // 2
    OCTETS: gl.constexpr = sums.shape[2]
    # K warp, row warp, g, t, strip, fragment, octet, h, c
    sums = sums.reshape([K_WARPS, ROW_WARPS, 8, 4, STRIPS, 2, OCTETS, 2, 2])
    return sums.permute(0, 6, 3, 8, 1, 4, 2, 5, 7).reshape([K_WARPS, 8 * OCTETS, 32 * STRIPS * ROW_WARPS])


@gluon.jit
def _prefetch_part(
    vector: gl.tensor | None, stride: gl.tensor, first: gl.tensor, end: gl.tensor, SIZE: gl.constexpr
) -> None:
    if vector is not None:
        THREADS: gl.constexpr = 32 * gl.num_warps()
        index = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) * SIZE // THREADS
        ptx.prefetch(vector + gl.minimum(first + index, end - 1).to(gl.int64) * stride)


@gluon.jit
def prefetch_vectors(work: Work, out: Output, m: gl.tensor, TOKENS: gl.constexpr, ROWS: gl.constexpr) -> None:
    """Bring a tile's scales and bias into L2, or it would end with a trip to memory that nothing hides."""
    _prefetch_part(out.x_scale, out.x_scale_stride, work.first_token, m, TOKENS)
    _prefetch_part(out.w_scale, out.w_scale_stride, work.first_row, work.end_row, ROWS)
    _prefetch_part(out.bias, out.bias_stride, work.first_row, work.end_row, ROWS)
    _prefetch_part(out.offset, out.offset_stride, work.first_row, work.end_row, ROWS)


@gluon.jit
def finish_tile(
    sums: gl.tensor,
    work: Work,
    out: Output,
    m: gl.tensor,
    workspace: gl.tensor | None,
    splits: gl.tensor,
    mark: gl.tensor,
    seen: gl.tensor,
) -> None:
    """Store the `[tokens, weight rows]` sums, once every split of K has been added."""
    TOKENS: gl.constexpr = sums.shape[0]
    ROWS: gl.constexpr = sums.shape[1]
    token = gl.arange(0, TOKENS, gl.SliceLayout(1, sums.type.layout))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, sums.type.layout))
    if workspace is None:
        store_tile(sums, work.first_token + token, work.first_row + row, out, m, work.end_row)
    else:
        # A thread's wgmma tokens differ only outside `lanes`. So it holds one address, and adds constants to it.
        lanes, wide = 0b110, token.to(gl.int64)[:, None]
        slot = ((wide & lanes) * ROWS + row[None, :], (wide & ~lanes) * ROWS)
        # The largest tile has registers for half of another, and none for a mask that is not constant.
        parts = ((work.first_token + token < m)[:, None],) if TOKENS < 128 else (wide & 64 == 0, wide & 64 != 0)
        AT_ONCE: gl.constexpr = _splits_at_once(TOKENS * ROWS // (32 * gl.num_warps()))
        sums, last = combine(
            sums, slot, parts, workspace, mark, seen, work.tile, work.tiles, work.split, splits, AT_ONCE
        )
        if last:
            store_tile(sums, work.first_token + token, work.first_row + row, out, m, work.end_row)


@gluon.constexpr_function
def _splits_at_once(sums_per_thread: int) -> int:
    return max(1, min(7, 96 // max(1, sums_per_thread)))
