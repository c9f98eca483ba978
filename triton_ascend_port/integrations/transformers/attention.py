"""`fused_attention` as an attention implementation of transformers."""

from typing import Any

import torch
from torch import Tensor

from ...attention import Mask, fused_attention
from ...runtime.operators import autocast_dtype
from .extra import require_extra

__all__ = ["register"]

NAME = "triton_ascend_port"

# Arguments that change the result, and that a model does not also put in the mask.
_REFUSED = {"sinks": "a sink for each query", "block_indices": "a choice of key blocks"}


def register() -> None:
    """Make `attn_implementation="triton_ascend_port"` available to `from_pretrained` and `set_attn_implementation`."""
    require_extra("register")
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)  # without it the mask is always None, and padding is ignored


def _mask(*, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """SDPA's mask, except that None always lines the last query up with the last key.

    SDPA also has None for filling a static cache, which is causal from the first key. A model that then drops all but
    its last queries, as Gemma 4 does, needs a mask to slice. Only an untouched one keeps the mark that lets us skip it.
    """
    from transformers.masking_utils import sdpa_mask

    options |= {"q_length": q_length, "kv_length": kv_length}
    mask = sdpa_mask(**options)
    if mask is None and 1 < q_length != kv_length:
        if (mask := sdpa_mask(**options | {"allow_is_causal_skip": False})) is not None:
            mask.is_only_causal = True
    return mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, seq, dim]` and returns `[batch, seq, heads, dim]`. The mask includes any sliding window."""
    if dropout:
        raise ValueError(f"{NAME} attention is for inference, but dropout is {dropout}; call model.eval()")
    if others.get("output_attentions"):
        raise ValueError(
            f'{NAME} attention never forms the weights; output_attentions needs attn_implementation="eager"'
        )
    for name, meaning in _REFUSED.items():
        if others.get(name) is not None:
            raise ValueError(f'{NAME} attention cannot take {name}, {meaning}; use attn_implementation="eager"')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if top_left := getattr(attention_mask, "is_only_causal", False):
        attention_mask = None
    causal = attention_mask is None and is_causal and query.shape[2] > 1
    bias = position_bias
    if attention_mask is not None and attention_mask.is_floating_point():
        bias, attention_mask = attention_mask if bias is None else bias + attention_mask, None
    dtype = autocast_dtype(query)  # under autocast, the rotation leaves the queries and keys in fp32
    out = fused_attention(
        *[(x if x.dtype == dtype else x.to(dtype)).transpose(1, 2) for x in (query, key, value)],
        causal=causal,
        scale=scaling,
        softcap=softcap,
        mask=Mask(attention_mask, top_left=top_left),
        bias=bias,
        sinks=s_aux,
    )
    return out, None
