import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perf.cases import SWEEPS
from perf.gpu_check import Phase, Stage, phases, run_phases
from perf.results import RESULTS
from triton_ascend_port.runtime.tuning import SHIPPED

pytestmark = pytest.mark.end_to_end

HANG = (
    "import subprocess, sys, time;"
    "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']).pid, flush=True);"
    "time.sleep(600)"
)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_a_crash_or_a_hang_costs_only_its_stage(tmp_path):
    plan = [
        Phase(1, [Stage("hang", ["-c", HANG]), Stage("crash", ["-c", "import os; os.abort()"])]),
        Phase(9, [Stage("fine", ["-c", "print({budget})"])]),
    ]
    run_phases(plan, 30, tmp_path)
    summary = {each["stage"]: each["status"] for each in json.loads((tmp_path / "summary.json").read_text())}
    assert summary == {"hang": "timed out", "crash": "failed", "fine": "passed"}
    logs = dict(re.findall(r"===== (\w+).*\n(.*)", (tmp_path / "stages.log").read_text()))
    assert 0 < float(logs["fine"]) < 27
    time.sleep(0.5)
    assert not is_running(int(logs["hang"]))


@pytest.mark.parametrize(
    ("only", "sweeps"), [("_sparse", ["sparse"]), pytest.param("", SWEEPS, marks=pytest.mark.long, id="whole")]
)
def test_the_script_on_tiny_shapes(only, sweeps, tmp_path):
    def committed():
        return {file: file.read_bytes() for folder in (RESULTS, SHIPPED) for file in folder.rglob("*.json")}

    before = committed()
    command = [sys.executable, "-m", "perf.gpu_check", "--tiny", "--budget", "9000", "--only", only, "--out", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + (tmp_path / "stages.log").read_text()
    for sweep in sweeps:
        rows = json.loads((tmp_path / "results" / f"{sweep}.json").read_text())
        assert any(row["peer"] and row["peer_us"] > 0 for row in rows)
        for row in rows:
            assert {"op", "case", "card", "ours_us", "peer", "peer_us", "torch", "triton"} <= set(row)
    assert only or list((tmp_path / "tables").glob("*.json"))
    assert committed() == before


@pytest.mark.parametrize(("gpus", "worlds"), [(1, set()), (3, {"2"}), (8, {"8"})])
def test_torchrun_gets_as_many_gpus_as_the_shapes_divide_by(gpus, worlds, tmp_path):
    words = " ".join(
        word for phase in phases(tmp_path, False, gpus) for stage in phase.stages for word in stage.arguments
    )
    assert set(re.findall(r"--nproc-per-node=(\d+)", words)) == worlds
