"""Each rank takes some of every layer's heads and of its MLP's width. The shares need not be equal."""

import math

import torch.distributed as dist

from triton_ascend_port.nn import ColumnParallelLinear, RowParallelLinear

from .llama import Llama


def share(total: int, parts: int, nth: int, unit: int = 1) -> range:
    """The `nth` of `parts` nearly equal runs of `total` items, cut at multiples of `unit`."""
    units = math.ceil(total / unit)
    return range(*(min(units * edge // parts * unit, total) for edge in (nth, nth + 1)))


def share_heads(heads: int, kv_heads: int, world: int, rank: int) -> tuple[range, range]:
    """A rank's query heads, and the KV heads that they read. Ranks that outnumber the KV heads hold copies of them."""
    group = heads // kv_heads
    if world <= kv_heads:
        kv = share(kv_heads, world, rank)
        return range(kv.start * group, kv.stop * group), kv
    head = next(head for head in range(kv_heads) if rank in share(world, kv_heads, head))
    holders = share(world, kv_heads, head)
    mine = share(group, len(holders), holders.index(rank))
    return range(head * group + mine.start, head * group + mine.stop), range(head, head + 1)


def split_attention(model: Llama, group: dist.ProcessGroup) -> None:
    heads = share_heads(model.config.num_attention_heads, model.kv_heads, group.size(), group.rank())
    for attention in model.attentions:
        q, kv = (range(each.start * attention.head_dim, each.stop * attention.head_dim) for each in heads)
        attention.q = ColumnParallelLinear.from_linear(attention.q, group, part=q)
        attention.k = ColumnParallelLinear.from_linear(attention.k, group, part=kv)
        attention.v = ColumnParallelLinear.from_linear(attention.v, group, part=kv)
        attention.out = RowParallelLinear.from_linear(attention.out, group, part=q)
    model.kv_heads = len(heads[1])


def split_mlps(model: Llama, group: dist.ProcessGroup) -> None:
    part = share(model.config.intermediate_size, group.size(), group.rank(), unit=16)  # keeps rows aligned
    for mlp in model.mlps:
        mlp.gate = ColumnParallelLinear.from_linear(mlp.gate, group, part=part)
        mlp.up = ColumnParallelLinear.from_linear(mlp.up, group, part=part)
        mlp.down = RowParallelLinear.from_linear(mlp.down, group, part=part)
