"""Runs one operator's cases: checks each, times it beside its peers, and writes the rows as it goes."""

import argparse
import contextlib
import gc
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from triton_ascend_port.demos.ranks import highest, joined, under_torchrun
from triton_ascend_port.symmetric.buffer import resolve_device

from .cases import Case, Setting, cases_of, matching
from .measure import Row, Task, measure, usable

RESULTS = Path(__file__).parent / "results"


def main(sweep: str) -> int:
    # Or streams share a queue, and a rank can sit behind a peer's spin. It is read when CUDA starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    args = _parse_arguments(sweep)
    cases = matching(cases_of(sweep, tiny=args.tiny), args.filter)
    cases = [case for case in cases if (case.key or args.only is None) and (case.ranks or not under_torchrun())]
    cases = cases[args.shard[0] :: args.shard[1]]
    folder = None if args.only else args.out or (None if args.tiny else RESULTS)
    with joined() if under_torchrun() else contextlib.nullcontext(resolve_device(None)) as device:
        group = dist.group.WORLD if under_torchrun() else None
        name = sweep if group is None else f"{sweep}_{group.size()}_ranks"
        return _run(cases, Setting(device, group), args, folder and folder / f"{name}.json")


def _parse_arguments(sweep: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m perf.{sweep}", description=__doc__)
    add = parser.add_argument
    add("--filter", default="", help="a regular expression over 'op case'")
    add("--budget", type=float, default=float("inf"), help="seconds after which no case starts")
    add("--out", type=Path, help=f"the folder for {sweep}.json (default: perf/results, unless --tiny)")
    add("--tiny", action="store_true", help="try the sweep itself, on shapes that a CPU can run")
    add("--only", choices=["check", "warm"], help="time nothing: check the key cases, or compile their peers too")
    add("--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="take every Nth case, from the Ith")
    add("--without", action="append", default=[], metavar="PEER", help="leave this peer out")
    add("--resume", type=int, nargs=2, default=(0, 0), help=argparse.SUPPRESS)  # cases done, and failures among them
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("timings need a GPU; --tiny tries the sweep on the CPU")
    return args


def _run(cases: list[Case], setting: Setting, args: argparse.Namespace, file: Path | None) -> int:
    deadline, (done, failures) = time.monotonic() + args.budget, args.resume
    leader = setting.group is None or setting.group.rank() == 0
    for number, case in enumerate(cases[done:], done + 1):
        if highest(setting.group, time.monotonic() - deadline) > 0:
            print(f"out of time: {len(cases) - number + 1} of {len(cases)} cases not run", flush=True)
            return int(failures > 0 or args.only == "check")
        row: Row = {}
        try:
            row = measure(case, setting, Task(args.only, args.without))
        except Exception:
            if setting.group is not None:
                raise  # the ranks are no longer in step
            failures += 1
            print(f"FAILED {case.op} {case.name}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        if row and leader:
            print(f"[{number}/{len(cases)}] {_line(row)}", flush=True)
            if file is not None:
                _record(file, row)
        gc.collect()  # the case's windows, which may have faulted
        if setting.group is None and not usable(setting.device):
            culprit = list(row.get("peers_missing", ()))[-1:]
            _start_afresh(number, failures, deadline - time.monotonic(), culprit)
    return int(failures > 0)


def _start_afresh(done: int, failures: int, budget: float, without: list[str]) -> NoReturn:
    """Nothing short of a new process recovers from a stray access or a failed graph capture."""
    print("CUDA is unusable: going on in a new process", *(f"without {peer}" for peer in without), flush=True)
    rest = [f"--budget={budget}", "--resume", str(done), str(failures), *(f"--without={peer}" for peer in without)]
    os.execv(sys.executable, [*sys.orig_argv, *rest])


def _line(row: Row) -> str:
    line = f"{row['op']:<28}{row['case']:<48}"
    if "ours_us" not in row:
        return f"{line}correct"
    line += f"{row['ours_us']:>10.1f} us"
    if row["peer"]:
        line += f"  {row['peer_us'] / row['ours_us']:.2f}x {row['peer']} ({row['peer_us']:.1f} us)"
    line += "".join(f"  {name} {time:.1f}" for name, time in row["parts_us"].items())
    if "overlap" in row:
        line += f"  overlap {row['overlap']:.0%}"
    return line + "".join(f"  [no {name}]" for name in row["peers_missing"])


def _record(file: Path, row: Row) -> None:
    """Replace this case's row for this card, and keep every other."""
    rows = json.loads(file.read_text()) if file.exists() else []
    latest = {(each["op"], each["case"], each["card"]): each for each in [*rows, row]}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".tmp")  # a stage may be killed at any moment
    draft.write_text(json.dumps(list(latest.values()), indent=1) + "\n")
    draft.replace(file)
