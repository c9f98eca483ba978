"""The first leg: an attention rank writes its tokens into the inboxes of the ranks that hold their experts.

A message describes every slot of its tokens to every FFN rank, the empty ones too, so nothing depends on what a
window held before. The program that leaves last raises `ready`.

A rank that has returned a row of the last message has freed its record, and `combine` notes that. So in a busy native
loop nothing is read across the link before the rows go out.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..gemm.quantized import peak_magnitude, round_to_int8
from ..runtime import message_code, next_power_of_2, report, status_word
from ..runtime.script import Script
from ..symmetric import Peers, leave, local_ptr, my_rank, peer_ptr, signal, wait_all
from ..symmetric.device import fault_flag, notes_of
from .layout import EMPTY, EXPERT_BITS, INACTIVE, RETURNED, UNROUTABLE, InboxLayout, scale_bytes
from .records import forestall_fill
from .routing import Strided, by_layer, count_layers, route_token
from .rows import lane_of, plan_rows, scalar, within
from .window import Window

_BAD_WORKER = message_code("nothing was sent: the session id is {value}, and there are {index} attention workers")
_BAD_MICRO_BATCH = message_code("nothing was sent: the micro-batch id is {value}, and there are {index} micro-batches")
_BAD_LAYER = message_code("layer {value} is negative, or past the end of the rank table or the smoothing scales")
_A_FREE_INBOX = message_code("the receipt of its last message")


class Sender(NamedTuple):
    """What an attention rank keeps between calls. Each micro-batch has its own part, so they may run at once."""

    routes: tl.tensor  # [micro_batches, capacity, slots]: where each slot in flight went
    tickets: tl.tensor  # [micro_batches, 2]
    reached: tl.tensor  # [micro_batches, world]: which FFN ranks this launch has sent a row
    unanswered: tl.tensor  # [micro_batches, world]: which ranks may still hold the last message
    visits: tl.tensor  # [micro_batches, capacity]: counts the programs that have combined their part of a token

    @classmethod
    def create(cls, window: Window, micro_batches: int, capacity: int, slots: int) -> "Sender":
        shapes = (capacity, slots), (2,), (window.buffer.world,), (window.buffer.world,), (capacity,)
        return cls(*(window.zeros(micro_batches, *shape) for shape in shapes))


class SendOptions(NamedTuple):
    experts: int  # routed ones; the shared ones follow them in the rank table
    int8: bool
    synchronous: bool  # signal every FFN rank, or only those that were sent a row
    upstream: bool  # a row for each slot, and a message that spans the capacity


def send_tokens(
    script: Script,
    window: Window,
    layout: InboxLayout,
    sender: Sender,
    options: SendOptions,
    ffn_ranks: torch.Tensor,
    table: torch.Tensor,
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    active: torch.Tensor | None,
    smoothing: torch.Tensor | None,
    worker: torch.Tensor | int,
    micro_batch: torch.Tensor | int,
    layer: torch.Tensor | int,
) -> None:
    """Send `x` `[tokens, hidden]`. The worker, the micro-batch and the layer may each be on the device."""
    device, (tokens, hidden) = window.device, x.shape
    plan, servers = plan_rows(hidden, device, warps_per_sm=16), ffn_ranks.shape[0]
    span = layout.capacity if options.upstream else tokens
    # With few tokens, several programs share one token's slots.
    splits = max(min(plan.programs // max(span, 1), layout.slots if options.upstream else servers), 1)
    script.launch(
        _send_kernel,
        (min(max(span * splits, 1), plan.programs),),
        script.keep(window.buffer.peers()),
        script.keep(sender),
        script.keep(status_word(device)),
        script.keep(ffn_ranks),
        by_layer(table),
        Strided(x, x.stride()),
        Strided(expert_ids, expert_ids.stride()),
        active,
        1 if active is None else active.stride(0),
        None if smoothing is None else by_layer(smoothing),
        worker,
        micro_batch,
        layer,
        count_layers(table, smoothing),
        tokens,
        span,
        splits,
        layout,
        options,
        _Sizes(hidden, expert_ids.shape[1], servers, (table.shape[-1] - 1) // 2),
        plan.block,
        next_power_of_2(layout.slots),
        next_power_of_2(servers + 1),  # one lane watches for a fault
        num_warps=plan.warps,
        maxnreg=128,  # what 16 warps may use; left alone, ptxas spills to stay under 80
    )


class _Sizes(NamedTuple):
    hidden: int
    top_k: int
    ffn_ranks: int
    replicas: int  # the most that a row of the rank table has room for


_PER_CALL = ["given_worker", "given_micro_batch", "given_layer", "layers", "tokens", "span", "splits"]


@triton.jit(do_not_specialize=_PER_CALL, do_not_specialize_on_alignment=["ffn_ranks", "active"])
def _send_kernel(
    peers: Peers,
    sender: Sender,
    status: tl.tensor,
    ffn_ranks: tl.tensor,
    table: Strided,
    x: Strided,
    expert_ids: Strided,
    active: tl.tensor | None,
    active_stride: tl.tensor,
    smoothing: Strided | None,
    given_worker: tl.tensor,
    given_micro_batch: tl.tensor,
    given_layer: tl.tensor,
    layers: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    INBOX: tl.constexpr,
    OPTIONS: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    program, slot, lane = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, RANKS)
    worker, micro_batch, layer = scalar(given_worker), scalar(given_micro_batch), scalar(given_layer)
    is_ffn = lane < SIZES.ffn_ranks
    ranks = tl.load(ffn_ranks + lane, is_ffn, 0)
    known_worker, known_batch = within(worker, INBOX.workers), within(micro_batch, INBOX.micro_batches)
    known_layer = within(layer, layers)
    if program == 0:
        report(status, _BAD_WORKER, INBOX.workers, worker, ~known_worker)
        report(status, _BAD_MICRO_BATCH, INBOX.micro_batches, micro_batch, ~known_batch)
        report(status, _BAD_LAYER, 0, layer, ~known_layer)
    if ~(known_worker & known_batch):
        return

    message = worker * INBOX.micro_batches + micro_batch
    records = peer_ptr(peers, ranks, tl.int32) + message * INBOX.record
    reached = sender.reached + micro_batch * peers.WORLD + lane
    unanswered = sender.unanswered + micro_batch * peers.WORLD + ranks
    ok, doubtful = tl.full((), 1, tl.int1), tl.load(unanswered, is_ffn, 0) != 0
    if OPTIONS.upstream:  # whose callers may return rows before they free a record, so nothing counts as an answer
        if tl.max((is_ffn & ~doubtful).to(tl.int32)) != 0:
            forestall_fill(peers, ranks, is_ffn)
        doubtful = is_ffn
    # A program has few items, and what would be hoisted out of this loop takes the registers that a row needs.
    for item in tl.range(program, tl.maximum(span * splits, 1), tl.num_programs(0), disable_licm=True):
        token = tl.cast(item // splits, tl.int64)
        live = token < tokens
        if active is not None:
            live = tl.load(active + token * active_stride, live, 0) != 0
        columns = tl.arange(0, BLOCK).to(tl.int64)
        row = tl.load(x.start + token * x.strides[0] + columns * x.strides[1], live & (columns < SIZES.hidden), 0.0)
        wanted = live & (slot < INBOX.slots)
        leads = item % splits == 0
        expert, rank, local, routed = route_token(
            status, leads, table, expert_ids, token, worker, layer, wanted & known_layer, ranks, is_ffn,
            OPTIONS.experts, SIZES.top_k, SIZES.replicas,
        )  # fmt: skip
        if item == program:  # only now, so that the loads above overlap this trip across the link
            watched = tl.where(is_ffn, records, fault_flag(peers))
            ok = wait_all(peers, watched, 0, doubtful | (lane == SIZES.ffn_ranks), ranks, _A_FREE_INBOX)

        holder = slot  # the slot whose row this one uses
        if smoothing is None and not OPTIONS.upstream:
            holder = tl.min(tl.where(rank[:, None] == rank[None, :], slot[None, :], SLOTS), 1)
        if ok:
            _write_rows(
                peers, row, smoothing, layer, expert, rank, routed & (holder == slot), item % splits, splits,
                (message * INBOX.capacity + token) * INBOX.slots, INBOX, OPTIONS, SIZES,
            )  # fmt: skip
            if leads & (token < span):
                mine = (ranks[:, None] == rank[None, :]) & is_ffn[:, None]
                entries = tl.where(mine, (local | (slot - holder) << EXPERT_BITS)[None, :], EMPTY)
                at = 2 + token * INBOX.slots + slot
                tl.store(records[:, None] + at[None, :], entries, is_ffn[:, None] & (slot < INBOX.slots)[None, :])
                if not OPTIONS.synchronous:
                    hit = tl.max(mine.to(tl.int32), 1) != 0
                    tl.store(records + 1, layer, hit)
                    tl.store(reached, 1, hit)

                own = (micro_batch * INBOX.capacity + token) * INBOX.slots + slot
                route = tl.where(routed, rank + 1, tl.where(wanted, UNROUTABLE, INACTIVE))
                tl.store(sender.routes + own, route, slot < INBOX.slots)
                tl.store(local_ptr(peers, tl.int32) + own, RETURNED, ~routed & (slot < INBOX.slots))
            if item == 0:
                if OPTIONS.synchronous:
                    tl.store(records + 1, layer, is_ffn)
                if OPTIONS.upstream:
                    notes = notes_of(peer_ptr(peers, ranks, tl.int16))
                    tl.store(notes + worker, (my_rank(peers) + 1).to(tl.int16), is_ffn)

    # A program that gave up never leaves, so nothing is announced.
    last = ok
    if ok & (tl.num_programs(0) > 1):
        last = leave(sender.tickets + 2 * micro_batch, PUBLISH=True)
    if last:
        told = is_ffn
        if not OPTIONS.synchronous:
            tl.debug_barrier()  # a lone program has not left, and reads here what its other threads stored
            told = tl.load(reached, is_ffn, 0) != 0
        signal(records, INBOX.capacity + 1 - span, told)
        tl.store(unanswered, 1, is_ffn if OPTIONS.upstream else told)
        if not OPTIONS.synchronous:
            tl.store(reached, 0, is_ffn)


@triton.jit
def _write_rows(
    peers: Peers,
    row: tl.tensor,
    smoothing: Strided | None,
    layer: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    holds: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    first_slot: tl.tensor,
    INBOX: tl.constexpr,
    OPTIONS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Write the row to this program's share of the slots that hold one."""
    slot, columns = tl.arange(0, holds.shape[0]), tl.arange(0, row.shape[0])
    inside = columns < SIZES.hidden
    turn = tl.cumsum(holds.to(tl.int32), 0) - 1
    if OPTIONS.int8 and smoothing is None:
        quantized, scale = _quantize(row.to(tl.float32))
    for nth in range(split, tl.max(turn) + 1, splits):
        place = tl.sum(tl.where(holds & (turn == nth), rank * holds.shape[0] + slot, 0))
        peer, at = place // holds.shape[0], INBOX.inbox_at + (first_slot + place % holds.shape[0]) * INBOX.pitch
        if OPTIONS.int8:
            if smoothing is not None:
                factors = smoothing.start + layer.to(tl.int64) * smoothing.strides[0]
                factors += lane_of(expert, place % holds.shape[0]) * smoothing.strides[1]
                factor = tl.load(factors + columns.to(tl.int64) * smoothing.strides[2], inside, 0.0)
                quantized, scale = _quantize(row.to(tl.float32) * factor)
            target = peer_ptr(peers, peer, tl.int8) + at
            tl.store(target + columns, quantized, inside)
            tl.store(scale_bytes(target, SIZES.hidden), scale)
        else:
            tl.store(peer_ptr(peers, peer, row.dtype) + at + columns, row, inside)


@triton.jit
def _quantize(row: tl.tensor) -> tl.tuple:
    """The int8 row, and the four bytes of its scale. A row of zeros has scale 0, and one that holds a NaN has NaN."""
    gain = tl.div_rn(tl.full((), 127.0, tl.float32), peak_magnitude(row, 0))
    scale = tl.div_rn(tl.full((), 1.0, tl.float32), gain).to(tl.int32, bitcast=True)
    return round_to_int8(row * tl.where(gain == float("inf"), 0.0, gain)), (scale >> 8 * tl.arange(0, 4)).to(tl.int8)
