"""Registers, spills, shared memory and matrix instructions of every operator at production shapes. Needs no GPU."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import torch

from triton_ascend_port.runtime import CARDS, Binary, capture
from triton_ascend_port.symmetric import LocalRank

from .cases import Case, Setting, key_cases


def compile_case(case: Case, arch: int) -> list[Binary]:
    """The distinct kernels that one call of the case launches, on the first rank and the last."""
    binaries: dict[str, Binary] = {}
    for group in [LocalRank(rank, case.ranks) for rank in (0, case.ranks - 1)] if case.ranks else [None]:
        with capture(arch) as launches:
            trial = case.build(Setting(torch.device("meta"), group))
            launches.clear()
            trial.ours()
        binaries |= {launch.binary.compiled.hash: launch.binary for launch in launches}
    return list(binaries.values())


def resources(arch: int, pattern: str = "") -> Iterator[dict[str, Any]]:
    for case in key_cases(pattern):
        for binary in compile_case(case, arch):
            yield {
                "op": case.op,
                "case": case.name,
                "kernel": binary.name,
                "registers": binary.registers,
                "spill_bytes": binary.spill_bytes,
                "shared_bytes": binary.shared_bytes,
                "mma": binary.mma,
            }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.resources", description=__doc__)
    parser.add_argument("--arch", type=int, default=90, choices=sorted(CARDS))
    parser.add_argument("--filter", default="", help="a regular expression over 'op case'")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")
    args = parser.parse_args()
    rows = resources(args.arch, args.filter)
    if args.json:
        print(json.dumps(list(rows), indent=1))
        return
    line = "{:<28}{:<52}{:<30}{:>9}{:>7}{:>8}  {}"
    print(line.format("op", "case", "kernel", "registers", "spill", "shared", "mma"))
    for *cells, mma in (row.values() for row in rows):
        print(line.format(*cells, " ".join(mma)), flush=True)


if __name__ == "__main__":
    main()
