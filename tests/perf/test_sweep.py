import json
import os
import subprocess
import sys

import pytest
import torch

from perf import targets
from perf.cases import INTERFACES, SWEEPS, Case, Entry, Setting, Trial, all_cases, cases_of
from perf.measure import Task, measure
from perf.results import RESULTS, measurements
from perf.sweep import main
from tests.perf.rows import made_up
from triton_ascend_port.demos.ranks import LOOPBACK, torchrun_arguments

CPU = Setting(torch.device("cpu"))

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

sweep.cases_of = lambda *_, **__: [
    Case("op", name, build, sweep="made_up") for name, build in zip("abc", (sound, breaking, sound))
]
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

    with pytest.raises(AssertionError, match="rank 2 is wrong"):
        measure(Case("op", "case", build, ranks=3), CPU, Task("check"), id)


def test_an_interface_with_a_wrong_result_is_not_timed_and_costs_no_other_its_row():
    def check(result):
        assert result == 1, "wrong"

    def build(_):
        return Trial(lambda: 1, check, others=lambda: [Entry("npu", "good", lambda: [1], min), Entry("nn", "bad", int)])

    rows = []
    with pytest.raises(AssertionError, match="wrong"):
        measure(Case("op", "case", build, everywhere=True), CPU, Task(), rows.append)
    assert [(row["interface"], row["call"]) for row in rows] == [("tap", "op"), ("npu", "good")]


def test_a_call_that_leaves_an_earlier_result_in_its_memory_is_caught():
    reused = torch.ones(3)
    trial = Trial(lambda: reused, lambda out: torch.testing.assert_close(out, torch.ones(3)))
    with pytest.raises(AssertionError):
        measure(Case("op", "case", lambda _: trial), CPU, Task("check"), id)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_seed_moves_the_drawn_shapes_and_no_others(sweep):
    def names(seed, drawn):
        return [case.name for case in cases_of(sweep, seed=seed) if case.name.startswith("drawn") == drawn]

    assert names(1, True) == names(1, True) != names(2, True)
    assert names(1, False) == names(2, False)
    assert not any(case.tunable for case in cases_of(sweep) if case.name.startswith("drawn"))


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK)


def rows_in(folder):
    return [row for file in folder.glob("*.json") for row in json.loads(file.read_text())]


@pytest.mark.end_to_end
def test_every_sweep_on_tiny_shapes(tmp_path):
    finished = run("-m", "perf", "--tiny", "--out", tmp_path)
    assert finished.returncode == 0, finished.stderr
    rows = rows_in(tmp_path)
    assert {row["interface"] for row in rows} == set(INTERFACES)
    assert {row["op"] for row in rows} == {case.op for case in all_cases()}
    assert {row["growth"]["work"] for row in rows if "growth" in row} == {10}
    assert all(made_up().keys() <= row.keys() and row["met"] is None for row in rows)
    assert all(row["speedup"] == min(row["peers_us"].values()) / row["ours_us"] for row in rows if row["peer"])
    assert measurements(tmp_path) == []

    # Were the real cases run beside the peers named here, every target would be judged.
    peers = {op: {} for op in {row["op"] for row in rows}}
    for row in rows:
        peers[row["op"]] |= dict.fromkeys([*row["peers_us"], *row["peers_missing"]], 1.0)
    phases = {"parts_us": {"communication": 1, "serial": 2}, "overlap": 1}
    real = [
        made_up(
            case, peers_us=peers[case.op], bytes_moved=1 << 30, ranks=case.ranks or 1, gpus=case.ranks or 1, **phases
        )
        | ({"growth": {"work": 10, "time": 9, "memory": 9}} if case.tenth else {})
        for case in all_cases()
    ]
    judged = {verdict.target for verdict in targets.of_sweeps(real)}
    held = [target for target in targets.TARGETS if target.source in (*SWEEPS, "every sweep")]
    assert [f"{target.cases}: {target.bound}" for target in held if target not in judged] == []


@pytest.mark.end_to_end
@pytest.mark.ranks
def test_under_torchrun(tmp_path):
    wanted = "--filter", "bf16, eager|rms_norm down"
    finished = run(*torchrun_arguments(2), "-m", "perf", "--tiny", "--out", tmp_path, *wanted)
    assert finished.returncode == 0, finished.stderr
    assert {file.name for file in tmp_path.iterdir()} == {"dispatch_2_ranks.json", "collectives_2_ranks.json"}
    rows = rows_in(tmp_path)
    assert {row["interface"] for row in rows} == {"tap", "npu", "nn", "torch.compile"}
    assert {row["peer"] for row in rows} == {"all_to_all_single", "NCCL + cuBLAS"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", RESULTS], "must not be perf/results"),
        (["--filter", "("], "is not a regular expression"),
        (["--filter", "nothing"], "no case matches"),
    ],
)
def test_what_a_sweep_refuses(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep", "--tiny", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        main("sparse")
    assert message in capsys.readouterr().err + str(stop.value)


def test_a_spent_budget_starts_no_case(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep", "--tiny", "--budget", "-1", "--out", str(tmp_path)])
    assert main("sparse") == 0
    assert "6 of 6 cases not run" in capsys.readouterr().out
    assert rows_in(tmp_path) == []
