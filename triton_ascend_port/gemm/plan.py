"""Tile shapes for a matmul, from its sizes and the card. No figure here has been tuned on a GPU."""

import functools
from typing import NamedTuple

import triton.language as tl

from ..runtime import Card, cdiv, next_power_of_2

MAX_SPLIT_TILES = 1024  # each tile that is split along K needs a counter

_RESERVED_BYTES = 2048  # of shared memory for each program: the driver's share, and scalar broadcasts


class Tiles(NamedTuple):
    """The compile-time part of a plan. Pass it as one `tl.constexpr` parameter."""

    M: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr
    BAND: tl.constexpr  # `locate_tile`'s GROUP
    SPLITS: tl.constexpr  # programs that share a tile's K
    EVEN_K: tl.constexpr  # every step is whole, so K needs no mask
    TRANSPOSED: tl.constexpr  # multiply `w @ x.T`: `wgmma` wants 64 rows on the left, and decodes only there


class TilePlan(NamedTuple):
    tiles: Tiles
    block_m: int
    block_n: int
    splits: int
    warps: int
    stages: int
    residents: int  # programs that fit on an SM together


@functools.lru_cache(4096)
def plan_tiles(
    card: Card, m: int, n: int, k: int, itemsize: int, *, split: bool = False, paired: bool = False
) -> TilePlan:
    """Plan `[m, k] @ [n, k].T` for operands of `itemsize` bytes. For a grouped matmul, `m` is a typical group's rows.

    `split` allows several programs to a tile. `paired` keeps room for two programs on each SM, so that one multiplies
    while the other stores to a peer or waits.
    """
    if m <= 64:
        # Bound by reading the weight: narrow tiles reach every SM, and long steps keep many bytes in flight.
        block_m, block_n, step_bytes, warps, residents = max(16, next_power_of_2(m)), 64, 256, 4, 2
    elif not paired and card.arch in (90, 100) and cdiv(m, 128) * cdiv(n, 256) >= card.sm_count * 3 // 4:
        block_m, block_n, step_bytes, warps, residents = 128, 256, 128, 8, 1
    else:
        wide = cdiv(m, 128) * cdiv(n, 128) >= card.sm_count * 3 // 4
        block_m, block_n, step_bytes, warps, residents = 128, 128 if wide else 64, 128, 4, 2

    room = card.shared_bytes // residents - _RESERVED_BYTES
    while 3 * (block_m + block_n) * step_bytes > room:
        step_bytes //= 2
    stages = min(room // ((block_m + block_n) * step_bytes), 5)
    block_k = step_bytes // itemsize

    splits, count = 1, cdiv(m, block_m) * cdiv(n, block_n)
    if split and m <= 128:
        while splits < 8 and 0 < 2 * splits * count <= card.sm_count * residents and k >= 16 * splits * block_k:
            splits *= 2
    tiles = Tiles(*map(tl.constexpr, (block_m, block_n, block_k, 8, splits, k % block_k == 0, block_m < 64)))
    return TilePlan(tiles, block_m, block_n, splits, warps, stages, residents)
