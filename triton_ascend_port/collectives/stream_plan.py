"""How an all-gather is cut into rounds, chunks and work items."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from ..runtime import cdiv
from ..runtime.checks import FLOATS, check_int
from ..symmetric import Header
from ..symmetric.rounds import TALLY_COUNT
from .blocks import pitch_of, veil, veil_length

# Chunks are runs of these tiles, in the order of a shard's rows and then its columns.
TILE_ROWS = tl.constexpr(128)
TILE_COLS = tl.constexpr(256)

DTYPES = (
    *FLOATS,
    *(torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)

_HEADERS = {
    operator: Header(
        operator,
        dtype=DTYPES,
        scaled=(False, True),
        rows=int,
        columns=int,
        round_rows=int,
        chunk_tiles=int,
        ring_senders=int,
    )
    for operator in ("all_gather", "all_gather_matmul", "streamed")
}


@dataclass(frozen=True)
class Streaming:
    """How shards travel. All ranks must give the same.

    `route`: with `"push"` a rank sends its shard to every peer. With `"ring"` it sends only to the next rank, and
    forwards each chunk as it lands.

    `chunk_tiles`: how many 128 x 256 tiles share a flag. By default 4, or more once a shard has over 512 tiles.

    `senders`: how many programs send. They take other work when they have finished.
    """

    route: Literal["push", "ring"] = "push"
    chunk_tiles: int | None = None
    senders: int | None = None

    def __post_init__(self) -> None:
        if self.route not in ("push", "ring"):
            raise ValueError(f"route must be 'push' or 'ring', got {self.route!r}")
        for name in ("chunk_tiles", "senders"):
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_int(name, count, 1))


class Shards(NamedTuple):
    """All that the ranks must agree on."""

    operator: str
    dtype: torch.dtype
    scaled: bool  # each row comes with an fp32 scale
    shape: tuple[int, int]  # as the caller gave it
    rows: int  # as it travels
    columns: int
    world: int
    capacity: int
    streaming: Streaming


class Chunks(NamedTuple):
    """One round, which takes the same rows of every shard."""

    first: tl.tensor
    rows: tl.tensor
    shard: tl.tensor  # the rows of a whole shard
    chunk_tiles: tl.tensor
    count: tl.tensor  # chunks from each rank
    senders: tl.tensor
    first_slot: tl.tensor  # the slots that this launch fills, which are all unless the round takes several
    end_slot: tl.tensor


class StreamRound(NamedTuple):
    header: tuple[int, ...]
    chunks: Chunks  # veiled
    first: int  # row of each shard
    rows: int  # of all ranks
    duties: int  # work items that move the data
    flags: int  # chunks from all ranks


class StreamPlan(NamedTuple):
    rounds: tuple[StreamRound, ...]
    pitch: int
    scales_at: int  # in bytes from the start of a round's data


def default_chunk_tiles(tiles: int) -> int:
    return min(64, 4 * cdiv(max(tiles, 1), 512))


@functools.lru_cache(4096)
def plan_stream(shards: Shards) -> StreamPlan:
    world, pitch, streaming = shards.world, pitch_of(shards.columns), shards.streaming
    across, ring = max(cdiv(shards.columns, TILE_COLS.value), 1), streaming.route == "ring"
    height, rounds = _round_height(shards, across), []
    for first in range(0, max(shards.rows, 1), height):
        rows = min(height, shards.rows - first)
        tiles = cdiv(rows, TILE_ROWS.value) * across
        chunk_tiles = min(streaming.chunk_tiles or default_chunk_tiles(tiles), max(tiles, 1))
        count = cdiv(tiles, chunk_tiles)
        # Beside a large matmul, few programs fill the links. Otherwise the SMs have nothing better to do.
        budget = streaming.senders or (32 if ring or (shards.operator != "all_gather" and world * rows > 128) else 128)
        senders = min(budget, count * (min(world - 1, 1) if ring else world - 1))
        terms = shards.dtype, shards.scaled, *shards.shape, rows, chunk_tiles, senders * ring
        chunks = veil(Chunks(first, rows, shards.rows, chunk_tiles, count, senders, 0, world))
        header = _HEADERS[shards.operator].pack(*terms)
        rounds.append(StreamRound(header, chunks, first, world * rows, 1 + senders + count, world * count))
    return StreamPlan(tuple(rounds), pitch, world * height * pitch * shards.dtype.itemsize)


def only_slots(whole: StreamRound, slots: range) -> StreamRound:
    """One of the launches of a round that takes several. They go in the order of the slots."""
    first_slot, end_slot = veil_length(slots.start), veil_length(slots.stop)
    return whole._replace(chunks=whole.chunks._replace(first_slot=first_slot, end_slot=end_slot))


def _round_height(shards: Shards, across: int) -> int:
    """The rows of each shard in a round: as few rounds as the window and its flags allow, of equal height."""
    row_bytes = shards.world * (pitch_of(shards.columns) * shards.dtype.itemsize + 4 * shards.scaled)
    if row_bytes > shards.capacity:
        raise ValueError(
            f"a row of {shards.columns} columns from each rank needs {row_bytes} bytes in each half of the window, "
            f"which holds {shards.capacity}; pass a larger window_bytes to tap.prepare"
        )
    chunks = TALLY_COUNT.value // shards.world - 1
    tile_rows = chunks * (shards.streaming.chunk_tiles or 64) // across
    if not tile_rows:
        raise ValueError(
            f"chunk_tiles must be at least {cdiv(across, chunks)} for {shards.columns} columns on {shards.world} "
            f"ranks, got {shards.streaming.chunk_tiles}"
        )
    tallest = min(shards.capacity // max(row_bytes, 1), tile_rows * TILE_ROWS.value)
    if shards.rows <= tallest:
        return max(shards.rows, 1)
    unit = TILE_ROWS.value if tallest >= TILE_ROWS.value else 1
    units = cdiv(shards.rows, unit)
    return cdiv(units, cdiv(units, tallest // unit)) * unit
