"""Narrow integers on the device: the rounding that every quantised operator shares."""

import triton
import triton.language as tl


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """fp32 to the nearest int8, ties to even, saturating. NaN gives -128, so let the scale carry it."""
    # Adding 1.5 * 2^23 leaves the rounded integer in the low bits of the mantissa.
    return (tl.minimum(tl.maximum(x, -128.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def peak_magnitude(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest `abs(x)` of fp32 values along an axis, or NaN if one is NaN, which `tl.max` would drop."""
    # Without their signs floats order as their bits do, with NaN on top.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)
