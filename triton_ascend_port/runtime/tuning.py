"""Each card's table of measured tile choices, which `python -m perf.tune` writes and the plans read.

A plan asks a `Question`: a key for a bucket of problems, and the few choices that are right for all of them. A table
can only pick one of those. So whatever ranks must agree on is simply never among the differences, and since nothing is
timed at run time, a table gives the same launches on every run.

The table is a member of its `Card`, so whatever caches a plan by card also caches the lookup.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

FOLDER_VARIABLE = "TRITON_ASCEND_PORT_TABLES"
SHIPPED = Path(__file__).parent / "tables"

_KEY = re.compile(r"(sparse|gemm|attention)( [a-z_]+=\d+)+")


class Question(NamedTuple):
    key: str
    default: Any
    candidates: tuple[Any, ...]  # they depend on the key and the card alone


class Table:
    """`entries` maps a key to `{"choice": {field: value}, ...}`. The other members record the measurement."""

    def __init__(self, sm_count: int, entries: Mapping[str, Mapping[str, Any]], source: str = "the table") -> None:
        self.sm_count, self.entries, self.source = sm_count, entries, source

    def answer(self, question: Question) -> Any:
        if question.key not in self.entries:
            return question.default
        wanted = self.entries[question.key]["choice"]
        for candidate in question.candidates:
            if candidate._asdict() == wanted:
                return candidate
        offered = "".join(f"\n  {json.dumps(candidate._asdict())}" for candidate in question.candidates)
        raise ValueError(
            f"{self.source} gives {json.dumps(wanted)} for {question.key!r}, which this version does not offer. "
            f"Delete the entry, run `python -m perf.tune` again, or give one of:{offered}"
        )


def file_name(card_name: str, sm_count: int) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '_', card_name.lower()).strip('_')}_{sm_count}_sms.json"


def find_table(card_name: str, sm_count: int) -> Table | None:
    """From the folder that `TRITON_ASCEND_PORT_TABLES` names, or else from the package's own."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder and not Path(folder).is_dir():
        raise ValueError(f"{FOLDER_VARIABLE} must name a folder of tuning tables, got {folder!r}")
    return read_table(Path(folder or SHIPPED), card_name, sm_count)


def read_table(folder: Path, card_name: str, sm_count: int) -> Table | None:
    file = folder / file_name(card_name, sm_count)
    if not file.exists():
        return None

    def refuse(fault: str) -> ValueError:
        return ValueError(f"the tuning table {file} {fault}; correct it, or delete it to use the default tiles")

    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise refuse(f"is not JSON ({error})") from None
    if not isinstance(content, dict) or not isinstance(content.get("entries"), dict):
        raise refuse('must be an object with "card", "sm_count" and an object of "entries"')
    if (content.get("card"), content.get("sm_count")) != (card_name, sm_count):
        measured = f"{content.get('card')!r} with {content.get('sm_count')} SMs"
        raise refuse(f"is for {measured}, and this is {card_name!r} with {sm_count}")
    for key, entry in content["entries"].items():
        if not _KEY.fullmatch(key):
            raise refuse(f"has the key {key!r}, where keys are like 'sparse m=32 n=4096 k=4096'")
        if not isinstance(entry, dict) or not isinstance(entry.get("choice"), dict):
            raise refuse(f'must give {key!r} an object that holds a "choice" object, got {json.dumps(entry)}')
    return Table(sm_count, content["entries"], f"the tuning table {file}")


def write_table(folder: Path, card_name: str, table: Table) -> Path:
    """The file is whole at every moment."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / file_name(card_name, table.sm_count)
    content = {"card": card_name, "sm_count": table.sm_count, "entries": dict(sorted(table.entries.items()))}
    draft = file.with_suffix(".tmp")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    return draft.replace(file)
