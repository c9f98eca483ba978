"""The four token operators, with upstream's signatures and window layout."""

from collections.abc import Sequence

import torch

from ..dispatch.gradients import link_to
from ..symmetric import Group
from ..symmetric.group import name_of
from . import _afd
from ._afd import AttentionContext, FfnContext, attention_worker_scheduler_, ffn_worker_scheduler_
from .token_operators import attention_to_ffn, attention_worker_combine, ffn_to_attention, ffn_worker_batching
from .windows import close_window, links_of, open_window

__all__ = [
    "_afd",
    "attention_worker_scheduler_",
    "close_window",
    "ffn_worker_scheduler_",
    "npu_attention_to_ffn",
    "npu_attention_worker_combine",
    "npu_ffn_to_attention",
    "npu_ffn_worker_batching",
    "open_window",
]

_MOST_LINKS = 256  # for a caller that reads its window itself, and never combines


def npu_attention_to_ffn(
    x: torch.Tensor,
    session_id: torch.Tensor,
    micro_batch_id: torch.Tensor,
    layer_id: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_rank_table: torch.Tensor,
    group: Group | str,
    world_size: int,
    ffn_token_info_table_shape: Sequence[int],
    ffn_token_data_shape: Sequence[int],
    attn_token_info_table_shape: Sequence[int],
    moe_expert_num: int,
    *,
    scales: torch.Tensor | None = None,
    active_mask: torch.Tensor | None = None,
    quant_mode: int = 0,
    sync_flag: int = 0,
    ffn_start_rank_id: int = 0,
) -> None:
    """Send fp16 or bf16 `x` `[1, BS, H]` to the FFN ranks, one row for each of a token's `E` slots.

    The three ids are int32 `[1]`, `expert_ids` int32 `[1, BS, K]` and `expert_rank_table` int32
    `[L, moe_expert_num + E - K, T]`. The shapes are `[A, MB, 2 + BS * E]`, `[A, MB, BS, E, pitch]` and `[MB, BS, E]`.
    `quant_mode=2` sends int8, after the fp32 `scales` `[L, moe_expert_num + E - K, H]` if given. `active_mask` is bool
    `[1, BS]`. `sync_flag=0` signals every FFN rank, and 1 only those sent a row. Tokens that `x` lacks are inactive.
    """
    name = name_of(group)
    if torch.is_grad_enabled():
        links = links_of(name)
        links.append(link_to(x, scales))
        if len(links) > _MOST_LINKS:
            links.pop(0)
    attention_to_ffn(
        x, session_id, micro_batch_id, layer_id, expert_ids, expert_rank_table, scales, active_mask, name, world_size,
        ffn_token_info_table_shape, ffn_token_data_shape, attn_token_info_table_shape,
        moe_expert_num, quant_mode, sync_flag, ffn_start_rank_id,
    )  # fmt: skip


def npu_ffn_worker_batching(
    schedule_context: FfnContext,
    expert_num: int,
    max_out_shape: Sequence[int],
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    layer_num: int = 0,
) -> tuple[torch.Tensor, ...]:
    """Copy the claimed rows out, sorted by local expert. `max_out_shape` is `[A, BS, E, H]`, so `Y = A * BS * E`.

    Returns `y` `[Y, H]` (`token_dtype` 0, 1, 2: fp16, bf16, int8); `group_list` int64 `[expert_num, 2]`; `session_ids`,
    `micro_batch_ids`, `token_ids` and `expert_offsets`, int32 `[Y]`; `dynamic_scale` fp32 `[Y]`, or `[0]` unless int8;
    and `actual_token_num` int64 `[1]`. With `need_schedule=1` it first waits for every worker's next micro-batch.
    With `layer_num > 0`, a row's expert is `layer * (expert_num // layer_num) + local`.
    """
    context = _afd.ffn_context(schedule_context)
    y, _, origins, group_list, count, scales = ffn_worker_batching(
        context.name, expert_num, max_out_shape, token_dtype, need_schedule, layer_num, context.window.device
    )
    return y, group_list, *origins.unbind(), scales, count


def npu_ffn_to_attention(
    x: torch.Tensor,
    session_ids: torch.Tensor,
    micro_batch_ids: torch.Tensor,
    token_ids: torch.Tensor,
    expert_offsets: torch.Tensor,
    actual_token_num: torch.Tensor,
    group: Group | str,
    world_size: int,
    token_info_table_shape: Sequence[int],
    token_data_shape: Sequence[int],
    *,
    attn_rank_table: torch.Tensor | None = None,
) -> None:
    """Copy the first `actual_token_num[0]` rows of fp16 or bf16 `x` `[Y, H]` to their slots, and set their flags.

    The four ids are int32 `[Y]`, and the count is int64 `[1]` on the device. The shapes are `[MB, BS, E]` and
    `[MB, BS, E, pitch]`. `attn_rank_table` int32 `[A]` gives each session's rank, by default its id. It waits for
    nobody. Two rows for one slot race, and nothing reports it.
    """
    ffn_to_attention(
        x, session_ids, micro_batch_ids, token_ids, expert_offsets, actual_token_num, attn_rank_table,
        name_of(group), world_size, token_info_table_shape, token_data_shape,
    )  # fmt: skip


def npu_attention_worker_combine(
    schedule_context: AttentionContext,
    expert_scales: torch.Tensor,
    layer_id: torch.Tensor,
    hidden_size: int,
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add up a micro-batch's slots: the first `K` times fp32 `expert_scales` `[BS, K]`, and the rest as they are.

    Returns `y` `[BS, hidden_size]` (`token_dtype` 0, 1: fp16, bf16) and int32 `layer_id + 1`, `[1]`. With
    `need_schedule=1` it first moves on to the next micro-batch. Inactive tokens give zeros.
    """
    context = _afd.attention_context(schedule_context)
    # Only the device knows which send this answers. It is the oldest, unless one was refused, so all are linked.
    linking = torch.is_grad_enabled() and len(context.links) > 0
    link = link_to(*context.links) if linking else None
    y, next_layer_id = attention_worker_combine(
        context.name, expert_scales, layer_id, link, hidden_size, token_dtype, need_schedule
    )
    if linking:
        context.links.pop(0)
    return y, next_layer_id
