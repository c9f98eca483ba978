"""A call's launches, run again as a graph runs them: with the host's arguments frozen, over inputs that change."""

import time

import pytest
import torch

import triton_ascend_port as tap
from tests.serving.operators import ONE, RING, TWO, opened
from tests.support.marks import quick
from tests.support.timing import held_launches
from triton_ascend_port.symmetric import run_local

pytestmark = pytest.mark.interpreter

CALLS = {
    "push": (tap.all_gather, torch.cat),
    "ring": (lambda x, group: tap.all_gather(x, group, streaming=RING), torch.cat),
    "one shot": (lambda x, group: tap.all_reduce(x, group, reduction=ONE), sum),
    "two shots": (lambda x, group: tap.all_reduce(x, group, reduction=TWO), sum),
}


@pytest.mark.parametrize("name", quick(CALLS, ["push", "two shots"]))
def test_no_replay_of_a_collective_is_satisfied_by_the_last_ones_flags(name):
    call, reference = CALLS[name]

    def main(group):
        x = torch.empty(2, 4)
        with opened("all_gather", group):
            with held_launches(x.device) as graph:
                out = call(x, group)
            for replay in range(5):
                everyone = [torch.full((2, 4), 10.0 * replay + rank) for rank in range(2)]
                x.copy_(everyone[group.rank()])
                time.sleep(0.05 * (group.rank() == replay % 2))
                for launch in graph:
                    launch()
                assert torch.equal(out, reference(everyone))

    run_local(main, 2, "cpu")
