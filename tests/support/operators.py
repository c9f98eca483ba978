"""Looks at a public call as torch sees it, and at the launches that it makes."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from triton_ascend_port.runtime import launcher
from triton_ascend_port.runtime.operators import NAMESPACE


class OperatorCalls(TorchDispatchMode):
    """`calls` lists `(operator, args)` for each of our operators that the block calls."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == NAMESPACE:
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def opcheck(call):
    """Run `torch.library.opcheck` on every operator call that `call()` makes, and return the operators' names."""
    with OperatorCalls() as seen:
        call()
    assert seen.calls, "no registered operator was called"
    for operator, args in seen.calls:
        torch.library.opcheck(operator, args)
    return [operator._opname for operator, _ in seen.calls]


@contextlib.contextmanager
def recorded_launches(run=True):
    """Yields a list of what a CUDA graph would freeze of each launch: all but where its tensors are and what they hold.

    The launches run if they are on the CPU. With `run=False` none does, and tensors may be anywhere.
    """
    launches, interpret = [], launcher.interpret

    def record(kernel, grid, args, options):
        launches.append((kernel.__name__, tuple(grid), _frozen(args), _frozen(tuple(options.items()))))
        if run:
            interpret(kernel, grid, args, options)

    with mock.patch.object(launcher, "interpret", record) if run else launcher.diverted(record):
        yield launches


def _frozen(argument):
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, tuple | list):
        return tuple(map(_frozen, argument))
    if hasattr(argument, "block_shape"):  # a tensor descriptor
        return _frozen((argument.base, argument.shape, argument.strides, argument.block_shape))
    return argument
