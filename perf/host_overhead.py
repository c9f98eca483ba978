"""The Python of each operator's call, beside bare Triton launches of the same kernels. Needs no GPU."""

import argparse
import json
import time
import timeit
from typing import Any

import torch

from triton_ascend_port.runtime import dry_run
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import LocalRank

from .cases import Case, Run, Setting, key_cases

_CALLS = 100


def overhead(case: Case) -> dict[str, Any]:
    launches: list[tuple] = []

    def bare() -> None:
        for kernel, grid, args, options in launches:
            kernel[grid](*args, **options)

    with dry_run(90):
        trial = case.build(Setting(torch.device("meta"), LocalRank(0, case.ranks) if case.ranks else None))
        trial.ours()
        with diverted(lambda *launched: launches.append(launched)):
            trial.ours()
        times = {"ours_us": _fastest(trial.ours), "bare_us": _fastest(bare)}
    interface = "npu" if case.op.startswith("npu_") else "tap"
    return {"op": case.op, "case": case.name, "interface": interface, "launches": len(launches), **times}


def _fastest(run: Run) -> float:
    return min(timeit.repeat(run, timer=time.thread_time, number=_CALLS, repeat=9)) * 1e6 / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.host_overhead", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression over 'op case'")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")
    args = parser.parse_args()
    rows = map(overhead, key_cases(args.filter))
    if args.json:
        print(json.dumps(list(rows), indent=1))
        return
    print(f"{'op':<28}{'case':<52}{'launches':>8}{'ours us':>9}{'bare us':>9}{'ratio':>7}")
    for op, case, _, launches, ours, bare in (row.values() for row in rows):
        print(f"{op:<28}{case:<52}{launches:>8}{ours:>9.1f}{bare:>9.1f}{ours / bare:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
