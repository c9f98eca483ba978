"""From an accumulator to a result. Purely elementwise, so that Gluon kernels can call it too."""

import triton
import triton.language as tl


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
