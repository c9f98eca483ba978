import torch
import triton
import triton.language as tl

from triton_ascend_port.gemm.quantized import peak_magnitude, round_to_int8, unpack_int4
from triton_ascend_port.runtime import launch


@triton.jit
def narrow_kernel(x, word, rounded, peaks, nibbles):
    at = tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(rounded + at, round_to_int8(tl.load(x + at)))
    tl.store(peaks + tl.arange(0, 2), peak_magnitude(tl.load(x + at), 1))
    tl.store(nibbles + tl.arange(0, 8), unpack_int4(tl.load(word + tl.arange(0, 4))))


def test_rounding_peaks_and_nibbles(device):
    x = torch.tensor([0.5, 1.5, -2.5, -300, 127.5, float("inf"), -0.51, float("nan")], device=device)
    word = torch.tensor([0x87654321], device=device).view(torch.int8)
    rounded, nibbles = torch.empty(2, 8, dtype=torch.int8, device=device)
    peaks = torch.empty(2, device=device)
    launch(narrow_kernel, (1,), device, x, word, rounded, peaks, nibbles)
    assert rounded.tolist() == [0, 2, -2, -128, 127, 127, -1, -128]
    assert peaks[0] == 300
    assert peaks[1].isnan()
    assert nibbles.tolist() == [1, 2, 3, 4, 5, 6, 7, -8]
