"""An exception in the middle of a call: a failed compile, or Ctrl-C."""

import itertools

import pytest

import triton_ascend_port as tap
from tests.serving.operators import OPERATORS, PROTOCOLS, opened
from tests.support.marks import quick
from triton_ascend_port.runtime.interpreter import Executor, executed_by
from triton_ascend_port.symmetric import host_barrier, run_local

pytestmark = pytest.mark.interpreter


class Interrupted(Executor):
    """Raises once the launch with this number has run, as Ctrl-C may.

    A sparse product that precedes all communication is not counted: to stop there is a refusal.
    """

    def __init__(self, number):
        self._left, self._communicated = number, False

    def run(self, name, programs):
        super().run(name, programs)
        self._communicated |= not name.startswith("sparse_")
        self._left -= self._communicated
        if self._communicated and self._left == -1:
            raise KeyboardInterrupt


@pytest.mark.parametrize("name", quick(OPERATORS, PROTOCOLS[1:]))
def test_a_call_that_stops_after_a_launch_faults_its_window_on_every_rank(name):
    """It has left flags and counters half way, so a retry could return the rows of another call."""

    def main(group, victim, number):
        with opened(name, group) as operator:
            try:
                with executed_by(Interrupted(number if group.rank() == victim else -1)):
                    operator.step(1)
                stopped = False
            except (KeyboardInterrupt, tap.CommunicationError):
                stopped = True
            host_barrier(group)
            try:
                operator.buffer.poll()
            except tap.CommunicationError as error:
                return str(error)
            assert not stopped, "the window is still in use"

    for victim in range(2):
        for number in itertools.count():
            [cause] = set(run_local(lambda group: main(group, victim, number), 2, "cpu"))  # noqa: B023
            if cause is None:
                break
            assert cause == f"rank {victim} raised an exception in the middle of a call"
        assert number
