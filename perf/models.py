"""Two layers of Llama-3 8B through transformers, by wall time: on our attention beside SDPA, and 2:4 beside bf16."""

import copy
import random
import sys
from functools import partial
from typing import Any

import torch

import triton_ascend_port as tap

from .cases import Case, Run, Setting, Trial, drawn, log_uniform, tenfold

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def cases(tiny: bool, draw: random.Random) -> list[Case]:
    def both(batch: int, tokens: int, cached: int = 0) -> list[Case]:
        name = f"Llama, decode, {batch} x {cached}" if cached else f"Llama, prefill, {batch} x {tokens}"
        builds = {"fused_attention": False, "SparseLinear": True}
        return [
            Case(op, name, partial(_trial, tiny, sparse, batch, tokens, cached), eager=True, interface="transformers")
            for op, sparse in builds.items()
        ]

    if tiny:
        return both(1, 1, 5)
    anywhere = both(log_uniform(draw, 1, 64), 1, log_uniform(draw, 100, 4000)) + both(1, log_uniform(draw, 100, 4000))
    return [*both(8, 1, 2048), *both(1, 4096), *map(tenfold, both(1, 512), both(1, 5120)), *drawn(anywhere)]


@torch.no_grad()
def _trial(tiny: bool, sparse: bool, batch: int, tokens: int, cached: int, setting: Setting) -> Trial:
    import transformers

    from triton_ascend_port.integrations import transformers as hf

    sizes = TINY if tiny else LLAMA_8B
    spread = sizes["hidden_size"] ** -0.5  # so that the layers matter to the result as much as the embeddings do
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1 if tiny else 2, vocab_size=256, initializer_range=spread
    )
    with setting.device:
        theirs = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    linears = [module for module in theirs.modules() if isinstance(module, torch.nn.Linear)]
    for linear in linears:
        linear.weight.copy_(tap.prune_2_4(linear.weight))
    ours = copy.deepcopy(theirs)
    if sparse:
        hf.sparsify(ours, None)
    else:
        hf.register()
        ours.set_attn_implementation("triton_ascend_port")

    ids = torch.randint(256, (batch, cached + tokens), device=setting.device)
    cache = theirs(ids[:, :cached], use_cache=True).past_key_values if cached else None
    peer = partial(_step, theirs, ids[:, cached:], cache)

    def check(out: torch.Tensor) -> None:
        expected = peer().float()
        error = float((out - expected).norm() / expected.norm())
        assert error < (0.1 if sparse else 0.03), f"the hidden states are {error:.1%} off transformers' own"

    weights = sum(linear.weight.numel() for linear in linears)
    pairs = config.num_hidden_layers * batch * tokens * (cached + tokens / 2)
    run: Run = partial(_step, ours, ids[:, cached:], cache)
    flops = int(2 * weights * batch * tokens + 4 * pairs * config.hidden_size)
    return Trial(run, check, {"bf16, SDPA": lambda: peer}, {}, int(weights * (0.625 if sparse else 2)), flops)


@torch.no_grad()
def _step(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    out = model(ids, past_key_values=cache, use_cache=cache is not None).last_hidden_state
    if cache is not None:
        cache.crop(-ids.shape[1])
    return out


if __name__ == "__main__":
    from .sweep import main

    sys.exit(main("models"))
