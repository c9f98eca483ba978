"""The public matmul, on whichever kernel the device takes."""

import pytest
import torch

import triton_ascend_port as tap
from tests.support.memory import lazy_zeros
from tests.support.traffic import count_traffic
from triton_ascend_port import SparseWeight, sparse_quant_matmul
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.sparse.matmul import MAX_K, sparse_matmul_into

from .problems import assert_within_one_step, random_int8, random_sparse, random_vectors


def sums_of(x, weight, **options):
    return sparse_quant_matmul(x, weight, None, None, out_dtype=torch.int32, **options)


def expected_sums(x, dense):
    return reference.sparse_quant_matmul(x, dense, None, None, out_dtype=torch.int32)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *((m, 128, 128) for m in (1, 7, 16, 17)),
        *((64, n, 512) for n in (128, 256)),
        (1, 1, 1),
        (5, 33, 131),
        (130, 300, 259),
        (0, 8, 8),
        (3, 0, 8),
        (3, 8, 0),
    ],
)
def test_the_sums_are_exact(device, m, n, k):
    x, dense = random_int8(m, k, device=device), random_sparse(n, k, device)
    assert torch.equal(sums_of(x, SparseWeight.from_dense(dense)), expected_sums(x, dense))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("m", [5, 48])
def test_scales_and_bias(device, m, per_tensor, dtype):
    x, dense = random_int8(m, 160, device=device), random_sparse(48, 160, device)
    x_scale, w_scale, bias = random_vectors(m, 48, device)
    vectors = (x_scale[0], w_scale[:1].bfloat16(), None) if per_tensor else (x_scale, w_scale[:, None], bias.to(dtype))
    y = sparse_quant_matmul(x, SparseWeight.from_dense(dense), *vectors, dtype)
    assert_within_one_step(y, reference.sparse_quant_matmul(x, dense, *vectors, dtype), vectors[2])


@pytest.mark.parametrize("m", [5, 48])
def test_the_bias_runs_along_the_outputs(device, m):
    weight, bias = SparseWeight.from_dense(random_sparse(48, 160, device)), torch.arange(48.0, device=device)
    x_scale, w_scale, _ = random_vectors(m, 48, device)
    y = sparse_quant_matmul(torch.zeros(m, 160, dtype=torch.int8, device=device), weight, x_scale, w_scale, bias)
    assert y.tolist() == [list(range(48))] * m


def test_minus_128_squared_adds_16384(device):
    dense = tap.prune_2_4(torch.tensor([[-128, 1, 2, 3]], dtype=torch.int8, device=device))
    x = torch.tensor([-128, 9, 9, 0], dtype=torch.int8, device=device)
    assert sums_of(x, SparseWeight.from_dense(dense)).tolist() == [16384]


def test_the_largest_k_cannot_overflow_even_with_a_zero_point(device):
    dense = torch.tensor([[-128, 0, 0, -128]], dtype=torch.int8, device=device).repeat(1, MAX_K // 4 + 1)
    weight, x = SparseWeight.from_dense(dense), torch.full_like(dense, -128)
    with pytest.raises(ValueError, match=f"K must be at most {MAX_K}.* got {MAX_K + 4}"):
        sums_of(x, weight)
    weight = weight.narrow(1, 0, MAX_K)
    assert sums_of(x[:, :MAX_K], weight, offset=-127 * weight.row_sums()).item() == 255 * 128 * MAX_K // 2


def test_leading_dimensions(device):
    x, dense = random_int8(2, 3, 4, 64, device=device).transpose(0, 2), random_sparse(24, 64, device)
    x_scale, w_scale = torch.rand(2, 3, 4, device=device).transpose(0, 2), torch.rand(24, device=device)
    expected = reference.sparse_quant_matmul(x, dense, x_scale, w_scale)
    for scale in (x_scale, x_scale[..., None]):
        assert torch.equal(sparse_quant_matmul(x, SparseWeight.from_dense(dense), scale, w_scale), expected)


@pytest.mark.parametrize("m", [3, 20])
def test_any_strides(device, m):
    dense, source = random_sparse(40, 64, device), random_int8(64, 160, device=device)
    packed = SparseWeight.from_dense(dense).packed
    vectors = [each.float()[::2] for each in random_vectors(2 * m, 80, device)]
    for x in (source[:m, 16:80], source[:m, 3:67], source[:, :m].T, source[:m, :128:2], source[0, :64].expand(m, 64)):
        expected = reference.sparse_quant_matmul(x, dense, *vectors, torch.float16)
        for cut in (lambda canvas: canvas[1 : m + 1, 3:43], lambda canvas: canvas[:40, :m].T):
            canvas = torch.zeros(48, 48, dtype=torch.float16, device=device)
            sparse_matmul_into(cut(canvas), x, packed, *vectors)
            assert_within_one_step(cut(canvas), expected, vectors[2])
            cut(canvas).zero_()
            assert not canvas.any()


@pytest.mark.parametrize("m", [3, 17])
def test_offsets_past_2_to_the_31(device, m):
    stride = 2**31 // (m - 1) + 16
    x = lazy_zeros(m, stride, dtype=torch.int8, device=device)[:, :64].copy_(random_int8(m, 64))
    out, dense = lazy_zeros(m, stride, dtype=torch.bfloat16, device=device)[:, :32], random_sparse(32, 64, device)
    sparse_matmul_into(out, x, SparseWeight.from_dense(dense).packed)
    assert torch.equal(out, expected_sums(x, dense).float().bfloat16())


@pytest.mark.interpreter
def test_it_is_one_launch_that_stores_each_result_once():
    weight = SparseWeight.from_dense(random_sparse(300, 256))
    with count_traffic() as traffic:
        y = sparse_quant_matmul(random_int8(130, 256), weight, *random_vectors(130, 300))
    assert (traffic.kernels, traffic.stored(y)) == (["sparse_portable"], y.nbytes)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 32, 200, 2100])
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 14336)])
def test_production_shapes_replay_in_a_graph(device, m, n, k):
    dense, x = random_sparse(n, k, device), torch.zeros(m, k, dtype=torch.bfloat16, device=device)
    weight, graph = SparseWeight.from_dense(dense), torch.cuda.CUDAGraph()
    sums_of(tap.quantize_per_token(x)[0], weight)
    with torch.cuda.graph(graph):
        sums = sums_of(tap.quantize_per_token(x)[0], weight)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(sums, expected_sums(reference.quantize_per_token(x)[0], dense))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(4, 16)}, TypeError, "quantize_per_token"),
        (
            {"x": random_int8(4, 8)},
            ValueError,
            r"x must have shape \[\.\.\., 16\] for a weight of \[N, K\] = \[8, 16\]",
        ),
        ({"weight": random_int8(8, 16)}, TypeError, "weight must be a SparseWeight, got Tensor"),
        ({"x_scale": torch.ones(8)}, ValueError, r"x_scale must have shape \[4\], or one element, got \[8\]"),
        ({"w_scale": torch.ones(4)}, ValueError, r"w_scale must have shape \[8\]"),
        ({"w_scale": 0.5}, TypeError, "w_scale must be a torch.Tensor"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[8\]"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta but x is on cpu"),
        ({"offset": torch.ones(8)}, TypeError, "offset must be torch.int32"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
        ({"out_dtype": torch.int32}, ValueError, "must be None"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(change, error, message):
    good = {"x": random_int8(4, 16), "weight": SparseWeight.zeros((8, 16)), "x_scale": torch.ones(4), "w_scale": None}
    with count_traffic() as traffic, pytest.raises(error, match=message):
        sparse_quant_matmul(**good | change)
    assert not traffic.kernels
