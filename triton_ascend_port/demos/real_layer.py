"""One MLP of a real model through the four operators that are not attention. `real_model` starts this on two ranks."""

import sys

import torch

from . import trials
from .ranks import joined


def main(file: str, device_type: str) -> int:
    with joined(cpu=device_type == "cpu") as device:
        x, up, inner, down, y = torch.load(file, map_location=device, weights_only=True)
        matched = trials.report(
            alone=[lambda: trials.sparse_matmul(x, up)],
            together=[
                lambda: trials.all_gather_matmul(x, up),
                lambda: trials.matmul_all_reduce(inner, down),
                lambda: trials.token_return(y),
            ],
        )
    return 0 if matched else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
