"""What a plan needs to know about the device that it plans for."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .tuning import Question, Table, find_table


class Card(NamedTuple):
    name: str
    arch: int  # compute capability, 90 for Hopper
    sm_count: int
    shared_bytes: int  # the most that one program may use
    interpreted: bool = False
    table: Table | None = None

    @property
    def chains(self) -> bool:
        """Whether a kernel may start before the previous one has ended; see `runtime.chaining`."""
        return self.arch >= 90

    def choose[Choice: tuple](
        self, default: Choice, candidates: Callable[[], Iterable[Choice]], kernel: str, **bucket: int
    ) -> Choice:
        """The table's pick among `candidates()` for a kernel and a bucket of problems, else `default`."""
        if self.table is None or self.table.sm_count != self.sm_count:  # it says nothing of a share of the SMs
            return default
        key = " ".join([kernel, *(f"{name}={int(size)}" for name, size in bucket.items())])
        return self.table.answer(Question(key, default, tuple(dict.fromkeys(candidates()))))


CARDS = {
    80: Card("A100", 80, 108, 166_912),
    86: Card("A10", 86, 72, 101_376),
    89: Card("L40S", 89, 142, 101_376),
    90: Card("H100", 90, 132, 232_448),
    100: Card("B200", 100, 148, 232_448),
    120: Card("RTX 5090", 120, 170, 101_376),
}

# A small H100: the interpreter runs the tile sizes of production, on few programs.
CPU = CARDS[90]._replace(name="cpu", sm_count=4, interpreted=True)

_assumed: ContextVar[Card | None] = ContextVar("assumed_card", default=None)


def describe(device: torch.device) -> Card:
    """The card that launches on `device` should be planned for."""
    return _assumed.get() or _installed(device)


@contextlib.contextmanager
def assume(card: Card) -> Iterator[None]:
    """Plan this thread's calls for `card`: to reach a plan branch, or to use only a share of the SMs."""
    token = _assumed.set(card)
    try:
        yield
    finally:
        _assumed.reset(token)


@functools.cache
def _installed(device: torch.device) -> Card:
    card = _hardware(device)
    return card._replace(table=find_table(card.name, card.sm_count))


def _hardware(device: torch.device) -> Card:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"tensors must be on a CUDA device or the CPU, got {device}")
    gpu: Any = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; these kernels need 8.0 or newer")
    return Card(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
