"""Tile sizes and grids, as pure functions of shapes and the card."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..runtime import Card, cdiv, next_power_of_2
from .kernels.schedule import MIN_SHARE, TILE_COST

_L2_BYTES = 24 << 20  # what keys and values can count on keeping
_ANY_ROWS = 2**31 - 1


class Footprint(NamedTuple):
    """What one row and one key take in a tile, padding included."""

    query_bytes: int
    value_width: int  # fp32 accumulators in a row
    key_bytes: int  # key, value and rope as stored
    widened_bytes: int  # and once more as operands, if they are converted
    score_bytes: int  # of mask, bias and per-row scales, for one score
    unaligned: bool  # some of those are loaded one at a time, each through an address of its own
    paged: bool
    value_is_key: bool
    plain: bool  # the loop does nothing to the scores but mask its edges


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    programs: int  # that fill the card


class _Shape(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    ahead: int  # steps whose loads are in flight
    residents: int  # programs on an SM


class Height(NamedTuple):
    """One launch over listed tiles. It takes the sequences with `min_rows..max_rows` rows for a KV head."""

    tiling: Tiling
    min_rows: int = 0
    max_rows: int = _ANY_ROWS


class Line(NamedTuple):
    """One launch over tiles that are all given the same length."""

    tiles: int  # for each KV head
    blocks: int  # row blocks in a sequence
    tile_length: int
    section: int  # (sequence, head) pairs whose keys fit in L2 together
    programs: int
    cut: bool  # False: one program for each tile, and nothing to merge


def tallest(footprint: Footprint, card: Card) -> int:
    """The most rows whose accumulators fit in registers, and whose queries leave shared memory to the keys."""
    rows = 128
    if footprint.value_width > 256:  # MLA's one 16-bit cache can be shared by two warpgroups, with half the values each
        latent = footprint.value_is_key and not footprint.widened_bytes and footprint.value_width == 512
        return 64 if latent and card.arch == 90 and 64 * footprint.query_bytes <= card.shared_bytes // 3 else 16
    while rows > 16 and rows * footprint.query_bytes > card.shared_bytes // 3:
        rows //= 2
    return rows


@functools.lru_cache(maxsize=1024)
def tiling(rows: int, footprint: Footprint, card: Card) -> Tiling:
    """The tiles for sequences of up to `rows` rows. Decode is not padded to the 64 rows that `wgmma` needs."""
    block_m = min(max(next_power_of_2(rows), 16), tallest(footprint, card))
    if footprint.value_width > 256 and block_m == 32:
        block_m = 64
    default = _default(block_m, footprint, card)
    candidates = functools.partial(_candidates, default, footprint, card)
    return card.choose(default, candidates, "attention", rows=block_m, **footprint._asdict())


def _default(block_m: int, footprint: Footprint, card: Card) -> Tiling:
    warps = 8 if block_m == 128 or footprint.value_width > 256 else 4
    if block_m >= 64:
        widest = 128 if footprint.plain and _asynchronous(block_m, card) and footprint.value_width <= 128 else 64
    else:
        widest = 128 if footprint.key_bytes <= 256 else 64
    widest //= 1 + footprint.unaligned
    residents = 1 if warps == 8 else 2
    choices = [(block_n, ahead) for ahead in (2, 1) for block_n in (128, 64, 32, 16) if block_n <= widest]
    shapes = (_Shape(block_m, block_n, warps, ahead, residents) for block_n, ahead in choices)
    fitting = (shape for shape in shapes if _fits(shape, footprint, card))
    return _tiling(next(fitting, _Shape(block_m, 16, warps, 0, residents)), footprint, card)


def _candidates(default: Tiling, footprint: Footprint, card: Card) -> Iterator[Tiling]:
    """The default, and other ways to spend shared memory: on keys in a step, steps in flight, or programs."""
    yield default
    ahead = (default.stages - 1) // (1 + footprint.paged)
    shape = _Shape(*default[:3], ahead, default.programs // card.sm_count)
    half = shape._replace(block_n=max(shape.block_n // 2, 16))
    rivals = [half, half._replace(ahead=ahead + 2), shape._replace(ahead=ahead + 1), shape._replace(ahead=1)]
    if shape.block_m == 128:  # one program's softmax then runs under the other's products
        rivals += [_Shape(64, 64, 4, 2, 2), _Shape(64, 64, 4, 1, 2)]
    elif shape.block_m < 64 and shape.warps == 4:
        rivals += [shape._replace(warps=8, ahead=ahead + 2, residents=1), half._replace(residents=3)]
    yield from (_tiling(rival, footprint, card) for rival in rivals if _fits(rival, footprint, card))


def _fits(shape: _Shape, footprint: Footprint, card: Card) -> bool:
    block_m, asynchronous = shape.block_m, _asynchronous(shape.block_m, card)
    per_key = footprint.key_bytes + block_m * footprint.score_bytes + 32 * (not footprint.plain or footprint.paged)
    operands = 2 if footprint.value_is_key else block_m >= 64  # widened copies that pass through shared memory
    transient = footprint.widened_bytes * operands + 4 * block_m * (not asynchronous)
    needed = block_m * footprint.query_bytes + shape.block_n * ((shape.ahead + asynchronous) * per_key + transient)
    return needed <= card.shared_bytes // shape.residents - 1024


def _asynchronous(block_m: int, card: Card) -> bool:
    """Such an MMA holds one more buffer while it runs."""
    return block_m >= 64 and card.arch in (90, 100)


def _tiling(shape: _Shape, footprint: Footprint, card: Card) -> Tiling:
    # Triton divides its stages between the page numbers and the keys that they lead to.
    stages = 1 + shape.ahead * (1 + footprint.paged)
    return Tiling(*shape[:3], stages, shape.residents * card.sm_count)


def register_cap(tiles: Tiling, card: Card) -> int:
    """What lets all the programs be resident. Left alone, ptxas may take more, or spill to make room for another."""
    return min(2048 * card.sm_count // (tiles.warps * tiles.programs) // 8 * 8, 255)


def heights(
    max_rows: int, mean_rows: int, group: int, mixed: bool, footprint: Footprint, card: Card
) -> tuple[Height, ...]:
    """The launches for lengths on the device. A `mixed` batch may hold both decode and prefill."""
    tall = tiling(min(max_rows, 128), footprint, card)
    if not mixed or max_rows <= 64:
        return (Height(tall),)
    short = tiling(group, footprint, card)
    if mean_rows <= group or short == tall:
        return (Height(short),)
    return Height(tall, min_rows=short.block_m + 1), Height(short, max_rows=short.block_m)


def line(sequences: int, rows: int, heads: int, keys: int, span: int, tiles: Tiling, key_bytes: int) -> Line:
    """The launch for sequences of `rows` rows and `keys` keys, of which one query sees at most `span`."""
    blocks = cdiv(rows, tiles.block_m)
    length = cdiv(min(keys, span + tiles.block_m), tiles.block_n) + TILE_COST.value
    count = sequences * blocks * heads
    section = min(max(_L2_BYTES // max(keys * key_bytes, 1), 1), sequences * heads)
    # Cutting pays while whole tiles would leave much of the last wave idle.
    waves = cdiv(count, tiles.programs)
    saved = waves * length - cdiv(count * length, tiles.programs)
    cut = saved > max(2 * MIN_SHARE.value, waves * length // 16) and (blocks == 1 or waves == 1 or keys > 2 * rows)
    return Line(sequences * blocks, blocks, length, section, tiles.programs if cut else count, cut)


def merge_tile(block_m: int, block_v: int, programs_per_head: int) -> tuple[int, int]:
    """The parts and rows that a merging program takes at a time. Short tiles are the ones cut into many parts."""
    parts, elements = (4, 2048) if block_m >= 64 else (8, 512) if programs_per_head < 48 else (32, 512)
    return parts, min(max(elements // block_v, 1), block_m)
