"""From an accumulator to a result. `scale_and_shift` is purely elementwise, so that Gluon kernels can call it too."""

from typing import NamedTuple

import triton
import triton.language as tl

from .operands import Matrix, Span, Vector, load_tile, load_vector


class Epilogue(NamedTuple):
    w_scale: Vector | None = None  # [N]
    x_scale: Vector | None = None  # [M]
    bias: Vector | None = None  # [N]; an int32 one is added before the scales
    addend: Matrix | None = None  # [M, N]; added to the rounded result


@triton.jit
def scale_and_shift(acc: tl.tensor, w_scale: tl.tensor, x_scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """`(acc * w_scale) * x_scale + bias` in fp32. Each of the last three broadcasts against `acc`, or is None."""
    result = acc.to(tl.float32)
    if w_scale is not None:
        result *= w_scale.to(tl.float32)
    if x_scale is not None:
        result *= x_scale.to(tl.float32)
    if bias is not None:
        result += bias.to(tl.float32)
    return result


@triton.jit
def finish_tile(
    acc: tl.tensor,
    epilogue: Epilogue,
    rows: Span,
    cols: Span,
    DTYPE: tl.constexpr,
    x_scale_start: tl.tensor = 0,
    w_scale_start: tl.tensor = 0,
    bias_start: tl.tensor = 0,
) -> tl.tensor:
    """Load what `epilogue` holds for a tile, apply it, and round to `DTYPE`. The starts are `load_vector`'s."""
    w_scale = None
    x_scale = None
    bias = None
    if epilogue.w_scale is not None:
        w_scale = load_vector(epilogue.w_scale, cols, w_scale_start)[None, :]
    if epilogue.x_scale is not None:
        x_scale = load_vector(epilogue.x_scale, rows, x_scale_start)[:, None]
    if epilogue.bias is not None:
        if epilogue.bias.data.dtype.element_ty == tl.int32:
            acc += load_vector(epilogue.bias, cols, bias_start)[None, :]
        else:
            bias = load_vector(epilogue.bias, cols, bias_start)[None, :]
    result = scale_and_shift(acc, w_scale, x_scale, bias).to(DTYPE)
    if epilogue.addend is not None:
        result += load_tile(epilogue.addend, rows, cols)
    return result
