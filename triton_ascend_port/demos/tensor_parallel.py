"""A Llama MLP split over the ranks, checked against the whole one and against torch.distributed's collectives.

torchrun --nproc-per-node 4 -m triton_ascend_port.demos.tensor_parallel
"""

import argparse
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import triton_ascend_port as tap

from .ranks import add_cpu_argument, joined, torchrun, under_torchrun


@torch.inference_mode()
def compare(device: torch.device, tokens_each: int, hidden: int, width_each: int) -> bool:
    """Print each result's distance from its reference, and return whether all are within bf16's rounding."""
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank builds the same whole model, and keeps its part
    up = torch.nn.Linear(hidden, world * width_each).to(device, torch.bfloat16)
    down = torch.nn.Linear(world * width_each, hidden).to(device, torch.bfloat16)
    x = torch.randn(world * tokens_each, hidden).to(device, torch.bfloat16)
    gamma = torch.rand(hidden).to(device, torch.bfloat16)
    whole, mine = down(F.silu(up(x))), slice(rank * tokens_each, (rank + 1) * tokens_each)

    column = tap.nn.ColumnParallelLinear.from_linear(up, sequence_parallel=True)
    row = tap.nn.RowParallelLinear.from_linear(down, sequence_parallel=True)
    inner = F.silu(column(x[mine]))  # all-gather + matmul
    scattered = row(inner)  # matmul + reduce-scatter
    replicated = tap.nn.RowParallelLinear.from_linear(down)
    summed = replicated(inner)  # matmul + all-reduce
    _, normed = replicated.add_rms_norm(inner, x, gamma)

    backend = dist.get_backend()
    their_inner = F.silu(column.shard(torch.cat(_gathered(x[mine]))))
    their_sum = row.shard(their_inner).float()
    dist.all_reduce(their_sum)
    errors = {
        "sequence-parallel MLP against the whole one": _error(scattered, whole[mine]),
        "all-reduce + add + RMSNorm against the whole one": _error(
            normed, F.rms_norm(whole + x, [hidden], gamma, 1e-6)
        ),
        f"all-gather + matmul against {backend}": _error(inner, their_inner),
        f"matmul + reduce-scatter against {backend}": _error(scattered, their_sum[mine]),
        f"matmul + all-reduce against {backend}": _error(summed, their_sum),
    }
    same_bits = all(torch.equal(each, ours) for ours in (summed, normed) for each in _gathered(ours))
    worst = torch.stack(_gathered(torch.stack(list(errors.values())))).amax(0)
    tap.check()
    if rank == 0:
        print(f"{world} ranks on {device.type}; {len(x)} tokens, hidden size {hidden}, MLP width {world * width_each}")
        for name, error in zip(errors, worst.tolist(), strict=True):
            print(f"  {name:<52}{error:.1e} of the largest value")
        print(f"  {'the same bits on every rank':<52}{same_bits}")
    return same_bits and bool((worst < 2**-6).all())


def _gathered(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def _error(ours: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (ours.float() - expected.float()).abs().max() / expected.float().abs().max()


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"torchrun -m {__spec__.name}", description=__doc__.splitlines()[0])
    add_cpu_argument(parser)
    args = parser.parse_args()
    if not under_torchrun():
        return torchrun(4, __spec__.name, *sys.argv[1:])
    with joined(cpu=args.cpu) as device:
        matched = compare(device, *((512, 4096, 1792) if device.type == "cuda" else (12, 128, 96)))
        tap.release()
    return 0 if matched else 1


if __name__ == "__main__":
    sys.exit(main())
