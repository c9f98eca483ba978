"""Checks and times candidates, and decides which have earned an entry."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import triton_ascend_port as tap
from triton_ascend_port.demos.ranks import highest
from triton_ascend_port.runtime import Card, assume
from triton_ascend_port.runtime.timer import Timing, device_time
from triton_ascend_port.symmetric import host_barrier

from ..cases import Setting, Trial
from .candidates import Job, answering, name_of

_LEAST_GAIN = 0.01  # of the default's time, however steady the samples are


class Race(NamedTuple):
    """One key on one case. A candidate that failed has no timing."""

    default: Timing
    candidates: Mapping[Any, Timing]

    def lead(self, choice: Any) -> float:
        """How far `choice` is ahead of the default, in units of the noise."""
        timing = self.candidates[choice]
        noise = max(self.default.spread, timing.spread, _LEAST_GAIN * self.default.median)
        return (self.default.median - timing.median) / noise


def winner(races: list[Race]) -> Any:
    """The fastest candidate that is clearly ahead on some case of its bucket and clearly behind on none, or None."""

    def slowness(choice: Any) -> float:
        return sum(math.log(race.candidates[choice].median / race.default.median) for race in races)

    finishers = [choice for choice in races[0].candidates if all(choice in race.candidates for race in races)]
    leads = {choice: [race.lead(choice) for race in races] for choice in finishers}
    clear = [choice for choice in finishers if max(leads[choice]) > 1 and min(leads[choice]) >= -1]
    return min((choice for choice in clear if slowness(choice) < 0), key=slowness, default=None)


class Search:
    """`entries` starts as the table so far. A key that is searched is decided afresh, from this search's races."""

    def __init__(self, card: Card, setting: Setting, entries: Mapping[str, Any], in_time: Callable[[], bool]) -> None:
        self.entries, self.failures = dict(entries), 0
        self._card, self._setting, self._in_time = card, setting, in_time
        self._races: dict[str, dict[str, Race]] = {}
        self._meet = functools.partial(host_barrier, setting.group) if setting.group else lambda: None

    def run(self, job: Job) -> str | None:
        """Race a job's candidates, and say what came of it. A race that runs out of time counts for nothing."""
        key, default, candidates = job.question
        if not self._in_time():
            return None
        job.compiled[default].result()
        with assume(answering(self._card, key, None, self.entries)):
            trial = job.case.build(self._setting)
        first, timings = self._attempt(job, trial, None), {}
        for choice in candidates:
            if not self._in_time():
                return None
            if choice != default and (timing := self._attempt(job, trial, choice)):
                timings[choice] = timing
        last = first and self._attempt(job, trial, None)
        if first is None or last is None:
            return f"{name_of(job.case)}: not tuned, since the default failed"
        # The default runs at both ends, so that a clock which drifts meanwhile counts as noise.
        drift = abs(first.median - last.median)
        baseline = Timing(min(first.median, last.median), max(first.spread, last.spread, drift))
        race = Race(baseline, timings | ({default: baseline} if default in candidates else {}))
        return self._decide(key, name_of(job.case), race)

    def _decide(self, key: str, case: str, race: Race) -> str:
        races = self._races.setdefault(key, {})
        races[case] = race
        self.entries.pop(key, None)
        best = winner(list(races.values()))
        if best is None:
            return f"{case}: {race.default.median:.1f} us, and the default stays"
        times = {
            name: {"default": round(each.default.median, 2), "tuned": round(each.candidates[best].median, 2)}
            for name, each in races.items()
        }
        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        self.entries[key] = {"choice": best._asdict(), "us": times, **versions}
        return f"{case}: {race.default.median:.1f} -> {race.candidates[best].median:.1f} us with {best}"

    def _attempt(self, job: Job, trial: Trial, choice: Any) -> Timing | None:
        device, group = self._setting
        try:
            if choice is not None and (error := job.compiled[choice].result().error):
                raise RuntimeError(error)
            with assume(answering(self._card, job.question.key, choice, self.entries)):
                self._meet()
                _check(trial)
                torch.cuda.empty_cache()  # or dead graphs keep their memory, which a capture cannot reclaim
                timing = device_time(trial.ours, device, meet=self._meet)
                tap.check()
        except Exception as error:
            if group is not None:
                raise  # the ranks are no longer in step
            self.failures += 1
            tqdm.write(f"FAILED {name_of(job.case)} with {choice or 'the default'}: {error}", sys.stderr)
            if device.type == "cuda":
                torch.rand((), device=device).item()  # ends the search if the failure has left the device unusable
            return None
        return Timing(highest(group, timing.median), highest(group, timing.spread))


def _check(trial: Trial) -> None:
    result, again = trial.ours(), trial.ours()
    trial.check(result)
    tap.check()
    torch.testing.assert_close(again, result, rtol=0, atol=0, msg="two calls gave different bits")
    for tensor in tree_leaves((result, again)):
        tensor.zero_()  # or a candidate that stores nothing could inherit this memory, and pass
