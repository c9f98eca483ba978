"""Turns a tile of stored weights into the activations' dtype: `(value + offset) * scale` in fp32, rounded once."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import interpreted_as
from .operands import Matrix, Span, load_tile


class Decoder(NamedTuple):
    """How to read a weight whose `Matrix` holds uint8 codes, or int16 words of two int8 or four int4 along K."""

    scale: Matrix  # [N, groups]
    offset: Matrix | None
    table: tl.tensor | None  # the value of each of the 256 codes, for the format "table"
    FORMAT: tl.constexpr  # "int8", "e4m3", "e5m2", "table", or two to a byte along K ("int4") or along N ("int4_n")
    GROUP: tl.constexpr  # elements of K that share a scale; 0 for all of them


@triton.jit
def load_factors(
    factors: Matrix, cols: Span, k: tl.tensor, k_end: tl.tensor, GROUP: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """The scales or offsets `[N, runs]` of the `K` elements from `k`, which fall into equal runs within one group."""
    if GROUP == 0:
        return tl.load(factors.data + cols.at * factors.row_stride, cols.inside, 0.0)[:, None]
    else:
        RUN: tl.constexpr = min(GROUP & -GROUP, K)
        starts = k + tl.arange(0, K // RUN) * RUN
        return load_tile(factors, cols, Span((starts // GROUP).to(tl.int64), starts < k_end))


@triton.jit
def decode(codes: tl.tensor, decoder: Decoder, scale: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile of codes as `[N, K]` weights, in `word_order` if it is words. The factors come from `load_factors`."""
    # Every value is exact in DTYPE, so a product in DTYPE rounds as one in fp32 does, and takes two at a time.
    WORK: tl.constexpr = DTYPE if offset is None and scale.dtype == DTYPE else tl.float32
    values = _values(codes, decoder, WORK)
    runs = tl.reshape(values, (scale.shape[0], scale.shape[1], values.shape[1] // scale.shape[1]))
    if offset is not None:
        runs += offset.to(WORK)[:, :, None]
    return tl.reshape(runs * scale.to(WORK)[:, :, None], values.shape).to(DTYPE)


@triton.jit
def word_order(x: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """`[M, K]` in the order in which words of `FIELDS` values decode: field 0 of eight words, then field 1, and so on.

    No column leaves its group of scales.
    """
    words = tl.reshape(x, (x.shape[0], x.shape[1] // (8 * FIELDS), 8, FIELDS))
    return tl.reshape(tl.permute(words, (0, 1, 3, 2)), x.shape)


@triton.jit
def _values(codes: tl.tensor, decoder: Decoder, DTYPE: tl.constexpr) -> tl.tensor:
    if codes.dtype.is_int16():
        return _from_words(codes, decoder.FORMAT, tl.float16 if DTYPE.is_fp32() else DTYPE).to(DTYPE)
    elif decoder.FORMAT == "int8":
        return _from_int8(codes, DTYPE)
    elif decoder.FORMAT == "int4":
        return _from_int4(codes, DTYPE)
    elif decoder.FORMAT == "int4_n":
        return _from_int4(codes.T, DTYPE).T
    elif decoder.FORMAT == "e4m3":
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    elif decoder.FORMAT == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(DTYPE)
    else:
        return tl.load(decoder.table + codes.to(tl.int32)).to(DTYPE)


# Conversion instructions run at an eighth of the rate of arithmetic. So integers are written into the mantissa of a
# power of two whose last place is worth 1, and that power is subtracted.


@triton.jit
def _from_int8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp32():
        return (codes.to(tl.int32) ^ 0x4B000080).to(DTYPE, bitcast=True) - (2.0**23 + 128)
    else:
        even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
        return _low_bytes(_spread((even.to(tl.uint16) | odd.to(tl.uint16) << 8).to(tl.int32)), DTYPE)


@triton.jit
def _from_int4(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    wide = codes.to(tl.int32)
    if DTYPE.is_fp32():
        low = _splice(wide, 0x0F, 0x4B000008).to(DTYPE, bitcast=True) - (2.0**23 + 8)
        high = _splice(wide, 0xF0, 0x49000080).to(DTYPE, bitcast=True) - (2.0**19 + 8)
        return tl.interleave(low, high)
    else:
        return _low_nibbles(wide * 0x1001, DTYPE)


@triton.jit
def _from_words(words: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """int16 words as `[N, K]` in `word_order`: the same field of two neighbours makes a pair of 16-bit floats."""
    N: tl.constexpr = words.shape[0]
    FIELDS: tl.constexpr = 4 if FORMAT == "int4" else 2
    pairs = _pack(*tl.split(tl.reshape(words, (N, words.shape[1] // 2, 2))))
    fields = tl.join(pairs, pairs >> 8)
    if FORMAT == "int4":
        fields = tl.join(fields, tl.join(pairs >> 4, pairs >> 12))
    fields = tl.permute(tl.reshape(fields, (N, words.shape[1] // 8, 4, FIELDS)), (0, 1, 3, 2))
    fields = tl.reshape(fields, (N, FIELDS * words.shape[1] // 2))
    if FORMAT == "int4":
        return _low_nibbles(fields, DTYPE)
    else:
        return _low_bytes(fields, DTYPE)


@triton.jit
def _low_bytes(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The int8 at the bottom of each half of int32 `[..., n]`, as 16-bit floats `[..., 2n]`."""
    if DTYPE.is_bf16():  # too short for eight bits, so this is the low seven, less the sign bit's 128
        low, sign = _splice(words, 0x7F007F, 0x43004300), _splice(words, 0x800080, 0x43004300)
        return _halves(low, DTYPE) - _halves(sign, DTYPE)
    else:
        return _halves(_splice(words, 0xFF00FF, 0x64806480), DTYPE) - (1024.0 + 128)


@triton.jit
def _low_nibbles(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The int4 at the bottom of each half of int32 `[..., n]`, as 16-bit floats `[..., 2n]`."""
    if DTYPE.is_bf16():
        return _halves(_splice(words, 0xF000F, 0x43084308), DTYPE) - (128.0 + 8)
    else:
        return _halves(_splice(words, 0xF000F, 0x64086408), DTYPE) - (1024.0 + 8)


@interpreted_as(lambda words, mask, bits: words & mask ^ bits)
@triton.jit
def _splice(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """`words & MASK ^ BITS` in one instruction, where ptxas would take two."""
    operands = [words, tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, BITS, tl.int32)]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, tl.int32, True, 1)


@interpreted_as(lambda words: words & 0xFF | (words & 0xFF00) << 8)
@triton.jit
def _spread(words: tl.tensor) -> tl.tensor:
    """The two low bytes of each word, one to each half."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4140;", "=r,r", [words], tl.int32, True, 1)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """int32 `[..., n]` as the 16-bit floats `[..., 2n]` that its registers already hold."""
    low, high = _unpack(words)
    return tl.interleave(low, high).to(DTYPE, bitcast=True)


@interpreted_as(lambda low, high: low.to(tl.int32) & 0xFFFF | high.to(tl.int32) << 16)
@triton.jit
def _pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The reverse of `_unpack`, and as free."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)


@interpreted_as(lambda words: (words.to(tl.int16), (words >> 16).to(tl.int16)))
@triton.jit
def _unpack(words: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """A move, which ptxas cancels against the next pairing. Shifts would stay."""
    return tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), True, 1)
