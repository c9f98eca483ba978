"""Makes the interpreter compute what a GPU computes.

Triton's interpreter holds bf16 and fp8 values as unsigned integers, and adds, multiplies and converts those
integers wrongly without a word. Correcting that here lets every kernel be plain Triton.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle, _get_np_dtype

# The float types that numpy lacks: (torch's type, torch's type for the bits).
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}

_numpy_dtypes: dict[str, np.dtype] = {}


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """Triton's own lookup, cached: it rebuilds its table of types on every call."""
    name = dtype.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _get_np_dtype(dtype)
    return _numpy_dtypes[name]


def is_narrow(dtype: tl.dtype) -> bool:
    return dtype.scalar.name in _NARROW


def _values(handle: TensorHandle) -> np.ndarray:
    if not is_narrow(handle.dtype):
        return handle.data
    return torch.from_numpy(handle.data.copy()).view(_NARROW[handle.dtype.scalar.name][0]).float().numpy()


def _rounded(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    dtype = dtype.scalar
    if not is_narrow(dtype):
        return TensorHandle(values.astype(numpy_dtype(dtype)), dtype)
    narrow, bits = _NARROW[dtype.name]
    wide = torch.from_numpy(values.astype(np.float32))
    if dtype.is_fp8():  # cvt.satfinite
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(bits).numpy(), dtype)


class GpuArithmetic(InterpreterBuilder):
    # The overflow checks feed a device_assert that does nothing, and would triple the cost of integer arithmetic.
    OPTIONS = dataclasses.replace(InterpreterOptions(), sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return _rounded(np.array([value]), tl.bfloat16)

    def cast_impl(self, src: TensorHandle, dst_type: tl.dtype) -> TensorHandle:
        return _rounded(_values(src), dst_type)

    def create_fp_to_fp(self, src: TensorHandle, dst_type: tl.dtype, rounding_mode: Any) -> TensorHandle:
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        return self.cast_impl(src, dst_type)

    def unary_op(self, arg: TensorHandle, op: Callable) -> TensorHandle:
        return _rounded(op(_values(arg)), arg.dtype) if is_narrow(arg.dtype) else super().unary_op(arg, op)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Callable) -> TensorHandle:
        if not is_narrow(lhs.dtype):
            result = super().binary_op(lhs, rhs, op)
            # A comparison keeps its operands' type, which would later pass for a float or a pointer.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result
        values = op(_values(lhs), _values(rhs))
        return _rounded(values, tl.int1 if values.dtype == np.bool_ else lhs.dtype)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        product, addend = _values(x).astype(np.float64) * _values(y), _values(z)
        total = product + addend
        kept = total - product
        lost = (product - (total - kept)) + (addend - kept)
        # An inexact sum moves to its odd neighbour, or rounding it again could take it for a tie.
        moves = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
        return _rounded(np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total), z.dtype)

    def create_dot(self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, *precision: Any) -> TensorHandle:
        # float64 has a BLAS routine, sums int8 products exactly, and hides the order that BLAS's threads add in.
        product = _values(a).astype(np.float64) @ _values(b).astype(np.float64)
        return TensorHandle(product.astype(acc.data.dtype) + acc.data, acc.dtype.scalar)

    # max.f32 and min.f32 drop a NaN operand.
    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_clampf(self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        quiet = nans == ir.PROPAGATE_NAN.NONE
        above: Callable = np.fmax if quiet else np.maximum
        below: Callable = np.fmin if quiet else np.minimum
        return self.binary_op(self.binary_op(x, low, above), high, below)


def in_fp32(fold: Callable) -> Callable:
    """Wrap the interpreter's `reduce` or `associative_scan`, which bypass the builder."""

    def widened(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, tl.tensor) and is_narrow(input.dtype):
            return fold(input.to(tl.float32), *args, **kwargs).to(input.dtype)
        return fold(input, *args, **kwargs)

    return widened
