"""`torch_npu._afd`: the schedule context, and the two schedulers that wait ahead of batching and combining."""

from dataclasses import dataclass

import torch

from ..dispatch.claim import ClaimRule, Receiver, claim_messages, claim_rule
from ..dispatch.combine import await_next_micro_batch
from ..dispatch.layout import MAX_SLOTS, MAX_WORKERS, InboxLayout, ReturnLayout, inbox_layout, return_layout
from ..dispatch.names import give_name, named
from ..dispatch.records import fill_records
from ..dispatch.turns import Turn
from ..runtime.checks import check_int
from ..runtime.operators import register
from ..runtime.script import Script
from .windows import OpenWindow, window_at

__all__ = ["attention_worker_scheduler_", "create_schedule_context_holder", "ffn_worker_scheduler_"]


class FfnContext:
    """An FFN rank's layout and cursor."""

    def __init__(self, opened: OpenWindow, layout: InboxLayout) -> None:
        self.window, self.agreement = opened.window, opened.agreement
        self.layout = layout  # in bytes
        self.turn, self.claimed = Turn(self.window.device, "this schedule_context"), False
        fill_records(self.window, layout)
        claims, tickets = self.window.zeros(layout.workers), self.window.zeros(2)
        self.round_robin = Receiver(claims, tickets, None, self.window.zeros(1))
        self.any_micro_batch = Receiver(claims, tickets, None, None)
        self.name = give_name("schedule_context", self)

    def rule(self, group: int) -> ClaimRule:
        buffer, workers = self.window.buffer, self.layout.workers
        ffn_first = buffer.rank < workers or buffer.sizes[0] == buffer.sizes[buffer.rank] != buffer.sizes[-1]
        first_rank = max(buffer.world - workers, 0) if ffn_first else 0
        return claim_rule(self.layout, group, one_micro_batch=group == workers, first_rank=first_rank)

    def require_no_claim(self) -> None:
        if self.claimed:
            raise RuntimeError(
                "the scheduler's last claim is unread: call npu_ffn_worker_batching with need_schedule=0"
            )


class AttentionContext:
    """An attention rank's layout and cursor."""

    def __init__(self, opened: OpenWindow, layout: ReturnLayout) -> None:
        self.window, self.agreement, self.layout, self.links = opened.window, opened.agreement, layout, opened.links
        self.turn = Turn(self.window.device, "this schedule_context")
        self.sender = opened.sender(layout.micro_batches, layout.capacity, layout.slots)
        self.cursor, self.tickets = self.window.tensor([layout.micro_batches - 1]), self.window.zeros(2)
        self.name = give_name("schedule_context", self)


@dataclass(frozen=True)
class ScheduleContextHolder:
    """What `create_schedule_context_holder` returns."""

    _context: FfnContext | AttentionContext

    def get_schedule_context_tensor(self) -> FfnContext | AttentionContext:
        """What the batching, combining and scheduling operators take. It is an opaque object, not a tensor."""
        return self._context


def create_schedule_context_holder(
    schedule_mode: int,
    session_num: int,
    micro_batch_num: int,
    micro_batch_size: int,
    selected_expert_num: int,
    expert_num: int,
    attn_to_ffn_token_size: int,
    ffn_to_attn_token_size: int,
    ffn_window: int = 0,
    ffn_window_size: int = 0,
    attention_window: int = 0,
    attention_window_size: int = 0,
) -> ScheduleContextHolder:
    """The state of an FFN rank (`schedule_mode=0`) or an attention rank (1), over that role's window.

    `selected_expert_num` counts routed and shared slots, and the token sizes are slot pitches in bytes. A window is
    the `data_ptr()` and size of what `open_window` returned. An FFN rank's entries are set to `INT32_MAX`, unless a
    peer has already begun to send, so no barrier is needed.
    """
    workers = check_int("session_num", session_num, 1, MAX_WORKERS)
    shape = (
        check_int("micro_batch_num", micro_batch_num, 1),
        check_int("micro_batch_size", micro_batch_size, 1),
        check_int("selected_expert_num", selected_expert_num, 1, MAX_SLOTS),
    )
    check_int("expert_num", expert_num)
    if check_int("schedule_mode", schedule_mode, 0, 1) == 0:
        inbox = inbox_layout(workers, *shape, check_int("attn_to_ffn_token_size", attn_to_ffn_token_size, 1), 1)
        opened = window_at("ffn_window", ffn_window, ffn_window_size)
        check_int("ffn_window_size", ffn_window_size, inbox.nbytes)
        return ScheduleContextHolder(FfnContext(opened, inbox))
    if check_int("ffn_to_attn_token_size", ffn_to_attn_token_size, 2) % 2:
        raise ValueError(f"ffn_to_attn_token_size must be an even number of bytes, got {ffn_to_attn_token_size}")
    returns = return_layout(*shape, int(ffn_to_attn_token_size) // 2)
    opened = window_at("attention_window", attention_window, attention_window_size)
    check_int("attention_window_size", attention_window_size, returns.nbytes)
    return ScheduleContextHolder(AttentionContext(opened, returns))


def ffn_worker_scheduler_(
    schedule_context: FfnContext, *, sync_group_size: int = 1, execute_mode: int = 0
) -> FfnContext:
    """Claim messages for `npu_ffn_worker_batching(need_schedule=0)`, and return the context.

    Workers form consecutive groups of `sync_group_size`. One group of all takes the micro-batches round robin.
    Otherwise this waits until some group is wholly ready in a micro-batch, and claims each such group's lowest.
    """
    context = ffn_context(schedule_context)
    _claim(context.name, sync_group_size, execute_mode, context.window.device)
    return context


def attention_worker_scheduler_(schedule_context: AttentionContext) -> AttentionContext:
    """Wait for the next micro-batch, for `npu_attention_worker_combine(need_schedule=0)`, and return the context.

    The flags stay set until that call has read the rows.
    """
    context = attention_context(schedule_context)
    _await(context.name, context.window.device)
    return context


def ffn_context(given: object) -> FfnContext:
    if not isinstance(given, FfnContext):
        raise TypeError(_wrong_context(0, given))
    return given


def attention_context(given: object) -> AttentionContext:
    if not isinstance(given, AttentionContext):
        raise TypeError(_wrong_context(1, given))
    return given


@register("npu_ffn_worker_scheduler", fake=lambda *_: None, ordered=True, capturable=False)
def _claim(schedule_context: str, sync_group_size: int, execute_mode: int, device: torch.device) -> None:
    context: FfnContext = named(schedule_context)
    script = context.window.script(_write_claim, (), (), schedule_context, sync_group_size, execute_mode)
    with context.turn:
        context.require_no_claim()
        script.run((), context.window.device)
        context.claimed = True
    context.window.buffer.check()


def _write_claim(script: Script, name: str, sync_group_size: int, execute_mode: int) -> None:
    context: FfnContext = named(name)
    workers, group = context.layout.workers, check_int("sync_group_size", sync_group_size, 1)
    if workers % group:
        raise ValueError(f"sync_group_size must divide session_num, {workers}, got {group}")
    if execute_mode != 0:
        raise ValueError(f"execute_mode must be 0, which makes one claim a call, got {execute_mode!r}")
    receiver = context.round_robin if group == workers else context.any_micro_batch
    claim_messages(script, context.window, context.layout, receiver, context.rule(group))


@register("npu_attention_worker_scheduler", fake=lambda *_: None, ordered=True, capturable=False)
def _await(schedule_context: str, device: torch.device) -> None:
    context: AttentionContext = named(schedule_context)
    script = context.window.script(_write_await, (), (), schedule_context)
    with context.turn:
        script.run((), context.window.device)
    context.window.buffer.check()


def _write_await(script: Script, name: str) -> None:
    context: AttentionContext = named(name)
    await_next_micro_batch(script, context.window, context.layout, context.sender.routes, context.cursor)


def _wrong_context(mode: int, given: object) -> str:
    return (
        f"schedule_context must be get_schedule_context_tensor() of a holder with schedule_mode={mode}, "
        f"got {type(given).__name__}"
    )
