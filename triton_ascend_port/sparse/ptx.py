"""Prefetches, and Hopper's asynchronous copies and barriers on raw shared-memory addresses.

Gluon's own versions keep their addresses to themselves, and `wgmma.sp` exists only as inline PTX, which needs them.
Every function here is called by whole warps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _by_one_lane(instructions: str) -> str:
    guarded = " ".join(f"@leader {each};" for each in instructions.split(";") if each.strip())
    return "{ .reg .pred leader; elect.sync _|leader, 0xffffffff; " + guarded + " }"


@gluon.constexpr_function
def _constraints(inputs: str) -> str:
    return ",".join(["=r", *inputs, "~{memory}"])


@gluon.jit
def _run(TEXT: gl.constexpr, INPUTS: gl.constexpr, operands: gl.tuple) -> None:
    """Operands count from `$1`. `$0` is a result that Triton insists on."""
    gl.inline_asm_elementwise(TEXT, _constraints(INPUTS), operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def wait_for_previous_kernel() -> None:
    """A kernel launched with `launch_pdl` may start early, and touches no global memory before this."""
    _run("griddepcontrol.wait;", "", ())


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    """For the whole program to call. It needs `publish_barriers` and a program-wide barrier before its first use."""
    _run(
        """{
        .reg .b32 thread; .reg .pred first;
        mov.u32 thread, %tid.x;
        setp.eq.u32 first, thread, 0;
        @first mbarrier.init.shared::cta.b64 [$1], $2;
        }""",
        "rr",
        (barrier, gl.to_tensor(arrivals)),
    )


@gluon.jit
def publish_barriers() -> None:
    _run("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    """Until the phase of that parity is complete. On a new barrier, parity 1 is."""
    _run(
        """{
        .reg .pred done;
        again:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
        @!done bra.uni again;
        }""",
        "rr",
        (barrier, parity),
    )


@gluon.jit
def arrive(barrier: gl.tensor) -> None:
    """One arrival for each warp."""
    _run(_by_one_lane("mbarrier.arrive.shared::cta.b64 _, [$1]"), "r", (barrier,))


@gluon.jit
def arrive_expecting(barrier: gl.tensor, size: gl.tensor) -> None:
    """Arrive, and keep the phase open until copies have delivered `size` bytes."""
    _run(_by_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2"), "rr", (barrier, gl.to_tensor(size)))


@gluon.jit
def l2_policy(read_once: gl.tensor) -> gl.tensor:
    first = gl.inline_asm_elementwise(
        "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", "=l", [], gl.int64, True, 1
    )
    normal = gl.inline_asm_elementwise(
        "createpolicy.fractional.L2::evict_normal.b64 $0, 1.0;", "=l", [], gl.int64, True, 1
    )
    return gl.where(read_once, first, normal)


@gluon.jit
def copy_bytes(target: gl.tensor, source: gl.tensor, size: gl.tensor, barrier: gl.tensor, policy: gl.tensor) -> None:
    _run(
        _by_one_lane(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$1], [$2], $3, [$4], $5"
        ),
        "rlrrl",
        (target, source.to(gl.int64), gl.to_tensor(size), barrier, policy),
    )


@gluon.jit
def copy_tile(target: gl.tensor, tensor_map: gl.tensor, row: gl.tensor, column: gl.tensor, barrier: gl.tensor) -> None:
    """One box of a matrix, swizzled as its descriptor says. What lies outside the matrix arrives as zeros."""
    _run(
        _by_one_lane(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2, {$3, $4}], [$5]"
        ),
        "rlrrr",
        (target, tensor_map, column, row, barrier),
    )


@gluon.jit
def prefetch_tensor_map(tensor_map: gl.tensor) -> None:
    _run(_by_one_lane("prefetch.tensormap [$1]"), "l", (tensor_map,))


@gluon.jit
def prefetch_bytes(source: gl.tensor, size: gl.tensor) -> None:
    """Into L2. `source` is an operand, as in `fragments`, that is the same across each warp."""
    gl.inline_asm_elementwise(
        _by_one_lane("cp.async.bulk.prefetch.L2.global [$4], $8"),
        "=r,=r,=r,=r,l,l,l,l,r,r,r,r",
        [source.to(gl.int64), gl.to_tensor(size)],
        gl.int32,
        is_pure=False,
        pack=4,
    )


@gluon.jit
def prefetch(pointers: gl.tensor) -> None:
    """Into L2, one address for each thread."""
    _run("prefetch.global.L2 [$1];", "l", (pointers.to(gl.int64),))
