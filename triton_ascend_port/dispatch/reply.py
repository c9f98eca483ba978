"""The third leg: an FFN rank returns each row to the slot that it came from, and waits for nobody."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..runtime import message_code, report, status_word
from ..runtime.script import Script
from ..symmetric import Peers, healthy, peek, peer_ptr, signal
from .layout import RETURNED, ReturnLayout
from .rows import lane_of, plan_rows, within
from .window import Window

_BAD_COUNT = message_code("the count of rows to return is {value}, but there are {index} rows; none was returned")
_BAD_WORKER = message_code("row {index} was not returned: its session id, {value}, is out of range")
_BAD_MICRO_BATCH = message_code("row {index} was not returned: its micro-batch id, {value}, is out of range")
_BAD_TOKEN = message_code("row {index} was not returned: its token id, {value}, is out of range")
_BAD_SLOT = message_code("row {index} was not returned: its expert offset, {value}, is out of range")
_BAD_RANK = message_code("row {index} was not returned: rank {value} is not a peer whose window can hold this layout")
_OCCUPIED = message_code("row {index} was not returned: its slot on rank {value} has not been combined yet")

# A system-scope release waits until the program's stores have crossed the link, so rows share one.
_ROWS_PER_RELEASE = tl.constexpr(32)


def return_rows(
    script: Script,
    window: Window,
    layout: ReturnLayout,
    x: torch.Tensor,
    origins: Sequence[torch.Tensor],
    count: torch.Tensor,
    worker_ranks: torch.Tensor | None,
) -> None:
    """Return the first `count[0]` rows of `x`. Without `worker_ranks`, a worker's index is its rank.

    `origins` are four int32 `[rows]`: each row's worker, micro-batch, token and slot.
    """
    device, (rows, hidden) = window.device, x.shape
    plan = plan_rows(hidden, device, warps_per_sm=48)
    workers, stride = (window.buffer.world, 1) if worker_ranks is None else (len(worker_ranks), worker_ranks.stride(0))
    script.launch(
        _return_kernel,
        (min(max(rows, 1), plan.programs),),
        script.keep(window.buffer.peers()),
        script.keep(window.room),
        script.keep(status_word(device, deferred=True)),
        x,
        x.stride(),
        rows,
        count,
        *origins,
        tuple(ids.stride(0) for ids in origins),
        worker_ranks,
        stride,
        workers,
        layout,
        hidden,
        plan.block,
        window.check_slots,
        num_warps=plan.warps,
    )


_ANY_ALIGNMENT = ["count_ptr", "worker_ids", "micro_batch_ids", "token_ids", "slot_ids", "worker_ranks"]


@triton.jit(do_not_specialize=["rows", "workers"], do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def _return_kernel(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    rows: tl.tensor,
    count_ptr: tl.tensor,
    worker_ids: tl.tensor,
    micro_batch_ids: tl.tensor,
    token_ids: tl.tensor,
    slot_ids: tl.tensor,
    id_strides: tl.tuple,
    worker_ranks: tl.tensor | None,
    worker_ranks_stride: tl.tensor,
    workers: tl.tensor,
    LAYOUT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHECK_SLOTS: tl.constexpr,
) -> None:
    programs, first = tl.num_programs(0), tl.program_id(0)
    lanes, columns = tl.arange(0, _ROWS_PER_RELEASE), tl.arange(0, BLOCK)
    sources = x + columns.to(tl.int64) * x_strides[1]
    origins = worker_ids, micro_batch_ids, token_ids, slot_ids

    # The ids, the count and the fault word share one trip to memory.
    ids = _load_origins(origins, id_strides, first + lanes * programs, rows)
    given = tl.load(count_ptr)
    sound = within(given, rows + 1)
    count = tl.where(healthy(peers) & sound, given, 0).to(tl.int32)
    report(status, _BAD_COUNT, rows, given, ~sound & (first == 0))

    while first < count:
        values = tl.load(sources + first.to(tl.int64) * x_strides[0], columns < HIDDEN)
        row = first + lanes * programs
        rank, slot, good = _destinations(
            peers, room, status, ids, row, row < count, worker_ranks, worker_ranks_stride, workers, LAYOUT
        )
        flags = peer_ptr(peers, rank, tl.int32) + slot
        if CHECK_SLOTS:
            occupied = good & (peek(flags, good) != 0)
            report(status, _OCCUPIED, row, rank, occupied)
            good &= ~occupied

        # No row is carried round the loop: 16-bit values would be unpacked into twice the registers.
        slot = tl.where(good, slot, -1)
        _put_row(peers, values, lane_of(rank, 0), lane_of(slot, 0), LAYOUT, HIDDEN)
        for lane in range(1, tl.minimum(tl.cdiv(count - first, programs), _ROWS_PER_RELEASE)):
            later = tl.load(sources + (first + lane * programs).to(tl.int64) * x_strides[0], columns < HIDDEN)
            _put_row(peers, later, lane_of(rank, lane), lane_of(slot, lane), LAYOUT, HIDDEN)
        signal(flags, RETURNED, good)

        first += _ROWS_PER_RELEASE * programs
        ids = _load_origins(origins, id_strides, first + lanes * programs, count)


@triton.jit
def _put_row(
    peers: Peers, row: tl.tensor, rank: tl.tensor, slot: tl.tensor, LAYOUT: tl.constexpr, HIDDEN: tl.constexpr
) -> None:
    """A negative slot skips the row."""
    columns = tl.arange(0, row.shape[0])
    data = peer_ptr(peers, rank, row.dtype) + LAYOUT.data_at + slot.to(tl.int64) * LAYOUT.pitch
    tl.store(data + columns, row, (columns < HIDDEN) & (slot >= 0))


@triton.jit
def _load_origins(origins: tl.tuple, strides: tl.tuple, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    at, real = row.to(tl.int64), row < rows
    return (
        tl.load(origins[0] + at * strides[0], real),
        tl.load(origins[1] + at * strides[1], real),
        tl.load(origins[2] + at * strides[2], real),
        tl.load(origins[3] + at * strides[3], real),
    )


@triton.jit
def _destinations(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    ids: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    worker_ranks: tl.tensor | None,
    worker_ranks_stride: tl.tensor,
    workers: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Each row's rank and slot, and whether it may be written there. The rank is always one of the group's."""
    worker, micro_batch, token, slot = ids
    good = _checked(status, _BAD_WORKER, row, worker, workers, live)
    rank = worker
    if worker_ranks is not None:
        rank = tl.load(worker_ranks + worker.to(tl.int64) * worker_ranks_stride, good)
    good = _checked(status, _BAD_MICRO_BATCH, row, micro_batch, LAYOUT.micro_batches, good)
    good = _checked(status, _BAD_TOKEN, row, token, LAYOUT.capacity, good)
    good = _checked(status, _BAD_SLOT, row, slot, LAYOUT.slots, good)
    member = good & within(rank, peers.WORLD)
    fits = tl.load(room + rank, member, 0) >= LAYOUT.nbytes
    report(status, _BAD_RANK, row, rank, good & ~fits)
    return tl.where(member, rank, 0), (micro_batch * LAYOUT.capacity + token) * LAYOUT.slots + slot, fits


@triton.jit
def _checked(
    status: tl.tensor, CODE: tl.constexpr, row: tl.tensor, value: tl.tensor, count: tl.tensor, live: tl.tensor
) -> tl.tensor:
    inside = within(value, count)
    report(status, CODE, row, value, live & ~inside)
    return live & inside
