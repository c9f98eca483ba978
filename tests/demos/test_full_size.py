"""Each mode at SmolLM2-135M's dimensions, with random weights, which need no hub. `pytest -s` shows the figures."""

import re

import pytest

from tests.demos import models
from tests.demos.test_generate import SYSTEM, distances, run, run_with_graphs
from tests.support.ranks import run_ranks
from triton_ascend_port.demos import sparsify

pytest.importorskip("transformers")
pytestmark = [pytest.mark.end_to_end, pytest.mark.long]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("whole"), **models.SMOLLM2_135M)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """Two layers, dense and sparse. Ranks that share a GPU take milliseconds over each collective."""
    dense = models.save(tmp_path_factory.mktemp("dense"), **models.SMOLLM2_135M | {"num_hidden_layers": 2})
    sparsify.main([dense, "--out", sparse := str(tmp_path_factory.mktemp("sparse"))])
    return dense, sparse


def assert_sound(passed, printed, device, most=None):
    """`most` bounds a quantised run's error in logits whose spread is about 1."""
    print(printed)
    assert passed
    assert printed.count("  ok") == 2 if most is None else max(distances(printed)) < most
    speeds = re.search(r"Decode: [1-9]\d* tokens a second; transformers.*: [1-9]", printed)
    assert bool(speeds) == (device.type == "cuda")


@pytest.mark.parametrize(("options", "most"), [([], None), ([*SYSTEM, "--cache=int8"], 0.3)], ids=["plain", "int8"])
def test_one_rank(options, most, whole, device):
    assert_sound(*run(device, whole, "--tokens=4", *options), device, most)


def test_sparse(shallow, device):
    assert_sound(*run(device, shallow[1], "--tokens=4"), device, 0.3)


@pytest.mark.ranks
def test_three_ranks(shallow, device):
    dense, sparse = shallow
    results, *_ = run_ranks(run_with_graphs, 3, device, [[dense], [dense, "--ffn-ranks=2"], [sparse]])
    for result, most in zip(results, [None, None, 0.3], strict=True):
        assert_sound(*result, device, most)
