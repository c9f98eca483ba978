"""Runs one operator's cases: checks each, times it beside its peers, and writes the rows as it goes."""

import argparse
import contextlib
import functools
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import triton

import triton_ascend_port as tap
from triton_ascend_port.demos.ranks import joined, under_torchrun
from triton_ascend_port.runtime import describe, preload
from triton_ascend_port.runtime.timer import Timing, device_time, wall_time
from triton_ascend_port.symmetric import Group, LocalRank, host_barrier, run_local
from triton_ascend_port.symmetric.buffer import resolve_device
from triton_ascend_port.symmetric.group import exchange, resolve_timeout

from .cases import Case, Run, Setting, cases_of, matching

RESULTS = Path(__file__).parent / "results"

Row = dict[str, Any]


def main(sweep: str) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m perf.{sweep}", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression over 'op case'")
    parser.add_argument("--budget", type=float, default=float("inf"), help="seconds after which no case starts")
    parser.add_argument("--out", type=Path, help=f"the folder for {sweep}.json (default: perf/results, unless --tiny)")
    parser.add_argument("--tiny", action="store_true", help="try the sweep itself, on shapes that a CPU can run")
    parser.add_argument("--check-only", action="store_true", help="check the key cases and time nothing")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("timings need a GPU; --tiny tries the sweep on the CPU")

    cases = matching(cases_of(sweep, tiny=args.tiny), args.filter)
    if args.check_only:
        cases = [case for case in cases if case.key]
    folder = None if args.check_only else args.out or (None if args.tiny else RESULTS)
    with joined() if under_torchrun() else contextlib.nullcontext(resolve_device(None)) as device:
        group = dist.group.WORLD if under_torchrun() else None
        if group is not None:
            cases, sweep = [case for case in cases if case.ranks], f"{sweep}_{group.size()}_ranks"
        return _run(
            cases, Setting(device, group), args.budget, not args.check_only, folder and folder / f"{sweep}.json"
        )


def _run(cases: list[Case], setting: Setting, budget: float, timed: bool, file: Path | None) -> int:
    start, failures = time.monotonic(), 0
    leader = setting.group is None or setting.group.rank() == 0
    for number, case in enumerate(cases):
        if _highest(setting.group, time.monotonic() - start) > budget:
            print(f"out of time: {len(cases) - number} of {len(cases)} cases not run", flush=True)
            break
        try:
            row = measure(case, setting, timed)
        except Exception:
            if setting.group is not None:
                raise  # the ranks are no longer in step
            failures += 1
            print(f"FAILED {case.op} {case.name}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            continue
        if leader:
            print(f"[{number + 1}/{len(cases)}] {_line(row)}", flush=True)
            if file is not None:
                _record(file, row)
    return int(failures > 0)


def measure(case: Case, setting: Setting, timed: bool = True) -> Row:
    device = setting.device
    row: Row = {"op": case.op, "case": case.name, "card": describe(device).name}
    limits = ceilings(device) if timed else None
    if case.ranks and setting.group is None:
        row["ranks"] = f"{case.ranks} on one device"
        row |= run_local(lambda group: _measure(case, Setting(device, group), limits), case.ranks, device)[0]
    else:
        row["ranks"] = setting.group.size() if setting.group else 1
        row |= _measure(case, setting, limits)
    return row | {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": torch.version.cuda}


def _measure(case: Case, setting: Setting, limits: tuple[float, float] | None) -> Row:
    device, group = setting
    shares_device = isinstance(group, LocalRank) and group.size() > 1

    def meet() -> None:
        if group is not None:
            host_barrier(group)

    def time_of(run: Run) -> Timing:
        cold = not shares_device  # one rank's eviction would land in another's time
        mine = wall_time(run, device, meet=meet) if case.eager else device_time(run, device, cold=cold, meet=meet)
        return mine._replace(median=_highest(group, mine.median))

    trial = case.build(setting)
    if shares_device and device.type == "cuda":
        with preload():
            for run in (trial.ours, *trial.parts.values()):
                run()
    meet()
    result = trial.ours()
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    meet()
    tap.check()
    trial.check(result)
    meet()
    if limits is None:
        return {}

    ours = time_of(trial.ours)
    row: Row = {"ours_us": ours.median, "spread_us": ours.spread}
    row["parts_us"] = {name: time_of(run).median for name, run in trial.parts.items()}
    if {"compute", "communication", "serial"} == set(trial.parts):
        row["overlap"] = tap.Phases(**row["parts_us"], fused=ours.median).overlap
    tap.check()
    peers, missing = {}, {}
    for name, build in trial.peers.items():
        try:
            peers[name] = time_of(build()).median
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    fastest = min(peers, key=peers.__getitem__, default=None)
    row |= {"peer": fastest, "peer_us": peers.get(fastest or ""), "peers_us": peers, "peers_missing": missing}
    row["of_copy_bandwidth"] = trial.bytes_moved / ours.median / limits[0]
    row["of_bf16_matmul_rate"] = trial.flops / ours.median / limits[1]
    return row


@functools.cache
def ceilings(device: torch.device) -> tuple[float, float]:
    """Bytes a microsecond of a large copy, and FLOP a microsecond of a large bf16 matmul, on this card today."""
    size = 8192 if device.type == "cuda" else 64
    source, target = torch.randn(2, 4 * size, size, dtype=torch.bfloat16, device=device)
    copy = device_time(lambda: target.copy_(source), device, cold=False)
    matmul = device_time(lambda: source[:size] @ source[-size:].T, device, cold=False)
    return 2 * source.nbytes / copy.median, 2 * size**3 / matmul.median


def _highest(group: Group | None, value: float) -> float:
    return value if group is None else max(exchange(group, value, resolve_timeout(None), "finish a timing"))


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
