import torch
import triton
import triton.language as tl

from triton_ascend_port.gemm.quantized import peak_magnitude, round_to_int8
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
