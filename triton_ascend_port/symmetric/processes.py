"""Tells whether a peer's process is still there, which no flag in a window can."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

Identity = tuple[int, str | None]  # a process id, and when it started, which tells it from a later one with that id


def this_process() -> Identity:
    return os.getpid(), _started(os.getpid())


class Processes:
    """Each rank's `this_process`. One in another PID namespace cannot be watched, and never counts as gone."""

    def __init__(self, identities: Sequence[Identity]) -> None:
        self._watched = [(rank, pid, start) for rank, (pid, start) in enumerate(identities) if _started(pid) == start]

    def exited(self) -> list[int]:
        return [rank for rank, pid, start in self._watched if _started(pid) != start]


def _started(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
