import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and so do their ranks
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # or one rank's stream can queue behind another's spin

import pytest
import torch

import triton_ascend_port as tap
from tests.support.memory import poison_empty_tensors

poison_empty_tensors()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_logreport(report):
    """A run that is cut short never prints its summary, so perf.gpu_check asks for each failure at once."""
    if report.failed and os.environ.get("SHOW_FAILURES_AT_ONCE") and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_runtest_logfinish():
    """A stray access or a failed capture would fail every later test. A worker that exits is replaced instead."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.rand((), device="cuda").item()
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def device(request):
    """The GPU if there is one, else the CPU."""
    if torch.cuda.is_available() and not request.node.get_closest_marker("interpreter"):
        return torch.device("cuda", 0)
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_fault_left_for_the_next_test():
    yield
    tap.symmetric.watch._unheard.clear()
