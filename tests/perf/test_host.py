"""What is measured without a GPU. No test here depends on a time."""

import json
import subprocess
import sys

import pytest
import torch

import triton_ascend_port as tap
from perf import targets
from perf.allocations import allocated, allocations
from perf.cases import Entry, all_cases, imagined
from perf.host_overhead import overheads, time_round
from perf.startup import startup
from triton_ascend_port import npu
from triton_ascend_port.runtime import CARDS, assume, dry_run
from triton_ascend_port.runtime.launcher import diverted


@pytest.mark.compiles
@pytest.mark.end_to_end
def test_the_json_report():
    wanted = "^quantize_per_token tap|^npu_dynamic_quant npu"
    rows = json.loads(
        subprocess.check_output([sys.executable, "-m", "perf.host_overhead", "--json", "--filter", wanted])
    )
    assert {tuple(row) for row in rows} == {("op", "interface", "launches", "ours_us", "bare_us")}
    assert [(row["interface"], row["launches"]) for row in rows] == [("tap", 1), ("npu", 1)]
    assert all(row["ours_us"] > 0 < row["bare_us"] for row in rows)


@pytest.mark.compiles
def test_the_bare_launch_goes_through_triton_with_the_same_kernel_and_grid():
    x, handed = torch.empty(3, 4096, dtype=torch.bfloat16, device="meta"), []

    def run():
        handed.append(latest[0])  # by the bare launch, from the second round on
        tap.quantize_per_token(x)

    with dry_run(90) as latest:
        [row] = time_round([Entry("tap", "op", run)], rounds=2)
        tap.quantize_per_token(x)
        ours, bare = latest[0], handed[-1]
    assert row["launches"] == 1
    assert ours[:5] == bare[:5]
    assert any(argument is x for argument in bare)


@pytest.mark.long
@pytest.mark.compiles
def test_every_public_call_is_timed_and_makes_no_more_launches_than_its_target():
    rows = list(overheads(compiled=True))
    timed = {row["op"].partition(",")[0] for row in rows}
    at_load_time = {"npu_convert_weight_to_int4pack", "npu_trans_quant_param"}
    in_place = {"npu_mm_all_reduce_add_rms_norm_"}  # the same code as its twin
    assert {name for name in npu.__all__ if name.startswith("npu_")} - timed == at_load_time | in_place
    assert min(row["launches"] for row in rows) >= 1
    found = [verdict for row in rows for verdict in targets.verdicts("overhead", row)]
    assert all(verdict.met for verdict in found if "bare" not in verdict.target.bound.text)


@pytest.mark.long
@pytest.mark.compiles
def test_what_is_paid_once():
    rows = list(startup("import|pack|append_kv"))
    assert [row["step"] for row in rows] == ["import", "pack", "compile"]
    assert rows[1]["bytes_a_weight"] == 0.625


def test_allocations_are_counted_and_views_are_not():
    given = torch.ones(100)

    def run():
        scratch = given.new_empty(50)
        return (given * 2)[:10], given[1:], scratch.numel()

    assert allocated(run) == (600, 200)


def test_memory_grows_no_faster_than_the_work():
    rows = list(allocations())
    assert [row["op"] for row in rows if row["scratch_bytes"] > 16 << 20] == []
    found = [verdict for row in rows for verdict in targets.verdicts("allocations", row)]
    assert {each.target for each in found} == {each for each in targets.TARGETS if each.source == "allocations"}
    assert [(verdict.row["op"], str(verdict.target.bound)) for verdict in found if not verdict.met] == []


def test_every_full_size_case_plans_through_each_interface():
    """Only a GPU runs these shapes, so they are built and called with no memory and no launch."""
    launches = []
    for case in all_cases():
        if case.sweep == "models" or case.facts.get("kind") == "leg":  # these read values while they are built
            continue
        for setting in imagined(case):
            with assume(CARDS[90]), diverted(lambda *launch: launches.append(launch)):
                trial = case.build(setting)
                for entry in case.entries(trial):
                    launches.clear()
                    entry.run()
                    assert launches, f"{entry.op} {case.name}"
            assert trial.bytes_moved or trial.flops
