"""The kernel on Hopper's `wgmma.sp`: persistent, with one warp that loads and one or two warpgroups that multiply.

A ring of stages in shared memory joins them. A stage holds one step of K: the activations of the tile's tokens, and one
packed block for each multiplying warp. Its `full` barrier completes when the copies have landed, and its `empty`
barrier when every multiplying warp has finished reading. The loader runs on into the next tile during the epilogue.

A tile may have fewer strips than there are warps, so that the tiles can be made to number the SMs. What bounds a step
is its bytes, and a spare warp fetches none: it repeats the last strip, since the instruction needs valid positions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.gluon import close_arena, open_arena, tensor_map_address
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
from .packing import BLOCK_BYTES, BLOCK_WORDS, STEP, STRIP
from .split_k import peek

# A shared-memory matrix descriptor less its address: the 128-byte swizzle, and 1024 bytes from one octet to the next.
_SWIZZLED_ROWS = gl.constexpr(1 << 62 | 1024 // 16 << 32 | 1 << 16)


@gluon.constexpr_function
def stage_bytes(tokens: int, rows: int) -> int:
    """The activations, the blocks, and no padding: it is a multiple of 1024, as the swizzle needs."""
    return tokens * STEP.value + rows // STRIP.value * BLOCK_BYTES.value


@gluon.constexpr_function
def _multiply_stage(tokens: int) -> str:
    """Its operands are a thread's `tokens` sums, twice, then its address in its block, then the matrix descriptor.

    It waits for its own MMAs, because they read the operand registers that the next step overwrites; leaving them in
    flight makes ptxas serialise every one. The other warpgroup keeps the tensor cores busy meanwhile.
    """
    block, descriptor = f"${2 * tokens}", f"${3 * tokens}"

    def quad(number: int) -> str:
        return "{" + ", ".join(f"word{4 * number + each}" for each in range(4)) + "}"

    loads = [f"ld.shared.v4.b32 {quad(number)}, [{block}+{512 * number}];" for number in range(5)]
    products = [
        f"wgmma.mma_async.sp.sync.aligned.m64n{tokens}k64.s32.s8.s8 {registers(fragment * tokens // 2, tokens // 2)}, "
        f"{quad(2 * fragment + half)}, {'later' if half else descriptor}, word{16 + 2 * fragment + half}, 0, 1;"
        for half in range(2)
        for fragment in range(2)
    ]
    start = ["{", ".reg .b32 word<20>;", ".reg .b64 later;", f"add.s64 later, {descriptor}, {64 // 16};"]
    finish = ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;", "}"]
    return "\n".join([*start, *loads, "wgmma.fence.sync.aligned;", *products, *finish])


@gluon.constexpr_function
def _result_layout(tokens: int, rows: int) -> gl.DistributedLinearLayout:
    """Where the sums already are, with a thread's four adjacent rows in adjacent registers."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [1, 0]] + [[token, 0] for token in (8, 16, 32, 64) if token < tokens],
        lane_bases=[[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]],
        warp_bases=[[0, row] for row in (32, 64, 128) if row < rows],
        block_bases=[],
        shape=[tokens, rows],
    )


@gluon.jit
def _next_stage(stage: gl.tensor, parity: gl.tensor, STAGES: gl.constexpr) -> "tuple[gl.tensor, gl.tensor]":
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, parity ^ 1, parity)


@gluon.jit
def _load(
    ring: gl.tensor,
    barriers: gl.tensor,
    packed: gl.tensor,
    out: Output,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    splits: gl.tensor,
    items: gl.tensor,
    rows: gl.tensor,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    tensor_map, policy = tensor_map_address("sparse_wgmma"), ptx.l2_policy(read_once=m <= TOKENS)
    ptx.prefetch_tensor_map(tensor_map)
    ptx.wait_for_previous_kernel()
    stage, parity = gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        work = locate_work(item, m, n, steps, splits, rows, TOKENS)
        strips = gl.cdiv(work.end_row - work.first_row, STRIP)
        blocks = packed + (work.first_row // STRIP).to(gl.int64) * steps * BLOCK_WORDS
        for step in range(work.first_step, work.end_step):
            full, target = barriers + 16 * stage, ring + stage * stage_bytes(TOKENS, ROWS)
            ptx.wait(full + 8, parity)
            ptx.arrive_expecting(full, TOKENS * STEP + strips * BLOCK_BYTES)
            ptx.copy_tile(target, tensor_map, work.first_token, step * STEP, full)
            source = blocks + step * BLOCK_WORDS
            for strip in gl.static_range(ROWS // STRIP):
                if strip == 0 or strip < strips:
                    ptx.copy_bytes(target + TOKENS * STEP + strip * BLOCK_BYTES, source, BLOCK_BYTES, full, policy)
                source += steps.to(gl.int64) * BLOCK_WORDS
            stage, parity = _next_stage(stage, parity, STAGES)
        prefetch_vectors(work, out, m, TOKENS, ROWS)  # a ring's length ahead of the epilogue


@gluon.jit
def _multiply(
    ring: gl.tensor,
    barriers: gl.tensor,
    out: Output,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    workspace: gl.tensor | None,
    splits: gl.tensor,
    mark: gl.tensor,
    items: gl.tensor,
    rows: gl.tensor,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    thread = along(0, 32 * WARPS)
    ptx.wait_for_previous_kernel()
    stage, parity = gl.to_tensor(0), gl.to_tensor(0)
    # With K split there is a program for each item. Saying so frees the registers that a loop would hold.
    for turn in range(gl.cdiv(items - gl.program_id(0), gl.num_programs(0)) if workspace is None else 1):
        work = locate_work(gl.program_id(0) + turn * gl.num_programs(0), m, n, steps, splits, rows, TOKENS)
        my_strip = gl.minimum(thread // 32, (work.end_row - work.first_row - 1) // STRIP)
        my_block = TOKENS * STEP + my_strip * BLOCK_BYTES + thread % 32 * 16
        seen = 0 if workspace is None else peek(workspace, work.tile)
        sums = gl.zeros([32 * WARPS, 2, TOKENS // 8, 4], gl.int32, operand_layout(WARPS))
        for _ in range(work.first_step, work.end_step):
            full, source = barriers + 16 * stage, ring + stage * stage_bytes(TOKENS, ROWS)
            descriptor = (source >> 4 & 0x3FFF).to(gl.int64) | _SWIZZLED_ROWS
            ptx.wait(full, parity)
            sums = gl.inline_asm_elementwise(
                _multiply_stage(TOKENS),
                accumulating(TOKENS, "rl"),
                [sums, source + my_block, descriptor],
                gl.int32,
                is_pure=False,
                pack=TOKENS,
            )
            ptx.arrive(full + 8)
            stage, parity = _next_stage(stage, parity, STAGES)
        tile = untangle(sums, 1).reshape([TOKENS, ROWS])
        tile = gl.convert_layout(tile, _result_layout(TOKENS, ROWS), assert_trivial=True)
        finish_tile(tile, work, out, m, workspace, splits, mark, seen)


@gluon.jit(do_not_specialize=["m", "steps", "items"])
def sparse_wgmma(
    x: gl.tensor,  # a descriptor of `[TOKENS, STEP]` boxes, which the loader finds by its place among the parameters
    packed: gl.tensor,
    out: Output,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    workspace: gl.tensor | None,
    splits: gl.tensor,
    mark: gl.tensor,
    items: gl.tensor,
    rows: gl.tensor,
    TOKENS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = STRIP * gl.num_warps()
    arena, ring = open_arena(STAGES * (stage_bytes(TOKENS, ROWS) + 16))
    barriers = ring + STAGES * stage_bytes(TOKENS, ROWS)  # `full` and `empty` of each stage
    for stage in gl.static_range(STAGES):
        ptx.init_barrier(barriers + 16 * stage, 1)
        ptx.init_barrier(barriers + 16 * stage + 8, gl.num_warps())
    ptx.publish_barriers()
    gl.warp_specialize(  # starts with a barrier over all warps
        [
            (_multiply, (ring, barriers, out, m, n, steps, workspace, splits, mark, items, rows, TOKENS, ROWS, STAGES)),
            (_load, (ring, barriers, packed, out, m, n, steps, splits, items, rows, TOKENS, ROWS, STAGES)),
        ],
        [1],
        [24],  # the loader works in uniform registers, which leaves 240 for each multiplying thread
    )
    close_arena(arena)
