"""Turns narrow caches into tensor-core operands, two values to an instruction.

A quantised cache is loaded as 16-bit words, which the hardware can transpose on the way out of shared memory, as it
cannot bytes. Piece `i` of a block is field `i` of each word: every second or fourth channel. Each piece has a product
of its own, so nothing is ever interleaved in the loop. The conversions are exact.
"""

import triton
import triton.language as tl

from ...runtime import interpreted_as


@triton.constexpr_function
def widening_ptx(packing: str, piece: int, bf16: bool) -> str:
    """PTX from two words in `$1` to field `piece` of each, as two floats in `$0`."""
    both = 0x10001

    def and_xor(target: str, source: str, mask: int, flip: int) -> str:
        return f"lop3.b32 {target}, {source}, {mask * both}, {flip * both}, 0x6A;"

    if packing == "e4m3":
        # Extend each byte's sign, put exponent and mantissa where the wide type has them, and correct the bias.
        gap, rebias = (4, 0x7B80) if bf16 else (1, 0x5C00)
        body = f"prmt.b32 a, $1, 0, {0xA280 + 0x1111 * piece}; shl.b32 a, a, {8 - gap};"
        body += f"and.b32 a, a, {(0x8000 | 0x7F00 >> gap) * both}; abs.f16x2 c, a;"
        # Past 448 lies only the NaN code. A comparison that holds gives all ones, which is a NaN to add.
        body += f"mov.b32 b, {(0x7E00 >> gap) * both}; set.gt.u32.f16x2 b, c, b; mov.b32 c, {rebias * both};"
    else:
        # Under this exponent the mantissa counts in ones. The sign bit weighs negative: (base + rest) - (base + sign).
        bits = 4 if packing == "int4" else 8
        base, minus_one = (0x4300, 0xBF80) if bf16 else (0x6400, 0xBC00)
        sign = 1 << (bits - 1)
        body = f"shr.b32 a, $1, {bits * piece}; mov.b32 c, {minus_one * both};"
        if bf16 and bits == 8:
            body += and_xor("b", "a", sign - 1, base) + and_xor("a", "a", sign, base)
        else:  # the whole field fits in the mantissa, so flip its sign bit and subtract a constant
            body += and_xor("b", "a", 2 * sign - 1, base | sign) + f"mov.b32 a, {(base | sign) * both};"
    return f"{{ .reg .b32 a, b, c; {body} fma.rn.{'bf16x2' if bf16 else 'f16x2'} $0, a, c, b; }}"


def _field(
    words: tl.tensor, PACKING: tl.constexpr, PIECE: tl.constexpr, DTYPE: tl.constexpr, HERE: tl.constexpr
) -> tl.tensor:
    bits = 4 if PACKING == "int4" else 8
    field = ((words << (16 - bits * (PIECE + 1))) >> (16 - bits)).to(tl.int8)
    return (field.to(tl.float8e4nv, bitcast=True) if PACKING == "e4m3" else field).to(tl.float32).to(DTYPE)


@interpreted_as(_field)
@triton.jit
def widen(
    words: tl.tensor, PACKING: tl.constexpr, PIECE: tl.constexpr, DTYPE: tl.constexpr, HERE: tl.constexpr
) -> tl.tensor:
    """Triton moves the conversion to each product that uses it, unless it must be done `HERE`."""
    ptx: tl.constexpr = widening_ptx(PACKING, PIECE, DTYPE.is_bf16())
    return tl.inline_asm_elementwise(ptx, "=r,r", [words], DTYPE.value, is_pure=not HERE, pack=2)


@triton.jit
def as_operand(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert element by element, what cannot be read as words."""
    if x.dtype.is_fp8():
        x = x.to(tl.float16).to(tl.float32)  # Triton's direct way to bf16 needs sm_90
    return x.to(DTYPE)
