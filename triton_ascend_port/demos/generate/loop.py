"""The decode loop: one step for all the prompts, then one for each token, which on a GPU is one CUDA graph."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import triton_ascend_port as tap

from ..checking import Run
from .cache import Batch, allocate, page_table
from .llama import Llama


class Request(NamedTuple):
    prompts: list[list[int]]
    steps: int  # the most tokens to generate for each
    stops: list[int]  # tokens that end a sequence
    cache_dtype: torch.dtype
    shared: int = 0  # tokens at the start of every prompt that are stored and read once


def common_start(prompts: list[list[int]]) -> int:
    """How many tokens the prompts can share. Each keeps at least its last, which gives the first logits."""
    most = min(map(len, prompts)) - 1
    return next((at for at in range(most) if len({prompt[at] for prompt in prompts}) > 1), most)


@torch.inference_mode()
def steps(model: Llama, request: Request, forced: list[list[int]] | None = None) -> Iterator[tuple[list[int], Tensor]]:
    """Yield each sequence's next token, greedy or else `forced[step]`, and logits that the next step overwrites."""
    device, shared = model.embed.weight.device, request.shared
    prompts = [prompt[shared:] for prompt in request.prompts]
    lengths = list(map(len, prompts))
    table = page_table([shared, *(length + request.steps for length in lengths)]).to(device)
    shape = int(table.max()) + 1, model.kv_heads, model.attentions[0].head_dim, request.cache_dtype, device
    cache = [(allocate(*shape), allocate(*shape)) for _ in model.attentions]

    prefix = None
    if shared:
        model(Batch([request.prompts[0][:shared]], [0], table[:1]), cache)
        prefix = tap.SharedPrefix(pages=table[0][table[0] >= 0], length=shared)
    logits = model(Batch(prompts, [0] * len(prompts), table[1:], prefix), cache)

    # From here on a step changes only what these tensors hold. The batch starts on each prompt's last token.
    batch = Batch([prompt[-1:] for prompt in prompts], [length - 1 for length in lengths], table[1:], prefix)

    def decode() -> Tensor:
        batch.advance()
        return model(batch, cache)

    step = Graphed(decode, device)
    for nth in range(request.steps):
        logits = step() if nth else logits
        batch.tokens.copy_(logits.argmax(-1) if forced is None else torch.tensor(forced[nth]))
        tokens = batch.tokens.tolist()  # the step's one wait for the device
        tap.check()  # a replay runs no Python, so nothing else would raise what its kernels report
        yield tokens, logits


def generate(
    model: Llama,
    request: Request,
    forced: list[list[int]] | None = None,
    show: Callable[[list[list[int]], list[bool]], None] | None = None,
) -> list[Run]:
    """Each prompt's tokens up to a stop, or its `forced` ones. After each step, `show` gets them and which have ended.

    A sequence that has ended stays in the batch, whose shape a graph fixes, and what it goes on to say is dropped.
    """
    by_step = forced and [[each[min(nth, len(each) - 1)] for each in forced] for nth in range(request.steps)]
    texts: list[list[int]] = [[] for _ in request.prompts]
    ended, history = [False] * len(texts), []
    for tokens, logits in steps(model, request, by_step):
        history.append(logits.to("cpu", copy=True))
        for nth, (text, token) in enumerate(zip(texts, tokens, strict=True)):
            if not ended[nth]:
                text.append(token)
                ended[nth] = token in request.stops or len(text) == request.steps
        if show is not None:
            show(texts, ended)
        if all(ended):
            break
    return [Run(text, each[: len(text)].float()) for text, each in zip(texts, torch.stack(history, 1), strict=True)]


class Graphed[Result]:
    """Calls `step`, which must work on the same device tensors each time and never read them on the host.

    On a GPU the first call is eager, and compiles the kernels. The second captures a graph, which it and the later ones
    replay into the same result.
    """

    def __init__(self, step: Callable[[], Result], device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        if self._device.type != "cuda":
            return self._step()
        if self._stream is None:  # on the capture's own stream, so that what torch keeps for each is made outside it
            self._stream, current = torch.cuda.Stream(self._device), torch.cuda.current_stream(self._device)
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                self._result = self._step()
            current.wait_stream(self._stream)
            return self._result
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # By default a call from another thread, such as NCCL's watchdog, would spoil the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._step()
        self._graph.replay()
        return self._result
