"""What a sweep is made of. Each operator's module has a `cases(tiny)` that lists its own, most informative first."""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from triton_ascend_port.symmetric import Group

SWEEPS = ("sparse", "attention", "dispatch", "collectives")

Run = Callable[[], Any]


class Setting(NamedTuple):
    device: torch.device  # `meta` when the case is only compiled
    group: Group | None = None  # for a case that has `ranks`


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


@dataclass(frozen=True)
class Case:
    op: str  # the public function's name
    name: str
    build: Callable[[Setting], Trial]
    ranks: int = 0  # how many ranks to imitate when there is no torchrun; 0 for an operator with no group
    eager: bool = False  # wall time of eager calls, rather than device time in a graph
    key: bool = False  # one of the few that stand for the operator: `perf.resources` compiles these


def cases_of(sweep: str, *, tiny: bool = False) -> list[Case]:
    """`tiny` cases take the same paths on shapes that the CPU runs in a second. Their times mean nothing."""
    return importlib.import_module(f"perf.{sweep}").cases(tiny)


def matching(cases: list[Case], pattern: str) -> list[Case]:
    return [case for case in cases if re.search(pattern, f"{case.op} {case.name}")]


def key_cases(pattern: str = "") -> list[Case]:
    return matching([case for sweep in SWEEPS for case in cases_of(sweep) if case.key], pattern)
