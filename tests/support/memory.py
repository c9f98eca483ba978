"""Makes mistakes with memory visible."""

import mmap

import torch


def poison_empty_tensors():
    """From now on, `torch.empty` gives NaN, or the largest integer: an unwritten result cannot pass by luck."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def lazy_zeros(*shape, dtype, device):
    """Zeros that on the CPU cost only the pages touched, for offsets past 2^31."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
