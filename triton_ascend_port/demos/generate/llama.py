"""A Llama-family decoder over packed tokens and a paged cache, around the weights of transformers' model.

Each block ends by adding the residual and applying the *next* block's norm, since across ranks that is one kernel with
the block's last matmul.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import triton_ascend_port as tap

from .cache import Batch, Pages

MODEL_TYPES = ("llama", "ministral", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the length


def check_config(config: Any) -> None:
    """Refuse what transformers would compute differently."""

    def require(name: str, value: object, *allowed: object) -> None:
        if value not in allowed:
            raise ValueError(f"its {name} is {value!r}, and this demo runs only {' or '.join(map(repr, allowed))}")

    require("model_type", config.model_type, *MODEL_TYPES)
    require("rope_type", config.rope_parameters.get("rope_type"), *ROPE_TYPES)
    require("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor") or 1, 1)
    require("is_causal", getattr(config, "is_causal", True), True)
    for kind in getattr(config, "layer_types", None) or ():
        require("layer_types entry", kind, "full_attention", "sliding_attention")
    if config.model_type == "llama":  # transformers' cache would apply the window, and its mask would not
        require("sliding_window", getattr(config, "sliding_window", None), None)


class Step(NamedTuple):
    """What the layers of one step share."""

    batch: Batch
    slots: Tensor
    cos: Tensor  # fp32 [tokens, 1, head_dim]
    sin: Tensor


class Norm(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.weight, self.eps = theirs.weight, theirs.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)

    def after(self, linear: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """`linear(x) + residual`, and its norm."""
        if isinstance(linear, tap.nn.RowParallelLinear):
            return linear.add_rms_norm(x, residual, self.weight, eps=self.eps)
        residual = linear(x) + residual
        return residual, self(residual)


class Attention(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = theirs.q_proj, theirs.k_proj, theirs.v_proj, theirs.o_proj
        self.q_norm, self.k_norm = (getattr(theirs, name, nn.Identity()) for name in ("q_norm", "k_norm"))
        self.head_dim, self.scale = theirs.head_dim, theirs.scaling
        # The layer's own where layers differ, else the model's. It counts the query's own key.
        keys = getattr(theirs, "sliding_window", getattr(theirs.config, "sliding_window", None))
        self.window = None if keys is None else (keys - 1, 0)

    def forward(
        self, x: Tensor, residual: Tensor, norm: Norm, step: Step, keys: Pages, values: Pages
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (linear(x).unflatten(1, (-1, self.head_dim)) for linear in (self.q, self.k, self.v))
        q, k = _rotate(self.q_norm(q), step), _rotate(self.k_norm(k), step)
        tap.append_kv(k, v, keys, values, step.slots)
        x = tap.fused_attention(
            q,
            keys,
            values,
            causal=True,
            window=self.window,
            scale=self.scale,
            lengths=step.batch.schedule,
            page_table=step.batch.page_table,
            prefix=step.batch.prefix,
        )
        return norm.after(self.out, x.flatten(1), residual)


class Mlp(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.act = theirs.gate_proj, theirs.up_proj, theirs.down_proj, theirs.act_fn

    def forward(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return norm.after(self.down, self.act(self.gate(x)) * self.up(x), residual)


class Llama(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        body, self.config = theirs.model, theirs.config
        self.embed, self.rotary, self.head = body.embed_tokens, body.rotary_emb, theirs.lm_head
        self.attentions: Any = nn.ModuleList(Attention(layer.self_attn) for layer in body.layers)
        self.mlps: Any = nn.ModuleList(Mlp(layer.mlp) for layer in body.layers)
        norms = [norm for layer in body.layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self.norms = nn.ModuleList(map(Norm, [*norms, body.norm]))
        self.kv_heads = self.config.num_key_value_heads  # on this rank

    def forward(self, batch: Batch, cache: list[tuple[Pages, Pages]]) -> Tensor:
        """Add the batch to the cache, and return the logits after each sequence, `[sequences, vocabulary]`."""
        residual, norms = self.embed(batch.tokens), iter(self.norms)
        cos, sin = self.rotary(residual.float(), batch.positions()[None])
        step = Step(batch, batch.slots(), cos[0, :, None], sin[0, :, None])
        x = next(norms)(residual)
        for attention, mlp, (keys, values) in zip(self.attentions, self.mlps, cache, strict=True):
            residual, x = attention(x, residual, next(norms), step, keys, values)
            residual, x = mlp(x, residual, next(norms))
        return self.head(x[batch.last_rows])


def _rotate(x: Tensor, step: Step) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * step.cos, torch.cat([-second, first], -1), step.sin).to(x.dtype)
