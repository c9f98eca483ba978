"""Checks each case, times it beside its peers, writes the rows as it goes, and ends with the worst gaps."""

import argparse
import contextlib
import gc
import itertools
import os
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from tqdm import tqdm

from triton_ascend_port.demos.ranks import highest, joined, under_torchrun
from triton_ascend_port.runtime import describe
from triton_ascend_port.symmetric.buffer import resolve_device

from . import report, targets
from .cases import INTERFACES, Case, Row, Setting, cases_of, matching, pattern
from .measure import Task, measure, usable
from .results import RESULTS, is_measurement, measurements, record, versions

WORLDS = (2, 4, 8)  # that every case's sizes divide by


def main(*sweeps: str) -> int:
    # Or streams share a queue, and a rank can sit behind a peer's spin. It is read when CUDA starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    args = _parse_arguments(sweeps)
    lists = [matching(cases_of(sweep, tiny=args.tiny, seed=args.seed), args.filter) for sweep in sweeps]
    cases = [case for turn in itertools.zip_longest(*lists) for case in turn if case]
    cases = [case for case in cases if (case.key or args.only is None) and (case.ranks or not under_torchrun())]
    cases = [case for case in cases if case.everywhere or case.interface in args.interface]
    if not cases:
        sys.exit("no case matches" + "; torchrun takes only those with several ranks" * under_torchrun())
    cases = cases[args.shard[0] :: args.shard[1]]
    with joined() if under_torchrun() else contextlib.nullcontext(resolve_device(None)) as device:
        setting = Setting(device, dist.group.WORLD if under_torchrun() else None)
        _say(setting, report.HEADING)
        status = _run(cases, setting, args)
        if args.tiny:
            _say(setting, "These shapes only try the sweep. Their times measure nothing.")
        elif args.out:
            rows = [row for row in measurements(args.out) if row["sweep"] in sweeps]
            _say(setting, report.ending([row for row in rows if row["card"] == describe(device).name]))
        return status


def _parse_arguments(sweeps: tuple[str, ...]) -> argparse.Namespace:
    module = f"perf.{sweeps[0]}" if len(sweeps) == 1 else "perf"
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=__doc__)
    add = parser.add_argument
    add("--filter", type=pattern, default="", help="a regular expression over 'op case'")
    add("--interface", nargs="+", choices=INTERFACES, default=INTERFACES, help="default: all")
    add("--budget", type=float, default=float("inf"), help="seconds after which no case starts")
    add("--seed", type=int, default=0, help="of the drawn shapes")
    add("--out", type=Path, help="the folder for the results (default: perf/results, unless --tiny)")
    add("--tiny", action="store_true", help="try the sweep itself, on shapes that a CPU can run")
    add("--only", choices=["check", "warm"], help="time nothing: check the key cases, or compile their peers too")
    add("--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="take every Nth case, from the Ith")
    add("--without", action="append", default=[], metavar="PEER", help="leave this peer out")
    add("--resume", type=int, nargs=2, default=(0, 0), help=argparse.SUPPRESS)  # cases done, and failures among them
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("timings need a GPU; without one, --tiny tries the sweep and `python -m perf.host` times the host")
    if args.tiny and args.out and args.out.resolve() == RESULTS.resolve():
        parser.error("the times of --tiny measure nothing, so --out must not be perf/results")
    if under_torchrun() and int(os.environ["WORLD_SIZE"]) not in WORLDS:
        parser.error(f"torchrun must start {' or '.join(map(str, WORLDS))} ranks, got {os.environ['WORLD_SIZE']}")
    args.out = None if args.only else args.out or (None if args.tiny else RESULTS)
    return args


def _run(cases: list[Case], setting: Setting, args: argparse.Namespace) -> int:
    deadline, (done, failures) = time.monotonic() + args.budget, args.resume
    hidden = None if _leads(setting) else True  # None shows the bar on a terminal only
    with tqdm(cases[done:], initial=done, total=len(cases), unit="case", leave=False, disable=hidden) as progress:
        for number, case in enumerate(progress, done + 1):
            if highest(setting.group, time.monotonic() - deadline) > 0:
                _say(setting, f"out of time: {len(cases) - number + 1} of {len(cases)} cases not run")
                return int(failures > 0 or args.only == "check")
            progress.set_postfix_str(f"{case.op} {case.name}")
            rows, passed = _try(case, setting, args)
            failures += not passed
            gc.collect()  # the case's windows, which may have faulted
            if setting.group is None and not usable(setting.device):
                culprits = [row["broke_device"] for row in rows if "broke_device" in row]
                _start_afresh(number, failures, deadline - time.monotonic(), culprits)
    return int(failures > 0)


def _try(case: Case, setting: Setting, args: argparse.Namespace) -> tuple[list[Row], bool]:
    rows: list[Row] = []

    def emit(row: Row) -> None:
        rows.append(row := row | {"sweep": case.sweep, "tiny": args.tiny, **versions()})
        row["met"] = targets.met(case.sweep, row) if is_measurement(row) else None
        _say(setting, report.line(row))
        if args.out and _leads(setting):
            name = case.sweep if setting.group is None else f"{case.sweep}_{setting.group.size()}_ranks"
            record(args.out / f"{name}.json", row)

    try:
        measure(case, setting, Task(args.only, args.without, args.interface), emit)
    except Exception as error:
        from torch._dynamo.exc import TorchDynamoException  # slow to import

        if setting.group is not None and not isinstance(error, TorchDynamoException):
            raise  # the ranks are no longer in step, as they are when none of them could compile
        tqdm.write(f"FAILED {case.op} {case.name}\n{traceback.format_exc()}", file=sys.stderr)
        return rows, False
    return rows, True


def _start_afresh(done: int, failures: int, budget: float, without: list[str]) -> NoReturn:
    """Nothing short of a new process recovers from a stray access or a failed graph capture."""
    print("CUDA is unusable: going on in a new process", *(f"without {peer}" for peer in without), flush=True)
    rest = [f"--budget={budget}", "--resume", str(done), str(failures), *(f"--without={peer}" for peer in without)]
    os.execv(sys.executable, [*sys.orig_argv, *rest])


def _leads(setting: Setting) -> bool:
    return setting.group is None or setting.group.rank() == 0


def _say(setting: Setting, text: str) -> None:
    if _leads(setting):
        tqdm.write(text)
        sys.stdout.flush()
