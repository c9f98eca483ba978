"""Print versions, cards, peer access and each operator's kernels, for a bug report."""

import argparse
import importlib.metadata
import itertools
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

import triton_ascend_port as tap

from .runtime import CARDS, Card, assume, describe
from .runtime.launcher import diverted
from .sparse.plan import plan_matmul, sparse_kernels
from .sparse.self_check import usable_kernels
from .symmetric import LocalRank, gpu_obstacle

Rows = Iterator[tuple[str, object]]

_VARIABLES = ("TRITON_", "CUDA_VISIBLE_", "CUDA_DEVICE_", "TORCH_SYMM_MEM_", "PYTORCH_CUDA_ALLOC_", "PYTORCH_ALLOC_")
_SECRETS = ("TOKEN", "KEY", "SECRET", "PASSWORD", "REDIS", "URL")  # the report is meant to be pasted in public
_HIDDEN, _RANKS = 4096, 8
_SIZES = {"decode": 16, "prefill": 4096}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=int, choices=CARDS, help="list the kernels for this compute capability instead")


def run(args: argparse.Namespace) -> int:
    sections = {"Versions": _versions(), "Environment": _environment(), "Cards": _cards(), "Peer access": _peers()}
    sections[f"Kernels, at hidden size {_HIDDEN} and {_RANKS} ranks"] = _kernels(args.arch)
    failed = False
    for title, rows in sections.items():
        print(title)
        try:
            for name, value in rows:
                print(f"  {name:<34} {value}", flush=True)
        except Exception as error:  # a broken machine is the one that needs the rest of the report
            failed = True
            print(f"  FAILED: {type(error).__name__}: {error}")
    return int(failed)


def _versions() -> Rows:
    for package in ("triton_ascend_port", "numpy", "transformers"):
        yield (
            package,
            next((found.version for found in importlib.metadata.distributions(name=package)), "not installed"),
        )
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}"
    yield "triton", triton.__version__
    if torch.distributed.is_nccl_available():
        yield "NCCL", ".".join(map(str, torch.cuda.nccl.version()))
    yield "Python", f"{platform.python_version()} on {platform.platform()}"


def _environment() -> Rows:
    names = sorted(name for name in os.environ if name.startswith(_VARIABLES))
    for name in names:
        yield name, "(set)" if any(word in name for word in _SECRETS) else os.environ[name]
    if not names:
        yield "none", "no variable that bears on these kernels is set"


def _cards() -> Rows:
    if not torch.cuda.is_available():
        yield "none", "CPU tensors run in Triton's interpreter"
    for index in range(torch.cuda.device_count()):
        card, memory = describe(torch.device("cuda", index)), torch.cuda.get_device_properties(index).total_memory
        tiles = "default tiles" if card.table is None else card.table.source
        yield f"cuda:{index}", f"{card.name}, sm_{card.arch}, {card.sm_count} SMs, {memory >> 30} GiB, {tiles}"


def _peers() -> Rows:
    gpus = torch.cuda.device_count()
    obstacles = list(filter(None, itertools.starmap(gpu_obstacle, itertools.permutations(range(gpus), 2))))
    yield from (("no window", obstacle) for obstacle in obstacles)
    if obstacles:
        yield "groups with such a pair", "collectives go through torch.distributed, and TokenExchange refuses"
    else:
        yield "windows", f"all {gpus} GPUs can share them" if gpus > 1 else "there is no pair of GPUs to test"


def _kernels(arch: int | None) -> Rows:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    card = describe(device) if arch is None else CARDS[arch]
    usable = usable_kernels(device) if arch is None else sparse_kernels(card)
    yield "planned for", card.name
    for kernel in sorted(sparse_kernels(card) if arch is None else ()):
        yield f"sparse {kernel} self-check", "passed" if kernel in usable else "FAILED, so that kernel is not used"
    for size, tokens in _SIZES.items():
        plan = plan_matmul(tokens, _HIDDEN, _HIDDEN, card, usable)
        yield f"sparse_quant_matmul, {size}", f"sparse_{plan.kernel} on {plan.tokens} x {plan.rows} tiles"
        for name, call in _calls(tokens):
            yield f"{name}, {size}", _launches(call, card)


def _launches(call: Callable[[], object], card: Card) -> str:
    launches = []

    def note(kernel: triton.JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
        launches.append(f"{kernel.__name__} ({' x '.join(map(str, grid))} of {options.get('num_warps', 4)} warps)")

    with assume(card), diverted(note):
        call()
    return ", ".join(launches)


def _calls(tokens: int) -> Iterator[tuple[str, Callable[[], object]]]:
    """Typical calls on meta tensors, with imaginary peers."""

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def attention() -> None:
        batch, cache = tokens if tokens < 128 else 1, empty(4096, 16, 8, 128)
        lengths, pages = tap.Lengths(kv_lens=empty(batch, dtype=torch.int32)), empty(batch, 256, dtype=torch.int32)
        q = empty(batch, tokens // batch, 32, 128)
        tap.fused_attention(q, cache, cache.clone(), causal=True, lengths=lengths, page_table=pages)

    def exchange(rank: int) -> tap.TokenExchange:
        shape: dict[str, Any] = {"hidden": _HIDDEN, "capacity": tokens, "experts": 64, "top_k": 8}
        return tap.TokenExchange(LocalRank(rank, 2), [0], [1], device="meta", **shape)

    def attention_rank() -> None:
        (tokens_out := exchange(0)).dispatch(x, empty(tokens, 8, dtype=torch.int32))
        tokens_out.combine(empty(tokens, 8))

    def ffn_rank() -> None:
        batch = (tokens_in := exchange(1)).receive()
        tokens_in.reply(tap.grouped_matmul(batch.rows, empty(64, _HIDDEN, _HIDDEN), batch.offsets), batch)

    x, weight, group = empty(tokens, _HIDDEN), empty(_HIDDEN, _HIDDEN), LocalRank(0, _RANKS)
    yield "fused_attention, paged", attention
    yield "TokenExchange, attention", attention_rank
    yield "TokenExchange, FFN", ffn_rank
    yield "all_gather_matmul", lambda: tap.all_gather_matmul(x[: tokens // _RANKS], weight, group)
    yield "matmul_all_reduce", lambda: tap.matmul_all_reduce(x, weight, group)
