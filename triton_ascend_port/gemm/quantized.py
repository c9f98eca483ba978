"""Narrow integers on the device: the rounding that every quantised operator shares."""

import triton
import triton.language as tl

_MAX_K = 131072  # this many products of -128 and -128 reach 2^31

_BIAS = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits of the mantissa


def check_int8_depth(k: int) -> None:
    if k >= _MAX_K:
        raise ValueError(f"K must be below {_MAX_K} for int8 x, or the int32 sums could overflow, got {k}")


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """fp32 to the nearest int8, ties to even, saturating. NaN gives -128, so let the scale carry it."""
    return _biased(x).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def round_like_int8(x: tl.tensor) -> tl.tensor:
    """`round_to_int8(x)` as fp32, with no conversion either way."""
    return _biased(x) - _BIAS


@triton.jit
def _biased(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -128.0), 127.0) + _BIAS


@triton.jit
def divide_rows(x: tl.tensor, scale: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """`x / scale[:, None]`, correctly rounded from 2^-20 to 2^120. `peak` bounds each row's magnitudes.

    `tl.div_rn` takes 13 instructions and a branch for each element, and a slow path for each zero. A row can share its
    reciprocal, and one correction by the exact remainder then gives the same bits, if nothing overflows or underflows.
    """
    ordinary = (tl.abs(scale) > 2.0**-60) & (tl.abs(scale) < 2.0**60) & (peak < 2.0**60)
    if tl.min(ordinary.to(tl.int32)) == 0:
        x = tl.minimum(tl.maximum(tl.div_rn(x, scale[:, None]), -(2.0**120)), 2.0**120)
        scale = tl.full(scale.shape, 1.0, tl.float32)
    reciprocal = tl.broadcast_to(tl.div_rn(1.0, scale)[:, None], x.shape)
    rough = x * reciprocal
    return tl.fma(tl.fma(tl.broadcast_to(-scale[:, None], x.shape), rough, x), reciprocal, rough)


@triton.jit
def peak_magnitude(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest `abs(x)` of fp32 values along an axis, or NaN if one is NaN, which `tl.max` would drop."""
    # Without their signs floats order as their bits do, with NaN on top.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)
