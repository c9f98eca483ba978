"""The one kernel behind every all-reduce and reduce-scatter.

Each turn of rows goes through up to three stages:

- *send*: multiply a tile, or read it, store it into the inbox of each rank that owns its rows, and credit them.
  In one shot every rank owns every row; otherwise each owns an equal run of the turn.
- *sum*: wait for all ranks' credits, and add the inbox in rank order. That is the output, except in two shots, where
  the owner stores it on every rank and credits them.
- *take*, in two shots: wait for the owners, and make the outputs from their sums.

Work goes out in steps. Step `s` sends turn `s`, sums turn `s - 1` and takes turn `s - 2`, so an item waits only on
earlier steps, which have usually ended. Every turn has its own place in the window:

    inbox [WORLD][room][pitch]    then, in two shots,    sums [WORLD * room][pitch]
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..gemm.epilogue import finish_tile
from ..gemm.operands import Corner, Matrix, Span, load_tile, span
from ..gemm.product import Product, accumulate
from ..runtime import message_code
from ..symmetric import (
    Call,
    Round,
    begin_round,
    credit,
    end_round,
    first_item,
    handshake,
    leave,
    next_item,
    retire,
    round_data,
    round_tallies,
    tickets,
    wait_credited,
)
from .blocks import unveil
from .reduce_plan import Schedule
from .summing import Finish, Stack, blocks_across, deliver, sum_ranks, to_wire

_PARTIAL_SUMS = message_code("partial sums")
_SUMS = message_code("finished sums")


class Turn(NamedTuple):
    first: tl.tensor  # row of the whole; of each rank's shard, in a scatter
    rows: tl.tensor
    share: tl.tensor  # rows for each owner; the last owners may have fewer
    inbox: tl.tensor  # in elements from the start of the round's data
    room: tl.tensor  # elements from one sender's rows to the next's
    tallies: tl.tensor  # the index of WORLD tallies for the inbox, and WORLD more for the sums


@triton.jit
def reduce_kernel(
    call: Call,
    product: Product | None,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    partial: Matrix | None,
    finish: Finish,
    veiled: Schedule,
    n: tl.tensor,
    pitch: tl.tensor,
    STAGES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    WIRE: tl.constexpr = finish.out.data.dtype.element_ty if finish.sum_scale is None else tl.int8
    plan = Schedule(*[unveil(length) for length in veiled])
    now = begin_round(call)
    item, ok = first_item(call)
    while tl.condition(item < plan.items, disable_licm=True):  # hoisting every stage's set-up would spill
        if plan.earlier + item == 0:
            handshake(call, now)
        else:
            stage, number, index = _locate_item(plan.earlier + item - 1, plan)
            turn = _locate_turn(number, plan, pitch, call.peers.WORLD, STAGES)
            if stage == 0:
                if ok:
                    if partial is None:
                        _send_product(
                            call, now, plan, turn, product, x_box, w_box, finish, number, index, pitch, STAGES, TILES
                        )
                    else:
                        _send_copy(call, now, plan, turn, partial, finish, index, n, pitch, STAGES)
            elif STAGES.ROUTE != "two_shot":
                _sum_into_outputs(call, now, turn, finish, index, plan.summers, n, pitch, ok, WIRE, STAGES)
            elif stage == 1:
                _sum_for_all(call, now, turn, finish, index, plan.summers, n, pitch, ok, WIRE, STAGES)
            else:
                _take(call, now, turn, finish, index, plan.takers, n, pitch, ok, WIRE, STAGES)
        item, ok = next_item(call, plan.items)
    if plan.later > 0:
        leave(tickets(call.peers))
    elif end_round(call, now):
        _retire_tallies(call, now, plan, pitch, STAGES)


@triton.jit
def _locate_item(item: tl.tensor, plan: Schedule) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """An item's stage, its turn, and its index among that stage's items."""
    before_takers = plan.senders + plan.summers
    step_items = before_takers + plan.takers
    lag = (plan.turns > 1).to(tl.int32)
    # Jump over the stages that the first two steps and the last two lack.
    item += lag * tl.where(item >= plan.senders, step_items - plan.senders, 0)
    item += lag * tl.where(item >= step_items + before_takers, plan.takers, 0)
    item += lag * tl.where(item >= plan.turns * step_items, plan.senders, 0)
    item += lag * tl.where(item >= (plan.turns + 1) * step_items, before_takers, 0)
    index = item % step_items
    stage = (index >= plan.senders).to(tl.int32) + (index >= before_takers).to(tl.int32)
    earlier = tl.where(stage == 2, before_takers, stage * plan.senders)
    return stage, item // step_items - lag * stage, index - earlier


@triton.jit
def _locate_turn(
    number: tl.tensor, plan: Schedule, pitch: tl.tensor, WORLD: tl.constexpr, STAGES: tl.constexpr
) -> Turn:
    OWNERS: tl.constexpr = 1 if STAGES.ROUTE == "one_shot" else WORLD
    start = tl.maximum(number * plan.height - plan.skip, 0)
    rows = tl.minimum((number + 1) * plan.height - plan.skip, plan.rows) - start
    room = tl.cdiv(plan.height, OWNERS).to(tl.int64) * pitch
    inbox = number * room * (2 * WORLD if STAGES.ROUTE == "two_shot" else WORLD)
    first = plan.first + (start // WORLD if STAGES.ROUTE == "scatter" else start)
    return Turn(first, rows, tl.cdiv(rows, OWNERS), inbox, room, number * 2 * WORLD)


@triton.jit
def _owned(turn: Turn, ranks: tl.tensor, start: tl.tensor, end: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """How many of the turn's rows `start..end` each of `ranks` owns."""
    low = ranks * (0 if STAGES.ROUTE == "one_shot" else turn.share)
    return tl.maximum(tl.minimum(tl.minimum(end, turn.rows), low + turn.share) - tl.maximum(start, low), 0)


@triton.jit
def _row_of_whole(plan: Schedule, turn: Turn, row: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    if STAGES.ROUTE == "scatter":
        return turn.first + row + row // turn.share * (plan.shard - turn.share)
    else:
        return turn.first + row


@triton.jit
def _blocks_of_item(index: tl.tensor, items: tl.tensor, blocks: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    each = tl.cdiv(blocks, items)
    return index * each, tl.minimum((index + 1) * each, blocks)


@triton.jit
def _send_product(
    call: Call,
    now: Round,
    plan: Schedule,
    turn: Turn,
    product: Product,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    finish: Finish,
    number: tl.tensor,
    index: tl.tensor,
    pitch: tl.tensor,
    STAGES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    # Rows vary fastest: tiles that run together share their weights, and send to all owners at once.
    row_tiles = tl.cdiv(turn.rows, TILES.M)
    row, col = index // TILES.SPLITS % row_tiles * TILES.M, index // TILES.SPLITS // row_tiles * TILES.N
    if col < product.n:
        lines = row + tl.arange(0, TILES.M)
        rows = Span(_row_of_whole(plan, turn, lines, STAGES).to(tl.int64), lines < turn.rows)
        corner = Corner(0, _row_of_whole(plan, turn, row, STAGES), col)
        acc, whole = accumulate(product, x_box, w_box, rows, corner, number * plan.senders + index, TILES)
        if whole:
            cols = span(col, product.n, TILES.N)
            tile = finish_tile(acc, product.epilogue, rows, cols, finish.out.data.dtype.element_ty)
            if finish.partial_scale is None or TILES.N < 128:
                sent = _send(call, now, turn, to_wire(tile, finish, cols), row, col, pitch, STAGES)
            else:  # in halves, or the scales of all its columns would spill
                HALF: tl.constexpr = TILES.N // 2
                halves = tl.split(tl.permute(tl.reshape(tile, (TILES.M, 2, HALF)), (0, 2, 1)))
                sent = tl.zeros((call.peers.LANES,), tl.int64)
                for half in tl.static_range(2):
                    wire = to_wire(halves[half], finish, span(col + half * HALF, product.n, HALF))
                    sent += _send(call, now, turn, wire, row, col + half * HALF, pitch, STAGES)
            _credit_ranks(call, now, turn.tallies, sent)


@triton.jit
def _send_copy(
    call: Call,
    now: Round,
    plan: Schedule,
    turn: Turn,
    partial: Matrix,
    finish: Finish,
    index: tl.tensor,
    n: tl.tensor,
    pitch: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = STAGES.COPY
    across = tl.cdiv(n, BLOCK.COLS)
    start, end = _blocks_of_item(index, plan.senders, tl.cdiv(turn.rows, BLOCK.ROWS) * across)
    sent = tl.zeros((call.peers.LANES,), tl.int64)
    for block in range(start, end):
        row, col = block // across * BLOCK.ROWS, block % across * BLOCK.COLS
        lines, cols = row + tl.arange(0, BLOCK.ROWS), span(col, n, BLOCK.COLS)
        tile = load_tile(partial, Span(_row_of_whole(plan, turn, lines, STAGES).to(tl.int64), lines < turn.rows), cols)
        sent += _send(call, now, turn, to_wire(tile, finish, cols), row, col, pitch, STAGES)
    _credit_ranks(call, now, turn.tallies, sent)


@triton.jit
def _send(
    call: Call,
    now: Round,
    turn: Turn,
    tile: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    pitch: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Store a tile with its owners, and return how many elements each rank got."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    mine = turn.inbox + now.rank * turn.room
    rows, cols = span(row, turn.rows, ROWS), span(col, pitch, COLS)
    if STAGES.ROUTE == "one_shot":
        _store_on_all(call, now, mine, rows, cols, pitch, tile)
    else:
        lines = row + tl.arange(0, ROWS)
        owners = tl.minimum(lines // turn.share, call.peers.WORLD - 1)
        starts = round_data(call, now, tile.dtype, owners) + mine + (lines - owners * turn.share).to(tl.int64) * pitch
        tl.store(starts[:, None] + cols.at[None, :], tile, rows.inside[:, None] & cols.inside[None, :])
    received = _owned(turn, tl.arange(0, call.peers.LANES), row, row + ROWS, STAGES)
    return received.to(tl.int64) * tl.minimum(tl.maximum(pitch - col, 0), COLS)


@triton.jit
def _store_on_all(
    call: Call, now: Round, start: tl.tensor, rows: Span, cols: Span, pitch: tl.tensor, tile: tl.tensor
) -> None:
    at = start + rows.at[:, None] * pitch + cols.at[None, :]
    mask = rows.inside[:, None] & cols.inside[None, :]
    # All addresses first, or each load would wait behind a store. Ranks start at their neighbours, to spread the load.
    targets = (round_data(call, now, tile.dtype, (now.rank + 1) % call.peers.WORLD),)
    for step in tl.static_range(1, call.peers.WORLD):
        targets += (round_data(call, now, tile.dtype, (now.rank + 1 + step) % call.peers.WORLD),)  # type: ignore
    for step in tl.static_range(call.peers.WORLD):
        tl.store(targets[step] + at, tile, mask)


@triton.jit
def _credit_ranks(call: Call, now: Round, tallies: tl.tensor, amounts: tl.tensor) -> None:
    ranks = tl.arange(0, call.peers.LANES)
    theirs = round_tallies(call, now, tl.minimum(ranks, call.peers.WORLD - 1)) + tallies + now.rank
    credit(now, theirs, amounts, (ranks < call.peers.WORLD) & (amounts > 0))


@triton.jit
def _wait_for_inbox(call: Call, now: Round, turn: Turn, owned: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    ranks = tl.arange(0, call.peers.LANES)
    tallies = round_tallies(call, now) + turn.tallies + ranks
    return wait_credited(call, now, tallies, owned.to(tl.int64) * pitch, ranks < call.peers.WORLD, ranks, _PARTIAL_SUMS)


@triton.jit
def _sum_into_outputs(
    call: Call,
    now: Round,
    turn: Turn,
    finish: Finish,
    index: tl.tensor,
    items: tl.tensor,
    n: tl.tensor,
    pitch: tl.tensor,
    ok: tl.tensor,
    WIRE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = STAGES.OUT
    across = blocks_across(finish, n, BLOCK)
    start, end = _blocks_of_item(index, items, tl.cdiv(turn.share, BLOCK.ROWS) * across)
    if ok & (start < end):
        ok = _wait_for_inbox(call, now, turn, turn.share, pitch)
    inbox = Stack(round_data(call, now, WIRE) + turn.inbox, turn.room, pitch, pitch)
    for block in range(start, end):
        rows = span(block // across * BLOCK.ROWS, turn.share, BLOCK.ROWS)
        deliver(inbox, finish, rows, turn.first, block % across, n, ok, call.peers.WORLD, BLOCK.COLS, STAGES.WIDE)


@triton.jit
def _sum_for_all(
    call: Call,
    now: Round,
    turn: Turn,
    finish: Finish,
    index: tl.tensor,
    items: tl.tensor,
    n: tl.tensor,
    pitch: tl.tensor,
    ok: tl.tensor,
    WIRE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = STAGES.SUM
    WORLD: tl.constexpr = call.peers.WORLD
    owned, across = _owned(turn, now.rank, 0, turn.rows, STAGES), tl.cdiv(n, BLOCK.COLS)
    start, end = _blocks_of_item(index, items, tl.cdiv(owned, BLOCK.ROWS) * across)
    if ok & (start < end):
        if _wait_for_inbox(call, now, turn, owned, pitch):
            inbox = Stack(round_data(call, now, WIRE) + turn.inbox, turn.room, pitch, pitch)
            mine = turn.inbox + turn.room * WORLD + (now.rank * turn.share).to(tl.int64) * pitch
            sent = tl.zeros((call.peers.LANES,), tl.int64)
            for block in range(start, end):
                row, col = block // across * BLOCK.ROWS, block % across * BLOCK.COLS
                rows = span(row, owned, BLOCK.ROWS)
                total = sum_ranks(inbox, finish, rows, col, n, WORLD, BLOCK.COLS)
                _store_on_all(call, now, mine, rows, span(col, pitch, BLOCK.COLS), pitch, total)
                sent += tl.minimum(owned - row, BLOCK.ROWS) * tl.minimum(pitch - col, BLOCK.COLS)
            _credit_ranks(call, now, turn.tallies + WORLD, sent)


@triton.jit
def _take(
    call: Call,
    now: Round,
    turn: Turn,
    finish: Finish,
    index: tl.tensor,
    items: tl.tensor,
    n: tl.tensor,
    pitch: tl.tensor,
    ok: tl.tensor,
    WIRE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = STAGES.OUT
    WORLD: tl.constexpr = call.peers.WORLD
    across = blocks_across(finish, n, BLOCK)
    start, end = _blocks_of_item(index, items, tl.cdiv(turn.rows, BLOCK.ROWS) * across)
    if ok & (start < end):
        ranks = tl.arange(0, call.peers.LANES)
        needed = _owned(turn, ranks, start // across * BLOCK.ROWS, tl.cdiv(end, across) * BLOCK.ROWS, STAGES) > 0
        totals = _owned(turn, ranks, 0, turn.rows, STAGES).to(tl.int64) * pitch
        ok = wait_credited(
            call, now, round_tallies(call, now) + turn.tallies + WORLD + ranks, totals, needed, ranks, _SUMS
        )
    sums = Stack(round_data(call, now, WIRE) + turn.inbox + turn.room * WORLD, 0, pitch, pitch)
    for block in range(start, end):
        rows = span(block // across * BLOCK.ROWS, turn.rows, BLOCK.ROWS)
        deliver(sums, finish, rows, turn.first, block % across, n, ok, 0, BLOCK.COLS, STAGES.WIDE)


@triton.jit
def _retire_tallies(call: Call, now: Round, plan: Schedule, pitch: tl.tensor, STAGES: tl.constexpr) -> None:
    WORLD: tl.constexpr = call.peers.WORLD
    ranks = tl.arange(0, call.peers.LANES)
    for number in range(plan.turns):
        turn = _locate_turn(number, plan, pitch, WORLD, STAGES)
        tallies = round_tallies(call, now) + turn.tallies + ranks
        retire(now, tallies, _owned(turn, now.rank, 0, turn.rows, STAGES).to(tl.int64) * pitch, ranks < WORLD)
        if STAGES.ROUTE == "two_shot":
            retire(now, tallies + WORLD, _owned(turn, ranks, 0, turn.rows, STAGES).to(tl.int64) * pitch, ranks < WORLD)
