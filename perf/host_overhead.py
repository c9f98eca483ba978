"""The Python of each public call at decode sizes, beside bare Triton launches of the same kernels. Needs no GPU.

Both run under a stand-in driver, on `meta` tensors. A call and its bare launches are timed in turns, so that noise
hits both alike, and each figure is a median.
"""

import argparse
import functools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from triton_ascend_port.runtime import dry_run
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import LocalRank

from . import targets
from .cases import Case, Entry, Row, Run, Setting, all_cases, imagined, one_of_each, pattern, through_compiler
from .report import MARKS
from .token_loops import Shape, exchange_for, native_steps, npu_steps

Round = list[Entry]  # calls that have to be made in this order, over and over

META = torch.device("meta")


def overheads(wanted: str = "", compiled: bool = False) -> Iterator[Row]:
    """The calls whose "op interface" matches."""
    sources: list[Callable[[], Iterator[Round]]] = [
        *(functools.partial(_of_case, case) for case in all_cases() if case.host is not None),
        _of_token_loops,
    ]
    if compiled:
        small = one_of_each(case for case in all_cases(tiny=True) if case.everywhere and not case.ranks)
        sources += [functools.partial(_of_compiled, case) for case in small.values()]
    for source in sources:
        with dry_run(90):
            chosen = [each for each in source() if any(_matches(wanted, entry) for entry in each)]
            rows = [row for each in chosen for row in time_round(each)]
        yield from rows


def time_round(entries: Round, rounds: int = 400) -> list[Row]:
    for entry in entries:
        entry.run()
    launches = [_launches_of(entry.run) for entry in entries]
    runs = [run for entry, its in zip(entries, launches, strict=True) for run in (entry.run, _bare(its))]
    *times, clock = _medians([*runs, lambda: None], rounds)
    return [
        {"op": op, "interface": interface, "launches": len(its), "ours_us": ours, "bare_us": bare}
        for (interface, op, *_), its, at in zip(entries, launches, range(0, len(times), 2), strict=True)
        for ours, bare in [(round(time - clock, 2) for time in times[at : at + 2])]
    ]


def _matches(wanted: str, entry: Entry) -> bool:
    return re.search(wanted, f"{entry.op} {entry.interface}") is not None


def _of_case(case: Case) -> Iterator[Round]:
    trial = case.build(imagined(case)[0])
    for entry in case.entries(trial):
        yield [entry._replace(op=f"{entry.op}, {case.host}" if case.host else entry.op)]


def _of_compiled(case: Case) -> Iterator[Round]:
    """On tiny CPU tensors, since for `meta` ones torch calls an operator's fake in its place."""
    yield [through_compiler(case.op, case.build(Setting(torch.device("cpu"))).ours)]


def _of_token_loops() -> Iterator[Round]:
    for int8, suffix in ((False, ""), (True, ", int8")):
        shape = Shape(16, int8)
        for rank in (0, 4):
            group = LocalRank(rank, 8)
            steps = native_steps(shape, group, exchange_for(shape, group, META))
            yield [Entry("tap", op + suffix, step) for op, step in steps.items()]
            steps = npu_steps(shape, group, META, schedulers=not int8)
            yield [Entry("npu", op + suffix, step) for op, step in steps.items()]


def _launches_of(run: Run) -> list[tuple]:
    launches: list[tuple] = []
    with diverted(lambda *launched: launches.append(launched)):
        run()
    return launches


def _bare(launches: list[tuple]) -> Run:
    def run() -> None:
        for kernel, grid, args, options in launches:
            kernel[grid](*args, **options)

    return run


def _medians(runs: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """In microseconds. The first quarter of the rounds warms up."""
    samples: list[list[int]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, its in zip(runs, samples, strict=True):
            start = time.perf_counter_ns()
            run()
            its.append(time.perf_counter_ns() - start)
    return [statistics.median(its[rounds // 4 :]) / 1e3 for its in samples]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.host_overhead", description=__doc__)
    parser.add_argument("--filter", type=pattern, default="", help="a regular expression over 'op interface'")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")
    parser.add_argument("--compiled", action="store_true", help="add torch.compile, which is slow to start")
    args = parser.parse_args()
    rows = overheads(args.filter, args.compiled)
    if args.json:
        print(json.dumps(list(rows), indent=1))
        return
    print(f"{'op':<50}{'interface':<14}{'launches':>8}{'ours us':>9}{'bare us':>9}{'ratio':>7}  met (at most 2x)")
    for row in rows:
        (op, interface, launches, ours, bare), met = row.values(), MARKS[targets.met("overhead", row)]
        print(f"{op:<50}{interface:<14}{launches:>8}{ours:>9.1f}{bare:>9.1f}{ours / bare:>7.2f}  {met}", flush=True)


if __name__ == "__main__":
    main()
