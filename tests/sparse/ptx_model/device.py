"""Runs a launch: binds its arguments, and schedules its warps."""

import contextlib
import random

import numpy as np
import torch

from triton_ascend_port.runtime import CARDS, Launch, assume, compile_for
from triton_ascend_port.runtime.launcher import diverted

from . import arithmetic, tensor_cores, transfers  # noqa: F401 (they register their instructions)
from .control import at_once
from .memory import GlobalMemory, SharedMemory, TensorMap, require
from .parser import parse
from .warp import Warp

_RESIDENT_PROGRAMS = 4


class Program:
    def __init__(self, launch, index, seed):
        self.launch, self.index = launch, index
        self.shared = SharedMemory(launch.binary.shared_bytes, seed)
        self.waiting = {}  # the warps at each named barrier
        self.warps = [Warp(self, each) for each in range(launch.kernel.threads // 32)]


class Run:
    """One launch in progress, and afterwards its record."""

    def __init__(self, launch, ptx):
        compiled = launch.binary.compiled
        self.binary, self.arguments, self.kernel = launch.binary, launch.arguments, parse(ptx)
        (self.program_count,) = launch.grid
        self.starts_early = compiled.metadata.launch_pdl
        self.copies = []  # those in flight
        self.parameters, self._tensors = [], []
        self._boxes = iter(compiled.metadata.tensordesc_meta or ())
        for name, kind in compiled.src.signature.items():
            self._bind(launch.arguments[name], kind)
        assert len(self.parameters) + 2 == self.kernel.parameter_count  # Triton appends two scratch pointers
        self.memory = GlobalMemory(self._tensors)

    def loaded(self, tensor):
        """The bytes read from an argument, by cache policy."""
        return dict(self.memory.loaded[tensor.data_ptr()])

    def _bind(self, value, kind):
        if isinstance(kind, tuple):
            for member in zip(value, kind, strict=True):
                self._bind(*member)
        elif kind.startswith("tensordesc"):
            box = next(self._boxes)  # from which Triton's launcher encodes the tensor map
            swizzle = (0, 32, 64, 128)[box["swizzle"]]
            tensor_map = TensorMap(value.base.data_ptr(), value.shape, value.strides[0], box["block_size"], swizzle)
            self.parameters += [tensor_map, *value.shape, *value.strides]
            self._tensors.append(value.base)
        elif isinstance(value, torch.Tensor):
            self.parameters.append(value.data_ptr())
            self._tensors.append(value)
        elif kind != "constexpr":
            self.parameters.append(value)

    def execute(self, seed):
        rng = random.Random(seed)
        queued = rng.sample(range(self.program_count), self.program_count)
        waits, pace = {}, {}  # for each live warp, what it waits for and how eager it is

        def eagerness():
            return 1e-6 ** rng.random() if rng.random() < 0.2 else 1  # now and then a warp falls far behind

        while waits or queued:
            while queued and len({warp.program for warp in waits}) < _RESIDENT_PROGRAMS:
                for warp in Program(self, queued.pop(), seed).warps:
                    waits[warp], pace[warp] = at_once, eagerness()
            ready = [warp for warp, condition in waits.items() if condition()]
            require(ready or self.copies, "deadlock")
            if self.copies and (not ready or rng.random() < 0.2):
                self.copies.pop(rng.randrange(len(self.copies)))()
                continue
            (warp,) = rng.choices(ready, [pace[each] for each in ready])
            waits[warp], pace[warp] = warp.advance(), eagerness()
            if warp.finished:
                del waits[warp]
        require(not self.copies, "a program ended with a copy in flight")


def run(launch, *, edit=lambda ptx: ptx, seed=0):
    """Run a captured launch on its own CPU tensors. `edit` may plant a bug in its PTX."""
    record = Run(launch, edit(launch.binary.ptx))
    with np.errstate(all="ignore"):
        record.execute(seed)
    return record


@contextlib.contextmanager
def modelled(card=CARDS[90], *, edit=lambda ptx: ptx, seed=0):
    """Compile the block's launches for `card`, and run each in the model as it is made. Yields their records."""
    records = []

    def compile_and_run(kernel, grid, args, options):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        launch = Launch(compile_for(card, kernel, *args, **options), tuple(grid), arguments)
        records.append(run(launch, edit=edit, seed=seed))

    with assume(card), diverted(compile_and_run):
        yield records
