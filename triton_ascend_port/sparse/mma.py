"""The kernel on `mma.sp`, for a few tokens and for cards other than Hopper.

At a few tokens the job is to stream the weights. They go from global memory straight into operand registers, the
warps of a program take turns along K so that a narrow tile still has many loads in flight, and their sums meet once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx
from .fragments import (
    accumulating,
    along,
    finish_tile,
    locate_work,
    operand_layout,
    prefetch_vectors,
    registers,
    untangle,
)
from .output import Output
from .packing import BLOCK_BYTES, BLOCK_WORDS, EMPTY_POSITIONS, STEP, STRIP, VALUE_WORDS
from .split_k import peek


@gluon.constexpr_function
def _instruction(half: int) -> str:
    """Its operands are the sums, twice, then values, activations and positions."""
    sums = registers(0, 4)
    return (
        "mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 "
        f"{sums}, {registers(8, 4)}, {registers(12, 4)}, {sums}, ${16 + half}, 0;"
    )


@gluon.constexpr_function
def _summing_layout(tokens: int, rows: int, warps: int) -> gl.BlockedLayout:
    """Each thread gets every warp's share of a few adjacent outputs."""
    run = max(1, min(4, tokens * rows // (32 * warps)))
    lanes = min(32, rows // run)
    token_warps = min(warps, max(1, tokens * lanes // 32))
    return gl.BlockedLayout([1, 1, run], [1, 32 // lanes, lanes], [1, token_warps, warps // token_warps], [2, 1, 0])


@gluon.jit
def _by_fragment(positions: gl.tensor) -> gl.tensor:
    """A strip's four words of positions, `[thread, strip, 1, 4]`, as each fragment's two, repeated to fill four."""
    halves = positions.reshape([positions.shape[0], 2 * positions.shape[1], 1, 2])
    doubled = gl.join(halves, halves).permute(0, 1, 2, 4, 3).reshape([halves.shape[0], halves.shape[1], 1, 4])
    return gl.convert_layout(doubled, positions.type.layout, assert_trivial=True)


@gluon.jit
def _load_step(
    values: gl.tensor,
    positions: gl.tensor,
    activations: gl.tensor,
    first_column: gl.tensor,
    column: gl.tensor,
    end: gl.tensor,
    EVICTION: gl.constexpr,
) -> gl.tuple:
    """Both halves of a step. A word of activations that straddles K brings bytes that meet only zero weights."""
    live = first_column < end
    where = gl.load(positions, live, EMPTY_POSITIONS, eviction_policy=EVICTION)
    kept = gl.load(values, live, 0, eviction_policy=EVICTION), gl.load(values + 128, live, 0, eviction_policy=EVICTION)
    return kept, where, (gl.load(activations, column < end, 0), gl.load(activations + 16, column < end - 64, 0))


@gluon.jit(do_not_specialize=["m"])
def sparse_mma(
    x: gl.tensor,
    x_stride: gl.tensor,
    packed: gl.tensor,
    out: Output,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    workspace: gl.tensor | None,
    splits: gl.tensor,
    mark: gl.tensor,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    K_WARPS: gl.constexpr,
    EVICTION: gl.constexpr,
    EARLY_START: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    ROW_WARPS: gl.constexpr = WARPS // K_WARPS
    STRIPS: gl.constexpr = ROWS // STRIP // ROW_WARPS  # of one warp
    steps = (k + STEP - 1) // STEP
    work = locate_work(gl.program_id(0), m, n, steps, splits, ROWS, TOKENS)

    thread, register = along(0, 32 * WARPS), along(3, 4)
    lane, turn = thread % 32, thread // 32 // ROW_WARPS
    my_step = work.first_step + turn
    # Strips and tokens past the end repeat the last, and are dropped when the tile is stored.
    first_strip, last_strip = work.first_row // STRIP + thread // 32 % ROW_WARPS * STRIPS, (n - 1) // STRIP
    fragment = along(1, 2 * STRIPS)
    value_block = gl.minimum(first_strip + fragment // 2, last_strip).to(gl.int64) * steps + my_step
    position_block = gl.minimum(first_strip + along(1, STRIPS), last_strip).to(gl.int64) * steps + my_step
    values = packed + value_block * BLOCK_WORDS + (fragment % 2 * 256 + lane * 4 + register)
    positions = packed + position_block * BLOCK_WORDS + (VALUE_WORDS + lane * 4 + register)
    token = gl.minimum(work.first_token + along(2, TOKENS // 8) * 8 + lane // 4, m - 1)
    column = my_step * STEP + lane % 4 * 4 + register * 16
    activations = (x + token.to(gl.int64) * x_stride + column).to(gl.pointer_type(gl.int32))

    if EARLY_START:  # while the activations are still being quantised
        first_block = gl.minimum(first_strip, last_strip).to(gl.int64) * steps + gl.minimum(my_step, steps - 1)
        ptx.prefetch_bytes(packed + first_block * BLOCK_WORDS + 0 * register, BLOCK_BYTES)
        ptx.wait_for_previous_kernel()
    seen = 0 if workspace is None else peek(workspace, work.tile)
    end = gl.minimum(work.end_step * STEP, k)
    sums = gl.zeros([32 * WARPS, 2 * STRIPS, TOKENS // 8, 4], gl.int32, operand_layout(WARPS))
    # Loads cross the loop's back edge, or ptxas would save registers by issuing half of them after the first MMAs.
    kept, where, tokens = _load_step(values, positions, activations, my_step * STEP, column, end, EVICTION)
    prefetch_vectors(work, out, m, TOKENS, ROWS)
    for _ in range(work.first_step, work.end_step, K_WARPS):
        for half in gl.static_range(2):
            operands = [sums, kept[half], tokens[half], _by_fragment(where)]
            sums = gl.inline_asm_elementwise(_instruction(half), accumulating(4, "rrr"), operands, gl.int32, False, 4)
        values += K_WARPS * BLOCK_WORDS
        positions += K_WARPS * BLOCK_WORDS
        activations += K_WARPS * STEP // 4
        end -= K_WARPS * STEP
        kept, where, tokens = _load_step(values, positions, activations, my_step * STEP, column, end, EVICTION)

    shares = gl.convert_layout(untangle(sums, K_WARPS), _summing_layout(TOKENS, ROWS, WARPS))
    finish_tile(gl.sum(shares, 0), work, out, m, workspace, splits, mark, seen)
