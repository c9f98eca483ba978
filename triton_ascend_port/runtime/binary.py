"""Reads a compiled kernel: its resources, PTX and SASS."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import CompiledKernel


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
        return sorted({opcode for line in self.sass if "MMA" in (opcode := line.split()[0]).split(".")[0]})

    @functools.cached_property
    def loops(self) -> list[list[str]]:
        """The instructions that each backward branch spans, shortest first."""
        code = self._instructions
        jumps = ((re.match(r"BRA\b.*0x([0-9a-f]+)", line), end) for end, line in code.items())
        spans = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
        return sorted(([code[at] for at in code if start <= at <= end] for start, end in spans), key=len)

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

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self.compiled.asm["cubin"])
            command = [knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
