"""What a user would otherwise call for attention. Each function prepares a peer and returns the call to time.

Planning, masks and index tensors are made beforehand. Gathering pages is timed, since it has to happen on every step.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_ascend_port as tap
from triton_ascend_port.runtime import cdiv

from .cases import Run


class Paged(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    starts: list[int]
    kv_lens: list[int]

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.q.device)

    def query_lens(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self.starts)]

    def pages(self) -> list[Tensor]:
        return [row[: cdiv(length, self.k.shape[1])] for row, length in zip(self.table, self.kv_lens, strict=True)]

    def slots(self) -> list[Tensor]:
        size = self.k.shape[1]
        places = torch.arange(size, device=self.q.device)
        return [(row[:, None] * size + places).flatten()[:n] for row, n in zip(self.pages(), self.kv_lens, strict=True)]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def _flex(q: Tensor, k: Tensor, v: Tensor, visible: Any) -> Run:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not q.is_cuda:
        raise RuntimeError("compiled only for a GPU")
    torch.compiler.reset()  # a sweep has more shapes than one function may be compiled for
    blocks = torch.compile(create_block_mask)(visible, q.shape[0], None, q.shape[1], k.shape[1], device=q.device)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functools.partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=blocks, enable_gqa=True)


def cudnn_causal(q: Tensor, k: Tensor, v: Tensor) -> Run:
    return lambda: _cudnn(q, k, v, is_causal=True)


def flex_causal(q: Tensor, k: Tensor, v: Tensor) -> Run:
    return _flex(q, k, v, lambda batch, head, query, key: key <= query)


def flashinfer_causal(q: Tensor, k: Tensor, v: Tensor) -> Run:
    import flashinfer

    return lambda: flashinfer.single_prefill_with_kv_cache(q[0], k[0], v[0], causal=True)


def cudnn_padded(x: Paged) -> Run:
    """Every sequence padded to the longest."""
    q = torch.nn.utils.rnn.pad_sequence(list(x.q.split(x.query_lens())), batch_first=True)
    keys, mask = x.table.shape[1] * x.k.shape[1], None
    if q.shape[1] > 1 or min(x.kv_lens) < keys:
        last = (x.integers(x.kv_lens) - x.integers(x.query_lens()))[:, None] + x.integers(range(q.shape[1]))
        mask = x.integers(range(keys)) <= last[:, None, :, None]
    return lambda: _cudnn(q, x.k[x.table].flatten(1, 2), x.v[x.table].flatten(1, 2), attn_mask=mask)


def varlen(x: Paged) -> Run:
    """The used slots gathered into one packed tensor."""
    slots, k, v = torch.cat(x.slots()), x.k.flatten(0, 1), x.v.flatten(0, 1)
    starts = x.integers(x.starts), x.integers([0, *itertools.accumulate(x.kv_lens)])
    longest = max(x.query_lens()), max(x.kv_lens)
    return lambda: torch.ops.aten._flash_attention_forward(x.q, k[slots], v[slots], *starts, *longest, 0.0, True, False)


def flex_paged(x: Paged) -> Run:
    """Given its best case: the keys are already in order, in one tensor, and its block mask skips the others'."""
    slots = torch.cat(x.slots())
    k, v = (cache.flatten(0, 1)[slots][None] for cache in (x.k, x.v))
    ends = list(itertools.accumulate(x.kv_lens))
    spans = list(zip(ends, x.kv_lens, x.query_lens(), strict=True))
    first = x.integers(end - keys for end, keys, queries in spans for _ in range(queries))
    last = x.integers(end - queries + query for end, _, queries in spans for query in range(queries))
    if max(x.query_lens()) == 1:
        return _flex(x.q[:, None], k, v, lambda batch, head, query, key: (first[batch] <= key) & (key <= last[batch]))
    return _flex(x.q[None], k, v, lambda batch, head, query, key: (first[query] <= key) & (key <= last[query]))


def flashinfer_paged(x: Paged) -> Run:
    import flashinfer

    (_, heads, dim), (_, size, kv_heads, _) = x.q.shape, x.k.shape
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=x.q.device)
    pages = x.integers([0, *itertools.accumulate(map(len, x.pages()))]), torch.cat(x.pages())
    if dim == 576:
        mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        shape = (heads, 512, 64, size, False, dim**-0.5, x.q.dtype, x.k.dtype)
        mla.plan(x.integers(x.starts), *pages, x.integers(x.kv_lens), *shape)
        return functools.partial(mla.run, *x.q.split(512, -1), *x.k[:, :, 0].split(512, -1))
    layout = (*pages, x.integers((length - 1) % size + 1 for length in x.kv_lens), heads, kv_heads, dim, size)
    if max(x.query_lens()) == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*layout, q_data_type=x.q.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(x.integers(x.starts), *layout, causal=True, q_data_type=x.q.dtype)
    return lambda: wrapper.run(x.q, (x.k, x.v))


def ours_plain(x: Paged) -> Run:
    """The baseline that a quantised cache or a shared prefix has to beat."""
    schedule = tap.AttentionSchedule(tap.Lengths(x.integers(x.starts), x.integers(x.kv_lens)))
    return lambda: tap.fused_attention(x.q, x.k, x.v, causal=True, lengths=schedule, page_table=x.table)
