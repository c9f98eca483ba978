"""What a sweep is made of. Each sweep's module has a `cases(tiny, draw)` that lists its own, most informative first."""

import argparse
import functools
import importlib
import random
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from triton_ascend_port.symmetric import Group, LocalRank

SWEEPS = ("sparse", "attention", "dispatch", "collectives", "models")
INTERFACES = ("tap", "npu", "npu-lists", "nn", "transformers", "torch.compile")

Run = Callable[[], Any]
Row = dict[str, Any]


class Setting(NamedTuple):
    device: torch.device  # `meta` when nothing is run
    group: Group | None = None  # for a case that has `ranks`


class Entry(NamedTuple):
    """One way for a user to make a case's call."""

    interface: str
    op: str  # the public name
    run: Run
    result: Callable[[Any], Any] = lambda returned: returned  # what the trial's `check` expects


@dataclass(frozen=True)
class Trial:
    """A case's inputs, bound to everything that can be run on them."""

    ours: Run
    check: Callable[[Any], None]  # given what `ours` returned, raises if it is wrong
    # Each builds, and tunes, one peer. A peer that cannot run here may raise; it is then reported as missing.
    peers: Mapping[str, Callable[[], Run]] = field(default_factory=dict)
    parts: Mapping[str, Run] = field(default_factory=dict)  # also timed, but no peers: compute alone, say
    bytes_moved: int = 0  # the least that must cross the memory bus
    flops: int = 0
    others: Callable[[], Iterable[Entry]] = tuple  # builds the same call through the other interfaces


Build = Callable[[Setting], Trial]


@dataclass(frozen=True)
class Case:
    op: str  # the public name
    name: str
    build: Build
    ranks: int = 0  # how many ranks to imitate when there is no torchrun; 0 for an operator with no group
    eager: bool = False  # wall time of eager calls, rather than device time in a graph
    key: bool = False  # one of the few that stand for the operator: `perf.resources` compiles these
    interface: str = "tap"  # that of the trial's `ours`
    everywhere: bool = False  # also through the trial's `others`, and through torch.compile
    host: str | None = None  # `perf.host_overhead` times it, and puts this after the op's name
    tenth: Build | None = None  # the same case at a tenth of the size, to see how time and memory grow
    facts: Mapping[str, Any] = field(default_factory=dict)  # by which `targets.py` finds its targets
    tunable: bool = True  # or `perf.tune` leaves it alone, so that it shows how other shapes fare
    sweep: str = ""  # `cases_of` fills it in

    def entries(self, trial: Trial) -> list[Entry]:
        return [Entry(self.interface, self.op, trial.ours), *(trial.others() if self.everywhere else ())]


def imagined(case: Case) -> list[Setting]:
    """In which to build a case that will not run: for its first rank and its last, whose roles may differ."""
    groups = [LocalRank(rank, case.ranks) for rank in (0, case.ranks - 1)] if case.ranks else [None]
    return [Setting(torch.device("meta"), group) for group in groups]


def everywhere(case: Case) -> Case:
    return replace(case, everywhere=True)


def eagerly(case: Case, host: str | None = "") -> Case:
    """A small case by wall time through every interface, which is where they differ."""
    return replace(case, name=f"{case.name}, eager", eager=True, everywhere=True, key=False, host=host)


def drawn(cases: Iterable[Case]) -> list[Case]:
    """Marks cases whose shapes came from the seed. No target holds for them."""
    return [replace(case, name=f"drawn, {case.name}", facts={}, tunable=False) for case in cases]


def tenfold(usual: Case, large: Case) -> Case:
    return replace(large, name=f"tenfold, {large.name}", tenth=usual.build, key=False)


def growth(large: float, small: float) -> float:
    return round(max(large, 1) / max(small, 1), 3)


def work_growth(large: Trial, small: Trial) -> float:
    """Of the arithmetic or the bytes, whichever grew more."""
    return max(growth(large.flops, small.flops), growth(large.bytes_moved, small.bytes_moved))


def cases_of(sweep: str, *, tiny: bool = False, seed: int = 0) -> list[Case]:
    """`tiny` cases take the same paths on shapes that the CPU runs in a second. Their times mean nothing."""
    unique: dict[tuple[str, str], Case] = {}
    for case in importlib.import_module(f"perf.{sweep}").cases(tiny, random.Random(seed)):
        unique.setdefault((case.op, case.name), replace(case, sweep=sweep))
    return list(unique.values())


def pattern(text: str) -> str:
    """The type of a `--filter`."""
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def matching(cases: Iterable[Case], pattern: str) -> list[Case]:
    return [case for case in cases if re.search(pattern, f"{case.op} {case.name}")]


def all_cases(tiny: bool = False) -> list[Case]:
    return [case for sweep in SWEEPS for case in cases_of(sweep, tiny=tiny)]


def one_of_each(cases: Iterable[Case]) -> dict[str, Case]:
    """Each op's first."""
    first: dict[str, Case] = {}
    for case in cases:
        first.setdefault(case.op, case)
    return first


def key_cases(pattern: str = "") -> list[Case]:
    return matching([case for case in all_cases() if case.key], pattern)


def fused(function: Callable, device: torch.device) -> Callable:
    """A peer's torch code in as few kernels as the compiler can make it, specialised for its shapes."""
    if device.type != "cuda":
        return function
    torch.compiler.reset()  # a sweep has more shapes than one function may be compiled for
    return torch.compile(function, dynamic=False)


def through_compiler(op: str, run: Run, backend: str = "inductor") -> Entry:
    """It compiles when it is first run."""

    @functools.cache
    def compiled() -> Run:
        torch.compiler.reset()
        return torch.compile(lambda: run(), fullgraph=True, dynamic=False, backend=backend)

    return Entry("torch.compile", op, lambda: compiled()())


def log_uniform(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    return multiple * round(least * (most / least) ** draw.random() / multiple)
