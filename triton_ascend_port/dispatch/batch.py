"""The second leg: an FFN rank takes messages and copies their rows out, sorted by local expert.

The first launch sorts. Each program owns a few experts and reads every entry itself, so the sort is stable with no
atomics and no exchange between programs. The second deals the sorted rows out evenly, however skewed the routing,
and frees the inboxes once all have been read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import cdiv, describe, launch, message_code, next_power_of_2, report, round_up, status_word
from ..symmetric import Peers, healthy, leave, local_ptr, peer_ptr, signal, take_ticket
from ..symmetric.device import keep_bits
from .claim import ClaimRule, Receiver, await_claim, claim, noted_rank, read_claim
from .layout import (
    CLOSED,
    DROPPED,
    EMPTY,
    EXPERT_BITS,
    EXPERT_MASK,
    FIRST_EMPTY,
    InboxLayout,
    local_record,
    scale_bytes,
)
from .rows import lane_of, plan_rows, within
from .window import Window

_BAD_EXPERT = message_code(
    "attention worker {index} sent a row for local expert {value}, which this rank does not have in that layer; "
    "that token's output is NaN"
)
_OVERFLOW = message_code("more than max_rows = {value} rows arrived; the outputs of the tokens left out are NaN")

_SCAN_ENTRIES = 2048  # over all workers, in one step of the sort


class Sorted(NamedTuple):
    """The results. Rows from `offsets[-1]` on are undefined."""

    rows: tl.tensor  # [max_rows, hidden]
    scales: tl.tensor | None  # fp32 [max_rows], for int8 rows
    offsets: tl.tensor  # int32 [experts + 1]
    origins: tl.tensor  # int32 [5, >= max_rows]: worker, micro-batch, token, slot, and the inbox slot with the row
    layer: tl.tensor | None  # int32 [1]
    group_list: tl.tensor | None  # int64 [experts, 2]
    total: tl.tensor | None  # int64 [1]


class Keys(NamedTuple):
    """How an entry becomes the expert by which it is sorted."""

    experts: int
    layers: int  # if not 0, the experts are numbered through this many layers
    upstream: bool  # an entry is a bare local expert, and is reset once read


def batch_rows(
    window: Window,
    layout: InboxLayout,
    receiver: Receiver,
    rule: ClaimRule | None,
    keys: Keys,
    micro_batch: int,
    max_rows: int,
    hidden: int,
    dtype: torch.dtype,
) -> Sorted:
    """Claim by `rule`, in `micro_batch` unless that is -1; or with no rule, use what `claim_messages` claimed."""
    device, peers = window.device, window.buffer.peers()
    plan = plan_rows(hidden, device, warps_per_sm=48)

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    stride = round_up(max_rows, 4)
    out = Sorted(
        empty(dtype, max_rows, hidden),
        empty(torch.float32, max_rows) if dtype == torch.int8 else None,
        empty(torch.int32, keys.experts + 1),
        empty(torch.int32, 5, stride),
        None if keys.upstream else empty(torch.int32, 1),
        empty(torch.int64, keys.experts, 2) if keys.upstream else None,
        empty(torch.int64, 1) if keys.upstream else None,
    )
    workers = next_power_of_2(layout.workers)
    scan = min(max(_SCAN_ENTRIES // workers, 8), next_power_of_2(layout.record - 2))
    # One more than the experts: it takes the entries that name none, and ends the offsets.
    owned = next_power_of_2(cdiv(keys.experts + 1, describe(device).sm_count))
    launch(
        _sort_kernel, (cdiv(keys.experts + 1, owned),), device,
        peers, window.room, status_word(device, deferred=True), receiver, out.offsets, out.origins, out.layer,
        stride, max_rows, micro_batch, layout, rule, keys, workers, scan, owned, num_warps=8, maxnreg=160,
    )  # fmt: skip
    launch(
        _gather_kernel, (min(max(max_rows, 1), plan.programs),), device,
        peers, receiver, out, stride, max_rows,
        layout, keys, hidden, plan.block, workers, next_power_of_2(keys.experts + 1), num_warps=plan.warps,
    )  # fmt: skip
    return out


class _Messages(NamedTuple):
    """One claimed message, or a column of them."""

    micro_batch: tl.tensor
    first_slot: tl.tensor  # in the inbox
    entries: tl.tensor
    lengths: tl.tensor
    first_key: tl.tensor  # of the message's layer, or -1 if there is no such layer


@triton.jit(do_not_specialize=["stride", "max_rows", "only"])
def _sort_kernel(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    receiver: Receiver,
    offsets: tl.tensor,
    origins: tl.tensor,
    layer_out: tl.tensor | None,
    stride: tl.tensor,
    max_rows: tl.tensor,
    only: tl.tensor,
    INBOX: tl.constexpr,
    RULE: tl.constexpr,
    KEYS: tl.constexpr,
    WORKERS: tl.constexpr,
    SCAN: tl.constexpr,
    OWNED: tl.constexpr,
) -> None:
    worker = tl.arange(0, WORKERS)
    if RULE is None:
        words = tl.load(receiver.claims + worker, worker < INBOX.workers, 0)
    else:
        if take_ticket(receiver.tickets) == 0:  # the next launch's `leave` resets the tickets
            claim(peers, receiver, only, layer_out, INBOX, RULE)
        words = await_claim(peers, receiver, worker, INBOX)
    messages = _open(peers, worker[:, None], words[:, None], INBOX, KEYS)
    longest = tl.max(messages.lengths)

    owned = tl.program_id(0) * OWNED + tl.arange(0, OWNED)
    expert, starts = tl.program_id(0) * OWNED, tl.zeros_like(owned)
    end = tl.minimum(expert + OWNED, KEYS.experts + 1)
    while expert < end:
        start, counts, following = _count(messages, longest, expert, KEYS, SCAN, OWNED)
        total = tl.sum(counts)
        starts = tl.where(owned == expert, start, tl.where(owned > expert, start + total, starts))
        # An entry's row follows the lower experts, then this expert's lower workers, then its earlier entries.
        filled = start + tl.cumsum(counts, 0) - counts
        if (total > 0) & (expert < KEYS.experts):
            _place(messages, longest, expert, filled, origins, stride, max_rows, KEYS, SCAN)
        limit = tl.where(expert < KEYS.experts, max_rows, 0)
        if (total > 0) & (start + total > limit):
            report(status, _OVERFLOW, 0, max_rows, expert < KEYS.experts)
            for one in range(INBOX.workers):
                word, spare = lane_of(words, one), lane_of(limit - filled, one)
                _drop(peers, room, status, tl.cast(one, tl.int32), word, expert, spare, INBOX, KEYS)
        expert = following
    tl.store(offsets + owned, tl.minimum(starts, max_rows), owned <= KEYS.experts)


@triton.jit
def _open(peers: Peers, worker: tl.tensor, word: tl.tensor, INBOX: tl.constexpr, KEYS: tl.constexpr) -> _Messages:
    taken, micro_batch, lengths = read_claim(word, INBOX)
    record = local_record(peers, worker, micro_batch, INBOX)
    first_key = tl.zeros_like(worker)
    if KEYS.layers:
        layer = tl.load(record + 1, taken, 0)
        first_key = tl.where(within(layer, KEYS.layers), layer * (KEYS.experts // KEYS.layers), -1)
    first_slot = (worker * INBOX.micro_batches + micro_batch) * (INBOX.record - 2)
    return _Messages(micro_batch, first_slot, record + 2, lengths, first_key)


@triton.jit
def _read(messages: _Messages, at: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Entries, and their keys: the expert, or the number of experts if it is none of them, or EMPTY."""
    entries = tl.load(messages.entries + at, at < messages.lengths, EMPTY)
    local = entries if KEYS.upstream else entries & EXPERT_MASK
    known = (entries >= 0) & (local < KEYS.experts // max(KEYS.layers, 1)) & (messages.first_key >= 0)
    return entries, tl.where(entries >= FIRST_EMPTY, EMPTY, tl.where(known, messages.first_key + local, KEYS.experts))


@triton.jit
def _count(
    messages: _Messages,
    longest: tl.tensor,
    expert: tl.tensor,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    OWNED: tl.constexpr,
) -> tl.tuple:
    """How many entries sort before `expert`, how many each worker has for it, and the next expert that may have any."""
    tally = tl.zeros((messages.lengths.shape[0], SCAN), tl.int64)  # those before it in the high half
    above = tl.full((messages.lengths.shape[0], SCAN), EMPTY, tl.int32)
    for first in tl.range(0, longest, SCAN, loop_unroll_factor=4):  # four steps' loads share a trip to memory
        _, keys = _read(messages, first + tl.arange(0, SCAN)[None, :], KEYS)
        tally += tl.where(keys < expert, 1 << 32, (keys == expert).to(tl.int64))
        above = tl.minimum(above, tl.where(keys > expert, keys, EMPTY))
    tallies = tl.sum(tally, 1)
    return tl.sum(tallies >> 32).to(tl.int32), tallies.to(tl.int32), tl.min(above) if OWNED > 1 else expert + 1


@triton.jit
def _place(
    messages: _Messages,
    longest: tl.tensor,
    expert: tl.tensor,
    filled: tl.tensor,
    origins: tl.tensor,
    stride: tl.tensor,
    max_rows: tl.tensor,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Write where each of the expert's rows lies. `filled` is the row at which each worker's share starts."""
    for first in range(0, longest, SCAN):
        at = first + tl.arange(0, SCAN)[None, :]
        entries, keys = _read(messages, at, KEYS)
        mine = (keys == expert).to(tl.int32)
        row = filled[:, None] + tl.cumsum(mine, 1) - 1
        filled += tl.sum(mine, 1)
        holder = at if KEYS.upstream else tl.maximum(at - (entries >> EXPERT_BITS), 0)
        kept = (mine != 0) & (row < max_rows)
        tl.store(origins + 3 * stride + row, at, kept)
        tl.store(origins + 4 * stride + row, messages.first_slot + holder, kept)


@triton.jit
def _drop(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    worker: tl.tensor,
    word: tl.tensor,
    expert: tl.tensor,
    spare: tl.tensor,
    INBOX: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Tell a worker not to wait for its slots for `expert`, after the first `spare` of them."""
    message, rank = _open(peers, worker, word, INBOX, KEYS), noted_rank(peers, worker, True)
    member = within(rank, peers.WORLD)
    fits = (tl.load(room + rank, member, 0) >= 4 * INBOX.micro_batches * (INBOX.record - 2)) & healthy(peers)
    flags = peer_ptr(peers, tl.where(member, rank, 0), tl.int32) + message.micro_batch * (INBOX.record - 2)
    for first in range(0, message.lengths, 256):
        at = first + tl.arange(0, 256)
        entries, keys = _read(message, at, KEYS)
        mine = (keys == expert).to(tl.int32)
        lost = (mine != 0) & (tl.cumsum(mine, 0) > spare)
        spare -= tl.sum(mine)
        report(status, _BAD_EXPERT, worker, entries, lost & (expert == KEYS.experts))
        signal(flags + at, DROPPED, lost & fits)


@triton.jit(do_not_specialize=["stride", "max_rows"])
def _gather_kernel(
    peers: Peers,
    receiver: Receiver,
    out: Sorted,
    stride: tl.tensor,
    max_rows: tl.tensor,
    INBOX: tl.constexpr,
    KEYS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    WORKERS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns, worker = tl.arange(0, BLOCK), tl.arange(0, WORKERS)
    inside, inbox = columns < HIDDEN, local_ptr(peers, out.rows.dtype.element_ty) + INBOX.inbox_at

    # These four and the fault word share one trip to memory.
    count = tl.load(out.offsets + KEYS.experts)
    at = tl.load(out.origins + 3 * stride + program, program < max_rows)
    source = tl.load(out.origins + 4 * stride + program, program < max_rows)
    taken, micro_batch, lengths = read_claim(tl.load(receiver.claims + worker, worker < INBOX.workers, 0), INBOX)
    records = local_record(peers, worker, micro_batch, INBOX)
    if healthy(peers):
        for row in range(program, count, programs):
            slot = inbox + source.to(tl.int64) * INBOX.pitch
            values = tl.load(slot + columns, inside)
            upcoming_at = tl.load(out.origins + 3 * stride + row + programs, row + programs < count)
            upcoming = tl.load(out.origins + 4 * stride + row + programs, row + programs < count)
            if out.scales is not None:
                parts = (tl.load(scale_bytes(slot, HIDDEN)).to(tl.int32) & 0xFF) << 8 * tl.arange(0, 4)
                tl.store(out.scales + row, tl.sum(parts).to(tl.float32, bitcast=True))
            tl.store(out.rows + tl.cast(row, tl.int64) * HIDDEN + columns, values, inside)
            _write_origin(out.origins + row, stride, source // (INBOX.record - 2), at, INBOX)
            at, source = upcoming_at, upcoming
        if KEYS.upstream:
            for first in range(32 * program, INBOX.record - 2, 32 * programs):
                entry = first + tl.arange(0, 32)[None, :]
                tl.store(records[:, None] + 2 + entry, EMPTY, entry < lengths[:, None])
            if program == programs - 1:
                _list_groups(out, KEYS, EXPERTS)
        if leave(receiver.tickets):
            tl.store(receiver.claims + worker, 0, worker < INBOX.workers)
            keep_bits(records, CLOSED, taken)
    else:
        _void(out, stride, max_rows, KEYS, HIDDEN, BLOCK, EXPERTS)


@triton.jit
def _write_origin(origin: tl.tensor, stride: tl.tensor, message: tl.tensor, at: tl.tensor, INBOX: tl.constexpr) -> None:
    tl.debug_barrier()  # every warp has read `at` from where the slot now goes
    tl.store(origin, message // INBOX.micro_batches)
    tl.store(origin + stride, message % INBOX.micro_batches)
    tl.store(origin + 2 * stride, at // INBOX.slots)
    tl.store(origin + 3 * stride, at % INBOX.slots)


@triton.jit
def _list_groups(out: Sorted, KEYS: tl.constexpr, EXPERTS: tl.constexpr) -> None:
    """Upstream's form of the offsets: (expert, rows) for each expert that has any, then zeros."""
    expert = tl.arange(0, EXPERTS)
    real = expert < KEYS.experts
    sizes = tl.load(out.offsets + expert + 1, real, 0) - tl.load(out.offsets + expert, real, 0)
    used = (sizes > 0).to(tl.int32)
    earlier = tl.cumsum(used, 0) - used
    pair = out.group_list + 2 * tl.where(sizes > 0, earlier, tl.sum(used) + expert - earlier)
    tl.store(pair, expert * used, real)
    tl.store(pair + 1, sizes, real)
    tl.store(out.total, tl.sum(sizes))


@triton.jit
def _void(
    out: Sorted,
    stride: tl.tensor,
    max_rows: tl.tensor,
    KEYS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """The results of a faulted window: NaN, ids of -1, and no rows."""
    columns, expert = tl.arange(0, BLOCK), tl.arange(0, EXPERTS)
    for row in range(tl.program_id(0), max_rows, tl.num_programs(0)):
        target = out.rows + tl.cast(row, tl.int64) * HIDDEN + columns
        if out.scales is None:
            tl.store(target, float("nan"), columns < HIDDEN)
        else:
            tl.store(target, 0, columns < HIDDEN)
            tl.store(out.scales + row, float("nan"))
        tl.store(out.origins + tl.arange(0, 4) * stride + row, -1)
    tl.store(out.offsets + expert, 0, expert <= KEYS.experts)
    if KEYS.upstream:
        pairs = tl.arange(0, 2 * EXPERTS)
        tl.store(out.group_list + pairs, 0, pairs < 2 * KEYS.experts)
        tl.store(out.total, 0)
    else:
        tl.store(out.layer, -1)
