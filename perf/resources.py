"""Registers, spills, shared memory and hot loops of every operator at production shapes. Needs no GPU."""

import argparse
import json
from collections.abc import Iterator
from typing import NamedTuple

from triton_ascend_port.runtime import CARDS, Binary, Card, capture
from triton_ascend_port.runtime.binary import is_mma

from .cases import Case, imagined, key_cases

HEADING = f"{'kernel':<22}{'registers':>9}{'spill':>7}{'shared':>8}{'loop':>6}{'per mma':>9}  mma"


class Usage(NamedTuple):
    kernel: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    mma: list[str]
    loop_instructions: int  # that a warp issues in one step of the hot loop
    loop_mmas: int

    @classmethod
    def of(cls, binary: Binary) -> "Usage":
        counts = len(binary.hot_loop), sum(map(is_mma, binary.hot_loop))
        return cls(binary.name, binary.registers, binary.spill_bytes, binary.shared_bytes, binary.mma, *counts)

    def line(self) -> str:
        loop = f"{self.loop_instructions:>6}{self.loop_instructions / self.loop_mmas:>9.1f}" if self.loop_mmas else ""
        sizes = f"{self.registers:>9}{self.spill_bytes:>7}{self.shared_bytes:>8}"
        return f"{self.kernel:<22}{sizes}{loop}  {' '.join(self.mma)}".rstrip()


def compile_case(case: Case, card: Card | int) -> list[Binary]:
    """The distinct kernels that one call of the case launches, on the first rank and the last."""
    binaries: dict[str, Binary] = {}
    for setting in imagined(case):
        with capture(card) as launches:
            trial = case.build(setting)
            launches.clear()
            trial.ours()
        binaries |= {launch.binary.compiled.hash: launch.binary for launch in launches}
    return list(binaries.values())


def resources(arch: int, pattern: str = "") -> Iterator[tuple[Case, Usage]]:
    for case in key_cases(pattern):
        for binary in compile_case(case, arch):
            yield case, Usage.of(binary)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.resources", description=__doc__)
    parser.add_argument("--arch", type=int, default=90, choices=sorted(CARDS))
    parser.add_argument("--filter", default="", help="a regular expression over 'op case'")
    parser.add_argument("--json", action="store_true", help="print a JSON list, without the loops, instead of a table")
    args = parser.parse_args()
    found = resources(args.arch, args.filter)
    if args.json:
        fields = "kernel", "registers", "spill_bytes", "shared_bytes", "mma"
        rows = [{"op": c.op, "case": c.name} | {name: getattr(usage, name) for name in fields} for c, usage in found]
        print(json.dumps(rows, indent=1))
        return
    print(f"{'op':<28}{'case':<50}{HEADING}")
    for case, usage in found:
        print(f"{case.op:<28}{case.name:<50}{usage.line()}", flush=True)


if __name__ == "__main__":
    main()
