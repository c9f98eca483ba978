"""Rewrites the figures in docs/performance.md, and their plots, from perf/results/. The method below them is kept."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import report, targets
from .cases import SWEEPS, Row
from .results import RESULTS, host_figures, measurements
from .targets import TARGETS, Target, Verdict

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
END = "<!-- `python -m perf.page` writes everything above from perf/results/. -->"

_HOST_SOURCES = ("overhead", "startup", "allocations")


def rendered(results: Path = RESULTS) -> str:
    rows, host = measurements(results), host_figures(results)
    blocks = ["# Performance", *_on_gpus(rows), *_on_the_host(host)]
    return "\n\n".join([*blocks, END + PAGE.read_text().partition(END)[2]])


def update() -> None:
    if rows := measurements():
        from . import plots  # only this needs matplotlib

        plots.draw_sweeps(rows, PAGE.parent / "plots")
    PAGE.write_text(rendered())
    print(f"wrote {PAGE}")


def _on_gpus(rows: list[Row]) -> Iterator[str]:
    held = [target for target in TARGETS if target.source not in _HOST_SOURCES]
    if not rows:
        yield "**No kernel has been timed on a GPU.** The figures [on the host](#on-the-host) are measurements."
        yield "## Targets on an H100"
        yield _target_table(held, [])
    for card, its in report.by_card(rows).items():
        software = sorted({f"torch {row['torch']}, Triton {row['triton']} and CUDA {row['cuda']}" for row in its})
        yield f"## On {card}"
        yield f"With {'; '.join(software)}. The targets were set for an H100."
        yield _target_table(held, targets.of_sweeps(its))
        if gaps := report.gaps(its):
            yield "The worst gaps:"
            yield "\n".join(f"{place}. {gap}" for place, gap in enumerate(gaps, 1))
        for sweep in SWEEPS:
            if chosen := [row for row in its if row["sweep"] == sweep]:
                yield f"### `python -m perf.{sweep}`"
                yield f"![{sweep} beside its peers and the ceiling](plots/{report.plot_name(sweep, card)})"
                yield _folded(f"{len(chosen)} rows", _table(report.COLUMNS, map(report.cells, chosen)))


def _on_the_host(host: dict[str, Any]) -> Iterator[str]:
    yield "## On the host"
    found = [each for source in _HOST_SOURCES for row in host.get(source, ()) for each in targets.verdicts(source, row)]
    if host:
        machine = "{cores} cores of an {cpu}, with Python {python}, torch {torch} and Triton {triton}"
        yield f"From `python -m perf.host`, on {machine.format(**host['machine'])}."
    yield _target_table([target for target in TARGETS if target.source in _HOST_SOURCES], found)
    if not host:
        return
    yield "### Each call"
    yield _table(
        ("Call", "Through", "Launches", "Microseconds", "Bare launches", "Ratio"),
        (
            (op, interface, launches, f"{ours:.1f}", f"{bare:.1f}", f"{ours / bare:.2f}")
            for op, interface, launches, ours, bare in (row.values() for row in host["overhead"])
        ),
    )
    yield "### Paid once"
    steps = ((row["step"], _name(row), f"{row['seconds']:.2f}") for row in host["startup"])
    yield _table(("Step", "Of", "Seconds"), steps)
    yield "### Memory at ten times the size"
    yield _table(
        ("Call", "MiB allocated", "Of it, scratch", "Work grew", "Memory grew"),
        (
            (
                _name(row).replace("tenfold, ", ""),
                *(f"{row[key] / 2**20:.2f}" for key in ("allocated_bytes", "scratch_bytes")),
                *(f"{row['growth'][key]:.1f}x" for key in ("work", "memory")),
            )
            for row in host["allocations"]
        ),
    )


def _target_table(held: list[Target], found: list[Verdict]) -> str:
    worst = targets.worst_of_each(found)

    def outcome(target: Target) -> tuple[str, str]:
        if target not in worst:
            return "not measured", ""
        its = [verdict.met for verdict in found if verdict.target is target]
        return str(worst[target]), "yes" if all(its) else f"**no**, in {its.count(False)} of {len(its)}"

    lines = ((target.source, target.cases, target.bound, *outcome(target)) for target in held)
    return _table(("Area", "Cases", "Target", "Worst figure", "Met"), lines)


def _name(row: Row) -> str:
    return ", ".join(row[key] for key in ("op", "what", "case") if key in row)


def _table(heading: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    first, *rest = (f"| {' | '.join(map(str, line))} |" for line in (heading, *lines))
    return "\n".join([first, "|---" * len(heading) + "|", *rest])


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{text}\n\n</details>"


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m perf.page", description=__doc__).parse_args()
    update()
