"""Takes each safeguard out of a copy of the package, and requires that a named test then fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import triton

ROOT = Path(__file__).parents[2]
PACKAGE = "triton_ascend_port"


class Removal(NamedTuple):
    file: str
    old: str
    new: str
    test: str


def racing(name):
    return f"serving/test_properties.py::test_a_window_is_reused_with_no_race[{name}]"


def compiling(name):
    return f"serving/test_ordering.py::test_ordering_survives_compiling[{name}-90]"


def weakened(file, call, sem, scope, test):
    """An atomic with relaxed order, or with the scope of one GPU."""
    old = f'{call}, sem="{sem}", scope="{scope}"'
    weaker = {"order": old.replace(sem, "relaxed"), "scope": old.replace('"sys"', '"gpu"')}
    return {lost: Removal(file, old, new, test) for lost, new in weaker.items() if new != old}


DEVICE, ROUNDS, CHANNEL = "symmetric/device.py", "symmetric/rounds.py", "symmetric/channel.py"
EXCHANGE, SUM, GATHER = "TokenExchange", "all_reduce two-shot", "all_gather ring"
LOST, LIMITS = "serving/test_lost_peers.py::", "serving/test_limits.py::"
ABSENT = f"{LOST}test_a_peer_that_never_calls_is_named_within_one_timeout_and_for_good[1-{SUM}]"
SILENT = f"{LOST}test_a_faulted_rank_sends_nothing_more"
INTERRUPTED = "serving/test_interruptions.py::test_a_call_that_stops_after_a_launch_faults_its_window_on_every_rank"
REPLAYED = "serving/test_replays.py::test_no_replay_of_a_collective_is_satisfied_by_the_last_ones_flags"
FAULTS, DRAWN = "collectives/test_faults.py::", "serving/test_properties.py::test_token_exchange[0]"

ATOMICS = {
    "signal": weakened(DEVICE, "xchg(flag, value, mask=mask", "release", "sys", racing(EXCHANGE)),
    "signal_locally": weakened(DEVICE, "xchg(flag, value, mask=mask", "release", "gpu", DRAWN),
    "set_bits": weakened(DEVICE, "or(flag, bits, mask=mask", "release", "sys", compiling(EXCHANGE)),
    "keep_bits": weakened(DEVICE, "and(flag, bits, mask=mask", "release", "sys", racing("npu tokens")),
    "peek": weakened(DEVICE, "add(flag, 0, mask=mask", "acquire", "sys", racing(GATHER)),
    "leave": weakened(DEVICE, "add(counters + 1, 1", "acq_rel", "gpu", racing(GATHER)),
    "credit": weakened(ROUNDS, "amounts), mask=mask", "release", "sys", racing(SUM)),
}

# Triton 3.9 puts these barriers in by itself.
BARRIERS = {
    "signal's barrier": Removal(DEVICE, "tl.debug_barrier()  # one thread", "# one thread", compiling(EXCHANGE)),
    "credit's barrier": Removal(
        ROUNDS, "tl.debug_barrier()\n    tl.atomic_add(tallies", "tl.atomic_add(tallies", compiling("ring 4096")
    ),
    **{
        f"{name}'s barrier": Removal(
            DEVICE,
            f"tl.debug_barrier()\n    {next_line}",
            next_line,
            f"symmetric/test_device.py::test_a_release_brings_its_own_barrier[{name}]",
        )
        for name, next_line in {
            "signal_locally": "tl.atomic_xchg",
            "set_bits": "return tl.atomic_or",
            "keep_bits": "tl.atomic_and",
            "leave": "if PUBLISH",
        }.items()
    },
}

REMOVALS = {
    **{f"{name}'s {lost}": removal for name, removals in ATOMICS.items() for lost, removal in removals.items()},
    **BARRIERS,
    "the proxy fence": Removal(
        "collectives/gather_kernel.py", "    fence_descriptor_loads()", "    pass", compiling("ring 4096")
    ),
    "the wait for the sort": Removal(
        "dispatch/batch.py", "    wait_for_previous_kernel()", "    pass", compiling(EXCHANGE)
    ),
    "a spin that ignores the clock": Removal(
        DEVICE,
        "(late >= 0) & (fault == 0):",
        "(late >= 0) & (fault == 0) & (clock_ns() >= start):",
        compiling(EXCHANGE),
    ),
    "the timeout": Removal(DEVICE, "peers.timeout * 1e9", "peers.timeout * 1e10", ABSENT),
    "telling the peers": Removal(
        DEVICE, "_offer_fault(_control_of(peers, peer), first)", "pass", f"{SILENT}[{EXCHANGE}]"
    ),
    "a spin's look at the fault word": Removal(
        DEVICE,
        "return _offer_fault(peers.control, tl.where(expired, cause, 0))",
        "return tl.where(expired, _offer_fault(peers.control, tl.where(expired, cause, 0)), 0)",
        f"{LOST}test_a_fault_ends_the_waits_that_are_under_way",
    ),
    "an item's look at the fault word": Removal(ROUNDS, "both < _FAULTED", "both >= 0", f"{SILENT}[{SUM}]"),
    "the last to leave": Removal(
        DEVICE,
        "left == tl.num_programs(0) - 1",
        "left == 0",
        "symmetric/test_device.py::test_the_last_to_leave_sees_all_work_and_the_last_ticket_does_not",
    ),
    "the two halves": Removal(ROUNDS, "(epoch & 1) * call", "(epoch & 0) * call", racing(GATHER)),
    "the count of rounds": Removal(ROUNDS, "EPOCH, now.epoch + 1", "EPOCH, now.epoch", racing(GATHER)),
    "its width": Removal(
        ROUNDS,
        "EPOCH, now.epoch + 1",
        "EPOCH, (now.epoch + 1).to(tl.int32)",
        f"{LIMITS}test_rounds_and_refusals_count_past[0x80000000]",
    ),
    "retiring tallies": Removal(ROUNDS, "-_weighted(now, totals)", "0 * totals", f"{REPLAYED}[two shots]"),
    "the digest in a stamp": Removal(
        ROUNDS,
        "call.header[0] + epoch",
        "epoch",
        f"{FAULTS}test_data_from_another_call_is_never_read_however_late_the_handshake_is",
    ),
    "comparing headers": Removal(
        ROUNDS, "real & differs", "real & differs & ~real", "serving/test_disagreements.py -k both_named"
    ),
    "comparing layouts": Removal(
        "npu/agreement.py", "theirs != mine", "False", "serving/test_disagreements.py -k results_that"
    ),
    "counting refusals": Removal(
        CHANNEL,
        "REFUSALS, count,",
        "REFUSALS, 0,",
        f"{FAULTS}test_a_call_that_one_rank_refuses_is_not_mixed_with_the_next",
    ),
    "abandoning a collective": Removal(CHANNEL, "link.abandon()", "pass", f"{INTERRUPTED}[{SUM}]"),
    "abandoning an exchange": Removal(
        "dispatch/window.py", "self._buffer.abandon()", "pass", f"{INTERRUPTED}[{EXCHANGE}]"
    ),
    "NaN for a missing sum": Removal(
        "collectives/summing.py", 'tl.where(ok, value, float("nan"))', "value", f"{FAULTS[:-2]} -k leaves_nan"
    ),
    "the wait for a free inbox": Removal(
        "dispatch/send.py",
        "doubtful | (lane == SIZES.ffn_ranks)",
        "lane == SIZES.ffn_ranks",
        "dispatch/test_exchange.py::test_a_dispatch_waits_for_a_rank_that_has_not_taken_its_empty_message",
    ),
    "clearing returned flags": Removal(
        "dispatch/combine.py", "tl.store(flags, 0, real & last)", "pass", racing(EXCHANGE)
    ),
    "64-bit slots": Removal(
        "dispatch/reply.py",
        "slot.to(tl.int64) * LAYOUT.pitch",
        "slot * LAYOUT.pitch",
        f"{LIMITS}test_slots_that_start_past_two_to_the_31_elements[False]",
    ),
    "keeping an unheard fault": Removal(
        "symmetric/watch.py",
        "_unheard.append(self._explain(fault))",
        "pass",
        f"{LOST}test_a_fault_that_no_call_raised_outlives_its_window",
    ),
    "unmapping": Removal(
        "symmetric/buffer.py",
        "self._peers = self._peers._replace(control=None, table=None)",
        "pass",
        "serving/test_resources.py::test_making_and_closing_windows_holds_nothing",
    ),
    "files with no name": Removal(
        "symmetric/memory.py",
        "tempfile.TemporaryFile",
        "tempfile.NamedTemporaryFile",
        "serving/test_resources.py::test_a_window_never_has_a_name_and_only_its_user_may_open_it",
    ),
}


def test_every_safeguard_is_where_it_is_said_to_be():
    assert not [
        name for name, gone in REMOVALS.items() if (ROOT / PACKAGE / gone.file).read_text().count(gone.old) != 1
    ]


@pytest.mark.long
@pytest.mark.interpreter
@pytest.mark.parametrize("name", REMOVALS)
def test_a_test_fails_without(name, tmp_path):
    if name in BARRIERS and tuple(map(int, triton.__version__.split(".")[:2])) > (3, 6):
        pytest.skip("this Triton may add the barrier itself")
    file, old, new, test = REMOVALS[name]
    for folder in PACKAGE, "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / PACKAGE / file
    source.write_text(source.read_text().replace(old, new))

    path, _, keyword = test.partition(" -k ")
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=line", f"tests/{path}", "-k", keyword]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "TRITON_ASCEND_PORT_TIMEOUT": "20"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    print(run.stdout[-1500:])
    crashed = run.returncode < 0  # a wrapped offset
    assert crashed or (run.returncode == pytest.ExitCode.TESTS_FAILED and "1 failed" in run.stdout)
    assert not any(error in run.stdout for error in ("CompilationError", "NameError", "SyntaxError"))
