"""Everything that only a GPU can say, within a time budget and most informative first.

In order: each operator at production shapes, its unit tests, the tests with several ranks and the demo, timings
beside the peers, and tuning. Each stage is a process with a time limit, so a crash or a hang costs only that stage. It
needs no network and no installation. stages.log, summary.json, results/ and tables/ grow in --out as it goes.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from triton_ascend_port.demos.ranks import LOOPBACK, torchrun_arguments
from triton_ascend_port.runtime.tuning import SHIPPED
from triton_ascend_port.symmetric.group import TIMEOUT_VARIABLE

from . import report
from .cases import INTERFACES, SWEEPS
from .results import RESULTS, measurements
from .sweep import WORLDS

ROOT = Path(__file__).parent.parent

# A sweep stops starting cases after this share of its stage, to end by itself rather than be killed.
_SWEEP_SHARE = 0.85
_MOST_SHARDS = 6  # of one sweep; each holds gigabytes of the card


class Stage(NamedTuple):
    name: str
    arguments: list[str]  # of python; "{budget}" stands for seconds
    environment: Mapping[str, str] = {}


class Phase(NamedTuple):
    weight: float  # its claim on the time that is left
    stages: list[Stage]  # side by side: compiling is most of their time, and nothing in them is timed


@dataclass(frozen=True)
class Outcome:
    stage: str
    status: str  # passed, failed, timed out or skipped
    seconds: float


def phases(out: Path, tiny: bool, gpus: int) -> Iterator[Phase]:
    cores, operators = len(os.sched_getaffinity(0)), tuple(name for name in SWEEPS if name != "models")
    world = max((world for world in WORLDS if world <= gpus), default=0)

    def patience(seconds: int) -> dict[str, str]:
        """A stuck wait should say what it waited for, and leave time for the rest."""
        return {} if tiny else {TIMEOUT_VARIABLE: str(seconds)}

    def budgeted(module: str, *arguments: str) -> list[str]:
        return ["-m", module, *(["--tiny"] if tiny else []), "--budget", "{budget}", *arguments]

    def sweep(name: str, *arguments: str) -> list[str]:
        """torch.compile is slow to start, so it has a late stage of its own."""
        return budgeted(
            f"perf.{name}", "--interface", *(each for each in INTERFACES if each != "torch.compile"), *arguments
        )

    def sharded(only: str, names: tuple[str, ...], environment: dict[str, str]) -> list[Stage]:
        count = 1 if tiny else min(max(cores // len(names), 1), _MOST_SHARDS)
        return [
            Stage(f"{only}_{name}_{at}", sweep(name, "--only", only, "--shard", str(at), str(count)), environment)
            for name in names
            for at in range(count)
        ]

    def on_every_gpu(weight: float, name: str, arguments: list[str]) -> Iterator[Phase]:
        if world:
            yield Phase(weight, [Stage(f"{name}_{world}_gpus", torchrun_arguments(world) + arguments, patience(30))])

    def tests(name: str, marks: str, workers: int) -> Stage:
        scope = ["tests/symmetric/test_buffer.py"] if tiny else [f"--numprocesses={workers}", "--dist=worksteal"]
        selection = ["-m", f"not (interpreter or compiles or end_to_end or long) and {marks}", *scope]
        hangs = [] if tiny else ["-o", "faulthandler_timeout=60", "-o", "faulthandler_exit_on_timeout=true"]
        return Stage(name, ["-m", "pytest", "-v", "--tb=short", *hangs, *selection], patience(30))

    yield Phase(4, sharded("check", operators, patience(10)))
    yield Phase(4, [tests("tests", "not ranks", cores)])
    demo = [] if tiny else [Stage("demo", ["-m", "triton_ascend_port", "demo"], patience(60))]
    yield Phase(3, [tests("tests_with_ranks", "ranks", max(1, cores // 4)), *demo])
    # Peers from torch.compile take far longer to compile than to time, and only timing needs the card to itself.
    inductor = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **patience(10)}
    yield Phase(2, sharded("warm", ("sparse",) if tiny else ("sparse", "attention"), inductor))
    results, tables = ("--out", str(out / "results")), ("--out", str(out / "tables"))
    for name in SWEEPS:
        yield Phase(2 if name in operators else 1, [Stage(f"time_{name}", sweep(name, *results), patience(10))])
    for name in ("dispatch", "collectives"):
        yield from on_every_gpu(2, f"time_{name}", sweep(name, *results))
    for weight, name, arguments in (
        (1, "time_compiled", budgeted("perf", "--interface", "torch.compile", *results)),
        (2, "tune", budgeted("perf.tune", *tables)),
    ):
        yield Phase(weight, [Stage(name, arguments, patience(10))])
        yield from on_every_gpu(1, name, arguments)


def run_phases(plan: list[Phase], budget: float, out: Path) -> list[Outcome]:
    """Time that a phase leaves unused goes to the later ones."""
    deadline = time.monotonic() + budget
    outcomes: list[Outcome] = []
    (out / "stages.log").write_text("")
    for at, phase in enumerate(plan):
        limit = (deadline - time.monotonic()) * phase.weight / sum(later.weight for later in plan[at:])
        with ThreadPoolExecutor(len(phase.stages)) as threads:
            for finished in as_completed([threads.submit(run_stage, stage, limit, out) for stage in phase.stages]):
                outcomes.append(outcome := finished.result())
                (out / "summary.json").write_text(json.dumps([asdict(each) for each in outcomes], indent=1) + "\n")
                line = f"{outcome.stage:<28}{outcome.status:<12}{outcome.seconds:6.0f} s"
                last_words = _file_away(out / f"{outcome.stage}.log", line)
                print(line if outcome.status == "passed" else f"{line}  {last_words[:160]}", flush=True)
    return outcomes


def _file_away(log: Path, heading: str) -> str:
    """Move a finished stage's log to the end of stages.log, and return its last line."""
    text = log.read_text(errors="replace") if log.exists() else ""
    with log.with_name("stages.log").open("a") as everything:
        everything.write(f"===== {heading}\n{text}\n")
    log.unlink(missing_ok=True)
    return text.strip().rpartition("\n")[2]


def run_stage(stage: Stage, limit: float, out: Path) -> Outcome:
    if limit <= 0:
        return Outcome(stage.name, "skipped", 0)
    command = [sys.executable, *(word.replace("{budget}", f"{limit * _SWEEP_SHARE:.1f}") for word in stage.arguments)]
    environment = {
        **LOOPBACK,
        **stage.environment,
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,  # or torch.compile moves it, away from earlier stages' kernels
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "SHOW_FAILURES_AT_ONCE": "1",
        **os.environ,
    }
    start = time.monotonic()
    with (out / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            _end(process)
    return Outcome(stage.name, status, round(time.monotonic() - start, 1))


def _end(process: subprocess.Popen) -> None:
    """End a stage and all that it started. torchrun's ranks are in groups of their own, which it ends on SIGTERM."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, how)
            process.wait(2)


def _copy_json(source: Path, target: Path) -> None:
    for file in source.glob("*.json"):
        target.mkdir(exist_ok=True)
        shutil.copy(file, target)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.gpu_check", description=__doc__)
    parser.add_argument("--budget", type=float, default=480, help="seconds in all (default: 480)")
    parser.add_argument("--out", type=Path, default=Path("gpu_check"), help="default: ./gpu_check")
    parser.add_argument("--only", default="", help="a regular expression over the stages' names")
    parser.add_argument("--tiny", action="store_true", help="try this script itself, on shapes that a CPU can run")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU here; --tiny tries the script on the CPU")

    out = args.out.resolve()
    if RESULTS.resolve() in (out, out / "results"):
        parser.error(f"--out must be a folder of its own, not perf/ or perf/results, got {args.out}")
    out.mkdir(parents=True, exist_ok=True)
    everything = list(phases(out, args.tiny, torch.cuda.device_count()))
    chosen = [Phase(weight, [s for s in stages if re.search(args.only, s.name)]) for weight, stages in everything]
    if not (plan := [phase for phase in chosen if phase.stages]):
        parser.error(f"--only matches none of: {' '.join(s.name for phase in everything for s in phase.stages)}")

    # New rows and entries replace their predecessors, and what there is no time for keeps its own.
    kept = {} if args.tiny else {RESULTS: out / "results", SHIPPED: out / "tables"}
    for home, copy in kept.items():
        _copy_json(home, copy)
    outcomes = run_phases(plan, args.budget, out)
    for home, copy in kept.items():
        _copy_json(copy, home)
    if not args.tiny:
        print(report.ending(measurements()))
    print(f"logs: {out / 'stages.log'}")
    return int(any(each.status != "passed" and not each.stage.startswith("warm_") for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
