"""The four token operators, with upstream's signatures and window layout."""

from collections.abc import Sequence

import torch

from ..dispatch.batch import Keys, batch_rows
from ..dispatch.combine import Rota, combine_rows
from ..dispatch.layout import MAX_LOCAL_EXPERTS, MAX_SLOTS, MAX_WORKERS, inbox_layout, least_pitch, return_layout
from ..dispatch.reply import Origins, return_rows
from ..dispatch.send import SendOptions, send_tokens
from ..runtime import raise_reported
from ..runtime.checks import HALF_FLOATS, check_int
from ..symmetric import Group
from . import _afd
from ._afd import AttentionContext, FfnContext, attention_worker_scheduler_, ffn_worker_scheduler_
from .windows import close_window, open_window, window_of_group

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

_TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)
_INT32 = (torch.int32,)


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
    opened = window_of_group(group, world_size)
    window, rank = opened.window, opened.window.buffer.rank
    workers, micro_batches, capacity, slots, pitch = _sizes("ffn_token_data_shape", ffn_token_data_shape, 5)
    check_int("ffn_token_data_shape[0], the attention workers,", workers, 1, min(world_size - 1, MAX_WORKERS))
    check_int("ffn_token_data_shape[3], the slots,", slots, 1, MAX_SLOTS)
    _agree("ffn_token_info_table_shape", ffn_token_info_table_shape, [workers, micro_batches, 2 + capacity * slots])
    _agree("attn_token_info_table_shape", attn_token_info_table_shape, [micro_batches, capacity, slots])
    if quant_mode not in (0, 2):
        raise ValueError(f"quant_mode must be 0 (plain) or 2 (int8), got {quant_mode!r}")
    int8, synchronous = quant_mode == 2, check_int("sync_flag", sync_flag, 0, 1) == 0

    window.check_tensor("x", x, HALF_FLOATS, (1, "BS", "H"))
    _, tokens, hidden = x.shape
    if tokens > capacity:
        raise ValueError(f"x has {tokens} tokens, but ffn_token_data_shape has a capacity of {capacity}")
    check_int(f"ffn_token_data_shape[4], the pitch for rows of {hidden},", pitch, least_pitch(hidden, int8))
    for name, tensor in ("session_id", session_id), ("micro_batch_id", micro_batch_id), ("layer_id", layer_id):
        window.check_tensor(name, tensor, _INT32, (1,))
    window.check_tensor("expert_ids", expert_ids, _INT32, (1, tokens, "K"))
    shared = slots - check_int("expert_ids.shape[2]", expert_ids.shape[2], 1, slots)
    experts = check_int("moe_expert_num", moe_expert_num, 1)
    window.check_tensor("expert_rank_table", expert_rank_table, _INT32, ("L", experts + shared, "T"))
    check_int("expert_rank_table.shape[2]", expert_rank_table.shape[2], 3)
    if scales is not None:
        if not int8:
            raise ValueError("scales smooth int8 rows, so they need quant_mode=2, got 0")
        window.check_tensor("scales", scales, (torch.float32,), (len(expert_rank_table), experts + shared, hidden))
    if active_mask is not None:
        window.check_tensor("active_mask", active_mask, (torch.bool,), (1, tokens))

    first = check_int("ffn_start_rank_id", ffn_start_rank_id, 0, workers)
    end = first + world_size - workers
    if first <= rank < end:
        raise ValueError(
            f"ffn_start_rank_id={first} makes this rank, {rank}, an FFN rank; if attention ranks lead, pass {workers}"
        )
    layout = inbox_layout(workers, micro_batches, capacity, slots, pitch, 1 if int8 else 2)
    for peer in range(first, end):
        window.require(peer, layout.nbytes, "FFN")
    window.require(rank, return_layout(micro_batches, capacity, slots, 0).nbytes, "attention")

    sender, options = opened.sender(micro_batches, capacity, slots), SendOptions(experts, int8, synchronous, True)
    send_tokens(
        window, layout, sender, options, opened.ranks[first:end], expert_rank_table, x[0], expert_ids[0],
        None if active_mask is None else active_mask[0], scales, session_id, micro_batch_id, layer_id,
    )  # fmt: skip
    window.buffer.check()
    raise_reported(window.device)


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
    window, (workers, micro_batches, capacity, slots, pitch, *_) = context.window, context.layout
    *outer, hidden = _sizes("max_out_shape", max_out_shape, 4)
    if outer != [workers, capacity, slots]:
        raise ValueError(f"max_out_shape must start with the context's {[workers, capacity, slots]}, got {outer}")
    dtype = _TOKEN_DTYPES[check_int("token_dtype", token_dtype, 0, 2)]
    least = dtype.itemsize * least_pitch(hidden, dtype == torch.int8)
    if pitch < least or pitch % dtype.itemsize:
        raise ValueError(
            f"rows of {hidden} {dtype} need an attn_to_ffn_token_size of whole elements, and at least {least}, "
            f"but the context has {pitch}"
        )
    keys = Keys(check_int("expert_num", expert_num, 1, MAX_LOCAL_EXPERTS), check_int("layer_num", layer_num), True)
    if keys.experts % max(keys.layers, 1):
        raise ValueError(f"layer_num must divide expert_num, {expert_num}, got {layer_num}")
    layout = inbox_layout(workers, micro_batches, capacity, slots, pitch // dtype.itemsize, dtype.itemsize)
    rule = context.rule(workers) if check_int("need_schedule", need_schedule, 0, 1) else None

    rows = workers * capacity * slots
    with context.turn:
        if rule is not None:
            context.require_no_claim()
        elif not context.claimed:
            window.buffer.check()
            raise RuntimeError("nothing is claimed: call ffn_worker_scheduler_ first, or pass need_schedule=1")
        out = batch_rows(window, layout, context.round_robin, rule, keys, -1, rows, hidden, dtype)
        context.claimed = False
    window.buffer.check()
    assert out.group_list is not None
    assert out.total is not None
    scales = out.rows.new_empty(0, dtype=torch.float32) if out.scales is None else out.scales
    return out.rows, out.group_list, *out.origins[:4, :rows].unbind(), scales, out.total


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
    window = window_of_group(group, world_size).window
    *outer, pitch = _sizes("token_data_shape", token_data_shape, 4)
    _agree("token_info_table_shape", token_info_table_shape, outer)
    window.check_tensor("x", x, HALF_FLOATS, ("Y", "H"))
    check_int(f"token_data_shape[3], the pitch for rows of {x.shape[1]},", pitch, x.shape[1])
    ids = {
        "session_ids": session_ids,
        "micro_batch_ids": micro_batch_ids,
        "token_ids": token_ids,
        "expert_offsets": expert_offsets,
    }
    for name, tensor in ids.items():
        window.check_tensor(name, tensor, _INT32, (len(x),))
    window.check_tensor("actual_token_num", actual_token_num, (torch.int64,), (1,))
    if attn_rank_table is not None:
        window.check_tensor("attn_rank_table", attn_rank_table, _INT32, ("A",))
        check_int("the length of attn_rank_table", len(attn_rank_table), 1, world_size - 1)

    # Only the kernel learns which ranks the rows go to, and it checks each. Here at least one must have room.
    layout, buffer = return_layout(*outer, pitch), window.buffer
    check_int("world_size", world_size, 2)
    others = (rank for rank in range(world_size) if rank != buffer.rank)
    window.require(max(others, key=buffer.sizes.__getitem__), layout.nbytes, "attention")

    strides = tuple(tensor.stride(0) for tensor in ids.values())
    origins = Origins(session_ids, micro_batch_ids, token_ids, expert_offsets, strides)
    return_rows(window, layout, x, origins, actual_token_num, attn_rank_table)
    buffer.check()
    raise_reported(window.device, deferred=True)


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
    window, layout = context.window, context.layout
    window.check_tensor("expert_scales", expert_scales, (torch.float32,), ("BS", "K"))
    check_int("expert_scales.shape[0]", expert_scales.shape[0], 0, layout.capacity)
    check_int("expert_scales.shape[1]", expert_scales.shape[1], 1, layout.slots)
    window.check_tensor("layer_id", layer_id, _INT32, (1,))
    hidden = check_int("hidden_size", hidden_size, 1, layout.pitch)
    dtype = _TOKEN_DTYPES[check_int("token_dtype", token_dtype, 0, 1)]
    step = check_int("need_schedule", need_schedule, 0, 1)

    rota = Rota(context.cursor, context.tickets, layer_id, layer_id.new_empty(1))
    with context.turn:
        y = combine_rows(window, layout, context.sender, expert_scales, hidden, dtype, step, rota)
    window.buffer.check()
    return y, rota.next_layer


def _sizes(name: str, shape: Sequence[int], count: int) -> list[int]:
    if not isinstance(shape, Sequence) or len(shape) != count:
        raise ValueError(f"{name} must be a list of {count} sizes, got {shape!r}")
    return [size if type(size) is int and size > 0 else check_int(f"each of {name}", size, 1) for size in shape]


def _agree(name: str, shape: Sequence[int], wanted: list[int]) -> None:
    if _sizes(name, shape, len(wanted)) != wanted:
        raise ValueError(f"{name} must be {wanted} to agree with the data's shape, got {list(shape)}")
