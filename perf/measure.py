"""Checks one case, and times it beside its peers."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import torch
import triton

import triton_ascend_port as tap
from triton_ascend_port.demos.ranks import highest
from triton_ascend_port.runtime import describe, preload
from triton_ascend_port.runtime.timer import Timing, device_time, wall_time
from triton_ascend_port.symmetric import LocalRank, host_barrier, run_local

from .cases import Case, Run, Setting, Trial

Row = dict[str, Any]


class Task(NamedTuple):
    only: Literal["check", "warm"] | None = None  # "warm" also runs each peer once, which fills the compilers' caches
    without: Collection[str] = ()  # peers to leave out


def measure(case: Case, setting: Setting, task: Task) -> Row:
    device, group = setting
    row: Row = {"op": case.op, "case": case.name, "card": describe(device).name}
    if task.only is None:
        ceilings(device)  # now, while the device is this thread's alone
    if case.ranks and group is None:
        row |= {"ranks": f"{case.ranks} on one device", **_measure_as_threads(case, device, task)}
    else:
        meet = (lambda: None) if group is None else functools.partial(host_barrier, group)
        row |= {"ranks": group.size() if group else 1, **_measure(case, setting, task, meet)}
    return row | {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": torch.version.cuda}


def usable(device: torch.device) -> bool:
    """Whether earlier work has left the device fit for more. It also returns all cached memory to the driver."""
    try:
        torch.rand((), device=device).item()  # a failed capture leaves the generator refusing
        torch.cuda.empty_cache()
        tap.check()
    except Exception:
        return False
    return True


@functools.cache
def ceilings(device: torch.device) -> tuple[float, float]:
    """Bytes a microsecond of a large copy, and FLOP a microsecond of a large bf16 matmul, on this card today."""
    size = 8192 if device.type == "cuda" else 64
    source, target = torch.randn(2, 4 * size, size, dtype=torch.bfloat16, device=device)
    copy = device_time(lambda: target.copy_(source), device, cold=False)
    matmul = device_time(lambda: source[:size] @ source[-size:].T, device, cold=False)
    return 2 * source.nbytes / copy.median, 2 * size**3 / matmul.median


def _measure_as_threads(case: Case, device: torch.device, task: Task) -> Row:
    """The first rank to fail ends the others' waits, and its error is the one raised."""
    barrier = threading.Barrier(case.ranks)
    errors: list[Exception] = []

    def run(group: LocalRank) -> Row:
        try:
            return _measure(case, Setting(device, group), task, barrier.wait)
        except Exception as error:
            errors.append(error)
            barrier.abort()
            return {}

    rows = run_local(run, case.ranks, device)
    if errors:
        raise errors[0]
    return rows[0]


def _measure(case: Case, setting: Setting, task: Task, meet: Callable[[], Any]) -> Row:
    device, group = setting
    shares_device = isinstance(group, LocalRank) and group.size() > 1

    def time_of(run: Run) -> Timing:
        if not shares_device:  # where freeing could wait behind a peer's spin
            torch.cuda.empty_cache()  # or dead graphs keep their memory, which a capture cannot reclaim
        cold = not shares_device  # one rank's eviction would land in another's time
        mine = wall_time(run, device, meet=meet) if case.eager else device_time(run, device, cold=cold, meet=meet)
        meet()
        return mine._replace(median=highest(group, mine.median))

    trial = case.build(setting)
    if shares_device and device.type == "cuda":
        with preload():
            for run in (trial.ours, *(() if task.only == "check" else trial.parts.values())):
                run()
    _check(trial, device, meet)
    if task.only == "check":
        return {}
    if task.only == "warm":
        return {"peers_missing": _over_peers(trial, setting, task, lambda run: run())[1]}

    ours = time_of(trial.ours)
    row: Row = {"ours_us": ours.median, "spread_us": ours.spread}
    row["parts_us"] = {name: time_of(run).median for name, run in trial.parts.items()}
    if {"compute", "communication", "serial"} == set(trial.parts):
        row["overlap"] = tap.Phases(**row["parts_us"], fused=ours.median).overlap
    tap.check()
    peers, missing = _over_peers(trial, setting, task, lambda run: time_of(run).median)
    fastest = min(peers, key=peers.__getitem__, default=None)
    row |= {"peer": fastest, "peer_us": peers.get(fastest or ""), "peers_us": peers, "peers_missing": missing}
    copy_rate, matmul_rate = ceilings(device)
    row["of_copy_bandwidth"] = trial.bytes_moved / ours.median / copy_rate
    row["of_bf16_matmul_rate"] = trial.flops / ours.median / matmul_rate
    return row


def _check(trial: Trial, device: torch.device, meet: Callable[[], Any]) -> None:
    """No rank spins while another builds or checks, since loading one of torch's kernels can wait for the device."""
    meet()
    result = trial.ours()
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    meet()
    tap.check()
    trial.check(result)
    meet()


def _over_peers(
    trial: Trial, setting: Setting, task: Task, use: Callable[[Run], Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """What `use` makes of each peer, and why the others are missing. One that breaks the device is the last missing."""
    results, missing = {}, {name: "left out" for name in trial.peers if name in task.without}
    for name, build in trial.peers.items():
        if name in task.without:
            continue
        try:
            results[name] = use(build())
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if setting.group is None and not usable(setting.device):
                break
    return results, missing
