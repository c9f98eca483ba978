"""What a GPU would be given for every operator at production shapes."""

import json
import subprocess
import sys

import pytest

from perf.cases import key_cases
from perf.resources import compile_case
from tests.support import ptx

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("case", key_cases(), ids=lambda case: f"{case.op} {case.name}")
def test_no_spill_in_a_loop_and_a_barrier_before_each_release(case):
    binaries = compile_case(case, 90)
    assert binaries
    for binary in binaries:
        assert not binary.spills_in_loop, binary.name
        assert ptx.unfenced_releases(binary.ptx) == [], binary.name


@pytest.mark.end_to_end
def test_the_json_report_shows_the_intended_instructions():
    command = [sys.executable, "-m", "perf.resources", "--arch", "90", "--json"]
    rows = json.loads(subprocess.check_output(command))
    assert {tuple(row) for row in rows} == {("op", "case", "kernel", "registers", "spill_bytes", "shared_bytes", "mma")}

    def uses(op, instruction):
        return any(name.startswith(instruction) for row in rows if row["op"] == op for name in row["mma"])

    assert uses("sparse_quant_matmul", "IGMMA.SP")
    assert uses("sparse_quant_matmul", "IMMA.SP")
    assert all(uses(op, "HGMMA") for op in ("fused_attention", "all_gather_matmul", "matmul_all_reduce"))
    assert "npu_ffn_to_attention" in {row["op"] for row in rows}
