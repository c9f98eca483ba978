"""What is paid once: importing the package, packing a weight, and compiling each operator. Needs no GPU."""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton

import triton_ascend_port as tap
from triton_ascend_port.runtime import dry_run

from . import targets
from .cases import Case, Row, all_cases, imagined, one_of_each, pattern
from .report import MARKS

_IMPORT = """
import time, torch, triton, triton.language
start = time.perf_counter()
import triton_ascend_port
print(time.perf_counter() - start)
"""


def startup(wanted: str = "") -> Iterator[Row]:
    """The steps whose "step what" matches. Each has a process of its own."""
    steps: dict[tuple[str, str], Callable[[], Row]] = {
        ("import", "triton_ascend_port, after torch and Triton"): _import,
        ("pack", "a 4096 x 14336 weight, on two threads"): partial(_alone, _pack, 4096, 14336),
    }
    steps |= {("compile", op): partial(_alone, _first_call, op) for op in _first_cases()}
    for (step, what), run in steps.items():
        if re.search(wanted, f"{step} {what}"):
            yield {"step": step, "what": what, **run()}


def _first_cases() -> dict[str, Case]:
    return one_of_each(case for case in all_cases() if case.key or case.host is not None)


def _alone(function: Callable[..., Row], *args: object) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _import() -> Row:
    """The best of three. The first may write bytecode, as installing does."""
    command, root = [sys.executable, "-c", _IMPORT], Path(__file__).parent.parent
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    times = [float(subprocess.check_output(command, cwd=root, env=environment)) for _ in range(3)]
    return {"seconds": round(min(times), 3)}


def _pack(n: int, k: int) -> Row:
    torch.set_num_threads(2)
    dense = tap.prune_2_4(torch.randint(-128, 128, (n // 16, k), dtype=torch.int8)).repeat(16, 1)
    pack = partial(tap.SparseWeight.from_dense, dense)
    return {
        "bytes_a_weight": pack().nbytes / (n * k),
        "seconds": round(min(timeit.repeat(pack, number=1, repeat=3)), 3),
    }


def _first_call(op: str) -> Row:
    """For an H100, with nothing in Triton's cache."""
    case = _first_cases()[op]
    with tempfile.TemporaryDirectory() as empty, dry_run(90):
        triton.knobs.cache.dir = empty
        trials = [case.build(setting) for setting in imagined(case)]
        start = time.perf_counter()
        for trial in trials:
            trial.ours()
        return {"case": case.name, "seconds": round(time.perf_counter() - start, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.startup", description=__doc__)
    parser.add_argument("--filter", type=pattern, default="", help="a regular expression over 'step what'")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")
    args = parser.parse_args()
    if args.json:
        print(json.dumps(list(startup(args.filter)), indent=1))
        return
    print(f"{'step':<9}{'what':<46}{'seconds':>8}  met")
    for row in startup(args.filter):
        print(
            f"{row['step']:<9}{row['what']:<46}{row['seconds']:>8.2f}  {MARKS[targets.met('startup', row)]}", flush=True
        )


if __name__ == "__main__":
    main()
