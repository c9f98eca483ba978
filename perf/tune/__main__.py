"""Times the plans' candidates on this card, and writes the table that the plans read. See docs/tuning.md."""

import argparse
import dataclasses
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from triton_ascend_port.demos.ranks import highest, joined, under_torchrun
from triton_ascend_port.runtime import CARDS, Card, describe
from triton_ascend_port.runtime.tuning import FOLDER_VARIABLE, SHIPPED, Table, read_table, write_table
from triton_ascend_port.symmetric.buffer import resolve_device

from ..cases import Case, Setting
from ..resources import HEADING
from .candidates import all_cases, compiling, name_of
from .search import Search


def main(argv: list[str] | None = None) -> int:
    args = _parse_arguments(argv)
    named = all_cases(args.tiny).items()
    cases = [case for name, case in named if (re.search(args.filter, name) if args.filter is not None else case.key)]
    if args.compile:
        return _report(cases, CARDS[args.compile], args)
    if not under_torchrun():  # ranks that share one card have a share of its SMs each, which no table describes
        return _tune([case for case in cases if not case.ranks], Setting(resolve_device(None)), args)
    with joined() as device:
        args.workers = max(1, args.workers // dist.get_world_size())
        cases = [dataclasses.replace(case, ranks=dist.get_world_size()) for case in cases if case.ranks]
        return _tune(cases, Setting(device, dist.group.WORLD), args)


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m perf.tune", description=__doc__)
    add = parser.add_argument
    add("--filter", help="a regular expression over 'op case', where '.' takes them all (default: the key cases)")
    add("--budget", type=float, default=300.0, help="seconds after which no candidate starts (default: 300)")
    add("--out", type=Path, help=f"the table's folder (default: ${FOLDER_VARIABLE}, else the package's own)")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes that compile")
    add("--compile", type=int, choices=sorted(CARDS), help="time nothing: compile each candidate for this card")
    add("--tiny", action="store_true", help="try the search itself, on shapes that a CPU can run; writes only to --out")
    args = parser.parse_args(argv)
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    if not (args.tiny or args.compile or torch.cuda.is_available()):
        parser.error("timings need a GPU; without one, --compile 90 checks the candidates and --tiny tries the search")
    if not args.tiny:
        args.out = args.out or Path(os.environ.get(FOLDER_VARIABLE) or SHIPPED)
    elif args.out and args.out.resolve() == SHIPPED.resolve():
        parser.error("the times of --tiny mean nothing, so --out must not be the package's folder")
    return args


def _tune(cases: list[Case], setting: Setting, args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    card, leader = describe(setting.device), setting.group is None or setting.group.rank() == 0
    table = args.out and read_table(args.out, card.name, card.sm_count)
    entries = table.entries if table else {}
    search = Search(card, setting, entries, lambda: highest(setting.group, time.monotonic() - deadline) < 0)
    with compiling(cases, card, args.tiny, args.workers) as jobs:
        if not jobs:
            sys.exit("no case that matches has a plan to tune; those with several ranks need torchrun")
        for done, job in enumerate(tqdm(jobs, disable=None if leader else True)):
            outcome = search.run(job)
            if leader:
                tqdm.write(outcome or f"out of time: {len(jobs) - done} of {len(jobs)} searches not finished")
            if outcome is None:
                break
            if leader and args.out:
                write_table(args.out, card.name, Table(card.sm_count, search.entries))
    if leader:
        print(f"{len(search.entries)} entries for {card.name}", f"in {args.out}" if args.out else "were not written")
    return int(search.failures > 0)


def _report(cases: list[Case], card: Card, args: argparse.Namespace) -> int:
    unclean = total = 0
    with compiling(cases, card, args.tiny, args.workers) as jobs:
        if not jobs:
            sys.exit("no case that matches has a plan to tune")
        print(f"    {HEADING}")
        for job in tqdm(jobs, disable=None):
            lines = [f"{name_of(job.case)} [{job.question.key}]"]
            for choice, future in job.compiled.items():
                usages, flaws, error = future.result()
                flaws = [error] if error else flaws
                lines.append(f"  {choice}{', the default' * (choice == job.question.default)}")
                lines += [f"    {usage.line()}" for usage in usages] + [f"    NOT CLEAN: {flaw}" for flaw in flaws]
                unclean, total = unclean + bool(flaws), total + 1
            tqdm.write("\n".join(lines))
    print(f"{total - unclean} of {total} candidates compile cleanly for {card.name}")
    return int(unclean > 0)


if __name__ == "__main__":
    sys.exit(main())
