"""Addresses that Gluon does not give to inline PTX: of shared memory, and of a tensor descriptor."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Triton may use this much shared memory besides the arena. The arena is padded by as much, and again to align it.
_SLACK = gl.constexpr(1024)
ARENA_OVERHEAD = 3 * _SLACK.value


@gluon.jit
def open_arena(BYTES: gl.constexpr) -> "tuple[gl.shared_memory_descriptor, gl.tensor]":
    """Reserve shared memory for inline PTX alone. Returns what `close_arena` takes, and a 1024-byte aligned address.

    Triton does not say where it puts an allocation. But one that is at most `_SLACK` short of the kernel's whole
    shared memory starts within the first `_SLACK` bytes, so it covers the range returned here wherever it lies.
    The kernel traps if Triton has taken more.
    """
    KIB: gl.constexpr = (BYTES + 2 * _SLACK + 1023) // 1024
    arena = gl.allocate_shared_memory(gl.int8, [KIB, 1024], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    start = gl.inline_asm_elementwise(
        """{
        .reg .pred crowded;
        mov.u32 $0, %dynamic_smem_size;
        setp.gt.u32 crowded, $0, $1;
        @crowded trap;
        mov.u32 $0, global_smem;
        }""",
        "=&r,n",
        [gl.to_tensor(KIB * 1024 + _SLACK)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
    return arena, (start + _SLACK + 1023) & -1024


@gluon.jit
def close_arena(arena: gl.shared_memory_descriptor) -> None:
    """Until here, Triton may not reuse the arena, although it sees nothing touch it."""
    arena._keep_alive()


@gluon.constexpr_function
def _parameter_address(kernel: str) -> str:
    return f"mov.b64 $0, {kernel}_param_0; cvta.param.u64 $0, $0;"


@gluon.jit
def tensor_map_address(KERNEL: gl.constexpr) -> gl.tensor:
    """The address of the tensor descriptor that is the first parameter of the kernel named `KERNEL`."""
    return gl.inline_asm_elementwise(_parameter_address(KERNEL), "=l", [], gl.int64, is_pure=True, pack=1)
