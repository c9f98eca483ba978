"""From rows to verdicts, the report, the page and the plots."""

import re
import sys
from dataclasses import replace

import pytest

from perf import page, report, targets
from perf.results import HOST_FIGURES, RESULTS, host_figures, measurements, record, write
from tests.perf.rows import DECODE, made_up

OVERLAPPED = replace(DECODE, op="matmul_all_reduce", facts={"kind": "dense", "M": 4096}, sweep="collectives")
TENFOLD = replace(DECODE, facts={})


@pytest.mark.parametrize(
    ("row", "met"),
    [
        (made_up(), True),
        (made_up(ours_us=24.0), True),  # exactly 2.5x bf16
        (made_up(ours_us=24.1), False),
        (made_up(of_copy_bandwidth=0.84), False),
        (made_up(of_copy_bandwidth=0.1, facts={"M": 1, "N": 4096, "K": 4096}), True),  # a small weight
        (made_up(peers_us={}, facts={"M": 1, "N": 4096, "K": 4096}), None),  # its one target's peer is missing
        (made_up(eager=True, ours_us=999.0), None),
        (made_up(OVERLAPPED, ranks=4, gpus=4, overlap=0.5), False),
        (made_up(OVERLAPPED, ranks=4, gpus=1, overlap=0.5), None),
        (made_up(TENFOLD, growth={"work": 10, "time": 10.5, "memory": 10}), True),
        (made_up(TENFOLD, growth={"work": 10, "time": 12, "memory": 10}), False),
        (made_up(TENFOLD, growth={"work": 10, "time": 9, "memory": 100}), False),
    ],
)
def test_whether_a_row_meets_its_targets(row, met):
    assert targets.met(row["sweep"], row) is met


@pytest.mark.parametrize(
    ("op", "interface", "launches", "ours_us", "met"),
    [
        ("append_kv", "npu", 1, 20, True),
        ("append_kv", "tap", 1, 21, False),
        ("append_kv", "npu-lists", 1, 21, None),
        ("sparse_quant_matmul", "tap", 2, 10, False),
        ("fused_attention", "tap", 3, 10, False),
    ],
)
def test_whether_a_call_meets_the_hosts_targets(op, interface, launches, ours_us, met):
    row = {"op": op, "interface": interface, "launches": launches, "ours_us": ours_us, "bare_us": 10}
    assert targets.met("overhead", row) is met


@pytest.fixture
def results(tmp_path):
    rows = [
        made_up(ours_us=1.0),  # the next replaces it
        made_up(),
        made_up(interface="npu", ours_us=40.0),
        made_up(replace(DECODE, name="slow"), of_copy_bandwidth=0.17, peers_us={}),
        made_up(tiny=True, ours_us=7777.0),
        made_up(card="cpu", gpus=0, ours_us=7777.0),
    ]
    for row in rows:
        record(tmp_path / "sparse.json", row)
    return tmp_path


def test_the_report_has_every_figure_and_ends_with_the_worst_gaps(results, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["report", "--results", str(results)])
    assert report.main() == 0
    _, _, first, second, third, _, tally, _, *gaps = capsys.readouterr().out.splitlines()
    assert " ".join(first.split()[2:]) == "tap 20.0 0.5 25.0 1.25x 90% copy 1.5 yes cuSPARSELt + scale"
    assert " NO" in second
    assert " NO" in third
    assert tally.startswith("0 of the 3 targets")
    assert [gap.split()[0] for gap in gaps] == ["17%", "1.5x", "0.625x"]
    assert gaps[0].endswith("slow, through tap on Made-up GPU (1 of 3 miss)")


def test_the_page_shows_what_was_measured_and_no_more(results):
    text = page.rendered(results)
    assert "| at least 85% of copy bandwidth | 17% | **no**, in 1 of 3 |" in text
    assert "| at least 80% of copy bandwidth | not measured |" in text
    assert "7777" not in text
    assert "No kernel has been timed" not in text


def test_with_no_results_the_page_says_so_beside_each_target(tmp_path):
    text = page.rendered(tmp_path)
    assert "No kernel has been timed" in text
    assert text.count("| not measured |") == len(targets.TARGETS)


def test_the_page_is_up_to_date():
    text = page.PAGE.read_text()
    assert text == page.rendered(), "run `python -m perf.page`"
    assert all((page.PAGE.parent / plot).exists() for plot in re.findall(r"\((plots/.*)\)", text))


def test_the_host_figures_on_file_bear_on_each_of_their_targets():
    host = host_figures()
    sources = host.keys() - {"machine"}
    judged = {each.target for source in sources for row in host[source] for each in targets.verdicts(source, row)}
    assert judged == {target for target in targets.TARGETS if target.source in sources} != set()
    assert len(measurements()) == sum(file.read_text().count('"ours_us"') for file in RESULTS.glob("*.json"))


def test_the_plots(results, monkeypatch):
    pytest.importorskip("matplotlib")
    from perf import plots

    write(results / HOST_FIGURES, host_figures())
    monkeypatch.setattr(sys, "argv", ["plots", "--results", str(results), "--out", str(results / "plots")])
    plots.main()
    [linked] = re.findall(r"\((plots/.*)\)", page.rendered(results))
    drawn = (results / linked).read_text()
    assert all(label in drawn for label in ("sparse_quant_matmul, slow", "the fastest peer", "the ceiling", ">npu<"))
    assert "TokenExchange.reply" in (results / "plots" / "host_overhead.svg").read_text()
    assert len(list((results / "plots").iterdir())) == 2
