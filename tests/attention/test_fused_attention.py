import math

import pytest
import torch

import triton_ascend_port as tap
from tests.support.memory import lazy_zeros
from triton_ascend_port.reference import attention as reference
from triton_ascend_port.runtime import CPU, assume

from .batches import PagedBatch, assert_near


def dense(device, batch, queries, keys, heads=4, kv_heads=2, dim=64, value_dim=None, dtype=torch.float16):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def test_the_reference_agrees_with_sdpa(device):
    q, k, v = dense(device, 2, 9, 9, dtype=torch.float32)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, causal=True)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 150, 150), {"causal": True}),
        ((1, 35, 35, 9, 3), {"causal": True}),
        ((1, 70, 20), {"causal": True}),
        ((1, 1, 2000, 4, 1), {}),
        ((1, 20, 1500, 4, 1), {"causal": True, "window": (900, None)}),
        ((1, 200, 333, 2, 1), {"window": (70, 5)}),
        ((1, 9, 100), {"softcap": 2.0, "scale": 0.5}),
        ((1, 9, 100), {"scale": -0.1, "causal": True}),
        ((1, 9, 100), {"scale": 0.0, "causal": True}),
        ((1, 5, 70, 2, 2, 192, 128), {"causal": True}),
        ((1, 5, 70, 2, 1, 72, 5), {}),
        ((1, 2, 40, 2, 1, 576, 576), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dense(device, shape, options, dtype):
    q, k, v = dense(device, *shape, dtype=dtype)
    out, lse = tap.fused_attention(q, k, v, return_lse=True, **options)
    assert out.dtype == dtype
    assert_near(out, q, k, v, **options)
    torch.testing.assert_close(lse, reference.attention(q, k, v, **options)[1], atol=1e-4, rtol=0)


def test_minus_one_is_an_open_window(device):
    q, k, v = dense(device, 1, 9, 20)
    assert_near(tap.fused_attention(q, k, v, window=(-1, 0)), q, k, v, causal=True)
    assert_near(tap.fused_attention(q, k, v, window=(-1, -1)), q, k, v)


@pytest.mark.parametrize("shape", [(9, 70), (2, 1, 1, 70), (1, 4, 9, 70)], ids=str)
def test_mask_bias_and_sinks_broadcast(device, shape):
    q, k, v = dense(device, 2, 9, 70)
    options = {"mask": torch.rand(shape, device=device) < 0.5, "bias": torch.randn(shape, device=device)}
    options["sinks"] = torch.randn(4, device=device) + 3
    assert_near(tap.fused_attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_lens", [[1, 17], [700, 300]], ids=str)
def test_unwritten_slots_never_reach_the_result(device, causal, kv_lens):
    batch = PagedBatch(device, [1, 3], kv_lens)
    batch.check(batch.run(causal=causal), causal=causal)


def test_pages_that_left_the_window_are_not_read(device):
    batch = PagedBatch(device, [2], [200])
    batch.table[0, :8] = -1
    batch.check(batch.run(causal=True, window=(70, 0)), causal=True, window=(70, 0))


def test_offsets_past_32_bits(device):
    cache = lazy_zeros(131_073, 16, 8, 128, dtype=torch.int8, device=device)
    wide = lazy_zeros(262_145, 16, 8, 128, dtype=torch.int8, device=device)  # passes 2^31 also when counted in words
    q, scale = torch.randn(1, 1, 8, 128, device=device).half(), torch.full((), 1 / 64, device=device)
    tokens, lengths = torch.randn(16, 8, 128, device=device), tap.Lengths(kv_lens=torch.tensor([16], device=device))
    outs = []
    for data, page in ((cache, 0), (cache, 131_072), (wide, 262_144)):
        kv = tap.Quantized(data, scale)
        tap.append_kv(tokens, None, kv, None, torch.arange(16, device=device).int() + 16 * page)
        table = torch.tensor([[page]], dtype=torch.int32, device=device)
        outs.append(tap.fused_attention(q, kv, kv, lengths=lengths, page_table=table))
        data[page] = 0
    assert outs[0].any()
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_queries_results_and_masks_that_span_2_to_the_31(device, axis):
    def spread(tensor, room):
        """A copy whose last entry along `axis` is 2^31 elements in, by a stride that fits in 32 bits."""
        moved = tensor.movedim(axis, 0)
        return room[:, : moved[0].numel()].view(moved.shape).copy_(moved).movedim(0, axis)

    rooms = lazy_zeros(3, 2**30, dtype=torch.float16, device=device).split(1024 * 1024, 1)
    q, k, v = dense(device, 3, 3, 3, heads=3, kv_heads=3)
    mask = torch.rand(3, 3, 3, 3, device=device) < 0.7
    far_mask = spread(mask, lazy_zeros(3, 2**30, dtype=torch.bool, device=device))
    *inputs, out, merged = map(spread, (q, k, v, q * 0, q * 0), rooms)
    _, lse = tap.fused_attention(*inputs, mask=far_mask, out=out, return_lse=True)
    assert_near(out, q, k, v, mask=mask)
    assert torch.equal(tap.merge_attention([out], [lse], out=merged)[0], out)


@pytest.mark.parametrize("longest", [9, 900])
def test_an_empty_sequence_gives_zero(device, longest):
    batch = PagedBatch(device, [1] * 4, [5, longest, 3, 0])
    out, lse = batch.run(out=torch.full_like(batch.q, math.nan), return_lse=True)
    batch.check(out)
    assert (lse[:, 3] == -math.inf).all()
    assert lse[:, :3].isfinite().all()


def test_views_are_read_and_written_in_place(device):
    qkv = torch.randn(1, 4, 768, device=device).half()
    q, k, v = (x.unflatten(-1, (-1, 128)) for x in qkv.split([512, 128, 128], -1))
    room = torch.zeros(128, 4, 2, 4, 1, device=device).half()
    out = tap.fused_attention(q, k, v.mT.contiguous().mT, out=room[:, :, 0].permute(3, 2, 1, 0))
    assert_near(out, q, k, v)
    assert not room[:, :, 1].any()


def test_packed_with_head_size_256(device):
    q, k, v = (x[0] for x in dense(device, 1, 23, 23, dim=256))
    starts = torch.tensor([0, 3, 23], device=device)
    out = tap.fused_attention(q, k, v, causal=True, lengths=tap.Lengths(query_starts=starts, kv_starts=starts))
    for rows in (slice(0, 3), slice(3, 23)):
        assert_near(out[rows], q[rows], k[rows], v[rows], causal=True)


@pytest.mark.parametrize("layout", ["odd stride", "transposed", "e5m2", "strided int4"])
def test_quantised_caches_that_cannot_be_read_as_words(device, layout):
    q, scale = torch.randn(1, 2, 4, 32, device=device).half(), torch.full((2, 1), 1 / 32, device=device)
    data = torch.randint(-128, 128, (1, 40, 2, 33), dtype=torch.int8, device=device)[..., 1:]
    if layout == "transposed":
        data = data.mT.contiguous().mT
    elif layout == "e5m2":
        data = data.float().to(torch.float8_e5m2)
    elif layout == "strided int4":
        data = data.contiguous().view(torch.int32)[..., ::2]
    kv, real = tap.Quantized(data, scale), reference.dequantize(data, scale)
    assert_near(tap.fused_attention(q, kv, kv), q, real, real)


def test_small_scales_of_faint_keys_do_not_underflow(device):
    q, k, _ = dense(device, 1, 1, 200, heads=1, kv_heads=1)
    bias = torch.full((1, 200), -9.0, device=device)
    bias[0, 0] = 0  # the first key takes nearly all the weight, and its value is zero
    data = torch.full((1, 200, 1, 64), 100, dtype=torch.int8, device=device)
    data[0, 0] = 0
    v = tap.Quantized(data, torch.full((1, 200, 1, 1), 1e-4, device=device))
    expected, _ = reference.attention(q * 0, k, reference.dequantize(*v[:2]), bias=bias)
    torch.testing.assert_close(tap.fused_attention(q * 0, k, v, bias=bias).float(), expected, atol=0, rtol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_nan_in_an_fp8_cache_reaches_the_result(device, dtype):
    q, k, v = dense(device, 1, 1, 9, dtype=dtype)
    v[0, 3, 1, 5] = math.nan
    out = tap.fused_attention(q, k, tap.Quantized(v.to(torch.float8_e4m3fn), torch.ones(1, device=device)))
    assert out.isnan().nonzero().tolist() == [[0, 0, 2, 5], [0, 0, 3, 5]]


@pytest.mark.parametrize("window", [None, (100, 0)])
def test_a_prefix_in_the_caches_own_pages(device, window):
    batch = PagedBatch(device, [1, 20, 1, 0], [5, 40, 0, 150])
    prefix = tap.SharedPrefix(pages=batch.table[3], length=torch.tensor([150], device=device))
    out = batch.run(causal=True, window=window, prefix=prefix)
    for b in range(3):
        rows = slice(*batch.starts[b : b + 2])
        k, v = (
            torch.cat([reference.gather_pages(x, batch.table[n], batch.kv_lens[n]) for n in (3, b)])
            for x in (batch.k, batch.v)
        )
        assert_near(out[rows], batch.q[rows], k, v, causal=True, window=window or (None, None))


@pytest.mark.parametrize("programs", [1, 3, 11])
def test_any_number_of_programs_gives_the_right_result_every_time(device, programs):
    batch = PagedBatch(device, [1, 70, 0, 2], [1100, 400, 50, 9], kv_heads=1, heads=2)
    with assume(CPU._replace(sm_count=programs)):
        out = batch.run(causal=True)
        assert torch.equal(out, batch.run(causal=True))
    batch.check(out, causal=True)


def test_one_sequence_cut_into_many_parts(device):
    q, k, v = dense(device, 1, 1, 15000, kv_heads=1, dim=16)
    with assume(CPU._replace(sm_count=24)):
        assert_near(tap.fused_attention(q, k, v), q, k, v)


def test_more_sequences_than_the_schedule_takes_at_a_time(device):
    kv_lens = [40 if b in (3, 511, 512, 599) else 0 for b in range(600)]
    batch = PagedBatch(device, [2 * (length > 0) for length in kv_lens], kv_lens, heads=1, kv_heads=1, dim=16)
    batch.check(batch.run(causal=True), sequences=(3, 511, 512, 599), causal=True)


def test_a_wrong_hint_costs_only_time(device):
    batch = PagedBatch(device, [1, 40], [30, 90])
    batch.check(batch.run(causal=True, lengths=batch.lengths._replace(max_query_len=1)), causal=True)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_empty_inputs(device, shape):
    q, k, v = dense(device, *shape)
    out, lse = tap.fused_attention(q, k, v, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert (lse == -math.inf).all()


@pytest.mark.gpu
def test_one_graph_serves_any_mix(device):
    batch = PagedBatch(device, [1, 70, 1], [900, 70, 30])
    schedule = tap.AttentionSchedule(batch.lengths)
    batch.run(causal=True, lengths=schedule)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        schedule.refresh()
        out = batch.run(causal=True, lengths=schedule)
    for query_lens, kv_lens in (([1, 1, 1], [5, 800, 0]), ([30, 2, 40], [30, 600, 41])):
        batch.fill(query_lens, kv_lens)
        graph.replay()
        batch.check(out, causal=True)
