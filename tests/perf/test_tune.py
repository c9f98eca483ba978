import json

import pytest

from perf.tune.__main__ import main
from perf.tune.search import Race, Search, winner
from triton_ascend_port.runtime.timer import Timing


def race(default, spread=0.0, **candidates):
    return Race(Timing(default, spread), {name: Timing(time, 0.0) for name, time in candidates.items()})


@pytest.mark.parametrize(
    ("races", "expected"),
    [
        ([race(100, a=90, b=80)], "b"),
        ([race(100, a=99.5)], None),
        ([race(100, spread=15, a=90)], None),
        ([race(100, a=80, b=90), race(100, a=105, b=100)], "b"),
        ([race(100, a=80, b=90), race(100, b=100)], "b"),
    ],
    ids=["the fastest", "under the least gain", "within the noise", "behind on one case", "failed on one case"],
)
def test_what_earns_an_entry(races, expected):
    assert winner(races) == expected


@pytest.mark.interpreter
@pytest.mark.end_to_end
def test_a_search_checks_its_candidates_and_writes_the_winner(tmp_path, monkeypatch):
    attempt = Search._attempt

    def rivals_win(self, job, trial, choice):
        return attempt(self, job, trial, choice) and Timing(100.0 if choice is None else 50.0, 0.0)

    monkeypatch.setattr(Search, "_attempt", rivals_win)
    options = ["--tiny", "--workers", "1", "--filter", "^sparse_quant_matmul tiny M=4 ", "--out", str(tmp_path)]
    assert main(options) == 0
    [file] = tmp_path.iterdir()
    [(key, entry)] = json.loads(file.read_text())["entries"].items()
    assert key == "sparse m=4 n=64 k=256"
    assert list(entry["us"].values()) == [{"default": 100.0, "tuned": 50.0}]


@pytest.mark.compiles
@pytest.mark.long
def test_every_candidate_of_the_key_cases_compiles_cleanly():
    assert main(["--compile", "90", "--workers", "2"]) == 0
