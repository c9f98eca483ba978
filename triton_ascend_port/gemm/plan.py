"""Tile shapes for a matmul, from its sizes and the card. The card's table may overrule these unmeasured defaults."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import triton.language as tl

from ..runtime import Card, cdiv, next_power_of_2

_RESERVED_BYTES = 2048  # of shared memory for each program: the driver's share, and scalar broadcasts
_SPLIT_ROWS = 128  # K may be split up to here, so such a plan is the same whether paired or not: no bit changes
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


class _Problem(NamedTuple):
    m: int
    n: int
    k: int
    itemsize: int
    code_bits: int
    split: bool
    paired: bool
    fill_waves: bool


class Shape(NamedTuple):
    """What a table chooses."""

    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int
    residents: int
    band: int = 8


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
    problem = _Problem(m, n, k, itemsize, code_bits, split, paired and m > _SPLIT_ROWS, fill_waves)
    shape = _default(problem, card)
    if split and fill_waves:
        bucket = problem._replace(m=max(16, next_power_of_2(m)))
        sizes = {name: getattr(bucket, name) for name in ("m", "n", "k", "itemsize", "code_bits", "paired")}
        shape = card.choose(shape, lambda: _candidates(bucket, card), "gemm", **sizes)
    transposed = shape.block_m < 64 or code_bits > 0
    even_k = k > 0 and k % shape.block_k == 0
    tiles = Tiles(*map(tl.constexpr, (*shape[:3], shape.band, shape.splits, even_k, code_bits > 0, transposed)))
    return TilePlan(tiles, *shape[:7], boxed=card.arch >= 90 and m > 128 and not code_bits)


def _default(problem: _Problem, card: Card) -> Shape:
    m, n, itemsize, code_bits = problem.m, problem.n, problem.itemsize, problem.code_bits
    warps, residents, block_k = 4, 2, 128 // itemsize
    if m <= 64:
        # Bound by reading the weight: narrow tiles reach every SM, and long steps keep many bytes in flight.
        block_m, block_n, block_k = max(16, next_power_of_2(m)), 64, 2048 // (code_bits or 8 * itemsize)
        block_k = min(block_k, 256)
    elif code_bits:
        block_m, block_n = 128, 64  # the decoded tile takes registers too
    elif _may_fill_an_sm(problem, card) and cdiv(m, 128) * cdiv(n, 256) >= card.sm_count * 3 // 4:
        block_m, block_n, warps, residents = 128, 256, 8, 1
        wide, narrow = (cdiv(cdiv(m, 128) * cdiv(n, width), card.sm_count) for width in (256, 128))
        if problem.fill_waves and _NARROW_TIME * narrow < wide:
            block_n = 128  # still one program to an SM, so that the last wave's tiles cannot pair up
    else:
        block_m, block_n = 128, 128 if cdiv(m, 128) * cdiv(n, 128) >= card.sm_count * 3 // 4 else 64
    shape = _fitted(Shape(block_m, block_n, block_k, 1, warps, 5, residents), problem, card)

    # Decoding wants every warp that fits. Without it one program to an SM can fill the bus, and has no sum to join.
    programs = card.sm_count * residents if code_bits else card.sm_count * 3 // 2
    while _may_split_again(shape, problem) and 0 < 2 * shape.splits * cdiv(m, block_m) * cdiv(n, block_n) <= programs:
        shape = shape._replace(splits=2 * shape.splits)
    return shape


def _candidates(problem: _Problem, card: Card) -> Iterator[Shape]:
    """The default and its nearest rivals. A paired plan keeps its warps, which set the order of a norm's sum."""
    yield (default := _default(problem, card))
    rivals = []
    if problem.m <= _SPLIT_ROWS:
        rivals += [default._replace(stages=3), default._replace(block_k=default.block_k // 2, stages=5, residents=4)]
        if default.splits > 1:
            rivals.append(default._replace(splits=default.splits // 2))
        if _may_split_again(default, problem):
            rivals.append(default._replace(splits=2 * default.splits))
            rivals.append(default._replace(splits=2 * default.splits, stages=3, residents=3))
        if problem.m > 64:
            rivals = [rival for rival in rivals if rival.residents == 2]  # the accumulators leave room for no more
    else:
        rivals += [default._replace(band=band) for band in (4, 16)] + [default._replace(stages=3)]
        if not problem.code_bits:
            rivals += [default._replace(block_n=width, warps=4, stages=5, residents=2) for width in (128, 64)]
            if _may_fill_an_sm(problem, card):
                rivals += [default._replace(block_n=width, warps=8, stages=5, residents=1) for width in (256, 128)]
    yield from (_fitted(rival, problem, card) for rival in rivals)


def _fitted(shape: Shape, problem: _Problem, card: Card) -> Shape:
    """With steps short enough for three stages, and no more stages than shared memory holds."""
    room = card.shared_bytes // shape.residents - _RESERVED_BYTES
    bytes_per_k = shape.block_m * problem.itemsize + shape.block_n * (problem.code_bits or 8 * problem.itemsize) // 8
    block_k = shape.block_k
    while 3 * bytes_per_k * block_k > room:
        block_k //= 2
    return shape._replace(block_k=block_k, stages=min(room // (bytes_per_k * block_k), shape.stages))


def _may_fill_an_sm(problem: _Problem, card: Card) -> bool:
    return problem.m > _SPLIT_ROWS and not problem.paired and card.arch in (90, 100)


def _may_split_again(shape: Shape, problem: _Problem) -> bool:
    allowed = problem.split and problem.m <= _SPLIT_ROWS
    return allowed and shape.splits < min(8, 256 // shape.block_m) and problem.k >= 4 * shape.splits * shape.block_k
