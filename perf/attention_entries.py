"""Attention's calls through `npu`, given their native operands."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

import triton_ascend_port as tap
from triton_ascend_port import npu

from .cases import Entry

_NAME = "npu_fused_infer_attention_score"


def of_paged(
    q: Tensor, k: Any, v: Any, table: Tensor, starts: list[int], kv_lens: Sequence[int], prefix_pages: Tensor
) -> Iterator[Entry]:
    """With lengths on the device, and with lists of them as the interface `npu-lists`."""
    (tokens, heads, dim), ends = q.shape, starts[1:]
    options: dict[str, Any] = {"input_layout": "TND", "block_table": table}
    if tokens > len(kv_lens):
        options |= _causal(q.device)
    plain = not isinstance(k, tap.Quantized) and not len(prefix_pages)
    if isinstance(k, tap.Quantized):
        options |= {"key_antiquant_scale": k.scale.flatten(), "value_antiquant_scale": v.scale.flatten()}
        k, v = k.data, v.data
    if dim == 576:
        (q, options["query_rope"]), k, options["key_rope"] = q.split(512, -1), v, k[..., 512:].flatten(2)
    if len(prefix_pages):
        options["key_shared_prefix"], options["value_shared_prefix"] = (x[prefix_pages].flatten(0, 1) for x in (k, v))
    options |= {"block_size": k.shape[1], "num_key_value_heads": k.shape[2]}
    operands = q, k.flatten(2), v.flatten(2)
    run = partial(npu.npu_fused_infer_attention_score, *operands, num_heads=heads, scale=dim**-0.5, **options)

    queries, keys = (torch.tensor(each, device=q.device) for each in (ends, kv_lens))
    yield Entry("npu", _NAME, partial(run, actual_seq_lengths=queries, actual_seq_lengths_kv=keys), itemgetter(0))
    listed = partial(run, actual_seq_lengths=ends, actual_seq_lengths_kv=list(kv_lens))
    yield Entry("npu-lists", _NAME, listed, itemgetter(0))
    if plain:
        options |= {"num_query_heads": heads, "softmax_scale": dim**-0.5}
        run = partial(npu.npu_fused_infer_attention_score_v2, *operands, **options)
        yield Entry("npu", f"{_NAME}_v2", partial(run, actual_seq_qlen=queries, actual_seq_kvlen=keys), itemgetter(0))


def of_prefill(q: Tensor, k: Tensor, v: Tensor) -> Iterator[Entry]:
    options = {"num_heads": q.shape[2], "num_key_value_heads": k.shape[2], **_causal(q.device)}
    run = partial(
        npu.npu_fused_infer_attention_score, q, k, v, input_layout="BSND", scale=q.shape[3] ** -0.5, **options
    )
    yield Entry("npu", _NAME, run, itemgetter(0))


def _causal(device: torch.device) -> dict[str, Any]:
    return {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)}
