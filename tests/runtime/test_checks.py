import numpy as np
import pytest
import torch

from triton_ascend_port.runtime.checks import HALF_FLOATS, check_int, check_tensor, common_device

X = torch.empty(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_tensor("x", [1]), TypeError, "x must be a torch.Tensor, got list"),
        (lambda: check_tensor("x", X, HALF_FLOATS), TypeError, "torch.float16 or torch.bfloat16, got torch.float32"),
        (lambda: check_tensor("x", X, shape=("M", 4)), ValueError, r"x must have shape \[M, 4\], got \[2, 3\]"),
        (lambda: check_tensor("x", X, shape=("M",)), ValueError, r"x must have shape \[M\]"),
        (lambda: check_int("n", 2.0), TypeError, "n must be an integer, got 2.0"),
        (lambda: check_int("n", 9, 1, 8), ValueError, "n must be in 1..8, got 9"),
        (lambda: common_device(x=X, b=None, w=X.to("meta")), ValueError, "w is on meta but x is on cpu"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_numpy_integers_become_python_ones():
    assert type(check_int("n", np.int64(3))) is int
