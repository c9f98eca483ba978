"""The whole matmul on one rank, and each weight decoder."""

import itertools
import math

import pytest
import torch

import triton_ascend_port as tap
from tests.support.memory import lazy_zeros
from triton_ascend_port.gemm.epilogue import Epilogue
from triton_ascend_port.gemm.plan import plan_tiles
from triton_ascend_port.gemm.product import matmul
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.runtime import CARDS, assume, describe, interleaved

BF16, FP16 = torch.bfloat16, torch.float16


def product(x, weight, arrivals=None):
    out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32 if x.dtype == torch.int8 else x.dtype)
    matmul(x, weight, Epilogue(), out, arrivals)
    return out


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (17, 65, 130), (100, 70, 64), (260, 300, 144), (130, 40, 100)])
@pytest.mark.parametrize("dtype", [FP16, torch.int8], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_shape_and_strides(m, n, k, dtype, transposed, device):
    x, weight = (torch.randint(-4, 5, (rows, k)).to(device, dtype) for rows in (m, n))
    if transposed:
        x, weight = x.T.contiguous().T, weight.T.contiguous().T
    assert_equal(product(x, weight).float(), x.float() @ weight.float().T)


def test_split_k_gives_the_same_bits_in_any_order_of_arrival(device):
    x, weight = torch.randn(5, 2200).to(device, BF16), torch.randn(40, 2200).to(device, BF16)
    assert plan_tiles(describe(device), 5, 40, 2200, 2, split=True).splits >= 4
    arrivals, results = torch.zeros(4, dtype=torch.int32, device=device), []
    for seed in range(4):
        results.append(torch.empty(5, 40, device=device))
        with interleaved(seed):
            matmul(x, weight, Epilogue(), results[-1], arrivals)
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], (x.double() @ weight.double().T).float(), rtol=1e-4, atol=1e-3)
    assert not arrivals.any()


def test_rows_past_two_to_the_31(device):
    memory = lazy_zeros(3, 2**30 + 16, dtype=torch.int8, device=device)
    x = memory[:, :32].copy_(torch.randint(-9, 9, (3, 32)))
    assert_equal(product(x, x), x.float() @ x.float().T)


def decoded(weight, dtype):
    """Through an identity matrix, which shows each weight's own rounding."""
    return product(torch.eye(weight.shape[1], dtype=dtype, device=weight.device), weight).T


@pytest.mark.parametrize(
    ("format", "factors", "group_size", "has_offset", "dtype", "k"),
    [
        ("int8", (1,), 0, False, BF16, 40),
        ("int8", (24,), 0, False, FP16, 40),
        ("int8", (24, 1), 0, True, BF16, 40),
        ("int8", (24, 3), 96, True, FP16, 200),
        ("int4", (24,), 0, False, BF16, 56),
        ("int4", (24, 2), 32, False, FP16, 56),
        ("int4", (24, 2), 128, True, BF16, 136),
        ("int4_n", (24, 2), 32, False, BF16, 45),
        ("int4_n", (1,), 0, True, FP16, 70),
    ],
    ids=str,
)
def test_integer_weights_round_once(format, factors, group_size, has_offset, dtype, k, device):
    count = 256 if format == "int8" else 16
    values = (torch.randperm(24 * k).view(24, k) % count - count // 2).to(device, torch.int8)
    scale = torch.randn(factors).to(device, dtype)
    offset = torch.randn(factors).to(device, dtype) if has_offset else None
    data = values if format == "int8" else tap.pack_int4(values) if format == "int4" else tap.pack_int4(values.T).T
    weight = tap.QuantizedWeight(data, scale, offset, group_size=group_size, format=format)
    assert_equal(decoded(weight, dtype), reference.dequantize(values, scale, offset, group_size, dtype))


@pytest.mark.parametrize(
    ("m", "k", "group_size", "has_offset", "dtype"),
    [(1, 8, 0, False, BF16), (32, 296, 64, False, FP16), (16, 1032, 128, True, BF16), (5, 1024, 128, False, BF16)],
    ids=str,
)
@pytest.mark.parametrize("bits", [4, 8])
def test_words_meet_the_right_columns_of_few_rows(bits, m, k, group_size, has_offset, dtype, device):
    values, x = torch.randint(-8, 8, (24, k)).to(device, torch.int8), torch.randint(-3, 4, (m, k)).to(device, dtype)
    scale = torch.randint(1, 5, (24, -(-k // (group_size or k)))).to(device, dtype)
    offset = 2 - scale if has_offset else None
    weight = tap.QuantizedWeight(tap.pack_int4(values) if bits == 4 else values, scale, offset, group_size=group_size)
    assert weight.codes_for(m, dtype).dtype == torch.int16
    exact = x.double() @ reference.dequantize(values, scale, offset, group_size, dtype).double().T
    assert_equal(product(x, weight), exact.to(dtype))


@pytest.mark.parametrize(
    "cut",
    [lambda w: w[:, :63], lambda w: w[:, 1:65], lambda w: w.flatten()[: 24 * 65].view(24, 65)[:, :64], torch.t],
    ids=["odd K", "odd start", "odd rows", "transposed"],
)
def test_int8_that_is_not_in_words_is_read_as_bytes(cut, device):
    values = cut(torch.randint(-128, 128, (24, 66)).to(device, torch.int8))
    x = torch.randint(-3, 4, (2, values.shape[1])).to(device, BF16)
    weight = tap.QuantizedWeight(values, x.new_ones(1))
    assert_equal(product(x, weight), (x.double() @ values.double().T).to(BF16))


@pytest.mark.parametrize(
    ("stored", "dtype", "tabled"),
    [
        (torch.float8_e4m3fn, BF16, False),
        (torch.float8_e4m3fn, FP16, True),
        (torch.float8_e5m2, BF16, False),
        (torch.uint8, BF16, True),
        (torch.uint8, FP16, True),
    ],
    ids=str,
)
def test_every_code_of_an_8_bit_float(stored, dtype, tabled, device):
    codes = torch.arange(256).to(torch.uint8).view(256, 1).view(stored)
    values = reference.hifloat8(codes) if stored == torch.uint8 else codes.float()
    scale = torch.tensor([0.7], dtype=dtype)
    weight = tap.QuantizedWeight(codes, scale, format="hifloat8" if stored == torch.uint8 else None).to(device)
    with assume(describe(device)._replace(arch=80) if tabled else describe(device)):
        out = decoded(weight, dtype).cpu()
    expected = reference.dequantize(values, scale, None, 0, dtype)
    finite = values.isfinite()
    assert_equal(out[finite], expected[finite])
    assert not out[~finite].isfinite().any()


def test_worked_values():
    codes = {0x00: 0, 0x08: 1, 0x18: 0.5, 0x40: 16, 0x6E: 32768, 0x7E: 2**-15, 0x01: 2**-22, 0x6F: math.inf, 0x88: -1}
    assert reference.hifloat8(torch.tensor(list(codes))).tolist() == list(codes.values())
    assert reference.hifloat8(torch.tensor(0x80)).isnan()
    assert tap.pack_int4(torch.tensor([1, 2, 3, 4, 5, 6, 7, -8])).item() % 2**32 == 0x87654321


@pytest.mark.parametrize(("dtype", "n0"), [(FP16, 16), (torch.int8, 32), (torch.int32, 8)], ids=str)
def test_nz_order(dtype, n0):
    matrix = torch.randint(1, 99, (20, 37)).to(dtype)
    blocks = torch.zeros(-(-37 // n0), 2, 16, n0, dtype=dtype)
    k, n = torch.meshgrid(torch.arange(20), torch.arange(37), indexing="ij")
    blocks[n // n0, k // 16, k % 16, n % n0] = matrix
    assert torch.equal(tap.from_nz(blocks, (20, 37)), matrix)
    with pytest.raises(ValueError, match="blocks must have shape"):
        tap.from_nz(blocks, (37, 20))


INT8, ONE = torch.zeros(4, 64, dtype=torch.int8), torch.ones(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tap.QuantizedWeight(INT8.float(), ONE), "data must be"),
        (lambda: tap.QuantizedWeight(INT8.byte(), ONE), "format must be 'hifloat8'"),
        (lambda: tap.QuantizedWeight(INT8, torch.ones(64)), r"scale must have one element or shape \[4\]"),
        (lambda: tap.QuantizedWeight(INT8, torch.ones(2, 4), group_size=32), r"scale must have shape \[4, 2\]"),
        (lambda: tap.QuantizedWeight(INT8, ONE, group_size=48), "group_size must be a multiple of 32"),
        (lambda: tap.QuantizedWeight(INT8.to(torch.float8_e5m2), ONE, ONE), "offset is for int8 and int4"),
        (lambda: tap.pack_int4(INT8 - 9), r"-8\.\.7, got -9"),
        (lambda: tap.pack_int4(INT8[:, :9]), "multiple of 8"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(("m", "n", "block_n"), [(4096, 1280, 128), (3072, 1280, 256), (4096, 7168, 256)])
def test_tiles_narrow_only_where_the_last_wave_would_be_thin(m, n, block_n):
    plan = plan_tiles(CARDS[90], m, n, 8192, 2, fill_waves=True)
    tiles = m // plan.block_m * n // plan.block_n
    assert (plan.block_n, plan.block_k, plan.splits, plan.residents) == (block_n, 64, 1, 1)
    assert tiles / (132 * math.ceil(tiles / 132)) > 0.8


def test_fused_and_serial_plans_split_k_alike():
    for m, n in itertools.product((16, 100, 128, 200), range(256, 30000, 256)):
        alone, paired = (plan_tiles(CARDS[90], m, n, 8192, 2, split=True, paired=each) for each in (False, True))
        assert (alone.splits, alone.block_k) == (paired.splits, paired.block_k)


@pytest.mark.parametrize("code_bits", [0, 8, 4])
@pytest.mark.parametrize(("n", "k"), [(8192, 3584), (1280, 8192), (7168, 8192)])
def test_decode_reaches_most_sms(n, k, code_bits):
    plan = plan_tiles(CARDS[90], 16, n, k, 2, split=True, code_bits=code_bits)
    assert 110 <= n // plan.block_n * plan.splits <= 132 * plan.residents
