import math

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tests.support.marks import quick
from tests.support.traffic import count_traffic
from triton_ascend_port import npu
from triton_ascend_port.runtime import capture

from .attention_calls import FP8, Drawn, arranged

PLAIN = dict.fromkeys(
    ("rope", "prefix", "listed", "padded", "pse", "sinks", "int8_out", "quantized_query", "v2"), False
)
PLAIN |= {"dtype": torch.float16, "storage": torch.float16, "batch": 2, "dims": (64, 64), "form": None, "keys": 70}
PLAIN |= {"kv_heads": 2, "group": 4, "rows": 5, "mode": None, "ragged": True, "q_lens": [5, 3], "kv_lens": [70, 33]}
DECODE = {"rows": 1, "q_lens": [1, 1]}
MLA = {"dims": (512, 512), "kv_heads": 1, "rope": True, "dtype": torch.bfloat16, "storage": torch.bfloat16}
QUANTIZED = {"v2": True, "quantized_query": True, "storage": torch.int8}
ENGINE_CALLS = {
    "mixed batch": {"layout": "TND", "form": "BnBsH", "mode": 3, "rows": 40, "q_lens": [1, 30]},
    "prefill without a cache": {"layout": "TND", "mode": 3},
    "window and sinks": {"layout": "TND", "form": "BnBsH", "mode": 4, "v2": True, "sinks": True},
    "context parallel MLA": MLA | {"layout": "BSND", "form": "BnNBsD", "mode": 0},
    "MLA prefill": {"layout": "TND", "mode": 3, "dims": (128, 128), "rope": True, "group": 1},
    "MLA decode": MLA | DECODE | {"layout": "BNSD_NBSD", "form": "BnNBsD", "v2": True},
    "MLA speculative decode": MLA | {"layout": "TND_NTD", "form": "NZ", "mode": 3, "v2": True},
    "quantised MLA": MLA | DECODE | QUANTIZED | {"layout": "BSND_NBSD", "form": "NZ", "fp8_gqa": False},
    "fp8 GQA": QUANTIZED | {"layout": "NTD_TND", "form": "BnNBsD", "storage": FP8, "fp8_gqa": True},
    "int8 KV decode": DECODE | {"layout": "BNSD", "form": "NZ", "storage": torch.int8, "scale_mode": 0},
    "GQA decode": DECODE | {"layout": "BSH", "form": "BnBsH", "kv_lens": [70, 0]},
    "tensor lists": {"layout": "BNSD", "listed": True, "storage": torch.int8, "scale_mode": 3, "mode": 2},
    "tensor lists with rope": {"layout": "BSH", "listed": True, "rope": True, "mode": 3},
    "packed tree": {"layout": "TND", "form": "BnBsH", "mode": 9},
    "left padding": {"layout": "BSH", "padded": True, "mode": 1, "pse": True, "int8_out": True},
}


def plain(**choices):
    return Drawn(0, **PLAIN | {"layout": "BSND"} | choices)


QUICK_SEEDS = (*range(48), 105)


def test_the_quick_seeds_make_every_choice():
    choices = [set(Drawn(seed).chosen.items()) for seed in range(200)]
    assert set().union(*(choices[seed] for seed in QUICK_SEEDS)) == set().union(*choices)


@pytest.mark.parametrize("seed", quick(range(200), QUICK_SEEDS))
def test_drawn_combinations(device, seed):
    if device.type == "cuda" and seed >= 30:
        pytest.skip("each combination is a compile")
    call = Drawn(seed)
    for _ in range(1 + (seed % 8 == 0)):  # a second call is not translated again
        call.check(*call.run(npu, device))


@pytest.mark.parametrize("name", ENGINE_CALLS)
def test_calls_that_engines_make(device, name):
    call = plain(**ENGINE_CALLS[name])
    call.check(*call.run(npu, device))


# Between them these take every kind of cache, scale, mask and output through the compiler.
CROWDED = {
    "lists after a prefix": ENGINE_CALLS["tensor lists"] | {"prefix": True, "mode": 4, "offsets": True},
    "padded int4": ENGINE_CALLS["left padding"] | {"storage": "int4", "scale_mode": 0, "per_tensor": False},
    "fp8 tree": ENGINE_CALLS["fp8 GQA"] | {"form": "NZ", "mode": 9, "rope": True, "sinks": True},
}


@pytest.mark.compiles
@pytest.mark.parametrize("name", quick([*CROWDED, *ENGINE_CALLS, *range(5)], CROWDED))
def test_combinations_compile(name):
    call = Drawn(name) if isinstance(name, int) else plain(**(CROWDED | ENGINE_CALLS)[name])
    with capture(90) as launches:
        call.run(npu, "cpu")
    assert any(launch.binary.mma for launch in launches)


def test_the_check_notices_a_window_that_is_one_key_short(device):
    call = next(
        c for seed in range(99) if (c := Drawn(seed, **PLAIN | {"layout": "BSND", "mode": 4})).kwargs["pre_tokens"] == 7
    )
    with pytest.raises(AssertionError):
        call.check(*call.run(npu, device, pre_tokens=6))


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda values: torch.tensor(values).int(), tuple])
def test_lengths_in_any_form(device, form):
    call = plain(layout="TND", form="BnBsH", mode=3)
    lengths = {name: form(call.kwargs[name]) for name in ("actual_seq_lengths", "actual_seq_lengths_kv")}
    call.check(*call.run(npu, device, **lengths))


@pytest.mark.parametrize("lengths", [[33], [33, 33, 99], torch.tensor([33])], ids=str)
def test_a_list_is_repeated_or_cut_to_the_batch(device, lengths):
    call = plain(kv_lens=[33, 33])
    call.check(*call.run(npu, device, actual_seq_lengths_kv=lengths))


@pytest.mark.interpreter
def test_the_layers_of_a_step_share_one_schedule(device):
    call = plain(**ENGINE_CALLS["GQA decode"])
    call.run(npu, device)
    with count_traffic() as traffic:
        call.check(*call.run(npu, device))
    assert traffic.kernels == ["attention_kernel", "merge_parts_kernel"]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, "device"])
def test_arguments_that_change_in_place_are_noticed(device, form):
    q, v = torch.zeros(1, 1, 16, device=device).half(), torch.arange(300, device=device).half()
    v = v[None, :, None].repeat(1, 1, 16)
    lengths = torch.tensor([0], device=device) if form == "device" else form([0])
    for count in (3, 299):
        lengths[0] = count
        out, _ = npu.npu_fused_infer_attention_score(q, v, v, actual_seq_lengths_kv=lengths)
        assert (out == (count - 1) / 2).all()
    out, _ = npu.npu_fused_infer_attention_score(q, v, -v, actual_seq_lengths_kv=lengths)
    assert (out == -149).all()
    for scale, key in ((9.0, 299), (-9.0, 0)):
        out, _ = npu.npu_fused_infer_attention_score(q + 1, v, v, scale=torch.tensor(scale))
        assert (out.round() == key).all()


@pytest.mark.parametrize(("heads", "dtype"), [(32, torch.bfloat16), (4, torch.int8)], ids=str)
def test_mla_layers_whose_value_is_their_key(device, heads, dtype):
    options = {"input_layout": "BNSD_NBSD", "num_query_heads": heads, "num_key_value_heads": 1, "softmax_scale": 0.02}
    options |= {"block_table": torch.tensor([[2, 0], [-1, -1]], device=device).int(), "block_size": 32}
    if dtype == torch.int8:
        options |= dict.fromkeys(("dequant_scale_key", "dequant_scale_value"), torch.ones(1, device=device))
    for _ in range(2):
        q = torch.randn(2, heads, 1, 576, device=device).bfloat16()
        cache = torch.randint(-3, 4, (3, 1, 32, 576), device=device).bfloat16()
        latent, out, lse = cache[..., :512].to(dtype), q.new_empty(heads, 2, 1, 512), q.new_empty(1)
        rope = {"query_rope": q[..., 512:], "key_rope": cache[..., 512:]}
        operator = npu.npu_fused_infer_attention_score_v2
        operator.out(q[..., :512], latent, latent, actual_seq_kvlen=[41, 0], out=[out, lse], **rope, **options)
        keys = torch.cat([cache[2, 0], cache[0, 0, :9]]).float()
        expected = (q[0].float() @ keys.T * 0.02).softmax(-1) @ keys[:, :512]
        torch.testing.assert_close(out[:, 0].float(), expected, atol=0.02, rtol=0)
        assert not out[:, 1].any()


def test_a_wrapper_tensor_is_refused_even_where_a_call_repeats(device):
    q, k = torch.ones(2, 1, 1, 16, device=device).half()
    npu.npu_fused_infer_attention_score(q, k, k)
    with pytest.raises(TypeError, match=r"query.* must be a plain tensor"):
        npu.npu_fused_infer_attention_score(AsyncCollectiveTensor(q), k, k)


def test_one_rope_tensor_serves_a_list_of_keys(device):
    call = plain(**ENGINE_CALLS["tensor lists with rope"])
    padded = torch.nn.utils.rnn.pad_sequence([x[0] for x in call.kwargs["key_rope"]], True, math.nan)
    call.check(*call.run(npu, device, key_rope=padded))


@pytest.mark.parametrize("layout", ["BSND", "BSH", "BNSD"])
def test_a_paged_batchs_prefix_may_have_a_batch_axis(device, layout):
    call = plain(layout="TND", form="BnBsH", mode=3, prefix=True)
    names = ("key_shared_prefix", "value_shared_prefix")
    call.check(*call.run(npu, device, **{name: arranged(call.kwargs[name][None], layout) for name in names}))


def test_out_dtype_does_not_apply_to_a_float_query(device):
    call = plain(v2=True)
    call.check(*call.run(npu, device, out_dtype=torch.bfloat16))


def test_out_fills_the_callers_tensors_and_leaves_a_dummy_lse(device):
    call = plain(layout="TND")
    inputs = dict(zip(("query", "key", "value"), (x.to(device) for x in call.args), strict=True)) | call.kwargs
    inputs |= {"block_table": None, "block_size": 128, "antiquant_mode": 0, "antiquant_scale": None}
    workspace = npu._npu_fused_infer_attention_score_get_max_workspace(**inputs)
    assert (workspace.ndim, workspace.dtype) == (1, torch.float16)
    out, lse = torch.empty_like(inputs["query"]), torch.empty_like(call.lse, device=device)
    npu.npu_fused_infer_attention_score.out(**inputs, workspace=workspace, out=[out, lse])
    call.check(out, lse)
    inputs["softmax_lse_flag"], dummy = False, out.new_full((1,), 7)
    results = npu.npu_fused_infer_attention_score.out(**inputs, out=[out, dummy])
    assert results[0] is out
    assert results[1].tolist() == [7]
    assert npu.npu_fused_infer_attention_score(**inputs)[1].shape == (0,)


def test_all_int8_rounds_the_probabilities(device):
    q, k, v = torch.randint(-128, 128, (3, 1, 2, 20, 32), dtype=torch.int8, device=device)
    of_scores, of_weights, of_output = torch.tensor([[1e-4], [20.0], [1e-3]], device=device)
    as_bits = of_scores.view(torch.int32).long().view(torch.uint64)
    scales = {"dequant_scale1": as_bits, "quant_scale1": of_weights, "dequant_scale2": of_output}
    out, _ = npu.npu_fused_infer_attention_score(q, k, v, num_heads=2, input_layout="BNSD", scale=0.5, **scales)
    scores = q.double() @ k.double().mT * of_scores * 0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    expected = (weights * of_weights).round() @ v.double() * of_output / weights.sum(-1, keepdim=True)
    torch.testing.assert_close(out, expected.half(), atol=2e-3, rtol=0)


def test_no_keys_at_all(device):
    q = torch.randn(2, 1, 64, device=device).half()
    out, lse = npu.npu_fused_infer_attention_score(q, q[:, :0], q[:, :0], num_heads=2, softmax_lse_flag=True)
    assert not out.any()
    assert (lse == math.inf).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_layout": "SBH"}, "input_layout"),
        ({"input_layout": "TND"}, "query, by input_layout TND and the number of heads given,"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"sparse_mode": 3}, "sparse_mode 3 needs atten_mask"),
        ({"sparse_mode": 5}, "sparse_mode must be"),
        ({"sparse_mode": 3, "atten_mask": torch.ones(5, 70).bool()}, r"atten_mask must be \[2048, 2048\]"),
        ({"atten_mask": torch.ones(4, 70).bool()}, "atten_mask must be .* at least 5"),
        ({"atten_mask": torch.ones(5, 69).bool()}, "atten_mask must be .* at least the KV length"),
        ({"atten_mask": torch.ones(5, 70).bool(), "pre_tokens": 1, "next_tokens": -2}, "pre_tokens"),
        ({"actual_seq_lengths_kv": [71, 3]}, "actual_seq_lengths_kv must lie between 0 and 70"),
        ({"actual_seq_lengths": [1.5, 3]}, "actual_seq_lengths must be a list"),
        ({"query_rope": torch.ones(2, 5, 8, 64).half()}, "query_rope needs key_rope"),
        ({"quant_scale2": torch.ones(7)}, "quant_scale2 must have one element"),
        ({"quant_scale1": torch.ones(1)}, "quant_scale1 is for an 8-bit query"),
        ({"antiquant_scale": torch.ones(2)}, "key has a scale"),
        ({"block_table": torch.zeros(2, 1).int(), "block_size": 16}, "key, with block_size 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_by_name(device, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plain().run(npu, device, **changes)


def test_the_second_version_refuses_in_its_own_names(device):
    with pytest.raises(ValueError, match="actual_seq_kvlen must"):
        plain(v2=True).run(npu, device, actual_seq_kvlen=[-1, 3])
    with pytest.raises(ValueError, match="key_dtype must be None"):
        plain(v2=True).run(npu, device, key_dtype=296)


@pytest.mark.gpu
def test_host_lengths_are_refused_in_a_graph(device):
    q = torch.randn(1, 1, 64, device=device).half()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="pass a tensor on cuda"):
        npu.npu_fused_infer_attention_score(q + 1, q, q, actual_seq_lengths_kv=[1])


@pytest.mark.parametrize("mode", ["PA_NZ", "Norm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_scatter(device, mode, dtype):
    tokens = [torch.randint(1, 99, (3, 2, dim), device=device).to(dtype) for dim in (64, 32)]
    expected = [x.new_zeros(2, 16, *x.shape[1:]) for x in tokens]
    for cache, x in zip(expected, tokens, strict=True):
        cache[1, 4], cache[0, 2] = x[0], x[2]
    if mode == "PA_NZ":
        expected = [x.view(2, 16, -1, 32 // dtype.itemsize).transpose(1, 2).contiguous() for x in expected]
    caches = [torch.zeros_like(x) for x in expected]
    npu.npu_scatter_pa_kv_cache(*tokens, *caches, torch.tensor([20, -1, 2], device=device), cache_mode=mode)
    assert all(map(torch.equal, caches, expected))


def test_scatter_repeats_on_other_tensors_and_refuses_in_its_own_names(device):
    for slot in (3, 20):
        key, caches = torch.randn(1, 2, 32, device=device).half(), torch.zeros(2, 2, 4, 16, 16, device=device).half()
        npu.npu_scatter_pa_kv_cache(key, -key, *caches, torch.tensor([slot], device=device))
        assert torch.equal(caches[:, slot // 16, :, slot % 16].flatten(1), torch.cat([key, -key]).flatten(1))
    plain = key.new_zeros(2, 16, 2, 32)
    with pytest.raises(ValueError, match="pass cache_mode='Norm'"):
        npu.npu_scatter_pa_kv_cache(key, key, plain, plain, torch.tensor([0], device=device))
    with pytest.raises(TypeError, match=r"slot_mapping must be torch\.int32"):
        npu.npu_scatter_pa_kv_cache(key, key, *caches, torch.zeros(1, device=device))


def test_update_counts_plus_infinity_as_empty(device):
    lse = torch.tensor([[0.0, math.inf, math.inf], [math.log(3), 2.0, math.inf]], device=device)
    parts = torch.tensor([[[4.0], [9.0], [9.0]], [[8.0], [5.0], [9.0]]], device=device).half()
    out, merged = npu.npu_attention_update(list(lse), list(parts), 1)
    assert out.tolist() == [[7], [5], [0]]
    assert merged.tolist() == pytest.approx([math.log(4), 2, math.inf])
