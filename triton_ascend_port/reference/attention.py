"""Attention in plain torch, one sequence at a time, with nothing paged, packed or quantised."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of `q` `[..., seq, heads, dim]` over `k` and `v` `[..., keys, kv_heads, dim]`, computed in `dtype`.

    `out` is `[..., seq, heads, v's dim]` and `lse` is `[..., heads, seq]`. `mask` (True to attend) and `bias` broadcast
    to `[..., heads, seq, keys]`. The last query lines up with the last key. A row that sees no key gives 0 and -inf.
    """
    queries, keys, group = q.shape[-3], k.shape[-3], q.shape[-2] // k.shape[-2]
    q, k, v = q.to(dtype).unflatten(-2, (-1, group)), k.to(dtype), v.to(dtype)
    scores = torch.einsum("...ingd,...jnd->...ngij", q, k).flatten(-4, -3)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(dtype)

    after_diagonal = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    left, right = (math.inf if side is None else side for side in window)
    visible = (after_diagonal >= -left) & (after_diagonal <= (min(right, 0) if causal else right))
    scores = scores.masked_fill(~(visible if mask is None else visible & mask), -math.inf)

    lse = scores.logsumexp(-1)
    empty = lse == -math.inf
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(dtype)[:, None])
    weights = (scores - lse[..., None]).exp().masked_fill(empty[..., None], 0).unflatten(-3, (-1, group))
    return torch.einsum("...ngij,...jnd->...ingd", weights, v).flatten(-3, -2), lse.masked_fill(empty, -math.inf)


def gather_pages(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """A sequence's first `length` tokens from a cache `[pages, page_size, ...]` and its row of the page table."""
    return cache[pages[: math.ceil(length / cache.shape[1])].long()].flatten(0, 1)[:length]


def dequantize(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """`(data + offset) * scale` in fp32. An int32 holds eight signed int4 values, the lowest nibble first."""
    if data.dtype == torch.int32:
        nibbles = data[..., None] >> torch.arange(0, 32, 4, device=data.device)
        data = (((nibbles & 15) ^ 8) - 8).flatten(-2)
    return (data.float() + (0 if offset is None else offset.float())) * scale.float()


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over the union of disjoint key sets, in fp32. A part whose `lse` is infinite is empty."""
    parts = torch.stack([lse.masked_fill(lse.isinf(), -math.inf) for lse in lses])
    lse = parts.logsumexp(0)
    weighted = (parts - lse).exp().transpose(-1, -2)[..., None] * torch.stack(list(outs)).float()
    return weighted.masked_fill(parts.isinf().transpose(-1, -2)[..., None], 0).sum(0), lse
