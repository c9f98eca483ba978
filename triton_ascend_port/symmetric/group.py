"""Who the ranks are, and how their hosts agree on something when a window is made."""

import contextlib
import itertools
import json
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from .faults import CommunicationError, PeerMismatchError, PeerTimeoutError

TIMEOUT_VARIABLE = "TRITON_ASCEND_PORT_TIMEOUT"

_local_numbers = itertools.count()
_local_ranks: "weakref.WeakValueDictionary[str, LocalRank]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class LocalRank:
    """Takes the place of a process group for ranks that are threads of one process; see `run_local`.

    `LocalRank(rank, world)` alone has imaginary peers that agree with it in everything, which serves `capture`.
    """

    index: int
    world: int
    store: dist.Store | None = None
    windows: dict[int, torch.Tensor] = field(default_factory=dict)  # shared by the ranks while they make a buffer
    group_name: str = field(default_factory=lambda: f"local rank {next(_local_numbers)}", init=False)

    def __post_init__(self) -> None:
        _local_ranks[self.group_name] = self

    def rank(self) -> int:
        return self.index

    def size(self) -> int:
        return self.world

    def get_group_store(self) -> dist.Store | None:
        return self.store


Group = dist.ProcessGroup | LocalRank

_exchanges: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()  # how many each group has finished
_timeouts: weakref.WeakKeyDictionary[Group, str] = weakref.WeakKeyDictionary()


def resolve_group(group: Group | str | None, name: str = "group") -> Group:
    """A group given as itself, by its `group_name`, or as None for the default one."""
    if isinstance(group, Group):
        return group
    if isinstance(group, str) and (local := _local_ranks.get(group)):
        return local
    if not dist.is_initialized():
        raise ValueError(
            f"{name} needs a process group: start the ranks with torchrun and call torch.distributed.init_process_group"
        )
    if group is None:
        return dist.distributed_c10d._get_default_group()
    if isinstance(group, str):
        for known, its_name in dist.distributed_c10d._world.pg_names.items():
            if its_name == group:
                return known
        raise ValueError(f"{name} {group!r} is not the group_name of a process group that this rank belongs to")
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"this rank is not a member of {name}; only members may call")
    hint = "torch.distributed.new_group makes one" if isinstance(group, list | int) else "options go by keyword"
    hint = "a DeviceMesh's get_group() gives one" if hasattr(group, "get_group") else hint
    raise TypeError(
        f"{name} must be a torch.distributed.ProcessGroup or its group_name, got {type(group).__name__}; {hint}"
    )


def name_of(group: Group | str | None, name: str = "group") -> str:
    """What a torch operator takes in place of a group. The compiler can trace this."""
    if isinstance(group, str):
        return group
    # In a trace a process group is no instance of its class.
    return getattr(group, "group_name", None) or resolve_group(group, name).group_name


def resolve_timeout(timeout: float | None) -> float:
    """Seconds: the argument, else the environment's, else 300."""
    name, given = ("timeout", timeout) if timeout is not None else (TIMEOUT_VARIABLE, os.environ.get(TIMEOUT_VARIABLE))
    if given is None or given == "":
        return 300.0
    try:
        seconds = float(given) if timeout is None or isinstance(given, Real) else 0.0
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < float("inf"):
        raise ValueError(f"{name} must be a positive, finite number of seconds, got {given!r}")
    return seconds


def exchange(group: Group, value: Any, timeout: float, purpose: str) -> list[Any]:
    """Every rank's JSON-able `value`, in rank order. Collective, and blocks the host for at most `timeout` seconds.

    It goes through the group's store, which unlike a collective can time out and say who is missing. Each reader
    deletes its own copy, since a later group may be given the same name and store.

    After a timeout every later exchange raises the same, until `forget_timeout`: it would meet a late peer's first.
    """
    store, rank, world = group.get_group_store(), group.rank(), group.size()
    message = json.dumps((purpose, value))
    if store is None:
        return [json.loads(message)[1]] * world
    if group in _timeouts:
        raise PeerTimeoutError(_timeouts[group])
    prefix = f"triton_ascend_port/{_exchanges.get(group, 0)}"
    outgoing = [f"{prefix}/{rank}>{peer}" for peer in range(world)]
    incoming = [f"{prefix}/{peer}>{rank}" for peer in range(world)]
    store.multi_set(outgoing, [message] * world)  # type: ignore[attr-defined]

    start = time.monotonic()
    while (texts := _read_all(store, incoming)) is None:
        waited = time.monotonic() - start
        if waited > timeout and (missing := [peer for peer, key in enumerate(incoming) if not store.check([key])]):
            for key in outgoing + incoming:
                store.delete_key(key)
            ranks = ", ".join(map(str, missing))
            _timeouts[group] = f"rank {rank} timed out after {timeout:g} s waiting for rank {ranks} to {purpose}"
            raise PeerTimeoutError(_timeouts[group])
        time.sleep(min(0.001 + waited / 10, 0.05))
    _exchanges[group] = _exchanges.get(group, 0) + 1
    for key in incoming:
        store.delete_key(key)
    purposes, values = zip(*map(json.loads, texts), strict=True)
    for peer, theirs in enumerate(purposes):
        if theirs != purpose:
            raise PeerMismatchError(f"rank {rank} came to {purpose} and rank {peer} to {theirs}")
    return list(values)


def forget_timeout(group: Group) -> None:
    """Let the group's hosts meet again, where they last failed to."""
    _timeouts.pop(group, None)


def _read_all(store: dist.Store, keys: list[str]) -> list[bytes] | None:
    """Not by `get`, which would block on a key that a peer has just withdrawn. This swap never changes a value."""
    texts = [store.compare_set(key, "?", "?") for key in keys] if store.check(keys) else [b"?"]
    return None if b"?" in texts else texts


def host_barrier(group: Group, timeout: float | None = None) -> None:
    """Block until every rank's host has come here. It touches no device."""
    exchange(group, None, resolve_timeout(timeout), "reach a barrier")


class Rendezvous:
    """The steps of making one window, which every rank takes together. A step that fails on one fails on all."""

    def __init__(self, group: Group, timeout: float) -> None:
        self.group, self._timeout = group, timeout

    def together(self, step: Callable[[], Any]) -> list[Any]:
        """Run `step` here, and return every rank's result."""
        try:
            result = step()
        except Exception as error:
            with contextlib.suppress(CommunicationError):
                self._exchange(None, str(error))
            raise
        replies = self._exchange(result, None)
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise CommunicationError(f"rank {rank} could not make its window: {failure}")
        return [result for result, _ in replies]

    def agree(self, **terms: Any) -> None:
        """Raise on every rank unless all give the same JSON-able terms."""
        everyone = self.together(lambda: terms)
        for rank, theirs in enumerate(everyone):
            for name in everyone[0] | theirs:
                if theirs.get(name) != everyone[0].get(name):
                    raise PeerMismatchError(
                        f"the ranks must agree on {name}: rank 0 has {everyone[0].get(name)} "
                        f"and rank {rank} has {theirs.get(name)}"
                    )

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        return exchange(self.group, (result, failure), self._timeout, "make a window")
