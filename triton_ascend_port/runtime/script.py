"""Launches that are worked out once, on stand-ins, and then run on any tensors that are laid out the same way.

A stand-in is a meta tensor in an address space where each input has a region of its own. So the offset of any view of
it tells which input it came from, and how far into it the view starts.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

from .checks import check_tensor, common_device
from .launcher import launch

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, Any]

_REGION = 1 << 48  # bytes


def layout_of(tensor: Tensor) -> Layout:
    """All that a script may depend on. An odd offset rules out reading bytes as words."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset() & 1


def layouts_of(names: Sequence[str], tensors: Sequence[Any]) -> tuple[Layout | None, ...]:
    try:
        return tuple([None if tensor is None else layout_of(tensor) for tensor in tensors])
    except AttributeError:
        for name, tensor in zip(names, tensors, strict=True):
            if tensor is not None:
                check_tensor(name, tensor)
        raise


def same_start(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.data_ptr() != b.data_ptr() or a.dtype != b.dtype:
        return False
    return not a.is_meta or a.untyped_storage() is b.untyped_storage()


def stand_in(index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, odd: int = 0) -> Tensor:
    """For input number `index`."""
    region = _REGION // dtype.itemsize
    space = torch.empty((index + 1) * region, dtype=dtype, device="meta")
    return space.as_strided(shape, strides, index * region + odd)


def stand_ins(names: Sequence[str], layouts: Sequence[Layout | None]) -> list[Any]:
    """For a script's first inputs, which must be on one device."""
    placed: dict[str, Any] = {
        name: SimpleNamespace(device=layout[3]) for name, layout in zip(names, layouts, strict=True) if layout
    }
    common_device(**placed)
    return [layout and stand_in(index, *layout[:3], odd=layout[4]) for index, layout in enumerate(layouts)]


class Script:
    """Every argument is a place in one list of values, which starts with the inputs."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self._inputs = list(inputs)
        self._rest: list[Any] = []  # constants, and room for what each run makes
        self._makers: list[tuple[int, Callable[[list, torch.device], Any]]] = []
        self._groups: list[tuple[int, type, Callable]] = []
        self._launches: list[tuple[JITFunction, tuple[int, ...], int, dict[str, Any]]] = []
        self._scratch: dict[int, Tensor] = {}
        self._seen: dict[int, tuple[int, Any]] = {}

    def scratch(self, *shape: int) -> Tensor:
        """The stand-in for fp32 memory that every run allocates."""
        size = math.prod(shape)
        place = self._make(lambda _, device: torch.empty(size, dtype=torch.float32, device=device))
        self._scratch[place] = stand_in(place, (size,), (1,), torch.float32)
        return self._scratch[place].view(shape)

    def launch(self, kernel: JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self._launches.append((kernel, grid, self._place(args), options))

    def run(self, inputs: Sequence[Tensor | None], device: torch.device) -> None:
        """Only the inputs' addresses and dtypes are used, so a view may be replaced by the tensor that it starts."""
        values: list[Any] = [*inputs, *self._rest]
        for place, make in self._makers:
            values[place] = make(values, device)
        for place, kind, members in self._groups:
            values[place] = tuple.__new__(kind, members(values))
        for kernel, grid, place, options in self._launches:
            launch(kernel, grid, device, *values[place], **options)

    def _add(self, value: Any = None) -> int:
        self._rest.append(value)
        return len(self._inputs) + len(self._rest) - 1

    def _make(self, maker: Callable[[list, torch.device], Any]) -> int:
        self._makers.append((self._add(), maker))
        return self._makers[-1][0]

    def _place(self, argument: Any) -> int:
        if isinstance(argument, Tensor):
            return self._place_tensor(argument)
        if not _holds_tensors(argument):
            return self._add(argument)
        if id(argument) not in self._seen:
            first, *others = map(self._place, argument)
            members = operator.itemgetter(first, *others) if others else operator.itemgetter(slice(first, first + 1))
            self._groups.append((self._add(), type(argument), members))
            self._seen[id(argument)] = self._groups[-1][0], argument  # kept, so that its id stays its own
        return self._seen[id(argument)][0]

    def _place_tensor(self, view: Tensor) -> int:
        place = int(view.storage_offset()) * view.itemsize // _REGION
        whole: Any = self._scratch[place] if place in self._scratch else self._inputs[place]
        skipped, dtype = view.storage_offset() * view.itemsize // whole.itemsize - whole.storage_offset(), view.dtype
        if not view.numel():
            return self._make(lambda _, device: torch.empty(0, dtype=dtype, device=device))
        if not skipped and dtype == whole.dtype:
            return place
        size = (max(view.itemsize // whole.itemsize, 1),)

        def first_element(values: list, _: torch.device) -> Tensor:
            return values[place].as_strided(size, (1,), values[place].storage_offset() + skipped).view(dtype)

        return self._make(first_element)


def _holds_tensors(argument: Any) -> bool:
    return any(map(_holds_tensors, argument)) if isinstance(argument, tuple) else isinstance(argument, Tensor)
