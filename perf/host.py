"""Measures all that needs no GPU into perf/results/host/, and rewrites docs/performance.md. Use a quiet machine."""

import argparse
import os
import platform
import re
from pathlib import Path

from tqdm import tqdm

from . import page
from .allocations import allocations
from .host_overhead import overheads
from .results import HOST_FIGURES, RESULTS, versions, write
from .startup import startup


def machine() -> dict[str, object]:
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M) or [platform.machine()]
    return {"cpu": names[0], "cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), **versions()}


def main() -> None:
    argparse.ArgumentParser(prog="python -m perf.host", description=__doc__).parse_args()
    sources = {"overhead": overheads(compiled=True), "startup": startup(), "allocations": allocations()}
    figures = {name: list(tqdm(rows, name, unit=" rows", disable=None)) for name, rows in sources.items()}
    write(RESULTS / HOST_FIGURES, {"machine": machine(), **figures})
    page.update()


if __name__ == "__main__":
    main()
