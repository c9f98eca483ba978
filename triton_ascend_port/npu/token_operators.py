"""The flat operators under `tokens.py`. Each checks its arguments and plans its launches once for each layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.batch import batch_rows
from ..dispatch.combine import Rota, combine_rows
from ..dispatch.layout import MAX_LOCAL_EXPERTS, MAX_SLOTS, MAX_WORKERS, inbox_layout, least_pitch, return_layout
from ..dispatch.names import named
from ..dispatch.reply import return_rows
from ..dispatch.send import SendOptions, send_tokens
from ..dispatch.sorting import Keys
from ..runtime import raise_reported
from ..runtime.checks import HALF_FLOATS, check_int, check_tensor
from ..runtime.operators import register
from ..runtime.script import Script
from ._afd import AttentionContext, FfnContext
from .windows import window_of_group

_TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)
_INT32 = (torch.int32,)

_SENT = "x", "session_id", "micro_batch_id", "layer_id", "expert_ids", "expert_rank_table", "scales", "active_mask"
_RETURNED = "x", "session_ids", "micro_batch_ids", "token_ids", "expert_offsets", "actual_token_num", "attn_rank_table"


@register("npu_attention_to_ffn", fake=lambda *_: None, ordered=True, capturable=False)
def attention_to_ffn(
    x: Tensor,
    session_id: Tensor,
    micro_batch_id: Tensor,
    layer_id: Tensor,
    expert_ids: Tensor,
    expert_rank_table: Tensor,
    scales: Tensor | None,
    active_mask: Tensor | None,
    group: str,
    world_size: int,
    ffn_token_info_table_shape: Sequence[int],
    ffn_token_data_shape: Sequence[int],
    attn_token_info_table_shape: Sequence[int],
    moe_expert_num: int,
    quant_mode: int,
    sync_flag: int,
    ffn_start_rank_id: int,
) -> None:
    window = window_of_group(group).window
    tensors = x, session_id, micro_batch_id, layer_id, expert_ids, expert_rank_table, scales, active_mask
    shapes = _frozen(ffn_token_info_table_shape), _frozen(ffn_token_data_shape), _frozen(attn_token_info_table_shape)
    options = group, world_size, shapes, moe_expert_num, quant_mode, sync_flag, ffn_start_rank_id
    window.script(_write_send, _SENT, tensors, *options).run(tensors, window.device)
    window.buffer.check()
    raise_reported(window.device)


def _write_send(
    script: Script,
    x: Tensor,
    session_id: Tensor,
    micro_batch_id: Tensor,
    layer_id: Tensor,
    expert_ids: Tensor,
    table: Tensor,
    scales: Tensor | None,
    active_mask: Tensor | None,
    group: str,
    world_size: int,
    shapes: tuple,
    moe_expert_num: int,
    quant_mode: int,
    sync_flag: int,
    ffn_start_rank_id: int,
) -> None:
    opened = window_of_group(group)
    window, rank, world = opened.window, opened.window.buffer.rank, opened.check_world_size(world_size)
    workers, micro_batches, capacity, slots, pitch = _sizes("ffn_token_data_shape", shapes[1], 5)
    check_int("ffn_token_data_shape[0], the attention workers,", workers, 1, min(world - 1, MAX_WORKERS))
    check_int("ffn_token_data_shape[3], the slots,", slots, 1, MAX_SLOTS)
    _agree("ffn_token_info_table_shape", shapes[0], [workers, micro_batches, 2 + capacity * slots])
    _agree("attn_token_info_table_shape", shapes[2], [micro_batches, capacity, slots])
    if quant_mode not in (0, 2):
        raise ValueError(f"quant_mode must be 0 (plain) or 2 (int8), got {quant_mode!r}")
    int8, synchronous = quant_mode == 2, check_int("sync_flag", sync_flag, 0, 1) == 0

    check_tensor("x", x, HALF_FLOATS, (1, "BS", "H"))
    _, tokens, hidden = x.shape
    if tokens > capacity:
        raise ValueError(f"x has {tokens} tokens, but ffn_token_data_shape has a capacity of {capacity}")
    check_int(f"ffn_token_data_shape[4], the pitch for rows of {hidden},", pitch, least_pitch(hidden, int8))
    for name, tensor in ("session_id", session_id), ("micro_batch_id", micro_batch_id), ("layer_id", layer_id):
        check_tensor(name, tensor, _INT32, (1,))
    check_tensor("expert_ids", expert_ids, _INT32, (1, tokens, "K"))
    shared = slots - check_int("expert_ids.shape[2]", expert_ids.shape[2], 1, slots)
    experts = check_int("moe_expert_num", moe_expert_num, 1)
    check_tensor("expert_rank_table", table, _INT32, ("L", experts + shared, "T"))
    check_int("expert_rank_table.shape[2]", table.shape[2], 3)
    if scales is not None:
        if not int8:
            raise ValueError("scales smooth int8 rows, so they need quant_mode=2, got 0")
        check_tensor("scales", scales, (torch.float32,), (len(table), experts + shared, hidden))
    if active_mask is not None:
        check_tensor("active_mask", active_mask, (torch.bool,), (1, tokens))

    first = check_int("ffn_start_rank_id", ffn_start_rank_id, 0, workers)
    end = first + world - workers
    if first <= rank < end:
        raise ValueError(
            f"ffn_start_rank_id={first} makes this rank, {rank}, an FFN rank; if attention ranks lead, pass {workers}"
        )
    layout = inbox_layout(workers, micro_batches, capacity, slots, pitch, 1 if int8 else 2)
    for peer in range(first, end):
        window.require(peer, layout.nbytes, "FFN")
    window.require(rank, return_layout(micro_batches, capacity, slots, 0).nbytes, "attention")

    opened.agreement.state("the tokens", shape=list(layout[:5]), hidden=hidden, dtype=torch.int8 if int8 else x.dtype)
    sender, options = opened.sender(micro_batches, capacity, slots), SendOptions(experts, int8, synchronous, True)
    send_tokens(
        script, window, layout, sender, options, opened.ranks[first:end], table, x[0], expert_ids[0],
        None if active_mask is None else active_mask[0], scales, session_id, micro_batch_id, layer_id,
    )  # fmt: skip


def _fake_batching(
    context: str, expert_num: int, shape: Sequence[int], token_dtype: int, need: int, layers: int, device: torch.device
) -> list[Tensor]:
    dtype, rows = _TOKEN_DTYPES[check_int("token_dtype", int(token_dtype), 0, 2)], shape[0] * shape[1] * shape[2]
    y = torch.empty(rows, shape[3], dtype=dtype, device=device)
    narrow = [y.new_empty(size, dtype=torch.int32) for size in (expert_num + 1, (4, rows))]
    wide = [y.new_empty(size, dtype=torch.int64) for size in ((expert_num, 2), 1)]
    return [y, *narrow, *wide, y.new_empty(rows if dtype == torch.int8 else 0, dtype=torch.float32)]


@register("npu_ffn_worker_batching", fake=_fake_batching, ordered=True, capturable=False)
def ffn_worker_batching(
    schedule_context: str,
    expert_num: int,
    max_out_shape: Sequence[int],
    token_dtype: int,
    need_schedule: int,
    layer_num: int,
    device: torch.device,
) -> list[Tensor]:
    """The rows, their offsets, the four ids as one tensor, the group list, the count and the scales."""
    context: FfnContext = named(schedule_context)
    window = context.window
    options = schedule_context, expert_num, _frozen(max_out_shape), token_dtype, need_schedule, layer_num
    script = window.script(_write_batching, (), (), *options)
    with context.turn:
        if need_schedule:
            context.require_no_claim()
        elif not context.claimed:
            raise RuntimeError("nothing is claimed: call ffn_worker_scheduler_ first, or pass need_schedule=1")
        results = script.run((), window.device)
        context.claimed = False
    window.buffer.check()
    return results


def _write_batching(
    script: Script, name: str, expert_num: int, shape: tuple, token_dtype: int, need_schedule: int, layer_num: int
) -> None:
    context: FfnContext = named(name)
    workers, micro_batches, capacity, slots, pitch, *_ = context.layout
    *outer, hidden = _sizes("max_out_shape", shape, 4)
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
    context.agreement.state("the tokens", shape=list(layout[:5]), hidden=hidden, dtype=dtype)
    rows = workers * capacity * slots
    batch_rows(script, context.window, layout, context.round_robin, rule, keys, -1, rows, hidden, dtype)
    if dtype != torch.int8:
        script.scratch(0)


@register("npu_ffn_to_attention", fake=lambda *_: None, ordered=True, capturable=False)
def ffn_to_attention(
    x: Tensor,
    session_ids: Tensor,
    micro_batch_ids: Tensor,
    token_ids: Tensor,
    expert_offsets: Tensor,
    actual_token_num: Tensor,
    attn_rank_table: Tensor | None,
    group: str,
    world_size: int,
    token_info_table_shape: Sequence[int],
    token_data_shape: Sequence[int],
) -> None:
    window = window_of_group(group).window
    tensors = x, session_ids, micro_batch_ids, token_ids, expert_offsets, actual_token_num, attn_rank_table
    options = group, world_size, _frozen(token_info_table_shape), _frozen(token_data_shape)
    window.script(_write_return, _RETURNED, tensors, *options).run(tensors, window.device)
    window.buffer.check()
    raise_reported(window.device, deferred=True)


def _write_return(script: Script, x: Tensor, *others: Any) -> None:
    *origins, count, table, group, world_size, info_shape, data_shape = others
    opened = window_of_group(group)
    window, world = opened.window, check_int("world_size", opened.check_world_size(world_size), 2)
    *outer, pitch = _sizes("token_data_shape", data_shape, 4)
    _agree("token_info_table_shape", info_shape, outer)
    check_tensor("x", x, HALF_FLOATS, ("Y", "H"))
    check_int(f"token_data_shape[3], the pitch for rows of {x.shape[1]},", pitch, x.shape[1])
    for name, ids in zip(_RETURNED[1:5], origins, strict=True):
        check_tensor(name, ids, _INT32, (len(x),))
    check_tensor("actual_token_num", count, (torch.int64,), (1,))
    if table is not None:
        check_tensor("attn_rank_table", table, _INT32, ("A",))
        check_int("the length of attn_rank_table", len(table), 1, world - 1)

    # Only the kernel learns which ranks the rows go to, and it checks each. Here at least one must have room.
    layout, buffer = return_layout(*outer, pitch), window.buffer
    peers = (rank for rank in range(world) if rank != buffer.rank)
    window.require(max(peers, key=buffer.sizes.__getitem__), layout.nbytes, "attention")
    opened.agreement.state("the results", shape=list(layout[:4]), hidden=x.shape[1], dtype=x.dtype)
    return_rows(script, window, layout, x, origins, count, table)


def _fake_combine(
    context: str, scales: Tensor, layer_id: Tensor, link: Tensor | None, hidden: int, token_dtype: int, need: int
) -> list[Tensor]:
    dtype = _TOKEN_DTYPES[check_int("token_dtype", int(token_dtype), 0, 1)]
    return [scales.new_empty((*scales.shape[:1], hidden), dtype=dtype), scales.new_empty(1, dtype=torch.int32)]


@register("npu_attention_worker_combine", fake=_fake_combine, ordered=True, capturable=False)
def attention_worker_combine(
    schedule_context: str,
    expert_scales: Tensor,
    layer_id: Tensor,
    link: Tensor | None,
    hidden_size: int,
    token_dtype: int,
    need_schedule: int,
) -> list[Tensor]:
    """`link` is for autograd alone (`dispatch/gradients.py`)."""
    context: AttentionContext = named(schedule_context)
    window, tensors = context.window, (expert_scales, layer_id)
    options = schedule_context, hidden_size, token_dtype, need_schedule
    script = window.script(_write_combine, ("expert_scales", "layer_id"), tensors, *options)
    with context.turn:
        results = script.run(tensors, window.device)
    window.buffer.check()
    return results


def _write_combine(
    script: Script, scales: Tensor, layer_id: Tensor, name: str, hidden_size: int, token_dtype: int, need_schedule: int
) -> None:
    context: AttentionContext = named(name)
    layout = context.layout
    check_tensor("expert_scales", scales, (torch.float32,), ("BS", "K"))
    tokens = check_int("expert_scales.shape[0]", scales.shape[0], 0, layout.capacity)
    check_int("expert_scales.shape[1]", scales.shape[1], 1, layout.slots)
    check_tensor("layer_id", layer_id, _INT32, (1,))
    hidden = check_int("hidden_size", hidden_size, 1, layout.pitch)
    y = script.scratch(tokens, hidden, dtype=_TOKEN_DTYPES[check_int("token_dtype", token_dtype, 0, 1)])
    step, next_layer = check_int("need_schedule", need_schedule, 0, 1), script.scratch(1, dtype=torch.int32)
    context.agreement.state("the results", shape=list(layout[:4]), hidden=hidden, dtype=y.dtype)
    rota = Rota(script.keep(context.cursor), script.keep(context.tickets), layer_id, next_layer)
    combine_rows(script, context.window, layout, context.sender, scales, y, step, rota)


def _frozen(shape: Sequence[int]) -> Sequence[int]:
    return tuple(shape) if isinstance(shape, list) else shape


def _sizes(name: str, shape: Sequence[int], count: int) -> list[int]:
    if not isinstance(shape, Sequence) or len(shape) != count:
        raise ValueError(f"{name} must be a list of {count} sizes, got {shape!r}")
    return [check_int(f"each of {name}", size, 1) for size in shape]


def _agree(name: str, shape: Sequence[int], wanted: list[int]) -> None:
    if _sizes(name, shape, len(wanted)) != wanted:
        raise ValueError(f"{name} must be {wanted} to agree with the data's shape, got {list(shape)}")
