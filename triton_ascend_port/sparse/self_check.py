"""Tries the sparse-tensor-core kernels once on each GPU, since they rest on inline PTX and on its operand layouts."""

import threading
import warnings

import torch

from ..runtime import Card, describe, launches_run
from . import groups
from .launching import launch_plan
from .packing import pack
from .plan import Kernel, Plan, sparse_kernels

# Ragged in M, N and K, split along K, and long enough for the ring to wrap.
_SHAPE = 37, 272, 1008
_PLANS: dict[Kernel, Plan] = {
    "mma": Plan("mma", tokens=16, rows=32, warps=4, splits=2, k_warps=4),
    "wgmma": Plan("wgmma", tokens=32, rows=256, warps=8, splits=2, stages=3),
}

_verdicts: dict[torch.device, frozenset[Kernel]] = {}
_lock = threading.Lock()


def usable_kernels(device: torch.device) -> frozenset[Kernel]:
    """The sparse-tensor-core kernels that a call on `device` may use. With none, it uses the portable kernel."""
    if (verdict := _verdicts.get(device)) is not None and launches_run():
        return verdict
    if not launches_run():
        return sparse_kernels(describe(device))
    with _lock:
        if device not in _verdicts:
            _verdicts[device] = self_check(device, describe(device)) if device.type == "cuda" else frozenset()
        return _verdicts[device]


def self_check(device: torch.device, card: Card) -> frozenset[Kernel]:
    """The kernels that give an exact product. Warns of each that does not."""
    passed = set()
    for kernel in sorted(sparse_kernels(card)):
        try:
            _try(_PLANS[kernel], device, card)
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel
        except Exception as error:
            warnings.warn(
                f"the sparse {kernel} kernel failed its self-check on {card.name} ({device}), so a slower kernel takes "
                f"its place. Please report this. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            passed.add(kernel)
    return frozenset(passed)


def _try(plan: Plan, device: torch.device, card: Card) -> None:
    """Unit scales, and sums that bf16 holds exactly."""
    m, n, k = _SHAPE
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        x, weight = (torch.randint(-1, 2, (rows, k), generator=generator, dtype=torch.int8) for rows in (m, n))
        weight *= (torch.rand(n, k // 4, 4, generator=generator).argsort() < 2).view(n, k)
        expected, packed = (x.int() @ weight.int().T).bfloat16(), pack(groups.from_dense(weight))
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=device)
    ones = torch.ones(n, dtype=torch.float32, device=device)
    launch_plan(plan, card, x.to(device), packed.to(device), out, ones[:m], ones, None, None)
    if wrong := int((out.cpu() != expected).sum()):
        raise ArithmeticError(f"{wrong} of {m * n} results are wrong")
