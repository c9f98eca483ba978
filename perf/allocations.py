"""The memory that a call allocates for an H100, at its usual size and at ten times that. Needs no GPU."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from triton_ascend_port.runtime import CARDS, assume
from triton_ascend_port.runtime.launcher import diverted

from .cases import Row, Run, all_cases, growth, imagined, work_growth

Storages = dict[int, torch.UntypedStorage]  # by id, which stays theirs while they are held


def allocations() -> Iterator[Row]:
    """Of the rank that allocates most."""
    for case in all_cases():
        if case.tenth is None or case.interface == "transformers":
            continue
        rows: list[Row] = []
        for setting in imagined(case):
            with assume(CARDS[90]), diverted(lambda *_: None):
                large, usual = case.build(setting), case.tenth(setting)
                (total, scratch), (usual_total, _) = allocated(large.ours), allocated(usual.ours)
            grew = {"work": work_growth(large, usual), "memory": growth(total, usual_total)}
            rows.append({"allocated_bytes": total, "scratch_bytes": scratch, "growth": grew})
        most = max(rows, key=lambda row: row["allocated_bytes"])
        yield {"op": case.op, "case": case.name, "facts": dict(case.facts), **most}


def allocated(run: Run) -> tuple[int, int]:
    """The bytes that a repeated call allocates, and those of them that it does not return."""
    run()
    run()  # a collective rehearses on its second call
    with _Watch() as watch:
        result = run()
    returned = _storages(vars(result) if dataclasses.is_dataclass(result) else result)
    sizes = {key: storage.nbytes() for key, storage in watch.made.items()}
    return sum(sizes.values()), sum(size for key, size in sizes.items() if key not in returned)


class _Watch(TorchFunctionMode):
    """Not a dispatch mode, to which each of our calls is one opaque operator."""

    def __init__(self) -> None:
        super().__init__()
        self.made: Storages = {}

    def __torch_function__(self, function: Callable, _: Any, args: tuple = (), options: dict | None = None) -> Any:
        result, given = function(*args, **(options or {})), _storages((args, options))
        self.made |= {key: storage for key, storage in _storages(result).items() if key not in given}
        return result


def _storages(tree: Any) -> Storages:
    found = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in found}
