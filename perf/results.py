"""The files of measurements: `results/<sweep>.json` from a GPU, and `results/host/figures.json` from any machine."""

import json
from pathlib import Path
from typing import Any

import torch
import triton

from .cases import Row

RESULTS = Path(__file__).parent / "results"
HOST_FIGURES = Path("host", "figures.json")

_IDENTITY = ("op", "case", "interface", "call", "card", "ranks")


def versions() -> Row:
    return {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": torch.version.cuda}


def is_measurement(row: Row) -> bool:
    """A row of `--tiny` is not, on any device."""
    return "ours_us" in row and row.get("tiny") is False and row["gpus"] > 0


def record(file: Path, row: Row) -> None:
    """Replace this case's row for this card, and keep every other. A row of `--tiny` replaces no measurement."""
    rows = json.loads(file.read_text()) if file.exists() else []
    write(file, list({tuple(each.get(key) for key in (*_IDENTITY, "tiny")): each for each in [*rows, row]}.values()))


def write(file: Path, content: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".tmp")  # a stage may be killed at any moment
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(file)


def measurements(folder: Path = RESULTS) -> list[Row]:
    rows = [row for file in sorted(folder.glob("*.json")) for row in json.loads(file.read_text())]
    return list(filter(is_measurement, rows))


def host_figures(folder: Path = RESULTS) -> dict[str, Any]:
    """`machine`, and the rows of `overhead`, `startup` and `allocations`. Empty if there are none."""
    file = folder / HOST_FIGURES
    return json.loads(file.read_text()) if file.exists() else {}
