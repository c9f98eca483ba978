import pytest
import torch
import triton
import triton.language as tl

from triton_ascend_port.gemm.quantized import divide_rows, peak_magnitude, round_to_int8
from triton_ascend_port.runtime import launch


@triton.jit
def narrow_kernel(x, rounded, peaks):
    at = tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(rounded + at, round_to_int8(tl.load(x + at)))
    tl.store(peaks + tl.arange(0, 2), peak_magnitude(tl.load(x + at), 1))


def test_rounding_and_peaks(device):
    x = torch.tensor([0.5, 1.5, -2.5, -300, 127.5, float("inf"), -0.51, float("nan")], device=device)
    rounded = torch.empty(8, dtype=torch.int8, device=device)
    peaks = torch.empty(2, device=device)
    launch(narrow_kernel, (1,), device, x, rounded, peaks)
    assert rounded.tolist() == [0, 2, -2, -128, 127, 127, -1, -128]
    assert peaks[0] == 300
    assert peaks[1].isnan()


@triton.jit
def divide_kernel(x, scales, quotients):
    at = tl.arange(0, 1024)[:, None] * 512 + tl.arange(0, 512)[None, :]
    values = tl.load(x + at)
    tl.store(quotients + at, divide_rows(values, tl.load(scales + tl.arange(0, 1024)), peak_magnitude(values, 1)))


@pytest.mark.interpreter
@pytest.mark.parametrize("magnitude", [2.0**-135, 2.0**-58, 1.0, 2.0**50, 2.0**119])
def test_a_shared_reciprocal_divides_exactly_even_beside_ties(magnitude):
    scales = (1 + torch.rand(1024)) * magnitude
    scales[:8] = (2 - torch.arange(1, 9) * 2.0**-23) * magnitude  # mantissas of all ones are the hardest
    ties = (torch.arange(-128, 128) + 0.5) * scales[:, None]
    x = torch.cat([ties, ties.nextafter(torch.randn_like(ties) * torch.inf)], 1)
    quotients = torch.empty_like(x)
    launch(divide_kernel, (1,), x.device, x, scales, quotients)
    assert torch.equal(quotients, x / scales[:, None])
    assert not torch.equal(x * (1 / scales[:, None]), x / scales[:, None])
