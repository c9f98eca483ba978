"""Our logits and our speed beside transformers'. Every attention rank calls these, and rank 0 runs transformers."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..checking import Run, decode, errors, judge
from .llama import Llama
from .loop import Request, generate, steps

Load = Callable[[torch.dtype], Any]  # transformers' model in that dtype; each is freed before the next is loaded

TIMED_STEPS = 64


def check(model: Llama, request: Request, ours: list[Run], load: Load, group: dist.ProcessGroup | None) -> bool:
    """The rule of `checking`, on each sequence. Only rank 0 can return False."""
    leader, dtype = group is None or group.rank() == 0, model.embed.weight.dtype
    truths = _decode_each(load(torch.float32), request) if leader else []
    tokens = [[truth.tokens for truth in truths]]
    if group is not None:
        dist.broadcast_object_list(tokens, 0, group)
    if [run.tokens for run in ours] != tokens[0]:
        if leader:
            print("\ntransformers chose other tokens in fp32. Running again, fed those.", flush=True)
        ours = generate(model, request, forced=tokens[0])
    if not leader:
        return True
    theirs = _decode_each(load(dtype), request, truths)
    print(f"\nLargest logit error in {str(dtype).removeprefix('torch.')}, against transformers in fp32")
    verdicts = [judge(f"  prompt {nth}", *runs) for nth, runs in enumerate(zip(ours, theirs, truths, strict=True), 1)]
    return all(verdicts)


def measure_distance(request: Request, ours: list[Run], load: Load) -> bool:
    """No rule bounds a quantised run, so this only prints how far it is. Returns whether its logits are finite."""
    truths = _decode_each(load(torch.float32), request, ours)
    print("\nQuantised, against transformers in fp32 with the same weights, fed our tokens")
    for nth, (run, truth) in enumerate(zip(ours, truths, strict=True), 1):
        agreed = int((run.logits.argmax(-1) == truth.logits.argmax(-1)).sum())
        error = f"largest logit error {errors(run, truth).max():.1e}"
        print(f"  prompt {nth}: {error}, the same choice in {agreed} of {len(run.tokens)} steps", flush=True)
    return all(bool(run.logits.isfinite().all()) for run in ours)


def our_speed(model: Llama, request: Request) -> float:
    """Tokens a second in decode, over the whole batch."""
    return _speed(request, [time.perf_counter() for _ in steps(model, request._replace(steps=TIMED_STEPS))])


@torch.inference_mode()
def their_speed(theirs: Any, request: Request) -> float:
    """The same of `generate` with its defaults, on the prompts padded to one length. It too waits for each token."""
    times = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    longest = max(map(len, request.prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in request.prompts], device=theirs.device)
    lengths = {"min_new_tokens": TIMED_STEPS, "max_new_tokens": TIMED_STEPS}
    theirs.generate(ids.clamp_min(0), attention_mask=(ids >= 0).long(), logits_processor=[note_time], **lengths)
    return _speed(request, times)


def _speed(request: Request, times: list[float]) -> float:
    """From the median step, which leaves out compiling and capturing."""
    return len(request.prompts) / statistics.median(end - start for start, end in itertools.pairwise(times))


def _decode_each(theirs: Any, request: Request, forced: list[Run] | None = None) -> list[Run]:
    """One at a time, so that no padding is involved."""
    return [
        decode(theirs, prompt, request.steps, "transformers", forced[nth].tokens if forced else None)
        for nth, prompt in enumerate(request.prompts)
    ]
