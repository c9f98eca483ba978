"""What a user would call in place of the fused collectives: NCCL beside cuBLAS, and `torch.ops.symm_mem`.

All need a process for each rank and a GPU for each process. Elsewhere they raise, and are reported as missing.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from triton_ascend_port.symmetric import Group

from .cases import Run, fused

Peers = dict[str, Callable[[], Run]]


def of_gather(x: torch.Tensor, weight: torch.Tensor | None, group: Group) -> Peers:
    def nccl() -> Run:
        members, whole = _members(group, x), x.new_empty(group.size() * len(x), x.shape[1])

        def run() -> torch.Tensor:
            dist.all_gather_into_tensor(whole, x, members)
            return whole if weight is None else F.linear(whole, weight)

        return run

    if weight is None:
        return {"NCCL": nccl}

    def symm_mem(multicast: bool) -> Run:
        name = _symmetric_name(group, x)
        if multicast and group.size() * len(x) > 2048:
            raise RuntimeError("torch multicasts at most 2048 rows")
        return lambda: torch.ops.symm_mem.fused_all_gather_matmul(x, [weight.T], 0, name, return_A=not multicast)

    return {"NCCL + cuBLAS": nccl, "symm_mem": partial(symm_mem, False), "symm_mem multicast": partial(symm_mem, True)}


def of_scatter(x: torch.Tensor, weight: torch.Tensor, group: Group) -> Peers:
    def nccl() -> Run:
        members, out = _members(group, x), x.new_empty(len(x) // group.size(), len(weight))
        return lambda: dist.reduce_scatter_tensor(out, F.linear(x, weight), group=members)

    def symm_mem() -> Run:
        name = _symmetric_name(group, x)
        return lambda: torch.ops.symm_mem.fused_matmul_reduce_scatter(x, weight.T, "sum", 0, name)

    return {"NCCL + cuBLAS": nccl, "symm_mem": symm_mem}


def of_reduce(
    x: torch.Tensor, weight: torch.Tensor | None, norm: tuple[torch.Tensor, torch.Tensor] | None, group: Group
) -> Peers:
    """With no `weight`, `x` is the partial sum, and the peers have it in their own buffer for free."""
    shape = x.shape if weight is None else (len(x), len(weight))

    def around(staged: torch.Tensor, reduce: Callable[[], torch.Tensor]) -> Run:
        finish = fused(_add_rms_norm, x.device)

        def run() -> object:
            if weight is not None:
                torch.mm(x, weight.T, out=staged)
            return finish(reduce(), *norm) if norm else reduce()

        staged.zero_()
        return run

    def nccl() -> Run:
        members, staged = _members(group, x), x.new_empty(shape)

        def reduce() -> torch.Tensor:
            dist.all_reduce(staged, group=members)
            return staged

        return around(staged, reduce)

    def symm_mem(operator: str) -> Run:
        import torch.distributed._symmetric_memory as memory

        name = _symmetric_name(group, x)
        staged = memory.empty(shape, dtype=x.dtype, device=x.device)
        memory.rendezvous(staged, _members(group, x))
        return around(staged, partial(getattr(torch.ops.symm_mem, operator), staged, "sum", name))

    return {
        "NCCL + cuBLAS" if weight is not None else "NCCL + norm" if norm else "NCCL": nccl,
        "symm_mem one shot": partial(symm_mem, "one_shot_all_reduce"),
        "symm_mem two shots": partial(symm_mem, "two_shot_all_reduce_"),
        "symm_mem multicast": partial(symm_mem, "multimem_all_reduce_"),
    }


def _add_rms_norm(total: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = total + residual
    return y, F.rms_norm(y, gamma.shape, gamma, 1e-6)


def _members(group: Group, x: torch.Tensor) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup) or (x.is_cuda and dist.get_backend(group) != "nccl"):
        raise RuntimeError("it needs torchrun and a GPU for each rank")
    return group


def _symmetric_name(group: Group, x: torch.Tensor) -> str:
    import torch.distributed._symmetric_memory  # noqa: F401 (registers the operators)

    if not x.is_cuda:
        raise RuntimeError("it needs GPUs")
    return _members(group, x).group_name
