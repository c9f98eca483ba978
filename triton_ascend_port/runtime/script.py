"""Launches that are worked out once, on stand-ins, and then run on any tensors that are laid out the same way.

A stand-in is a meta tensor in an address space where each input has a region of its own. So the offset of any view of
it tells which input it came from, and how far into it the view starts.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from .checks import check_tensor, common_device
from .compiled import Relaunch, run_and_keep
from .launcher import DEFAULT_OPTIONS, launch, open_queue

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, Any]

_REGION = 1 << 48  # bytes
_PLAIN = frozenset({type(None), Tensor, torch.nn.Parameter})


def layout_of(tensor: Tensor) -> Layout:
    """All that a script may depend on. An odd offset rules out reading bytes as words."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset() & 1


def layouts_of(names: Sequence[str], tensors: Sequence[Any]) -> tuple[Layout | None, ...]:
    if not _PLAIN.issuperset(map(type, tensors)):  # a stand-in would hide what it stands for from later checks
        for name, tensor in zip(names, tensors, strict=True):
            if tensor is not None:
                check_tensor(name, tensor)
    return tuple([None if tensor is None else layout_of(tensor) for tensor in tensors])


class Memo(dict):
    """What was worked out for each set of layouts. It starts afresh when it is full. Any thread may use it."""

    def __init__(self, capacity: int = 1024) -> None:
        self.capacity = capacity

    def keep[Kept](self, key: Hashable, value: Kept) -> Kept:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value


def same_start(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.data_ptr() != b.data_ptr() or a.dtype != b.dtype:
        return False
    return not a.is_meta or a.untyped_storage() is b.untyped_storage()


def stand_in(index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, odd: int = 0) -> Tensor:
    """For input number `index`."""
    region = _REGION // dtype.itemsize
    space = torch.empty((index + 1) * region, dtype=dtype, device="meta")
    return space.as_strided(shape, strides, index * region + odd)


def is_stand_in(tensor: Tensor) -> bool:
    """Or a view of one."""
    return tensor.untyped_storage().nbytes() >= _REGION


def stand_ins(names: Sequence[str], layouts: Sequence[Layout | None]) -> list[Any]:
    """For a script's first inputs, which must be on one device."""
    placed: dict[str, Any] = {
        name: SimpleNamespace(device=layout[3]) for name, layout in zip(names, layouts, strict=True) if layout
    }
    common_device(**placed)
    return [layout and stand_in(index, *layout[:3], odd=layout[4]) for index, layout in enumerate(layouts)]


class _Pointer(NamedTuple):
    place: int
    source: int  # an input's number; scratch memory is numbered after the inputs
    offset: int  # in bytes
    dtype: torch.dtype


class _Number(int):
    """Stands for an integer that each run supplies. Its value means nothing."""


class _Address(int):
    """All that Triton's launcher asks of a descriptor's base."""

    data_ptr = int.__int__


class Script:
    """Launches over `inputs`, which are stand-ins or None. A script is written by one thread, and then run by any.

    The first run for each alignment of the inputs goes through Triton. Later ones hand addresses to the same compiled
    kernels. `numbers` stand for integers that each run supplies, such as a count of tokens. They may be put in
    arguments, grids and the shapes of descriptors, but nothing may be computed from them.
    """

    def __init__(self, inputs: Sequence[Tensor | None], numbers: int = 0) -> None:
        self._sources = list(inputs)
        self._scratch: list[tuple[tuple[int, ...], torch.dtype]] = []
        # Every argument is a place in one list of values. Constants are filled in here, and the rest by each run.
        self._constants: list[Any] = []
        self._constant_addresses: list[Any] = []  # the same, but with addresses for tensors
        self._pointers: list[_Pointer] = []
        self._descriptors: list[tuple[int, Any, int, Callable]] = []
        self._groups: list[tuple[int, type, Callable]] = []
        self._launches: list[tuple[JITFunction, int, int, int, dict[str, Any]]] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # by id, with the argument itself, so that the id stays its own
        self._relaunches: dict[tuple, list[tuple[Relaunch, int, int]]] = {}
        self.numbers: list[int] = [self.keep(_Number(1)) for _ in range(numbers)]  # in the first places

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The stand-in for memory that every run allocates before its first launch, and returns."""
        self._scratch.append((shape, dtype))
        whole = stand_in(len(self._sources), (math.prod(shape),), (1,), dtype)
        self._sources.append(whole)
        return whole.view(shape)

    def keep[Kept](self, argument: Kept) -> Kept:
        """Let launches use this real tensor, or tuple of them, in every run. The script keeps it alive."""
        self._seen[id(argument)] = self._add(argument), argument
        return argument

    def launch(self, kernel: JITFunction, grid: Sequence[int], *args: Any, **options: Any) -> None:
        """Tensors are views of stand-ins, or kept. They may sit in tuples and descriptors, but not in `options`."""
        if 0 not in grid:
            places = self._place((*grid, 1, 1)[:3]), self._place(args)
            self._launches.append((kernel, len(grid), *places, DEFAULT_OPTIONS | options))

    def run(self, inputs: Sequence[Any], device: torch.device, numbers: Sequence[int] = ()) -> list[Tensor]:
        """Only the inputs' addresses and dtypes are used, so a view may be replaced by the tensor that it starts."""
        made = []
        if self._scratch:
            made = [torch.empty(*shape, dtype=dtype, device=device) for shape, dtype in self._scratch]
            inputs = [*inputs, *made]
        self._launch_all(inputs, device, numbers)
        return made

    def _launch_all(self, inputs: Sequence[Any], device: torch.device, numbers: Sequence[int]) -> None:
        if (queue := open_queue(device)) is None:
            values = self._with_tensors(inputs, numbers)
            for kernel, axes, grid, place, options in self._launches:
                launch(kernel, values[grid][:axes], device, *values[place], **options)
            return

        values, alignments = self._constant_addresses.copy(), 0
        for place, source, offset, _ in self._pointers:
            values[place] = address = inputs[source].data_ptr() + offset
            alignments += alignments + (not address & 15)
        for place, number in enumerate(numbers):  # Triton specialises on 1, on multiples of 16, and on the width
            values[place] = number
            alignments = 8 * alignments + (number == 1) + 2 * (not number & 15) + 4 * (number > 0x7FFFFFFF)
        if (relaunches := self._relaunches.get((queue[0], alignments))) is None:
            values = self._with_tensors(inputs, numbers)
            self._relaunches[queue[0], alignments] = [
                (run_and_keep(kernel, values[grid], values[place], options), grid, place)
                for kernel, _, grid, place, options in self._launches
            ]
            return
        for place, descriptor, base, shape in self._descriptors:
            values[place] = filled = object.__new__(type(descriptor))
            filled.__dict__.update(descriptor.__dict__, base=_Address(values[base]), shape=list(shape(values)))
        for place, _, members in self._groups:
            values[place] = members(values)
        for relaunch, grid, place in relaunches:
            relaunch(values[grid], queue[1], values[place])

    def _with_tensors(self, inputs: Sequence[Any], numbers: Sequence[int]) -> list[Any]:
        values = [*numbers, *self._constants[len(self.numbers) :]]
        for place, source, offset, dtype in self._pointers:
            values[place] = whole = inputs[source]
            if offset or dtype != whole.dtype:
                size = max(dtype.itemsize // whole.itemsize, 1)
                start = whole.storage_offset() + offset // whole.itemsize
                values[place] = whole.as_strided((size,), (1,), start).view(dtype)
        for place, descriptor, base, shape in self._descriptors:
            values[place] = dataclasses.replace(descriptor, base=values[base], shape=list(shape(values)))
        for place, kind, members in self._groups:
            values[place] = tuple.__new__(kind, members(values))
        return values

    def _add(self, constant: Any = None) -> int:
        self._constants.append(constant)
        self._constant_addresses.append(_addresses(constant))
        return len(self._constants) - 1

    def _place(self, argument: Any) -> int:
        if id(argument) not in self._seen:
            self._seen[id(argument)] = self._place_new(argument), argument
        return self._seen[id(argument)][0]

    def _place_new(self, argument: Any) -> int:
        if isinstance(argument, Tensor):
            return self._place_tensor(argument)
        if _is_descriptor(argument):
            base, shape = self._place(argument.base), self._getter(argument.shape)
            self._descriptors.append((self._add(), argument, base, shape))
            return self._descriptors[-1][0]
        if not _varies(argument):
            return self._add(argument)
        members = self._getter(argument)
        self._groups.append((self._add(), type(argument), members))
        return self._groups[-1][0]

    def _getter(self, members: Sequence[Any]) -> Callable[[list], tuple]:
        first, *others = map(self._place, members)
        return operator.itemgetter(first, *others) if others else lambda values: (values[first],)

    def _place_tensor(self, view: Tensor) -> int:
        if not view.numel():
            return self._add(torch.empty(0, dtype=view.dtype, device="cpu"))  # a null pointer on any device
        assert is_stand_in(view), "a script's tensors are stand-ins, or kept"
        start = int(view.storage_offset()) * view.itemsize
        whole: Any = self._sources[start // _REGION]
        target = start // _REGION, start - whole.storage_offset() * whole.itemsize, view.dtype
        for pointer in self._pointers:
            if pointer[1:] == target:
                return pointer.place
        self._pointers.append(_Pointer(self._add(), *target))
        return self._pointers[-1].place


def _is_descriptor(argument: Any) -> bool:
    return hasattr(argument, "block_shape") and hasattr(argument, "base")  # Triton's or Gluon's


def _varies(argument: Any) -> bool:
    if isinstance(argument, tuple):
        return any(map(_varies, argument))
    return isinstance(argument, Tensor | _Number) or _is_descriptor(argument)


def _addresses(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return tuple(map(_addresses, argument)) if isinstance(argument, tuple) and _varies(argument) else argument
