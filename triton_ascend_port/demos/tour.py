"""Run all five operators on two ranks, and compare each with its reference."""

import argparse

import torch
import torch.distributed as dist

from ..runtime import describe
from . import trials
from .ranks import add_cpu_argument, joined, torchrun, under_torchrun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cpu_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not under_torchrun():
        return torchrun(2, "triton_ascend_port", "demo", *(["--cpu"] if args.cpu else []))
    with joined(cpu=args.cpu) as device:
        return 0 if _tour(device) else 1


def _tour(device: torch.device) -> bool:
    on_gpu, world = device.type == "cuda", dist.get_world_size()
    tokens, hidden, width, heads = (2048, 4096, 14336, 32) if on_gpu else (200, 512, 768, 4)
    generator = torch.Generator(device).manual_seed(0)  # the same tensors on every rank

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).bfloat16()

    x, inner, up, down = random(tokens, hidden), random(tokens, width), random(width, hidden), random(hidden, width)
    q, (k, v) = random(1, tokens, heads, 128), random(2, 1, tokens, heads // 4, 128)
    if dist.get_rank() == 0:
        where = describe(device).name if on_gpu else "the CPU, in Triton's interpreter"
        print(f"{world} ranks on {where}: {tokens} tokens in bf16, hidden size {hidden}, MLP width {width}")
        if on_gpu and torch.cuda.device_count() < world:
            print("The ranks take turns on a GPU, so the last three times say nothing about separate GPUs.")
    return trials.report(
        alone=[lambda: trials.sparse_matmul(x, up), lambda: trials.causal_attention(q, k, v)],
        together=[
            lambda: trials.token_return(x),
            lambda: trials.all_gather_matmul(x, up),
            lambda: trials.matmul_all_reduce(inner, down),
        ],
    )
