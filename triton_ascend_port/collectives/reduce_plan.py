"""How a reduction is cut into rounds, turns and work items.

Rounds and turns fix where data lies in the window, so they depend only on what the header holds. Work items are each
rank's own affair.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from ..gemm.plan import TilePlan
from ..runtime import Card, cdiv, next_power_of_2, round_up
from ..runtime.checks import FLOATS, check_int
from ..symmetric import Header
from ..symmetric.rounds import MAX_WORLD, TALLY_COUNT
from .blocks import COPY_WARPS, Block, block_of, pitch_of, veil
from .summing import norm_block

ONE_SHOT, TWO_SHOT, SCATTER = "one_shot", "two_shot", "scatter"

_MAX_TURNS = TALLY_COUNT.value // (2 * MAX_WORLD.value)
_TURN_ELEMENTS = 1 << 22  # about one tile for each program of an H100, so a turn's sum is due when the next turn ends
_SLICES = 4  # of a round, at most: each costs two launches on the host
_HOP_BYTES = 1 << 20  # about what NVLink moves in the time of one more signal and wait

_HEADERS = {
    operator: Header(
        operator,
        dtype=FLOATS,
        int8=(False, True),
        route=(ONE_SHOT, TWO_SHOT, SCATTER),
        rows=int,
        columns=int,
        round_rows=int,
        turn_rows=int,
        first_turn_rows=int,
    )
    for operator in (
        "all_reduce",
        "all_reduce_rms_norm",
        "matmul_all_reduce",
        "matmul_all_reduce_rms_norm",
        "matmul_reduce_scatter",
    )
}


@dataclass(frozen=True)
class Reduction:
    """How a sum travels. All ranks must give the same.

    `route`: `"one_shot"` sends each partial sum to every rank. `"two_shot"` sends each row to one owner, which sends
    the sum to all. The default is whichever should end sooner. A reduce-scatter has only one route.

    `turns`: the rows of one turn, or of each turn in order. A turn is summed while the next is multiplied.
    """

    route: Literal["one_shot", "two_shot"] | None = None
    turns: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.route not in (None, ONE_SHOT, TWO_SHOT):
            raise ValueError(f"route must be 'one_shot', 'two_shot' or None, got {self.route!r}")
        if isinstance(self.turns, Sequence):
            object.__setattr__(self, "turns", tuple(check_int("each of turns", rows, 1) for rows in self.turns))
        elif self.turns is not None:
            object.__setattr__(self, "turns", check_int("turns", self.turns, 1))


class Problem(NamedTuple):
    """All that the ranks must agree on."""

    operator: str
    dtype: torch.dtype
    int8: bool
    shape: tuple[int, int]  # as the caller gave it
    rows: int  # as it travels
    columns: int
    world: int
    capacity: int
    reduction: Reduction


class Schedule(NamedTuple):
    """One round. Turn `t` covers its rows from `t * height - skip`, so the first turn and the last may be short."""

    first: tl.tensor  # the round's first row; of each rank's shard, in a scatter
    rows: tl.tensor
    shard: tl.tensor  # in a scatter, the rows of the input from one rank's shard to the next
    turns: tl.tensor
    height: tl.tensor
    skip: tl.tensor
    senders: tl.tensor  # work items of each stage, for one turn
    summers: tl.tensor
    takers: tl.tensor
    items: tl.tensor  # of this launch
    earlier: tl.tensor = 0  # items that the round's earlier launches have done
    later: tl.tensor = 0  # and that its later ones will do


class Stages(NamedTuple):
    ROUTE: tl.constexpr
    COPY: Block  # for partial sums that are already in memory
    SUM: Block
    OUT: Block  # for the stage that writes the outputs
    WIDE: tl.constexpr  # a row is wider than OUT


class RoundPlan(NamedTuple):
    header: tuple[int, ...]
    schedule: Schedule  # veiled
    grid: tuple[int]


class Slice(NamedTuple):
    """The launch that sends some turns of a round, once their partial sums have been made."""

    header: tuple[int, ...]
    schedule: Schedule  # veiled
    items: int
    rows: range  # of the whole; of each rank's shard, in a scatter


class ReducePlan(NamedTuple):
    rounds: tuple[RoundPlan, ...]
    slices: tuple[Slice, ...]  # the same rounds, in more launches
    stages: Stages
    pitch: int
    tiles: int  # the most in a round
    consecutive: bool  # every tile's rows are neighbours in x


@functools.lru_cache(4096)
def plan_reduction(problem: Problem, card: Card, gemm: TilePlan | None) -> ReducePlan:
    """`gemm` is None where the partial sums are already in memory."""
    route, world, columns = choose_route(problem), problem.world, problem.columns
    stages = _stages(problem, route, gemm.warps if gemm else COPY_WARPS)
    normed = problem.operator.endswith("norm")
    programs = card.sm_count * (gemm.residents if gemm else 1)

    def items_for(rows: int, block: Block, whole_rows: bool = False) -> int:
        return min(cdiv(rows, block.ROWS.value) * (1 if whole_rows else cdiv(columns, block.COLS.value)), card.sm_count)

    rounds, first, tiles, consecutive = [], 0, 0, True
    slices: list[Slice] = []
    for heights in cut_into_rounds(problem, route):
        height, rows = max(heights, default=0), sum(heights)
        skip = height - heights[0] if heights else 0
        share = height if route == ONE_SHOT else cdiv(height, world)
        if gemm:
            turn_tiles = cdiv(height, gemm.block_m) * cdiv(columns, gemm.block_n)
            senders, tiles = turn_tiles * gemm.splits, max(tiles, turn_tiles * len(heights))
            consecutive &= route != SCATTER or all(each % (world * gemm.block_m) == 0 for each in heights)
        else:
            senders = items_for(height, stages.COPY)
        if route == TWO_SHOT:
            summers, takers = items_for(share, stages.SUM), items_for(height, stages.OUT, normed)
        else:
            summers, takers = items_for(share, stages.OUT, normed), 0
        items = 1 + len(heights) * (senders + summers + takers)
        start = first // world if route == SCATTER else first
        schedule = Schedule(
            start, rows, problem.rows // world, len(heights), height, skip, senders, summers, takers, items
        )
        terms = problem.dtype, problem.int8, route, *problem.shape, rows, height, height - skip
        header = _HEADERS[problem.operator].pack(*terms)
        rounds.append(RoundPlan(header, veil(schedule), (min(items, programs),)))
        if gemm is None:
            slices += _slices(header, schedule, heights, world if route == SCATTER else 1)
        first += rows
    return ReducePlan(tuple(rounds), tuple(slices), stages, pitch_of(columns), tiles, consecutive)


def choose_route(problem: Problem) -> str:
    if problem.operator == "matmul_reduce_scatter":
        if problem.reduction.route is not None:
            raise ValueError(f"a reduce-scatter has one route, so route must be None, got {problem.reduction.route!r}")
        return SCATTER
    world, size = problem.world, problem.rows * problem.columns * _itemsize(problem)
    # One shot sends (world - 1) * size, and two send 2 / world of that: between two ranks, one shot always wins.
    return problem.reduction.route or (ONE_SHOT if (world - 1) * (world - 2) * size <= world * _HOP_BYTES else TWO_SHOT)


def cut_into_rounds(problem: Problem, route: str) -> list[list[int]]:
    """The heights of each round's turns. A call with nothing to send still has one round, for its header."""
    if not problem.columns:
        return [[]]
    world = problem.world
    unit = 1 if route == ONE_SHOT else world  # rows that give each owner one
    unit_bytes = world * pitch_of(problem.columns) * _itemsize(problem) * (2 if route == TWO_SHOT else 1)
    units = problem.capacity // unit_bytes
    if not units:
        raise ValueError(
            f"a row of {problem.columns} columns needs {unit_bytes} bytes in each half of the window, which holds "
            f"{problem.capacity}; pass a larger window_bytes to tap.prepare"
        )
    tallest = units * unit
    tallest -= tallest % (128 * unit) if units >= 128 else 0

    rounds: list[list[int]] = [[]]
    for wanted in _turn_heights(problem, route):
        for height in _in_parts(wanted, tallest):
            turns = [*rounds[-1], height]
            regular = all(inner == max(turns) for inner in turns[1:-1])
            if regular and len(turns) <= min(_MAX_TURNS, units // cdiv(max(turns), unit)):
                rounds[-1] = turns
            else:
                rounds.append([height])
    return rounds


def _slices(header: tuple[int, ...], whole: Schedule, heights: list[int], shards: int) -> Iterator[Slice]:
    """Each takes the kernel's steps up to the one that sends its last turn. The last takes all that remain."""
    each, row, done = max(cdiv(len(heights), _SLICES), 1), whole.first, 0
    for start in range(0, len(heights), each):
        steps, rows = start + each, sum(heights[start : start + each]) // shards
        end = whole.items
        if steps < len(heights):
            end = 1 + steps * whole.senders + (steps - 1) * whole.summers + max(steps - 2, 0) * whole.takers
        schedule = whole._replace(shard=rows, items=end - done, earlier=done, later=whole.items - end)
        yield Slice(header, veil(schedule), end - done, range(row, row + rows))
        row, done = row + rows, end


def _turn_heights(problem: Problem, route: str) -> Sequence[int]:
    turns, unit = problem.reduction.turns, problem.world if route == SCATTER else 1
    if turns is None:
        return _in_parts(problem.rows, round_up(cdiv(_TURN_ELEMENTS, problem.columns), 128 * unit))
    heights = turns if isinstance(turns, Sequence) else _in_parts(problem.rows, turns)
    if sum(heights) != problem.rows:
        raise ValueError(f"turns must add up to the {problem.rows} rows, got {turns}")
    if any(height % unit for height in heights):
        raise ValueError(f"in a reduce-scatter, turns must be multiples of the {unit} ranks, got {turns}")
    return heights


def _in_parts(rows: int, size: int) -> list[int]:
    return [min(size, rows - start) for start in range(0, rows, size)]


def _stages(problem: Problem, route: str, warps: int) -> Stages:
    # A small message is spread over many programs at one 128-bit access a thread. A large one keeps many in flight.
    least = 16 // _itemsize(problem)
    small = problem.rows * problem.columns <= 1 << 20

    def block(per_thread: int) -> Block:
        elements = 32 * warps * (least if small else max(least, per_thread))
        return block_of(elements, problem.columns, min(elements, 2048))

    copy, total = block(32 if problem.int8 else 64), block(min(32, 128 // next_power_of_2(problem.world)))
    out = norm_block(problem.columns) if problem.operator.endswith("norm") else copy if route == TWO_SHOT else total
    return Stages(tl.constexpr(route), copy, total, out, tl.constexpr(problem.columns > out.COLS.value))


def _itemsize(problem: Problem) -> int:
    return 1 if problem.int8 else problem.dtype.itemsize
