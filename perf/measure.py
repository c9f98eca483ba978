"""Checks one case through each of its interfaces, and times it beside its peers."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import triton_ascend_port as tap
from triton_ascend_port.demos.ranks import highest
from triton_ascend_port.runtime import describe, preload
from triton_ascend_port.runtime.timer import Timing, device_time, wall_time
from triton_ascend_port.symmetric import LocalRank, host_barrier, run_local

from .cases import INTERFACES, Case, Entry, Row, Run, Setting, Trial, growth, through_compiler, work_growth


class Task(NamedTuple):
    only: Literal["check", "warm"] | None = None  # "warm" also runs each peer once, which fills the compilers' caches
    without: Collection[str] = ()  # peers to leave out
    interfaces: Collection[str] = INTERFACES


def measure(case: Case, setting: Setting, task: Task, emit: Callable[[Row], Any]) -> None:
    """Hands `emit` a row for each interface as it is done, so that one which fails loses no other's."""
    device, group = setting
    if task.only is None:
        ceilings(device)  # now, while the device is this thread's alone
    if case.ranks and group is None:
        _measure_as_threads(case, device, task, emit)
        return
    meet = (lambda: None) if group is None else functools.partial(host_barrier, group)
    for row in _rows(case, _Rig(setting, case.eager, meet), task):
        emit(row)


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


def _measure_as_threads(case: Case, device: torch.device, task: Task, emit: Callable[[Row], Any]) -> None:
    """The first rank to fail ends the others' waits, and its error is the one raised."""
    barrier = threading.Barrier(case.ranks)
    errors: list[Exception] = []

    def run(group: LocalRank) -> None:
        try:
            for row in _rows(case, _Rig(Setting(device, group), case.eager, barrier.wait), task):
                if group.rank() == 0:
                    emit(row)
        except Exception as error:
            errors.append(error)
            barrier.abort()

    run_local(run, case.ranks, device)
    if errors:
        raise errors[0]


@dataclasses.dataclass(frozen=True)
class _Rig:
    """One rank's means of running a call. Every rank uses them alike, and `meet` is a barrier over their hosts."""

    setting: Setting
    eager: bool
    meet: Callable[[], Any]

    @property
    def threads(self) -> int:
        """How many ranks share this process, and its device."""
        return self.setting.group.size() if isinstance(self.setting.group, LocalRank) else 1

    def load(self, run: Run) -> None:
        """Loading a kernel can wait for the whole device, so threads load theirs before any of them spins."""
        if self.threads > 1 and self.setting.device.type == "cuda":
            with preload():
                run()

    def check(self, trial: Trial, entry: Entry) -> None:
        """No rank spins while another builds or checks, since loading one of torch's kernels can wait too.

        The second call is checked, as it takes the path that is timed. It may be given the first's memory, so that is
        wiped.
        """
        self.load(entry.run)
        tree_map_only(torch.Tensor, torch.Tensor.zero_, self._once(entry.run))
        result = self._once(entry.run)
        tap.check()
        trial.check(entry.result(result))
        self.meet()

    def time(self, run: Run) -> Timing:
        """The slowest rank's."""
        (device, group), alone = self.setting, self.threads == 1
        if alone:  # among threads, freeing could wait behind a peer's spin
            torch.cuda.empty_cache()  # or dead graphs keep their memory, which a capture cannot reclaim
        if self.eager:
            mine = wall_time(run, device, meet=self.meet)
        else:  # among threads, one rank's eviction of the cache would land in another's time
            mine = device_time(run, device, cold=alone, meet=self.meet)
        self.meet()
        tap.check()
        return Timing(*(highest(group, each) for each in mine))

    def peak_bytes(self, run: Run) -> int | None:
        """The most that one call holds at once, its results included. Threads give their mean, and the CPU None."""
        device, group = self.setting
        if device.type != "cuda":
            return None
        self.meet()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        self._once(run)
        peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
        return int(highest(group, peak)) // self.threads

    def _once(self, run: Run) -> Any:
        self.meet()
        result = run()
        if self.setting.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.meet()
        return result


def _rows(case: Case, rig: _Rig, task: Task) -> Iterator[Row]:
    trial, peers = case.build(rig.setting), None
    for entry in _entries(case, trial, rig, task):
        row = _heading(case, entry, rig)
        rig.check(trial, entry)
        if task.only is None:
            row |= _figures(case, trial, entry, rig)
        if peers is None and task.only != "check":
            use = (lambda run: rig.time(run).median) if task.only is None else _warm
            peers = _over_peers(trial, rig.setting, task, use)
        yield row | (peers or {}) | ({} if task.only else _against(peers, row["ours_us"]))
        if peers and "broke_device" in peers:
            return


def _entries(case: Case, trial: Trial, rig: _Rig, task: Task) -> list[Entry]:
    entries = case.entries(trial)
    if case.everywhere and rig.threads == 1 and task.only != "check":  # torch compiles for one thread at a time
        backend = "inductor" if rig.setting.device.type == "cuda" else "aot_eager"  # which needs no C++ compiler
        entries.append(through_compiler(case.op, trial.ours, backend))
    capturable = (entry for entry in entries if case.eager or entry.interface != "npu-lists")
    return [entry for entry in capturable if entry.interface in task.interfaces]


def _heading(case: Case, entry: Entry, rig: _Rig) -> Row:
    device, group = rig.setting
    ranks = group.size() if group else 1
    return {
        "op": case.op,
        "case": case.name,
        "interface": entry.interface,
        "call": entry.op,
        "eager": case.eager,
        "card": describe(device).name,
        "ranks": ranks,
        "facts": dict(case.facts),
        "gpus": min(ranks // rig.threads, torch.cuda.device_count()),
    }


def _figures(case: Case, trial: Trial, entry: Entry, rig: _Rig) -> Row:
    (median, spread), peak = rig.time(entry.run), rig.peak_bytes(entry.run)
    row: Row = {"ours_us": median, "spread_us": spread, "peak_bytes": peak, "bytes_moved": trial.bytes_moved}
    copy_rate, matmul_rate = ceilings(rig.setting.device)
    row["of_copy_bandwidth"] = rig.threads * trial.bytes_moved / median / copy_rate
    row["of_bf16_matmul_rate"] = rig.threads * trial.flops / median / matmul_rate
    row["parts_us"] = {}
    if entry.run is not trial.ours:
        return row
    for name, run in trial.parts.items():
        rig.load(run)
        row["parts_us"][name] = rig.time(run).median
    if {"compute", "communication", "serial"} == set(trial.parts):
        row["overlap"] = tap.Phases(**row["parts_us"], fused=median).overlap
    if case.tenth:
        small = case.tenth(rig.setting)
        rig.check(small, entry._replace(run=small.ours))
        time, small_peak = median / rig.time(small.ours).median, rig.peak_bytes(small.ours)
        memory = None if peak is None or small_peak is None else growth(peak, small_peak)
        row["growth"] = {"work": work_growth(trial, small), "time": time, "memory": memory}
    return row


def _warm(run: Run) -> None:
    run()


def _over_peers(trial: Trial, setting: Setting, task: Task, use: Callable[[Run], float | None]) -> Row:
    """What `use` makes of each peer, and why the others are missing."""
    times: dict[str, float | None] = {}
    missing = {name: "left out" for name in trial.peers if name in task.without}
    row: Row = {"peers_us": times, "peers_missing": missing}
    for name, build in trial.peers.items():
        if name in task.without:
            continue
        try:
            times[name] = use(build())
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if setting.group is None and not usable(setting.device):
                return row | {"broke_device": name}
    return row


def _against(peers: Any, ours_us: float) -> Row:
    if not (times := peers["peers_us"]):
        return {"peer": None, "peer_us": None, "speedup": None}
    fastest = min(times, key=times.__getitem__)
    return {"peer": fastest, "peer_us": times[fastest], "speedup": times[fastest] / ours_us}
