"""Repeats a collective's launches without its checks and plans, on any tensors that are laid out the same way.

The body runs once more, on a script's stand-ins. What it allocates and launches there is all that a later call does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..runtime import describe, launches_run
from ..runtime.launcher import postponed
from ..runtime.script import Script, is_stand_in, stand_in
from ..symmetric import Collective

_ALLOCATIONS = (torch.empty, torch.empty_like, Tensor.new_empty)
_SEEN_ONCE, _UNREPEATABLE = "seen once", "unrepeatable"  # in a recipe's place

Body = Callable[[Collective, Sequence[Tensor | None]], Any]


def run_or_repeat(call: Collective, options: tuple, inputs: Sequence[Any], body: Body) -> Any:
    """`body(call, inputs)`, whose work must depend only on `options`, the card and the inputs' layouts."""
    try:
        device = inputs[0].device
        layouts = [
            None if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in inputs
        ]
        recipe = call.recipes.get(key := (options, describe(device), launches_run(), *layouts))
    except (AttributeError, TypeError, ValueError):  # the body says what is wrong
        recipe = _UNREPEATABLE
    if recipe is not None and recipe is not _UNREPEATABLE:
        call.open(device)
        if recipe is _SEEN_ONCE or recipe.timeout != call.peers.timeout:  # the group's, which may change
            recipe = call.recipes[key] = _rehearse(call, inputs, body) or _UNREPEATABLE
        if isinstance(recipe, Recipe):
            return recipe.run(call, inputs, device)
    results = body(call, inputs)
    if recipe is None and call.relay is None:
        call.recipes.keep(key, _SEEN_ONCE)  # a shape that never comes again is not worth a rehearsal
    return results


class Recipe(NamedTuple):
    allocations: list[tuple[tuple, torch.dtype]]  # the arguments of `torch.empty`
    steps: list[Script | Callable[[], None]]  # between two scripts, the stream may change
    results: int | tuple[int, ...]  # places among the inputs and then the allocations
    communicates: bool
    timeout: float

    def run(self, call: Collective, inputs: Sequence[Tensor | None], device: torch.device) -> Any:
        allocations, steps, results, communicates, _ = self
        tensors = [*inputs, *[torch.empty(*sizes, dtype=dtype, device=device) for sizes, dtype in allocations]]
        call.order()
        call.started = communicates
        remaining = iter(steps)
        try:
            for step in remaining:
                if isinstance(step, Script):
                    step.run(tensors, device)
                else:
                    step()
        finally:
            for step in remaining:  # after an exception: return to the caller's stream
                if not isinstance(step, Script):
                    step()
        return tensors[results] if isinstance(results, int) else tuple([tensors[place] for place in results])


class _Unrepeatable(Exception):
    """The call needs torch to copy something."""


class _Allocations(TorchFunctionMode):
    """Lets stand-ins pass for tensors on `device`, and gives one for each allocation."""

    def __init__(self, sources: list[Tensor | None], device: torch.device) -> None:
        super().__init__()
        self._sources, self._device = sources, device

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function in _ALLOCATIONS:
            form = function(*args, **(kwargs or {}) | {"device": "meta"})
            if not form.is_contiguous():
                raise _Unrepeatable
            self._sources.append(stand_in(len(self._sources), form.shape, form.stride(), form.dtype))
            return self._sources[-1]
        if not any(map(is_stand_in, _tensors(args))):
            return function(*args, **(kwargs or {}))
        if function == Tensor.device.__get__:  # type: ignore[attr-defined]
            return self._device
        writes = function.__name__.endswith("_") and not function.__name__.endswith("__")
        if writes or not all(map(is_stand_in, _tensors(result := function(*args, **(kwargs or {}))))):
            raise _Unrepeatable
        return result


def _rehearse(call: Collective, inputs: Sequence[Any], body: Body) -> Recipe | None:
    """What `body(call, inputs)` does, or None if that is more than allocations and launches. `call` is open."""
    sources = [
        None if t is None else stand_in(place, t.shape, t.stride(), t.dtype, t.data_ptr() % 16 // t.itemsize)
        for place, t in enumerate(inputs)
    ]
    taken: list[Any] = []
    twin = call.rehearsal(taken)
    try:
        with _Allocations(sources, inputs[0].device), postponed(taken):
            results = body(twin, sources.copy())
    except _Unrepeatable:
        return None

    shapes = {place: tuple(source.shape) for place, source in enumerate(sources) if source is not None}
    places = []
    for result in _tensors(results):
        place = next(place for place, source in enumerate(sources) if _same_memory(source, result))
        assert result is sources[place] or (place >= len(inputs) and result.numel() == math.prod(shapes[place]))
        shapes[place] = tuple(result.shape)
        places.append(place)

    steps: list[Any] = []
    for step in taken:
        if callable(step):
            steps.append(step)
            continue
        if not steps or not isinstance(steps[-1], Script):
            steps.append(Script(sources))
        kernel, grid, args, options = step
        for tensor in _tensors(args):
            if not is_stand_in(tensor):  # the window's, or a table: it was there before the call
                steps[-1].keep(tensor)
        steps[-1].launch(kernel, grid, *args, **options)
    made = [
        (shapes[place] or ((),), source.dtype)
        for place, source in enumerate(sources)
        if source is not None and place >= len(inputs)
    ]
    returned = places[0] if isinstance(results, Tensor) else tuple(places)
    return Recipe(made, steps, returned, twin.started, call.peers.timeout)


def _same_memory(source: Tensor | None, view: Tensor) -> bool:
    return source is not None and source.untyped_storage() is view.untyped_storage()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _tensors(member)
    elif hasattr(value, "block_shape"):  # a tensor descriptor
        yield value.base
