"""Counts the bytes that interpreted kernels move."""

import contextlib

import numpy as np

from triton_ascend_port.runtime.interpreter import Executor, executed_by


class Traffic(Executor):
    def __init__(self):
        self.kernels = []  # the name of each launch
        self._accesses = []

    def run(self, name, programs):
        self.kernels.append(name)
        super().run(name, programs)

    def access(self, kind, pointers, mask):
        addresses = pointers.data.ravel() if mask is None else pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        self._accesses.append((kind, addresses, max(1, pointers.get_element_ty().primitive_bitwidth // 8)))

    def loaded(self, tensor):
        """Bytes loaded from the span of memory that `tensor` covers."""
        return self._count("load", tensor)

    def stored(self, tensor):
        return self._count("store", tensor)

    def atomic(self, tensor):
        return self._count("atomic", tensor)

    def _count(self, wanted, tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        return sum(
            width * int(((addresses >= start) & (addresses < end)).sum())
            for kind, addresses, width in self._accesses
            if kind == wanted
        )


@contextlib.contextmanager
def count_traffic():
    traffic = Traffic()
    with executed_by(traffic):
        yield traffic
