"""The decoders' compiled PTX, inline assembly included, run on every code in the numpy model."""

import pytest
import torch
import triton
import triton.language as tl

import triton_ascend_port as tap
from tests.gemm.half_precision import INSTRUCTIONS_ADDED
from tests.sparse.ptx_model import modelled
from tests.sparse.ptx_model.warp import INSTRUCTIONS
from triton_ascend_port.gemm.decoders import decode, load_factors, word_order
from triton_ascend_port.gemm.operands import Span, as_matrix, load_tile, span, store_tile
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.runtime import CARDS, launch

pytestmark = pytest.mark.compiles

BF16, FP16 = torch.bfloat16, torch.float16
N, K = 32, 64


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    for name, function in INSTRUCTIONS_ADDED.items():
        monkeypatch.setitem(INSTRUCTIONS, name, function)


@triton.jit
def decode_kernel(codes, decoder, out, ROWS: tl.constexpr, BYTES: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    channels, offset = span(0, N, N), None
    scale = load_factors(decoder.scale, channels, 0, K, decoder.GROUP, K)
    if decoder.offset is not None:
        offset = load_factors(decoder.offset, channels, 0, K, decoder.GROUP, K)
    tile = load_tile(codes, span(0, ROWS, ROWS), span(0, BYTES, BYTES))
    columns = span(0, K, K)
    if tile.dtype.is_int16():
        columns = Span(tl.reshape(word_order(columns.at[None, :], K // BYTES), (K,)), columns.inside)
    store_tile(out, channels, columns, decode(tile, decoder, scale, offset, out.data.dtype.element_ty))


def decoded(format, dtype, has_offset, words=False, **model):
    """What the PTX gives and what it should, for a weight with every byte at every place in a word."""
    rows, count = {"int4": (N, K // 2), "int4_n": (N // 2, K)}.get(format, (N, K))
    codes = torch.stack([torch.randperm(rows * count // 4) for _ in range(4)], 1).to(torch.uint8).view(rows, count)
    if format.startswith("int4"):
        along = codes if format == "int4" else codes.T
        values = (torch.stack([along & 15, along >> 4], 2).flatten(1).char() ^ 8) - 8
        data = tap.pack_int4(values)
        data, values = (data, values) if format == "int4" else (data.T, values.T)
    else:
        data = values = codes.view({"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[format])
    scale, offset = torch.randn(N, 2).to(dtype), torch.randn(N, 2).to(dtype) if has_offset else None
    weight, out = tap.QuantizedWeight(data, scale, offset, group_size=32, format=format), torch.empty(N, K, dtype=dtype)
    stored = weight.codes.view(torch.int16) if words else weight.codes
    arguments = as_matrix(stored), weight.decoder(CARDS[90]), as_matrix(out), *stored.shape, N, K
    with modelled(**model):
        launch(decode_kernel, (1,), out.device, *arguments, num_warps=1)
    return out, reference.dequantize(values.float(), scale, offset, 32, dtype)


@pytest.mark.parametrize(
    ("format", "dtype", "has_offset"),
    [
        *((format, dtype, False) for format in ("int8", "int4") for dtype in (BF16, FP16)),
        *(("int8", BF16, True), ("int4", FP16, True), ("int4_n", BF16, False)),
        *(("e4m3", BF16, False), ("e5m2", BF16, False)),
    ],
    ids=str,
)
def test_every_code_decodes_exactly(format, dtype, has_offset):
    torch.testing.assert_close(*decoded(format, dtype, has_offset), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "has_offset"), [(BF16, False), (FP16, False), (BF16, True)], ids=str)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_every_word_decodes_exactly(format, dtype, has_offset):
    torch.testing.assert_close(*decoded(format, dtype, has_offset, words=True), rtol=0, atol=0)


@pytest.mark.parametrize(("format", "right", "wrong"), [("int4", "0x6A", "0xEA"), ("int8", "0x4140", "0x4041")])
def test_a_wrong_truth_table_or_selector_is_caught(format, right, wrong):
    assert not torch.equal(*decoded(format, BF16, False, edit=lambda ptx: ptx.replace(right, wrong)))
