"""Prints the measurements on file, and ends with the worst gaps against the targets."""

import argparse
import re
import sys
from pathlib import Path

from . import targets
from .cases import Row
from .results import RESULTS, is_measurement, measurements

COLUMNS = ("op", "case", "through", "ours us", "spread", "peer us", "speedup", "ceiling", "peak MiB", "met", "peer")
MARKS = {True: "yes", False: "NO", None: ""}

_LINE = "{:<26} {:<53} {:<13} {:>9} {:>7} {:>9} {:>7} {:>11} {:>9}  {:<4} {}"
HEADING = _LINE.format(*COLUMNS)


def ceiling(row: Row) -> tuple[float, str]:
    """The share of whichever limit the case is nearer to."""
    return max((row["of_copy_bandwidth"], "copy"), (row["of_bf16_matmul_rate"], "matmul"))


def case_of(row: Row) -> str:
    if row["ranks"] == 1:
        return row["case"]
    return f"{row['case']}, {row['ranks']} {'GPUs' if row['gpus'] == row['ranks'] else 'ranks sharing'}"


def through(row: Row) -> str:
    return row["interface"] + " v2" * row["call"].endswith("_v2")


def by_card(rows: list[Row]) -> dict[str, list[Row]]:
    return {card: [row for row in rows if row["card"] == card] for card in sorted({row["card"] for row in rows})}


def plot_name(sweep: str, card: str) -> str:
    return re.sub(r"\W+", "_", f"{sweep} {card}".lower()) + ".svg"


def cells(row: Row) -> list[str]:
    """Under `COLUMNS`."""

    def shown(form: str, value: float | None) -> str:
        return "" if value is None else form.format(value)

    peak = row["peak_bytes"]
    return [
        *(row["op"], case_of(row), through(row), f"{row['ours_us']:.1f}", f"{row['spread_us']:.1f}"),
        *(shown("{:.1f}", row["peer_us"]), shown("{:.2f}x", row["speedup"]), "{:.0%} {}".format(*ceiling(row))),
        shown("{:.1f}", peak and peak / 2**20),
        MARKS[targets.met(row["sweep"], row) if is_measurement(row) else None],
        row["peer"] or "",
    ]


def line(row: Row) -> str:
    if "ours_us" not in row:
        return f"{row['op']:<26} {case_of(row):<53} {through(row):<14}correct"
    notes = [f"{name} {time:.1f}" for name, time in row["parts_us"].items()]
    notes += [f"overlap {row['overlap']:.0%}"] if "overlap" in row else []
    notes += [f"{name} x{factor:.1f}" for name, factor in row.get("growth", {}).items() if factor]
    notes += [f"[no {name}]" for name in row["peers_missing"]]
    return "  ".join([_LINE.format(*cells(row)), *notes]).rstrip()


def gaps(rows: list[Row], most: int = 10) -> list[str]:
    """The worst row of each target that is missed, the widest gap first."""
    found = targets.of_sweeps(rows)
    missed = [verdict for verdict in targets.worst_of_each(found).values() if not verdict.met]
    lines = []
    for verdict in missed[:most]:
        target, row, _ = verdict
        its = [each.met for each in found if each.target is target]
        where = f"{row['op']}, {case_of(row)}, through {through(row)} on {row['card']}"
        lines.append(f"{verdict} where the target is {target.bound}: {where} ({its.count(False)} of {len(its)} miss)")
    return lines


def ending(rows: list[Row]) -> str:
    judged = targets.worst_of_each(targets.of_sweeps(rows))
    tally = (
        f"{sum(verdict.met for verdict in judged.values())} of the {len(judged)} targets that were measured are met."
    )
    lines = gaps(rows)
    return "\n".join([tally, *(["Worst gaps:"] if lines else []), *(f"  {each}" for each in lines)])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: perf/results")
    folder = parser.parse_args().results
    if not (rows := measurements(folder)):
        sys.exit(f"{folder} holds no measurements; `python -m perf` makes them, on a GPU")
    for card, its in by_card(rows).items():
        print(card, HEADING, *map(line, its), "", sep="\n")
    print(ending(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
