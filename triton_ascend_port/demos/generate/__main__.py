"""Generate text with a Llama-family checkpoint, dense or 2:4 W8A8, and check it against transformers.

Under torchrun the model is tensor-parallel. On a GPU each decode step is one CUDA graph, and is timed.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import triton_ascend_port as tap

from .. import checkpoints
from ..ranks import add_cpu_argument, default_device, joined, torchrun, under_torchrun
from . import comparing, disaggregated, tensor_parallel
from .llama import Llama, check_config
from .loop import Request, common_start, generate
from .streaming import Printer

PROMPTS = ["What is the capital of France?", "Say hello.", "Which planet is the largest one in the solar system?"]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    option = parser.add_argument
    checkpoints.add_model_argument(parser)
    option("--prompt", action="append", dest="prompts", metavar="TEXT", help="repeat it for a batch (three questions)")
    option("--system", metavar="TEXT", help="a system prompt, which is stored and read once for the whole batch")
    option("--tokens", type=int, metavar="N", help="the most for each prompt (64; on the CPU 8, or 6 with ranks)")
    option("--dtype", choices=["fp16", "bf16"], default="fp16", help="of weights and activations (fp16)")
    option("--cache", choices=["int8", "fp8"], help="keep keys and values in 8 bits")
    option("--ranks", type=int, metavar="N", help="start N ranks, as torchrun would")
    option("--ffn-ranks", type=int, default=0, metavar="N", help="run the MLPs on the last N ranks, and no attention")
    option("--no-check", action="store_true", help="never run transformers, which needs room for the model in fp32")
    add_cpu_argument(parser)
    args = parser.parse_args(argv)
    for name, least in ("tokens", 1), ("ranks", 1), ("ffn_ranks", 0):
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    args.prompts = args.prompts or PROMPTS
    return args


def refuse_what_cannot_run(args: argparse.Namespace, world: int) -> None:
    """Before any weight is read."""
    if args.ranks not in (None, world):
        sys.exit(f"--ranks is {args.ranks}, but torchrun started {world}; leave it out")
    if args.ffn_ranks >= world:
        sys.exit(f"--ffn-ranks {args.ffn_ranks} leaves none for attention: start at least {args.ffn_ranks + 1} ranks")
    config = checkpoints.load_config(args.model)
    try:
        check_config(config)
    except ValueError as error:
        sys.exit(f"cannot run {args.model}: {error}")
    if (ranks := world - args.ffn_ranks) > (heads := config.num_attention_heads):
        sys.exit(f"{args.model} has {heads} heads, too few to share between {ranks} ranks: start {heads} or fewer")
    if args.ffn_ranks and checkpoints.is_quantized(config):
        sys.exit("--ffn-ranks needs a dense checkpoint: the experts' grouped_matmul takes no 2:4 weights")


def run(args: argparse.Namespace, device: torch.device) -> bool:
    """This rank's part, whichever that is. Returns False if the check fails."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    refuse_what_cannot_run(args, world)
    tokenizer = checkpoints.Tokenizer(args.model)
    prompts = [tokenizer.encode(prompt, args.system) for prompt in args.prompts]
    theirs = checkpoints.load_model(args.model, DTYPES[args.dtype])
    model, stops = Llama(theirs), checkpoints.stop_tokens(theirs)
    del theirs  # so that splitting frees the whole weights
    steps = args.tokens or (64 if device.type == "cuda" else 8 if world == 1 else 6)
    shared = 0 if args.system is None else common_start(prompts)
    request = Request(prompts, steps, stops, DTYPES[args.cache or args.dtype], shared)

    attention_ranks = list(range(world - args.ffn_ranks))
    group: Any = dist.new_group(attention_ranks) if len(attention_ranks) > 1 else None
    with contextlib.ExitStack() as stack:
        if args.ffn_ranks:
            exchange = stack.enter_context(disaggregated.open_exchange(model, request, args.ffn_ranks, device))
            if rank not in attention_ranks:
                disaggregated.serve(model, exchange, len(prompts))
                return True
            disaggregated.send_mlps_away(model, exchange, group)
        elif group is not None:
            tensor_parallel.split_mlps(model, group)
        if group is not None:
            tensor_parallel.split_attention(model, group)
            tap.prepare(group, device=device)
            stack.callback(tap.release, group)

        if rank == 0:
            print(describe(args, request, device, len(attention_ranks)), flush=True)
        printer = Printer(args.prompts, tokenizer.decode) if rank == 0 else None
        runs = generate(model.to(device), request, show=printer)
        speed = comparing.our_speed(model, request) if device.type == "cuda" else None

        load = functools.partial(checkpoints.load_reference, args.model, device=device)
        if args.no_check:
            passed = True
        elif args.cache or checkpoints.is_quantized(checkpoints.load_config(args.model)):
            passed = rank != 0 or comparing.measure_distance(request, runs, load)
        else:
            passed = comparing.check(model, request, runs, load, group)
        if speed is not None and rank == 0:
            line = f"\nDecode: {speed:.0f} tokens a second"
            if not args.no_check:
                peer = comparing.their_speed(load(DTYPES[args.dtype]), request)
                line += f"; transformers' generate on one GPU: {peer:.0f}"
            print(line)
        return passed


def describe(args: argparse.Namespace, request: Request, device: torch.device, attention_ranks: int) -> str:
    facts = [
        f"{args.model} in {args.dtype} on {'a GPU' if device.type == 'cuda' else 'the CPU, interpreted'}",
        f"greedy from prompts of {', '.join(str(len(prompt)) for prompt in request.prompts)} tokens",
        request.shared and f"the first {request.shared} shared",
        args.cache and f"{args.cache} cache",
        attention_ranks > 1 and f"{attention_ranks} tensor-parallel ranks",
        args.ffn_ranks and f"MLPs on {args.ffn_ranks} more",
    ]
    return "; ".join(str(fact) for fact in facts if fact)


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    checkpoints.require_transformers()
    if under_torchrun():
        with joined(cpu=args.cpu) as device:
            return int(not run(args, device))
    if (world := args.ranks or args.ffn_ranks + 1) == 1:
        return int(not run(args, default_device(cpu=args.cpu)))
    refuse_what_cannot_run(args, world)  # once, rather than from every rank
    return torchrun(world, __package__, *argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
