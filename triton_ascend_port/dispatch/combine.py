"""The fourth leg: an attention rank waits for each token's slots, and adds them up.

A token is summed as soon as its own flags are set, and they are cleared once its rows have been read. With fewer tokens
than SMs, several programs share a token's columns. No program waits for another, and the leg has no fence.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import cdiv, describe, message_code, next_power_of_2
from ..runtime.script import Script
from ..symmetric import Peers, healthy, leave, local_ptr, peek, take_ticket, wait_until
from ..symmetric.device import fault_flag
from .layout import DROPPED, INACTIVE, RETURNED, UNROUTABLE, ReturnLayout
from .send import Sender
from .window import Window

_RESULTS = message_code("the experts' results")

_COLUMNS = 2048  # 16 bytes from each slot for each of 256 threads, all in flight at once
_PROGRAMS_PER_SM = 2  # one loads while the other looks at flags


class Rota(NamedTuple):
    """Upstream's bookkeeping on the device, where micro-batches go round robin."""

    cursor: tl.tensor  # [1]: the micro-batch last waited for
    tickets: tl.tensor  # [2]
    layer: tl.tensor  # [1]
    next_layer: tl.tensor  # [1], written


def combine_rows(
    script: Script,
    window: Window,
    layout: ReturnLayout,
    sender: Sender,
    weights: torch.Tensor,
    out: torch.Tensor,
    micro_batch: int,
    rota: Rota | None = None,
) -> None:
    """Slots past the last column of `weights` have weight 1. With a `rota`, `micro_batch` is a step from its cursor."""
    (tokens, weighted), hidden = weights.shape, out.shape[1]
    span = tokens if rota is None else layout.capacity
    block, sm_count = min(next_power_of_2(hidden), _COLUMNS), describe(window.device).sm_count
    steps = cdiv(hidden, block)
    splits = cdiv(steps, cdiv(steps, max(sm_count // max(span, 1), 1)))
    script.launch(
        _combine_kernel, (min(span * splits, _PROGRAMS_PER_SM * sm_count),),
        script.keep(window.buffer.peers()), script.keep(sender), rota, out, weights, weights.stride(),
        tokens, span, splits, micro_batch,
        layout, weighted, hidden, block, next_power_of_2(layout.slots + 1), num_warps=max(block // 256, 1),
        enable_fp_fusion=False,  # each product is rounded, as in the reference
        maxnreg=128,  # or ptxas saves registers by waiting for one slot before it loads the next
    )  # fmt: skip


def await_next_micro_batch(
    script: Script, window: Window, layout: ReturnLayout, routes: torch.Tensor, cursor: torch.Tensor
) -> None:
    """Advance the cursor, and wait for all of that micro-batch's flags. `combine_rows` clears them."""
    script.launch(_await_kernel, (1,), *map(script.keep, (window.buffer.peers(), routes, cursor)), layout, 1024)


@triton.jit(do_not_specialize=["tokens", "span", "splits", "micro_batch"])
def _combine_kernel(
    peers: Peers,
    sender: Sender,
    rota: Rota | None,
    out: tl.tensor,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    tokens: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    micro_batch: tl.tensor,
    LAYOUT: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slot = tl.arange(0, SLOTS)
    real = slot < LAYOUT.slots
    if rota is not None:
        micro_batch = (tl.load(rota.cursor) + micro_batch) % LAYOUT.micro_batches
    for item in range(tl.program_id(0), span * splits, tl.num_programs(0)):
        token, start, step = item // splits, item % splits * BLOCK, splits * BLOCK
        first = (micro_batch * LAYOUT.capacity + token) * LAYOUT.slots
        flags = local_ptr(peers, tl.int32) + first + slot
        route = tl.load(sender.routes + first + slot, real, 0)
        awaited = real
        if rota is not None:  # a token with no weights is not combined, but a row on its way must still land
            awaited &= (token < tokens) | (route != 0)
        watched = tl.where(real, flags, fault_flag(peers))
        ok, seen = wait_until(peers, _RESULTS, _probe_flags, (watched, awaited, slot == LAYOUT.slots, route))
        if token < tokens:
            state = tl.max(tl.where((route == UNROUTABLE) | (seen == DROPPED), 2, (route == INACTIVE).to(tl.int32)))
            row = out + tl.cast(token, tl.int64) * HIDDEN
            if ok & (state == 0):
                data = local_ptr(peers, out.dtype.element_ty) + LAYOUT.data_at + first.to(tl.int64) * LAYOUT.pitch
                factors = weights + tl.cast(token, tl.int64) * weight_strides[0]
                _add_slots(row, data, factors, weight_strides[1], start, step, LAYOUT, WEIGHTED, HIDDEN, BLOCK)
            else:
                for column in range(start, HIDDEN, step):
                    columns = column + tl.arange(0, BLOCK)
                    tl.store(row + columns, tl.where(ok & (state == 1), 0.0, float("nan")), columns < HIDDEN)
        # No peer writes to these slots again until this rank's next send, which is a later launch.
        tl.debug_barrier()
        last = splits == 1
        if splits > 1:
            visits = sender.visits + micro_batch * LAYOUT.capacity + token
            last = take_ticket(visits) == splits - 1
            tl.store(visits, 0, last)
        tl.store(flags, 0, real & last)
        tl.store(sender.routes + first + slot, 0, real & last)
        if rota is None:
            tl.store(sender.unanswered + micro_batch * peers.WORLD + route - 1, 0, (route > 0) & (seen == RETURNED))

    if rota is not None:
        if leave(rota.tickets):
            tl.store(rota.cursor, micro_batch)
            tl.store(rota.next_layer, tl.where(healthy(peers), tl.load(rota.layer) + 1, -1))


@triton.jit
def _add_slots(
    row: tl.tensor,
    data: tl.tensor,
    factors: tl.tensor,
    factor_stride: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for column in range(start, HIDDEN, step):
        columns = column + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for slot in tl.static_range(tl.constexpr(LAYOUT.slots)):
            term = tl.load(data + slot * LAYOUT.pitch + columns, columns < HIDDEN).to(tl.float32)
            if slot < WEIGHTED:
                term *= tl.load(factors + slot * tl.cast(factor_stride, tl.int64)).to(tl.float32)
            total += term
        tl.store(row + columns, total, columns < HIDDEN)


@triton.jit
def _await_kernel(
    peers: Peers, routes: tl.tensor, cursor: tl.tensor, LAYOUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    micro_batch = (tl.load(cursor) + 1) % LAYOUT.micro_batches
    count = LAYOUT.capacity * LAYOUT.slots
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        slots = micro_batch * count + at
        route = tl.load(routes + slots, at < count, 0)
        wait_until(peers, _RESULTS, _probe_flags, (local_ptr(peers, tl.int32) + slots, at < count, at < 0, route))
    tl.store(cursor, micro_batch)


@triton.jit
def _probe_flags(flags: tl.tensor, awaited: tl.tensor, alarm: tl.tensor, route: tl.tensor) -> tl.tuple:
    """The `awaited` flags must be set, and the `alarm` must not."""
    seen = peek(flags, awaited | alarm)
    late = (awaited & (seen == 0)) | (alarm & (seen != 0))
    return tl.max(tl.where(late, tl.maximum(route - 1, 0), -1)), tl.where(awaited, seen, 0)
