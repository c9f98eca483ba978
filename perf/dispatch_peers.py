"""What a user would otherwise write for the token exchange: a loop on `all_to_all_single`, and each leg in torch."""

import torch
import torch.distributed as dist

from triton_ascend_port import ExpertBatch
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.symmetric import Group, LocalRank

from .cases import Run
from .token_loops import Shape, Tokens, ones_for


def all_to_all_loop(shape: Shape, group: Group, tokens: Tokens) -> Run:
    """Sort by expert, exchange counts, exchange rows, sort by local expert, and all the way back. It reads the counts
    on the host, so it cannot be captured in a graph."""
    if isinstance(group, LocalRank):
        raise RuntimeError("needs a process for each rank")
    world, half, device = group.size(), group.size() // 2, tokens.x.device
    x, ids, weights = (each[: None if group.rank() < half else 0] for each in tokens)
    held = -(-shape.experts // (world - half))
    ones = ones_for(shape, group, device)
    locals_by_rank = torch.arange(held, device=device).repeat(world)

    def swap(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent, group)
        return out

    def run() -> torch.Tensor:
        experts, order = (ids.flatten() + half * held).sort(stable=True)
        counts = torch.searchsorted(experts, torch.arange(world * held + 1, device=device)).diff()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = torch.stack([counts, arriving]).view(2, world, held).sum(2).tolist()
        payload = x
        if shape.int8:
            quantized, scales = reference.quantize_rows(x)
            payload = torch.cat([quantized, scales[:, None].view(torch.int8)], 1)
        rows = swap(payload[order // shape.top_k], sent, received)
        by_expert = locals_by_rank.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows = rows[by_expert]
        results = ones[: len(rows)] if shape.int8 else rows
        back = swap(torch.empty_like(results).index_copy_(0, by_expert, results), received, sent)
        slots = torch.empty_like(back).index_copy_(0, order, back).view(len(x), shape.top_k, shape.hidden)
        return weights[:, None].bfloat16() @ slots

    return run


def torch_leg(name: str, shape: Shape, inputs: list[Tokens], batch: ExpertBatch, count: int, held: int) -> dict:
    """The leg in plain torch, over tensors that stand for the windows. It knows the row count beforehand."""
    (x, ids, weights), half, device = inputs[0], len(inputs), batch.rows.device
    slots = half, shape.tokens, shape.top_k
    token, slot = torch.arange(shape.tokens, device=device)[:, None], torch.arange(shape.top_k, device=device)
    dtype = batch.rows.dtype if name in ("dispatch", "receive") else x.dtype
    window = torch.zeros(*slots, shape.hidden, device=device, dtype=dtype)
    scales, table = torch.zeros(slots, device=device), torch.stack([tokens.ids for tokens in inputs])
    bounds, origins = torch.arange(held + 1, device=device), batch.origins[[0, 2, 3], :count].long().unbind()
    y, one = x.new_ones(count, shape.hidden), table.new_ones(())

    def dispatch() -> None:
        where, rows = (ids // held, token, slot), x[:, None]
        if shape.int8:
            rows, scales[where] = reference.quantize_rows(rows)
        window[where], table[where] = rows, ids % held

    def receive() -> tuple:
        keys, order = table.flatten().sort(stable=True)
        order = order[:count]
        row_scales = scales.flatten()[order] if shape.int8 else None
        return window.flatten(0, 2).index_select(0, order), row_scales, torch.searchsorted(keys, bounds)

    def reply() -> None:
        window[origins], table[origins] = y, one

    if name == "combine":
        return {
            "torch, in fp32": lambda: lambda: (window[0] * weights[..., None]).sum(1).bfloat16(),
            "torch.bmm": lambda: lambda: weights[:, None].bfloat16() @ window[0],
        }
    return {"torch": lambda: {"dispatch": dispatch, "receive": receive, "reply": reply}[name]}
