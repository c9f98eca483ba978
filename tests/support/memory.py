"""Makes mistakes with memory visible."""

import contextlib
import mmap

import torch
from torch.overrides import TorchFunctionMode

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names from 3.13
_GUARD, _GUARD_BYTES = 0xA5, 1 << 14
_FACTORIES = (torch.empty, torch.empty_like, torch.zeros, torch.Tensor.new_empty, torch.Tensor.new_zeros)


def poison_empty_tensors():
    """From now on, `torch.empty` gives NaN, or the largest integer: an unwritten result cannot pass by luck."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def lazy_zeros(*shape, dtype, device):
    """Zeros that on the CPU cost only the pages touched, for offsets past 2^31."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
    pages = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@contextlib.contextmanager
def guarded():
    """Put guard bytes round every tensor that this thread makes in the block, and check them at its end.

    That covers results and workspaces, and the windows of `run_local`. Yields the list of `(bytes, start, end)`.
    """
    with _Guards() as mode:
        yield mode.made
    for whole, start, end in mode.made:
        for side, guard in ("before", whole[:start]), ("after", whole[end:]):
            assert (guard == _GUARD).all(), f"a store landed {side} a tensor of {end - start} bytes"


class _Guards(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        plain = function(*args, **(kwargs or {}))
        if function not in _FACTORIES or plain.is_meta or plain.is_pinned():
            return plain
        nbytes = plain.untyped_storage().nbytes()
        whole = torch.full((nbytes + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=plain.device)
        self.made.append((whole, _GUARD_BYTES, _GUARD_BYTES + nbytes))
        offset = _GUARD_BYTES // plain.element_size()
        return plain.new_empty(0).set_(whole.untyped_storage(), offset, plain.shape, plain.stride()).copy_(plain)
