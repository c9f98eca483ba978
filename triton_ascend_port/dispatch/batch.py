"""The second leg: an FFN rank takes messages and copies their rows out, sorted by local expert.

The first launch sorts (`sorting.py`). The second deals the sorted rows out evenly, however skewed the routing, and
frees the inboxes once all have been read. From sm_90 on it is launched while the first still runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import describe, next_power_of_2
from ..runtime.chaining import wait_for_previous_kernel
from ..runtime.script import Script
from ..symmetric import Peers, healthy, leave, local_ptr
from ..symmetric.device import keep_bits
from .claim import ClaimRule, Receiver, read_claim
from .layout import CLOSED, EMPTY, InboxLayout, local_record, scale_bytes
from .rows import plan_rows
from .sorting import ENTRY, SOURCE, Keys, sort_entries
from .window import Window


class Sorted(NamedTuple):
    """The results. A script's run returns those that are not None. Rows from `offsets[-1]` on are undefined."""

    rows: tl.tensor  # [max_rows, hidden]
    offsets: tl.tensor  # int32 [experts + 1]
    origins: tl.tensor  # int32 [4, max_rows]: worker, micro-batch, token and slot
    layer: tl.tensor | None  # int32 [1]
    group_list: tl.tensor | None  # int64 [experts, 2]
    total: tl.tensor | None  # int64 [1]
    scales: tl.tensor | None  # fp32 [max_rows], for int8 rows


def batch_rows(
    script: Script,
    window: Window,
    layout: InboxLayout,
    receiver: Receiver,
    rule: ClaimRule | None,
    keys: Keys,
    micro_batch: int,
    max_rows: int,
    hidden: int,
    dtype: torch.dtype,
) -> None:
    """Claim by `rule`, in `micro_batch` unless that is -1; or with no rule, use what `claim_messages` claimed."""
    out = Sorted(
        script.scratch(max_rows, hidden, dtype=dtype),
        script.scratch(keys.experts + 1, dtype=torch.int32),
        script.scratch(4, max_rows, dtype=torch.int32),
        None if keys.upstream else script.scratch(1, dtype=torch.int32),
        script.scratch(keys.experts, 2, dtype=torch.int64) if keys.upstream else None,
        script.scratch(1, dtype=torch.int64) if keys.upstream else None,
        script.scratch(max_rows) if dtype == torch.int8 else None,
    )
    sort_entries(script, window, layout, receiver, rule, keys, micro_batch, out.offsets, out.origins, out.layer)
    plan, early = plan_rows(hidden, window.device, warps_per_sm=48), describe(window.device).chains
    script.launch(
        _gather_kernel, (min(max(max_rows, 1), plan.programs),),
        script.keep(window.buffer.peers()), script.keep(receiver), out, max_rows, layout, keys, hidden, plan.block,
        next_power_of_2(layout.workers), next_power_of_2(keys.experts + 1), early,
        num_warps=plan.warps, launch_pdl=early,
    )  # fmt: skip


@triton.jit(do_not_specialize=["max_rows"])
def _gather_kernel(
    peers: Peers,
    receiver: Receiver,
    out: Sorted,
    max_rows: tl.tensor,
    INBOX: tl.constexpr,
    KEYS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    WORKERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns, worker = tl.arange(0, BLOCK), tl.arange(0, WORKERS)
    inside, inbox = columns < HIDDEN, local_ptr(peers, out.rows.dtype.element_ty) + INBOX.inbox_at
    sources, entries = out.origins + SOURCE * max_rows, out.origins + ENTRY * max_rows
    if EARLY:
        wait_for_previous_kernel()

    # These four and the fault word share one trip to memory.
    count = tl.load(out.offsets + KEYS.experts)
    at = tl.load(entries + program, program < max_rows)
    source = tl.load(sources + program, program < max_rows)
    taken, micro_batch, lengths = read_claim(tl.load(receiver.claims + worker, worker < INBOX.workers, 0), INBOX)
    records = local_record(peers, worker, micro_batch, INBOX)
    if healthy(peers):
        for row in range(program, count, programs):
            slot = inbox + source.to(tl.int64) * INBOX.pitch
            values = tl.load(slot + columns, inside)
            upcoming_at = tl.load(entries + row + programs, row + programs < count)
            upcoming = tl.load(sources + row + programs, row + programs < count)
            if out.scales is not None:
                parts = (tl.load(scale_bytes(slot, HIDDEN)).to(tl.int32) & 0xFF) << 8 * tl.arange(0, 4)
                tl.store(out.scales + row, tl.sum(parts).to(tl.float32, bitcast=True))
            tl.store(out.rows + tl.cast(row, tl.int64) * HIDDEN + columns, values, inside)
            _write_origin(out.origins + row, max_rows, source // (INBOX.record - 2), at, INBOX)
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
        _void(out, max_rows, KEYS, HIDDEN, BLOCK, EXPERTS)


@triton.jit
def _write_origin(origin: tl.tensor, stride: tl.tensor, message: tl.tensor, at: tl.tensor, INBOX: tl.constexpr) -> None:
    tl.debug_barrier()  # every warp has read the two words that the sort left here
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
        tl.store(out.origins + tl.arange(0, 4) * max_rows + row, -1)
    tl.store(out.offsets + expert, 0, expert <= KEYS.experts)
    if KEYS.upstream:
        pairs = tl.arange(0, 2 * EXPERTS)
        tl.store(out.group_list + pairs, 0, pairs < 2 * KEYS.experts)
        tl.store(out.total, 0)
    else:
        tl.store(out.layer, -1)
