"""Plots the measurements on file: each sweep beside its peers and the ceiling, and each call's time on the host."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from . import report
from .cases import INTERFACES, SWEEPS, Row
from .results import RESULTS, host_figures, measurements

_MARKERS = dict(zip(INTERFACES, "osD^vx", strict=True))


def draw_sweeps(rows: list[Row], folder: Path) -> list[Path]:
    return [
        _save(_sweep(f"{sweep} on {card}", chosen), folder / report.plot_name(sweep, card))
        for card, its in report.by_card(rows).items()
        for sweep in SWEEPS
        if (chosen := [row for row in its if row["sweep"] == sweep])
    ]


def draw_overhead(rows: list[Row], folder: Path) -> Path:
    figure, (axes,), places = _lines("Time on the host", [row["op"] for row in rows], 1)
    _dots(axes, rows, places, [row["ours_us"] / row["bare_us"] for row in rows])
    axes.axvline(2, color="black", linewidth=1, label="the target")
    axes.set(xlabel="times a bare Triton launch", xlim=(0, None))
    return _save(figure, folder / "host_overhead.svg")


def _sweep(title: str, rows: list[Row]) -> Figure:
    """Peers on the left, and the ceiling on the right."""
    figure, (left, right), places = _lines(title, [f"{row['op']}, {report.case_of(row)}" for row in rows], 2)
    _dots(left, rows, places, [row["speedup"] for row in rows])
    left.axvline(1, color="black", linewidth=1, label="the fastest peer")
    left.set_xscale("log", base=2)
    left.xaxis.set_major_formatter("{x:g}x")
    left.set_xlabel("speed over the fastest peer's")

    shares = [100 * report.ceiling(row)[0] for row in rows]
    _dots(right, rows, places, shares)
    of_peers = [row["speedup"] and share / row["speedup"] for row, share in zip(rows, shares, strict=True)]
    right.plot(of_peers, places, "|", color="grey", markersize=9, label="the fastest peer")
    right.axvline(100, color="black", linewidth=1, label="the ceiling")
    right.set(xlabel="% of copy bandwidth or of the bf16 matmul rate", xlim=(0, None))
    return figure


def _lines(title: str, labels: list[str], panels: int) -> tuple[Figure, Any, list[int]]:
    """A figure with a line for each distinct label, and the line of each label given."""
    distinct = list(dict.fromkeys(labels))
    figure = Figure(figsize=(4 + 4 * panels, 1.8 + 0.17 * len(distinct)), layout="constrained")
    figure.suptitle(title)
    row_of_axes = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    row_of_axes[0].set_yticks(range(len(distinct)), distinct, fontsize=7)
    row_of_axes[0].set_ylim(len(distinct), -1)
    for axes in row_of_axes:
        axes.grid(alpha=0.3)
    return figure, row_of_axes, [distinct.index(label) for label in labels]


def _dots(axes: Any, rows: list[Row], places: list[int], values: Sequence[float | None]) -> None:
    for colour, (interface, marker) in enumerate(_MARKERS.items()):
        its = zip(rows, values, places, strict=True)
        if points := [(x, y) for row, x, y in its if row["interface"] == interface and x is not None]:
            axes.plot(*zip(*points, strict=True), marker, color=f"C{colour}", fillstyle="none", label=interface)


def _save(figure: Figure, file: Path) -> Path:
    """The same rows give the same bytes."""
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=8, fontsize=8)
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "perf", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})
    return file


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.plots", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: perf/results")
    parser.add_argument("--out", type=Path, default=Path("build/plots"), help="default: ./build/plots")
    args = parser.parse_args()
    files = draw_sweeps(measurements(args.results), args.out)
    if host := host_figures(args.results):
        files.append(draw_overhead(host["overhead"], args.out))
    if not files:
        sys.exit(f"{args.results} holds no measurements; `python -m perf` and `python -m perf.host` make them")
    print(*files, sep="\n")


if __name__ == "__main__":
    main()
