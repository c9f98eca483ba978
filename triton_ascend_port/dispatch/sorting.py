"""The first launch of the second leg: which row of the batch each slot of the claimed messages becomes.

Each program owns a few experts and reads every entry itself, so the sort is stable with no atomics and no exchange
between programs. A thread holds runs of consecutive entries, and keeps a bit for each that is its expert's. So a
production batch takes one trip to memory and one scan over the threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import cdiv, describe, message_code, next_power_of_2, report, status_word
from ..runtime.chaining import let_next_kernel_start
from ..runtime.script import Script
from ..symmetric import Peers, healthy, local_ptr, peer_ptr, signal, take_ticket
from .claim import ClaimRule, Receiver, await_claim, choose, noted_rank, publish, read_claim
from .layout import DROPPED, EMPTY, EXPERT_BITS, EXPERT_MASK, FIRST_EMPTY, InboxLayout
from .rows import lane_of, within
from .window import Window

_BAD_EXPERT = message_code(
    "attention worker {index} sent a row for local expert {value}, which this rank does not have in that layer; "
    "that token's output is NaN"
)
_OVERFLOW = message_code("more than max_rows = {value} rows arrived; the outputs of the tokens left out are NaN")

# Five 128-bit loads. With an odd number, neighbouring threads read different banks of L1.
_RUN = tl.constexpr(20)
_THREADS = tl.constexpr(256)  # each repeats the claim and the sums, so more would only add instructions
_MOST_RUNS = tl.constexpr(1024)  # in one step: 4 workers of 512 tokens in 9 slots

# Until the second launch has copied a row, these two rows of its origins say where it is.
SOURCE = tl.constexpr(0)  # the inbox slot that holds it
ENTRY = tl.constexpr(3)  # its entry's place in the message


class Keys(NamedTuple):
    """How an entry becomes the expert by which it is sorted."""

    experts: int
    layers: int  # if not 0, the experts are numbered through this many layers
    upstream: bool  # an entry is a bare local expert that nobody has checked, and is reset once read


def sort_entries(
    script: Script,
    window: Window,
    layout: InboxLayout,
    receiver: Receiver,
    rule: ClaimRule | None,
    keys: Keys,
    micro_batch: int,
    offsets: torch.Tensor,
    origins: torch.Tensor,
    layer: torch.Tensor | None,
) -> None:
    card, keep = describe(window.device), script.keep
    most_runs = min(next_power_of_2(layout.workers * cdiv(layout.record + 1, _RUN.value)), _MOST_RUNS.value)
    # One more than the experts: it takes the entries that name none, and ends the offsets. The programs wait for
    # peers, so they leave half of the SMs to whatever those peers are waiting for.
    owned = cdiv(keys.experts + 1, max(card.sm_count // 2, 1))
    script.launch(
        _sort_kernel, (cdiv(keys.experts + 1, owned),),
        keep(window.buffer.peers()), keep(window.room), keep(status_word(window.device, deferred=True)), keep(receiver),
        offsets, origins, layer, origins.shape[1], micro_batch, layout, rule, keys,
        next_power_of_2(layout.workers), most_runs, owned, next_power_of_2(owned), card.chains,
        num_warps=_THREADS.value // 32, maxnreg=168 if card.arch >= 90 else 255,  # the least that spills nothing
    )  # fmt: skip


class _Messages(NamedTuple):
    """One claimed message, or one for each run."""

    micro_batch: tl.tensor
    first_slot: tl.tensor  # in the inbox
    first_word: tl.tensor  # of its entries, in the window
    lengths: tl.tensor
    first_key: tl.tensor  # of the message's layer, or -1 if there is no such layer


class _Runs(NamedTuple):
    """Runs of entries, each held by one thread."""

    messages: _Messages
    first: tl.tensor  # a run starts at a multiple of 16 bytes, so this may be up to 3 before the message


@triton.jit(do_not_specialize=["max_rows", "only"])
def _sort_kernel(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    receiver: Receiver,
    offsets: tl.tensor,
    origins: tl.tensor,
    layer_out: tl.tensor | None,
    max_rows: tl.tensor,
    only: tl.tensor,
    INBOX: tl.constexpr,
    RULE: tl.constexpr,
    KEYS: tl.constexpr,
    WORKERS: tl.constexpr,
    MOST_RUNS: tl.constexpr,
    OWNED: tl.constexpr,
    OWNED_LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    worker = tl.arange(0, WORKERS)
    if RULE is None:
        words = tl.load(receiver.claims + worker, worker < INBOX.workers, 0)
    elif RULE.unanimous:
        choice = choose(peers, receiver, only, INBOX, RULE)
        words = choice.words.reshape(WORKERS)
    else:
        if take_ticket(receiver.tickets) == 0:  # the next launch's `leave` resets the tickets
            publish(receiver, choose(peers, receiver, only, INBOX, RULE), layer_out, INBOX, RULE)
        words = await_claim(peers, receiver, worker, INBOX)
    if EARLY:
        let_next_kernel_start()  # only now, or its programs would fill the SMs while this one waits for a peer
    runs_each = tl.cdiv(tl.max(read_claim(words, INBOX)[2]) + 3, _RUN)
    places = peers, room, status, offsets, origins, max_rows
    if MOST_RUNS > _THREADS and INBOX.workers * runs_each > _THREADS:
        _sort(*places, words, runs_each, INBOX, KEYS, MOST_RUNS, OWNED, OWNED_LANES)
    else:  # a decode step does not pay for the capacity
        _sort(*places, words, runs_each, INBOX, KEYS, _THREADS, OWNED, OWNED_LANES)

    if RULE is not None and RULE.unanimous:
        if take_ticket(receiver.tickets) == tl.num_programs(0) - 1:  # every program has read what this overwrites
            publish(receiver, choice, layer_out, INBOX, RULE)


@triton.jit
def _sort(
    peers: Peers,
    room: tl.tensor,
    status: tl.tensor,
    offsets: tl.tensor,
    origins: tl.tensor,
    max_rows: tl.tensor,
    words: tl.tensor,
    runs_each: tl.tensor,
    INBOX: tl.constexpr,
    KEYS: tl.constexpr,
    RUNS: tl.constexpr,
    OWNED: tl.constexpr,
    OWNED_LANES: tl.constexpr,
) -> None:
    """Sort for this program's experts, in steps of `RUNS` runs. Only the steps after the first are read twice."""
    steps = tl.cdiv(INBOX.workers * runs_each, RUNS) if RUNS == _MOST_RUNS else 1
    leading = _deal(peers, words, runs_each, 0, INBOX, KEYS, RUNS)

    expert = tl.program_id(0) * OWNED
    owned, end = expert + tl.arange(0, OWNED_LANES), tl.minimum(expert + OWNED, KEYS.experts + 1)
    starts = tl.zeros_like(owned)
    while expert < end:
        before, mine, above = _scan(peers, leading, expert, KEYS, OWNED)
        count = _ones(mine)
        for step in range(1, steps):
            runs = _deal(peers, words, runs_each, step, INBOX, KEYS, RUNS)
            more_before, more, higher = _scan(peers, runs, expert, KEYS, OWNED)
            before, count, above = before + more_before, count + _ones(more), tl.minimum(above, higher)
        start, total = tl.sum(before), tl.sum(count)
        starts = tl.where(owned == expert, start, tl.where(owned > expert, start + total, starts))
        if (total > 0) & (expert < KEYS.experts):
            filled = _place(peers, leading, mine, start, origins, max_rows, KEYS)
            for step in range(1, steps):
                runs = _deal(peers, words, runs_each, step, INBOX, KEYS, RUNS)
                more = _scan(peers, runs, expert, KEYS, 1)[1]
                filled = _place(peers, runs, more, filled, origins, max_rows, KEYS)
        spare = tl.where(expert < KEYS.experts, max_rows, 0) - start
        if (total > 0) & (total > spare):
            report(status, _OVERFLOW, 0, max_rows, expert < KEYS.experts)
            for one in range(INBOX.workers):
                word = lane_of(words, one)
                spare = _drop(peers, room, status, tl.cast(one, tl.int32), word, expert, spare, INBOX, KEYS)
        expert = tl.min(above) if OWNED > 1 else end
    tl.store(offsets + owned, tl.minimum(starts, max_rows), owned < end)


@triton.jit
def _open(peers: Peers, worker: tl.tensor, word: tl.tensor, INBOX: tl.constexpr, KEYS: tl.constexpr) -> _Messages:
    taken, micro_batch, lengths = read_claim(word, INBOX)
    message = worker * INBOX.micro_batches + micro_batch
    first_key = tl.zeros_like(worker)
    if KEYS.layers:
        layer = tl.load(local_ptr(peers, tl.int32) + message * INBOX.record + 1, taken, 0)
        first_key = tl.where(within(layer, KEYS.layers), layer * (KEYS.experts // KEYS.layers), -1)
    return _Messages(micro_batch, message * (INBOX.record - 2), message * INBOX.record + 2, lengths, first_key)


@triton.jit
def _deal(
    peers: Peers,
    words: tl.tensor,
    runs_each: tl.tensor,
    step: tl.tensor,
    INBOX: tl.constexpr,
    KEYS: tl.constexpr,
    RUNS: tl.constexpr,
) -> _Runs:
    """A step's runs. Over the steps they are in the order of the sort: by worker, and then by entry."""
    run = step * RUNS + tl.arange(0, RUNS)
    worker = tl.minimum(run // runs_each, INBOX.workers - 1)  # the runs left over lie past the last worker's entries
    messages = _open(peers, worker, tl.gather(words, worker, 0), INBOX, KEYS)
    return _Runs(messages, (run - worker * runs_each) * _RUN - (messages.first_word & 3))


@triton.jit
def _keys(entries: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Each entry's expert, or the number of experts if it is none of them, or more than that if it is empty."""
    if KEYS.upstream:
        known = within(entries, KEYS.experts // max(KEYS.layers, 1)) & (first_key >= 0)
        return tl.where(known, first_key + entries, tl.where(entries < FIRST_EMPTY, KEYS.experts, EMPTY))
    else:
        return entries & (EXPERT_MASK | 1 << 30)


@triton.jit
def _scan(peers: Peers, runs: _Runs, expert: tl.tensor, KEYS: tl.constexpr, OWNED: tl.constexpr) -> tl.tuple:
    """For each run: how many entries sort before `expert`, a bit for each of its own, and the next that may have any.

    A load may take in up to three words on either side of the message, whose bits are then dropped.
    """
    part, left = tl.arange(0, 4)[None, :], runs.messages.lengths - runs.first
    vectors = local_ptr(peers, tl.int32) + ((runs.messages.first_word + runs.first) >> 2)[:, None] * 4 + part
    before = tl.zeros(vectors.shape, tl.int32)
    mine, above = before, before + EMPTY
    loaded: tl.tuple = ()
    for at in tl.static_range(0, _RUN, 4):
        loaded += (tl.load(vectors + at, (at < left)[:, None], EMPTY),)
    tl.debug_barrier()  # or ptxas saves registers by waiting for some loads before it starts the others
    for at in tl.static_range(0, _RUN, 4):
        keys = _keys(loaded[at // 4], runs.messages.first_key[:, None], KEYS)
        before |= tl.where(keys < expert, 1 << (at + part), 0)
        mine |= tl.where(keys == expert, 1 << (at + part), 0)
        if OWNED > 1:
            above = tl.minimum(above, tl.where(keys > expert, keys, EMPTY))
    real = ((1 << tl.minimum(tl.maximum(left, 0), _RUN)) - 1) & (-1 << tl.maximum(-runs.first, 0))
    return _ones(tl.sum(before, 1) & real), tl.sum(mine, 1) & real, tl.min(above, 1)


@triton.jit
def _place(
    peers: Peers,
    runs: _Runs,
    mine: tl.tensor,
    filled: tl.tensor,
    origins: tl.tensor,
    max_rows: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Give the entries in `mine` the rows from `filled` on, and return the next row."""
    count = _ones(mine)
    row = filled + tl.cumsum(count, 0) - count
    for _ in range(tl.max(count)):
        at, kept = runs.first + _ones((mine - 1) & ~mine), (mine != 0) & (row < max_rows)
        holder = at
        if not KEYS.upstream:
            entries = tl.load(local_ptr(peers, tl.int32) + runs.messages.first_word + at, kept, 0)
            holder = tl.maximum(at - (entries >> EXPERT_BITS), 0)
        tl.store(origins + SOURCE * max_rows + row, runs.messages.first_slot + holder, kept)
        tl.store(origins + ENTRY * max_rows + row, at, kept)
        mine, row = mine & (mine - 1), row + 1
    return filled + tl.sum(count)


@triton.jit
def _ones(bits: tl.tensor) -> tl.tensor:
    """A population count, in the form that LLVM turns into one instruction."""
    count = bits.to(tl.uint32, bitcast=True)
    count -= (count >> 1) & 0x55555555
    count = (count & 0x33333333) + ((count >> 2) & 0x33333333)
    return ((((count + (count >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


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
) -> tl.tensor:
    """Tell a worker not to wait for its slots for `expert`, after the first `spare`. Returns how many rows are left."""
    message, rank = _open(peers, worker, word, INBOX, KEYS), noted_rank(peers, worker, True)
    member = within(rank, peers.WORLD)
    fits = (tl.load(room + rank, member, 0) >= 4 * INBOX.micro_batches * (INBOX.record - 2)) & healthy(peers)
    flags = peer_ptr(peers, tl.where(member, rank, 0), tl.int32) + message.micro_batch * (INBOX.record - 2)
    for first in range(0, message.lengths, 256):
        at = first + tl.arange(0, 256)
        entries = tl.load(local_ptr(peers, tl.int32) + message.first_word + at, at < message.lengths, EMPTY)
        mine = (_keys(entries, message.first_key, KEYS) == expert).to(tl.int32)
        lost = (mine != 0) & (tl.cumsum(mine, 0) > spare)
        spare -= tl.sum(mine)
        report(status, _BAD_EXPERT, worker, entries, lost & (expert == KEYS.experts))
        signal(flags + at, DROPPED, lost & fits)
    return spare
