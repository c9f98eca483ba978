"""Tile shapes for a matmul, from its sizes and the card. No figure here has been tuned on a GPU."""

import functools
from typing import NamedTuple

import triton.language as tl

from ..runtime import Card, cdiv, next_power_of_2

_RESERVED_BYTES = 2048  # of shared memory for each program: the driver's share, and scalar broadcasts
_NARROW_TIME = 0.625  # of a 128 x 128 tile against a 128 x 256 one: half the arithmetic, two thirds of the bytes


class Tiles(NamedTuple):
    """The compile-time part of a plan. Pass it as one `tl.constexpr` parameter."""

    M: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr
    BAND: tl.constexpr  # `locate_tile`'s GROUP
    SPLITS: tl.constexpr  # programs that share a tile's K
    EVEN_K: tl.constexpr  # every step is whole, so K needs no mask
    DECODED: tl.constexpr  # the weight comes with a `Decoder`
    TRANSPOSED: tl.constexpr  # multiply `w @ x.T`: `wgmma` wants 64 rows on the left, and decodes only there


class TilePlan(NamedTuple):
    tiles: Tiles
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int
    residents: int  # programs that fit on an SM together
    boxed: bool  # worth loading through tensor descriptors, which cost host time


@functools.lru_cache(4096)
def plan_tiles(
    card: Card,
    m: int,
    n: int,
    k: int,
    itemsize: int,
    *,
    split: bool = False,
    paired: bool = False,
    code_bits: int = 0,
    fill_waves: bool = False,
) -> TilePlan:
    """Plan `[m, k] @ [n, k].T` for operands of `itemsize` bytes. For a grouped matmul, `m` is a typical group's rows.

    `split` allows several programs to a tile. `paired` keeps room for two programs on each SM, so that one multiplies
    while the other stores to a peer or waits. `code_bits` is the width of a weight that must be decoded.
    `fill_waves` says that `m` is exact, so that the tiles can be chosen to keep SMs busy in the last wave.
    """
    warps, residents, block_k = 4, 2, 128 // itemsize
    if m <= 64:
        # Bound by reading the weight: narrow tiles reach every SM, and long steps keep many bytes in flight.
        block_m, block_n, block_k = max(16, next_power_of_2(m)), 64, 2048 // (code_bits or 8 * itemsize)
        block_k = min(block_k, 256)
    elif code_bits:
        block_m, block_n = 128, 64  # the decoded tile takes registers too
    elif m > 128 and not paired and card.arch in (90, 100) and cdiv(m, 128) * cdiv(n, 256) >= card.sm_count * 3 // 4:
        # Never where K may be split, so that `paired` changes no bit.
        block_m, block_n, warps, residents = 128, 256, 8, 1
        wide, narrow = (cdiv(cdiv(m, 128) * cdiv(n, width), card.sm_count) for width in (256, 128))
        if fill_waves and _NARROW_TIME * narrow < wide:
            block_n = 128  # still one program to an SM, so that the last wave's tiles cannot pair up
    else:
        block_m, block_n = 128, 128 if cdiv(m, 128) * cdiv(n, 128) >= card.sm_count * 3 // 4 else 64

    room = card.shared_bytes // residents - _RESERVED_BYTES
    bytes_per_k = block_m * itemsize + block_n * (code_bits or 8 * itemsize) // 8
    while 3 * bytes_per_k * block_k > room:
        block_k //= 2
    stages = min(room // (bytes_per_k * block_k), 5)

    splits, count = 1, cdiv(m, block_m) * cdiv(n, block_n)
    if split and m <= 128:
        # Decoding wants every warp that fits. Without it one program to an SM can fill the bus, and has no sum to join.
        programs = card.sm_count * residents if code_bits else card.sm_count * 3 // 2
        while splits < min(8, 256 // block_m) and 0 < 2 * splits * count <= programs and k >= 4 * splits * block_k:
            splits *= 2
    transposed = block_m < 64 or code_bits > 0
    even_k = k > 0 and k % block_k == 0
    tiles = Tiles(*map(tl.constexpr, (block_m, block_n, block_k, 8, splits, even_k, code_bits > 0, transposed)))
    boxed = card.arch >= 90 and m > 128 and not code_bits
    return TilePlan(tiles, block_m, block_n, block_k, splits, warps, stages, residents, boxed)
