"""Lets a kernel's launch overlap the end of the one before it in the stream. Only for a `Card` that `chains`."""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .interpreter import interpreted_as


@interpreted_as(lambda: None)
@triton.jit
def let_next_kernel_start() -> None:
    """If that one has `launch_pdl`."""
    gdc_launch_dependents()


@interpreted_as(lambda: None)
@triton.jit
def wait_for_previous_kernel() -> None:
    """A kernel with `launch_pdl` touches no memory before this."""
    gdc_wait()
