"""A torch operator takes tensors and scalars, so it finds the state of an exchange by a name."""

import itertools
import weakref
from typing import Any

_serials = itertools.count()
_states: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def give_name(kind: str, state: object) -> str:
    """A name that nothing else in this process will ever have. It does not keep `state` alive."""
    name = f"{kind} {next(_serials)}"
    _states[name] = state
    return name


def named(name: str) -> Any:
    """The state, whose `window` must still be open."""
    state = _states.get(name)
    if state is None or state.window.closed:
        raise ValueError(f"the window of this {name.rpartition(' ')[0]} is closed: make a new one")
    return state
