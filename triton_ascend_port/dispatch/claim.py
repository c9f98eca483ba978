"""Which messages an FFN rank takes next. The choice is published as a word for each worker.

Workers form groups, and a group's messages in one micro-batch become eligible together, when all who have not closed
are ready. Each worker then gives its lowest eligible micro-batch. Where a batch must hold one layer, the lowest
goes first, and the other eligible messages form a backlog that is served before anything new, so none starves.

Where there is one group and one micro-batch to look at, the choice does not depend on when it is made, so each program
makes it for itself. Otherwise one program chooses, and the others wait for its words.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import message_code, next_power_of_2
from ..runtime.script import Script
from ..symmetric import Peers, local_ptr, my_rank, peek, wait_until
from ..symmetric.device import notes_of, signal_locally
from .layout import CLOSED, InboxLayout, local_record
from .window import Window

_TOKENS = message_code("its tokens")
_THE_CLAIM = message_code("its own choice of messages")

# A worker's word is 0 until the claim is made, then PASSED or 2 + micro_batch * (capacity + 1) + tokens.
_PASSED = tl.constexpr(1)
_NEVER = tl.constexpr(2**31 - 1)


class Receiver(NamedTuple):
    """What an FFN rank keeps between calls. Calls that may run at once share only `backlog`."""

    claims: tl.tensor  # [workers]
    tickets: tl.tensor  # [2]
    backlog: tl.tensor | None  # [workers, micro_batches], where a batch holds one layer
    cursor: tl.tensor | None  # [1]: the next micro-batch, where they go round robin


class ClaimRule(NamedTuple):
    group: int  # workers
    first_rank: int  # the likely rank of worker 0, to name in a timeout before any worker has been heard from
    unanimous: bool  # every program would make the same choice
    group_lanes: int
    member_lanes: int
    batch_lanes: int


class Choice(NamedTuple):
    words: tl.tensor  # [groups, members, 1]
    only: tl.tensor  # the micro-batch that was looked at, or -1 for all
    layer: tl.tensor
    passed_over: tl.tensor  # [groups, members, micro-batches]: the next backlog


def claim_rule(layout: InboxLayout, group: int, *, one_micro_batch: bool, first_rank: int = 0) -> ClaimRule:
    unanimous = group == layout.workers and (one_micro_batch or layout.micro_batches == 1)
    lanes = map(next_power_of_2, (layout.workers // group, group, layout.micro_batches))
    return ClaimRule(group, first_rank, unanimous, *lanes)


def claim_messages(script: Script, window: Window, layout: InboxLayout, receiver: Receiver, rule: ClaimRule) -> None:
    """Make a claim for a later `batch_rows`, which otherwise makes its own."""
    peers = script.keep(window.buffer.peers())
    script.launch(_claim_kernel, (1,), peers, script.keep(receiver), layout, rule, num_warps=1)


@triton.jit
def _claim_kernel(peers: Peers, receiver: Receiver, INBOX: tl.constexpr, RULE: tl.constexpr) -> None:
    publish(receiver, choose(peers, receiver, tl.full((), -1, tl.int32), INBOX, RULE), None, INBOX, RULE)


@triton.jit
def choose(peers: Peers, receiver: Receiver, only: tl.tensor, INBOX: tl.constexpr, RULE: tl.constexpr) -> Choice:
    """Wait for messages, in micro-batch `only` unless that is negative, and choose among them: none on a fault."""
    if receiver.cursor is not None:
        only = tl.load(receiver.cursor)
    worker, micro_batch, exists, real = _lanes(only, INBOX, RULE)
    records = local_record(peers, worker, micro_batch, INBOX)
    rank = noted_rank(peers, worker, exists)
    rank = tl.where(rank < 0, worker + RULE.first_rank, rank)
    owed = tl.zeros_like(real)
    if receiver.backlog is not None:
        owed = tl.load(receiver.backlog + worker * INBOX.micro_batches + micro_batch, real, 0) != 0
    _, ready = wait_until(peers, _TOKENS, _probe_records, (records, real, owed, rank))

    chosen, layer = ready != 0, tl.zeros((), tl.int32)
    if receiver.backlog is not None:
        layers = tl.load(records + 1, chosen, _NEVER)
        layer = tl.min(layers)
        chosen &= layers == layer
    tokens = tl.maximum(INBOX.capacity + 1 - tl.maximum(ready, 1), 0)
    offers = tl.where(chosen, 2 + micro_batch * (INBOX.capacity + 1) + tokens, _NEVER)
    words = tl.min(offers, 2, keep_dims=True)
    return Choice(tl.where(words == _NEVER, _PASSED, words), only, layer, (ready != 0) & ~(chosen & (offers == words)))


@triton.jit
def publish(
    receiver: Receiver, choice: Choice, layer_out: tl.tensor | None, INBOX: tl.constexpr, RULE: tl.constexpr
) -> None:
    """Record a choice for the next launch, and unless it is unanimous, for the other programs of this one."""
    worker, micro_batch, exists, real = _lanes(choice.only, INBOX, RULE)
    if RULE.unanimous:
        tl.store(receiver.claims + worker, choice.words, exists)
    else:
        signal_locally(receiver.claims + worker, choice.words, exists)
    if receiver.backlog is not None:
        tl.store(layer_out, choice.layer)
        tl.store(receiver.backlog + worker * INBOX.micro_batches + micro_batch, choice.passed_over.to(tl.int32), real)
    if receiver.cursor is not None:
        tl.store(receiver.cursor, (choice.only + 1) % INBOX.micro_batches)


@triton.jit
def _lanes(only: tl.tensor, INBOX: tl.constexpr, RULE: tl.constexpr) -> tl.tuple:
    """Over `[groups, members, micro-batches]`: the worker, the micro-batch, and whether the first and both count."""
    member = tl.arange(0, RULE.member_lanes)[None, :, None]
    worker = tl.arange(0, RULE.group_lanes)[:, None, None] * RULE.group + member
    micro_batch = tl.arange(0, RULE.batch_lanes)[None, None, :]
    exists = (member < RULE.group) & (worker < INBOX.workers)
    real = exists & (micro_batch < INBOX.micro_batches) & ((micro_batch == only) | (only < 0))
    return worker, micro_batch, exists, real


@triton.jit
def await_claim(peers: Peers, receiver: Receiver, worker: tl.tensor, INBOX: tl.constexpr) -> tl.tensor:
    """The words that another program of this launch publishes."""
    # With a longer limit, so that a timeout is always the claiming program's, which knows whom to name.
    _, words = wait_until(
        Peers(peers.control, peers.table, peers.host_fault, 2 * peers.timeout + 1, peers.WORLD, peers.LANES),
        _THE_CLAIM,
        _probe_claims,
        (receiver.claims + worker, worker < INBOX.workers, my_rank(peers)),
    )
    return words


@triton.jit
def read_claim(words: tl.tensor, INBOX: tl.constexpr) -> tl.tuple:
    """For each worker: whether a message was taken, its micro-batch, and how many entries it has."""
    offer = tl.maximum(words - 2, 0)
    return words > _PASSED, offer // (INBOX.capacity + 1), offer % (INBOX.capacity + 1) * INBOX.slots


@triton.jit
def noted_rank(peers: Peers, worker: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Each worker's rank, or -1 if this rank has not learned it."""
    return tl.load(notes_of(local_ptr(peers, tl.int16)) + worker, exists, 0).to(tl.int32) - 1


@triton.jit
def _probe_records(records: tl.tensor, real: tl.tensor, owed: tl.tensor, rank: tl.tensor) -> tl.tuple:
    """The rank most worth naming, unless some message is eligible; and the `ready` of those that are."""
    words = tl.where(real, peek(records, real), CLOSED)
    ready = words & (CLOSED - 1)
    behind = tl.max(owed.to(tl.int32)) != 0  # only here, so that the backlog and the flags share a trip to memory
    tally = tl.sum(tl.where(words == 0, 1 << 16, 0) + (ready != 0), 1, keep_dims=True)  # the absent, and the waiting
    eligible = (ready != 0) & tl.where(behind, owed, tally < 1 << 16)
    # First a worker that others are waiting for, then any that is absent, then one that has closed.
    priority = tl.where(words == 0, tl.where(tally & 0xFFFF != 0, 0, 1), 2)
    first = tl.min(tl.where(eligible, -1, tl.where(real, priority << 16 | rank, _NEVER)))
    return tl.where(first < 0, -1, first & 0xFFFF), tl.where(eligible, ready, 0)


@triton.jit
def _probe_claims(claims: tl.tensor, exists: tl.tensor, rank: tl.tensor) -> tl.tuple:
    words = tl.where(exists, peek(claims, exists), _PASSED)
    return tl.where(tl.min(words) == 0, rank, -1), words
