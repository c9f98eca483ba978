"""Upstream's token operators take a window's layout from each rank's arguments. This sees that the ranks give the same.

The first rank to use a layout states it in the group's store, and the others compare theirs before their first launch
with it. So nobody waits, and a later call pays nothing.
"""

import json
import secrets

from ..symmetric import Group, SymmetricBuffer
from ..symmetric.group import exchange


class Agreement:
    """Making one is collective. The ranks may go on to other layouts, if they all do so in the same order."""

    def __init__(self, group: Group, buffer: SymmetricBuffer) -> None:
        self._store, self._buffer = group.get_group_store(), buffer
        self._window = exchange(group, secrets.token_hex(8), buffer.timeout, "open a window")[0]
        self._stated: dict[str, list[str]] = {}

    def state(self, leg: str, **terms: object) -> None:
        """Fault the window and raise, unless the ranks that have come this far on `leg` gave the same terms."""
        mine, earlier = ", ".join(f"{name}={terms[name]}" for name in terms), self._stated.setdefault(leg, [])
        if self._store is None or mine in earlier:
            return
        key, claim = f"triton_ascend_port/{leg}/{len(earlier)}", json.dumps([self._window, self._buffer.rank, mine])
        held = self._store.compare_set(key, "", claim).decode()
        if json.loads(held)[0] != self._window:  # every window of the group uses the same keys, so none pile up
            held = self._store.compare_set(key, held, claim).decode()
        _, peer, theirs = json.loads(held)
        if theirs != mine:
            self._buffer.disagree(peer, f"for {leg}, rank {self._buffer.rank} has {mine} and rank {peer} has {theirs}")
        earlier.append(mine)
