"""Reads a compiled kernel: its resources, PTX and SASS."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import CompiledKernel


def is_mma(instruction: str) -> bool:
    return "MMA" in instruction.split()[0].split(".")[0]


class Binary:
    def __init__(self, compiled: CompiledKernel) -> None:
        self.compiled = compiled
        self.name: str = compiled.name
        self.arch: int = compiled.metadata.target.arch
        self.shared_bytes: int = compiled.metadata.shared

    @property
    def ptx(self) -> str:
        return self.compiled.asm["ptx"]

    @property
    def ttgir(self) -> str:
        return self.compiled.asm["ttgir"]

    @property
    def registers(self) -> int:
        """Per thread."""
        return self._usage["REG"]

    @property
    def spill_bytes(self) -> int:
        """Per thread. Triton keeps nothing but spills on the stack."""
        return self._usage["STACK"]

    @property
    def sass(self) -> list[str]:
        """The instructions in order, without their predicates."""
        return list(self._instructions.values())

    @property
    def mma(self) -> list[str]:
        """The distinct matrix instructions, such as `HGMMA.64x128x16.F32.BF16`."""
        return sorted({line.split()[0] for line in self.sass if is_mma(line)})

    @functools.cached_property
    def loops(self) -> list[list[str]]:
        """The instructions that each backward branch spans, shortest first."""
        return [self._between(start, end) for start, end in self._loop_spans]

    @functools.cached_property
    def hot_loop(self) -> list[str]:
        """The shortest loop that holds a matrix instruction, less what a step can skip, such as an edge's mask."""
        for start, end in self._loop_spans:
            if any(map(is_mma, self._between(start, end))):
                jumps = [(at, to) for at, to in self._branches.items() if start <= at < to <= end]
                skipped = [range(at + 1, to) for at, to in jumps if not any(map(is_mma, self._between(at, to - 1)))]
                taken = (at for at in self._instructions if start <= at <= end and not any(at in s for s in skipped))
                return [self._instructions[at] for at in taken]
        return []

    @property
    def spills_in_loop(self) -> bool:
        return any(line.startswith(("LDL", "STL")) for loop in self.loops for line in loop)

    @functools.cached_property
    def ptxas_warnings(self) -> list[str]:
        """ptxas's C75xx notes, which say that it serialised `wgmma` or dropped a register setting."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(self.ptx)
            command = [get_ptxas(self.arch).path, "-v", f"-arch={sm_arch_from_capability(self.arch)}", "kernel.ptx"]
            log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        return [line for line in log.splitlines() if re.search(r"C75\d\d", line)]

    @functools.cached_property
    def _usage(self) -> dict[str, int]:
        return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", self._dump("-res-usage"))}

    @functools.cached_property
    def _instructions(self) -> dict[int, str]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(.*?)\s*;", self._dump("-sass"))
        return {int(address, 16): line for address, line in lines}

    @functools.cached_property
    def _branches(self) -> dict[int, int]:
        jumps = ((at, re.match(r"BRA\b.*0x([0-9a-f]+)", line)) for at, line in self._instructions.items())
        return {at: int(jump[1], 16) for at, jump in jumps if jump}

    @property
    def _loop_spans(self) -> list[tuple[int, int]]:
        return sorted(((to, at) for at, to in self._branches.items() if to < at), key=lambda span: span[1] - span[0])

    def _between(self, first: int, last: int) -> list[str]:
        return [line for at, line in self._instructions.items() if first <= at <= last]

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self.compiled.asm["cubin"])
            command = [knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
