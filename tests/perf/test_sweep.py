import json
import subprocess
import sys
import time

import pytest
import torch

from perf.cases import Case, Setting, Trial
from perf.measure import Task, measure

# A sweep in which "breaking" does to the process what a stray access does to CUDA: nothing works afterwards.
BREAKING_SWEEP = """
import sys, torch
from perf import sweep
from perf.cases import Case, Trial

def refuse(*_, **__):
    raise RuntimeError("an illegal memory access was encountered")

def breaking(*_):
    torch.rand = refuse
    refuse()

def sound(setting):
    run = lambda: torch.rand(4, device=setting.device)
    return Trial(run, id, {"absent": refuse, "bad": breaking, "good": lambda: run})

sweep.cases_of = lambda *_, **__: [Case("op", "a", sound), Case("op", "b", breaking), Case("op", "c", sound)]
sys.exit(sweep.main("made_up"))
"""


@pytest.mark.end_to_end
def test_a_case_or_a_peer_that_breaks_the_device_costs_only_itself(tmp_path):
    command = [sys.executable, "-c", BREAKING_SWEEP, "--tiny", "--out", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr.count("FAILED") == finished.stderr.count("FAILED op b") == 1
    first, last = json.loads((tmp_path / "made_up.json").read_text())
    assert (first["case"], first["peer"]) == ("a", None)
    assert "illegal memory access" in first["peers_missing"]["bad"]
    assert (last["case"], last["peer"], last["peers_missing"]["bad"]) == ("c", "good", "left out")


def test_one_ranks_wrong_result_is_raised_at_once():
    def build(setting):
        def check(rank):
            assert rank != 2, "rank 2 is wrong"

        return Trial(setting.group.rank, check)

    start = time.monotonic()
    with pytest.raises(AssertionError, match="rank 2 is wrong"):
        measure(Case("op", "case", build, ranks=3), Setting(torch.device("cpu")), Task("check"))
    assert time.monotonic() - start < 20
