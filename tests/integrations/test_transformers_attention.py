import pytest
import torch

from tests.support.operators import OperatorCalls
from triton_ascend_port.attention.operands import Operands
from triton_ascend_port.integrations import transformers as hf

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def tiny_model(family, device, **changes):
    hf.register()
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


def both(model, run):
    results = []
    for implementation in ("eager", "triton_ascend_port"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        with torch.no_grad():
            results.append(run())
    return results


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation_matches_eager(device, family, cache, padded):
    model = tiny_model(family, device)
    tokens = torch.randint(1, 64, (2, 7), device=device)
    real = torch.ones_like(tokens)
    real[1, :3] = not padded
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
    eager, ours = both(model, lambda: torch.stack(model.generate(tokens, attention_mask=real, **options).logits))
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=0)


def test_a_second_chunk_sees_the_first(device):
    model = tiny_model("llama", device)
    tokens = torch.randint(1, 64, (1, 9), device=device)

    def second_chunk():
        cache = transformers.DynamicCache(config=model.config)  # the fourth argument, whose name depends on the release
        return [model(chunk, None, None, cache).logits for chunk in tokens.split(5, 1)][1]

    eager, ours = both(model, second_chunk)
    torch.testing.assert_close(ours, model(tokens).logits[:, 5:], atol=2e-4, rtol=0)
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("kept", "capacity"), [(3, None), (1, 12), (3, 12)])
def test_a_model_that_drops_queries_before_its_last_layers(device, kept, capacity):
    shapes = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    layers = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny_model("gemma4_text", device, num_hidden_layers=4, sliding_window=16, **shapes, **layers)
    tokens = torch.randint(1, 64, (1, 7), device=device)

    def last_logits():
        cache = capacity and transformers.StaticCache(model.config, capacity)
        return model(tokens, None, None, cache, logits_to_keep=kept).logits

    eager, ours = both(model, last_logits)
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=0)


@torch.no_grad()
def test_filling_a_static_cache_reads_no_mask(device):
    model = tiny_model("llama", device)
    model.set_attn_implementation("triton_ascend_port")
    with OperatorCalls() as seen:
        model(torch.ones(1, 7, dtype=torch.long, device=device), None, None, transformers.StaticCache(model.config, 99))
    assert [args[Operands._fields.index("mask")] for _, args in seen.calls] == [None, None]


def test_an_additive_mask_is_honoured(device):
    model = tiny_model("llama", device)
    tokens, mask = torch.randint(1, 64, (2, 6), device=device), torch.randn(2, 1, 6, 6, device=device)
    mask[..., 2] = torch.finfo(mask.dtype).min
    eager, ours = both(model, lambda: model(tokens, attention_mask=mask).logits)
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=0)


def test_dropout_is_refused(device):
    model = tiny_model("llama", device, attention_dropout=0.1).train()
    model.set_attn_implementation("triton_ascend_port")
    with pytest.raises(ValueError, match="eval"):
        model(torch.ones(1, 3, dtype=torch.long, device=device))


@pytest.mark.parametrize("name", ["sinks", "block_indices"])
def test_what_a_model_passes_beside_the_mask_is_not_ignored(name):
    hf.register()
    x = torch.zeros(1, 1, 2, 16)
    with pytest.raises(ValueError, match=f"cannot take {name}"):
        transformers.AttentionInterface()["triton_ascend_port"](None, x, x, x, None, **{name: x})


def test_autocast_and_gradients_need_no_care_until_backward(device):
    model, tokens = tiny_model("llama", device), torch.randint(1, 64, (1, 6), device=device)
    exact = model(tokens).logits
    with torch.autocast(device.type, torch.float16):
        eager = model(tokens).logits
        model.set_attn_implementation("triton_ascend_port")
        ours = model(tokens).logits
    assert ours.dtype == eager.dtype
    assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max()
    with pytest.raises(RuntimeError, match="fused_attention is an inference operator"):
        ours.sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@torch.no_grad()
def test_a_sparse_model_with_our_attention_compiles_whole(device, backend):
    torch.compiler.reset()
    model = hf.sparsify(tiny_model("llama", device), None)
    model.set_attn_implementation("triton_ascend_port")
    tokens = torch.randint(1, 64, (2, 7), device=device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with OperatorCalls() as seen:
        expected = model(tokens, use_cache=False).logits
    assert {operator._opname for operator, _ in seen.calls} >= {"fused_attention", "sparse_quant_matmul"}
    error = (compiled(tokens, use_cache=False).logits - expected).norm() / expected.norm()
    assert error <= (0.05 if backend == "inductor" else 0)  # a fused norm's last bit can move an int8 activation
