"""torch_npu's attention operators. `attention_call.py` translates the arguments; `docs/attention_npu.md` lists them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import merge_attention
from ..runtime.checks import check_int, check_tensor
from .attention_names import V2_NAMES, in_ascend_terms
from .attention_registered import attention_operator, workspace_query

__all__ = [
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "npu_attention_update",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
]

Integers = Any  # a list, a NumPy array or a tensor; only a tensor on the device can be captured in a graph


@attention_operator({})
def npu_fused_infer_attention_score(  # type: ignore[empty-body]
    query: Tensor,
    key: Tensor | Sequence[Tensor],
    value: Tensor | Sequence[Tensor],
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Integers = None,
    actual_seq_lengths_kv: Integers = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Integers = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention with Ascend's conventions: `scale` is 1 by default, a set mask hides, an empty row's lse is +inf.

    `query` is fp16, bf16 or int8, shaped as `input_layout` spells it: BSH is `[B, S, N * D]`. Returns the output in the
    layout after any underscore, and the fp32 lse: `[B, N, S, 1]`, `[T, N, 1]` when packed, or `[0]` without the flag.
    `.out(..., out=[attention_out, softmax_lse])` writes to the caller's tensors.
    """


@attention_operator(V2_NAMES)
def npu_fused_infer_attention_score_v2(  # type: ignore[empty-body]
    query: Tensor,
    key: Tensor | Sequence[Tensor],
    value: Tensor | Sequence[Tensor],
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Integers = None,
    actual_seq_kvlen: Integers = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Any = None,
    key_dtype: Any = None,
    value_dtype: Any = None,
    query_rope_dtype: Any = None,
    key_rope_dtype: Any = None,
    key_shared_prefix_dtype: Any = None,
    value_shared_prefix_dtype: Any = None,
    dequant_scale_query_dtype: Any = None,
    dequant_scale_key_dtype: Any = None,
    dequant_scale_value_dtype: Any = None,
    dequant_scale_key_rope_dtype: Any = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`npu_fused_infer_attention_score` under other names, with `learnable_sink` `[N]` and int8 or fp8 queries."""


_npu_fused_infer_attention_score_get_max_workspace = workspace_query(npu_fused_infer_attention_score, {})
_npu_fused_infer_attention_score_v2_get_max_workspace = workspace_query(npu_fused_infer_attention_score_v2, V2_NAMES)


def npu_attention_update(lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int) -> tuple[Tensor, Tensor]:
    """Merge partial results: fp32 `lse[i]` `[rows]` and float `local_out[i]` `[rows, D]`. Returns `(out, lse_out)`.

    An infinite lse marks an empty part, and a row that is empty in all gets 0 and +inf.
    """
    check_int("update_type", update_type, 0, 1)
    if len(local_out):
        check_tensor("local_out[0]", local_out[0], shape=("rows", "D"))
    try:
        return merge_attention(local_out, lse, empty_lse=math.inf)
    except (TypeError, ValueError) as error:
        raise in_ascend_terms(error, {"outs": "local_out", "lses": "lse"}) from None
