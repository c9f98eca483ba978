import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perf.cases import SWEEPS
from perf.gpu_check import Phase, Stage, run_phases
from perf.sweep import RESULTS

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


def test_the_whole_script_on_tiny_shapes(tmp_path):
    committed = {file: file.read_bytes() for file in RESULTS.glob("*")}
    command = [sys.executable, "-m", "perf.gpu_check", "--tiny", "--budget", "1500", "--out", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + (tmp_path / "stages.log").read_text()
    for sweep in SWEEPS:
        rows = json.loads((tmp_path / "results" / f"{sweep}.json").read_text())
        assert any(row["peer"] and row["peer_us"] > 0 for row in rows)
        for row in rows:
            assert {"op", "case", "card", "ours_us", "peer", "peer_us", "torch", "triton"} <= set(row)
    assert {file: file.read_bytes() for file in RESULTS.glob("*")} == committed
