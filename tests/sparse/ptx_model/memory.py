"""Global and shared memory, and the barriers that live in the latter."""

import collections
import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SHARED_BASE = 1024  # the hardware keeps the first KiB


class Fault(Exception):
    """The kernel did something that a GPU does not allow, or that has no defined result."""


def require(condition, message):
    if not condition:
        raise Fault(message)


def swizzled(addresses, width):
    """Where a byte of a tile lies, when its rows are `width` bytes wide."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses


class TensorMap(NamedTuple):
    address: int
    shape: list[int]
    row_stride: int
    box: list[int]
    swizzle: int


class GlobalMemory:
    """The tensors of a launch, in place. It counts the bytes read from each, by cache policy."""

    def __init__(self, tensors):
        self._spans = [(tensor.data_ptr(), _end_of(tensor)) for tensor in tensors if tensor.numel()]
        self.loaded = collections.defaultdict(collections.Counter)

    def view(self, start, end, *, word_reads=False):
        for first, last in self._spans:
            if first <= start and end <= (last + -last % 4 if word_reads else last):
                return np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start)), first
        raise Fault(f"global access out of bounds: {start:#x}..{end:#x}")

    def read(self, addresses, policy="normal"):
        start = int(addresses.min())
        window, tensor = self.view(start, int(addresses.max()) + 1, word_reads=True)
        self.loaded[tensor][policy] += addresses.size
        return window[addresses - start]

    def write(self, addresses, data):
        start = int(addresses.min())
        self.view(start, int(addresses.max()) + 1)[0][addresses - start] = data


def _end_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


class SharedMemory:
    def __init__(self, size, seed):
        self.size = size
        self._bytes = np.random.default_rng(seed).integers(0, 256, SHARED_BASE + size, dtype=np.uint8)
        self.barriers = {}

    def _checked(self, addresses):
        require(addresses.min() >= SHARED_BASE and addresses.max() < len(self._bytes), "shared access out of bounds")
        return addresses

    def read(self, addresses, policy=None):
        return self._bytes[self._checked(addresses)]

    def write(self, addresses, data):
        self._bytes[self._checked(addresses)] = data

    def barrier(self, address):
        require(address in self.barriers, "mbarrier used before it was initialised")
        return self.barriers[address]


@dataclass
class MBarrier:
    count: int
    arrived: int = 0
    bytes_due: int = 0
    parity: int = 0  # of the phase in progress

    def update(self, arrivals=0, bytes_due=0):
        self.arrived += arrivals
        self.bytes_due += bytes_due
        require(self.arrived <= self.count, "too many arrivals at an mbarrier")
        if self.arrived == self.count and self.bytes_due == 0:
            self.arrived, self.parity = 0, self.parity ^ 1
