"""Ascend's habits. Both ranks hold the same inputs, so a sum is twice the partial sum, bias included."""

import pytest
import torch
import torch.distributed as dist

from tests.collectives.calls import Rank, assert_equal, assert_normed
from tests.support.ranks import run_ranks, settle
from triton_ascend_port import npu as torch_npu
from triton_ascend_port.reference import collectives as reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
M, K, N = 6, 72, 24


def plain(me, hcom):
    x, w, bias = (me.integers(*shape, dtype=FP16, unit=0.25) for shape in [(2, 3, K), (K, N), (N,)])
    x3, gamma = me.normal(2, 3, N, dtype=FP16), me.normal(N, dtype=FP16)
    partial, rows = reference.partial_product(x, w.T, bias=bias), x.flatten(0, 1)
    assert_equal(torch_npu.npu_mm_all_reduce_base(x, w, hcom, bias=bias, x3=x3), 2 * (partial + x3))
    scattered = torch_npu.npu_mm_reduce_scatter_base(rows, w, hcom, 2, bias=bias, comm_mode="aiv")
    assert_equal(scattered, 2 * partial[me.rank])
    out, gathered = torch_npu.npu_all_gather_base_mm(x[me.rank], w, hcom, 2, bias=bias)
    assert_equal((out, gathered), (partial.flatten(0, 1), rows))
    rest = {"x2": w, "hcom": hcom, "world_size": 2, "bias": bias, "gather_output": False}
    for name in ("x1", "self"):
        assert_equal(torch_npu.npu_all_gather_base_mm(**{name: x[me.rank]}, **rest), (out, out.new_empty(0)))
    with pytest.raises(TypeError, match="multiple values for keyword argument 'x1'"):
        torch_npu.npu_all_gather_base_mm(self=rows, x1=rows, **rest)

    expected = reference.add_rms_norm(2 * partial, x3, gamma, 0.1)
    assert_normed(torch_npu.npu_mm_all_reduce_add_rms_norm(rows, w, x3, gamma, hcom, bias=bias, epsilon=0.1), expected)
    _, normed = torch_npu.npu_mm_all_reduce_add_rms_norm_(x, w, x3, gamma, hcom, bias=bias, epsilon=0.1)
    assert_normed((x3, normed), expected)
    assert_equal(gathered, rows)  # no view of the window


def a8w8(me, hcom):
    x, w, bias = me.integers(M, K), me.integers(N, K), me.integers(N, dtype=torch.int32, unit=99)
    scale, tokens = me.normal(N).abs().float() / 64, me.normal(M).abs().float()
    packed = torch_npu.npu_trans_quant_param(scale)

    def partial(dtype, **options):
        return reference.partial_product(x, w, **{"w_scale": scale, **options}, out_dtype=dtype)

    def reduce(**options):
        return torch_npu.npu_mm_all_reduce_base(x, w.T, hcom, **options)

    assert_equal(reduce(dequant_scale=packed.view(torch.uint64)[None], bias=bias), 2 * partial(FP16, bias=bias))
    assert_equal(
        reduce(dequant_scale=scale[:1], pertoken_scale=tokens), 2 * partial(FP16, w_scale=scale[:1], x_scale=tokens)
    )
    first, second = me.normal(2, N).abs() / 8 + 0.1
    out = reduce(dequant_scale=scale.bfloat16(), comm_quant_scale_1=first[None], comm_quant_scale_2=second[None])
    assert_equal(out, reference.all_reduce([partial(BF16)] * 2, (first, second)))

    out = torch_npu.npu_mm_reduce_scatter_base(x, w.T, hcom, 2, x2_scale=scale[None])
    assert_equal(out, 2 * partial(BF16).chunk(2)[me.rank])
    mine = x.chunk(2)[me.rank], tokens.chunk(2)[me.rank][:, None]
    out, _ = torch_npu.npu_all_gather_base_mm(mine[0], w.T, hcom, 2, x1_scale=mine[1], x2_scale=packed[None])
    assert_equal(out, partial(FP16, x_scale=tokens))


def weight_only(me, hcom):
    x, w = me.integers(M, K, dtype=BF16), me.integers(K, N, low=-8, high=8, dtype=torch.int32)
    scale, offset = me.integers(3, N, low=1, high=4, dtype=BF16, unit=0.25), me.integers(3, N, dtype=BF16)
    pack, codes = torch_npu.npu_convert_weight_to_int4pack, me.integers(K, N, low=8, high=32, dtype=torch.uint8)

    def check(x2, values, scale, offset=None, group_size=0, **options):
        options |= {"antiquant_scale": scale, "antiquant_offset": offset, "antiquant_group_size": group_size}
        factors = (each.T if group_size else each for each in (scale, offset))
        dense = reference.dequantize(values.T, *factors, group_size, BF16)
        assert_equal(torch_npu.npu_mm_all_reduce_base(x, x2, hcom, **options), 2 * reference.partial_product(x, dense))

    check(w.to(torch.int8), w, scale[:1], offset[:1])
    check(pack(w), w, scale, offset, 32)
    check(pack(w.T).T, w, scale[0, :1])
    check(w.to(torch.float8_e4m3fn), w, scale[0])
    check(codes, reference.hifloat8(codes), scale[0], x2_dtype=torch_npu.hifloat8)


def refusals(me, hcom):
    x, w, x8, w8 = me.normal(M, K), me.normal(K, N), me.integers(M, K), me.integers(K, N)
    n, reduce = me.normal(N), torch_npu.npu_mm_all_reduce_base
    for name, call in [
        ("reduce_op", lambda: reduce(x, w, hcom, reduce_op="max")),
        ("comm_turn", lambda: reduce(x, w, hcom, comm_turn=1)),
        ("y_dtype", lambda: reduce(x, w, hcom, y_dtype=FP32)),
        ("hcom", lambda: reduce(x, w, "no such group")),
        ("x2", lambda: reduce(x, w.T, hcom)),
        ("x3", lambda: reduce(x, w, hcom, x3=n)),
        ("dequant_scale", lambda: reduce(x, w, hcom, dequant_scale=n)),
        ("dequant_scale", lambda: reduce(x8, w8, hcom)),
        ("bias", lambda: reduce(x8, w8, hcom, dequant_scale=n, bias=n)),
        ("pertoken_scale", lambda: reduce(x, w, hcom, pertoken_scale=n)),
        ("comm_quant_scale_2", lambda: reduce(x8, w8, hcom, dequant_scale=n, comm_quant_scale_1=n)),
        ("comm_quant_scale_2", lambda: reduce(x, w, hcom, comm_quant_scale_2=n)),
        ("antiquant_scale", lambda: reduce(x, w, hcom, antiquant_scale=n)),
        ("antiquant_scale", lambda: reduce(x, w8, hcom)),
        ("antiquant_group_size", lambda: reduce(x, w8, hcom, antiquant_scale=n, antiquant_group_size=96)),
        ("world_size", lambda: torch_npu.npu_all_gather_base_mm(x, w, hcom, 4)),
        ("gather_index", lambda: torch_npu.npu_all_gather_base_mm(x, w, hcom, 2, gather_index=1)),
        ("x2_scale", lambda: torch_npu.npu_mm_reduce_scatter_base(x8, w8, hcom, 2)),
        ("residual", lambda: torch_npu.npu_mm_all_reduce_add_rms_norm(x, w, me.normal(M, N), n, hcom)),
        ("epsilon", lambda: torch_npu.npu_mm_all_reduce_add_rms_norm(x, w, me.normal(1, M, N), n, hcom, epsilon=1)),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            call()


def every_variant(rank, world, device):
    for seed, variant in enumerate([plain, refusals, a8w8, weight_only]):
        variant(Rank(rank, world, device, seed), dist.group.WORLD if seed % 2 else dist.group.WORLD.group_name)
    settle(device)

    x = torch.ones(2, 2, dtype=BF16, device=device)
    if rank == 1:
        with pytest.raises(ValueError, match="reduce_op"):
            torch_npu.npu_mm_all_reduce_base(x, x, dist.group.WORLD, reduce_op="max")
    with pytest.raises(RuntimeError, match="rank 1 alone had a call refused"):
        settle(torch_npu.npu_mm_all_reduce_base(x, x, dist.group.WORLD).device)


@pytest.mark.ranks
def test_every_variant(device):
    run_ranks(every_variant, 2, device)
