"""A real language model through all five operators.

It generates text with our attention in fp16, and checks the logits: fed the tokens of transformers' fp32 run, each
step's error may be at most twice that of transformers' own fp16 run. Then one MLP's weights and activations go through
the other four operators. Only that one is pruned, since a whole model pruned without retraining talks nonsense.
"""

import argparse
import itertools
import sys
import tempfile
from typing import Any

import torch
from torch import Tensor

from ..integrations import transformers as hf
from .checking import decode, judge
from .checkpoints import Tokenizer, add_model_argument, load_reference, require_transformers
from .ranks import add_cpu_argument, default_device, torchrun, under_torchrun


def check_attention(exact: Any, half: Any, tokenizer: Tokenizer, prompt: list[int], steps: int) -> bool:
    """`exact` is the model in fp32, and `half` in fp16."""
    truth = decode(exact, prompt, steps, "transformers, fp32")
    theirs = decode(half, prompt, steps, "transformers, fp16", truth.tokens)
    hf.register()
    half.set_attn_implementation("triton_ascend_port")
    if half.config._attn_implementation != "triton_ascend_port":
        sys.exit(f"{type(half).__name__} does not let its attention be replaced; try a Llama-family model")
    ours = decode(half, prompt, steps, "our attention, fp16")
    print(f"Generated: {tokenizer.decode(ours.tokens)!r}")
    if ours.tokens != truth.tokens:
        ours = decode(half, prompt, steps, "our attention, fed the fp32 tokens", truth.tokens)
    return judge("Largest logit error in fp16, against fp32", ours, theirs, truth)


@torch.inference_mode()
def middle_mlp(model: Any, prompt: Tensor) -> tuple[str, list[Tensor]]:
    """The name of the middle layer's MLP; its input, up weight, inner activation, down weight and output, in fp16.

    Where experts take the place of MLPs, it is the last two projections of that layer's attention.
    """
    from transformers.pytorch_utils import Conv1D

    calls: list[tuple[str, Tensor, Tensor, Tensor]] = []

    def watch(name: str, linear: Any) -> Any:
        weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
        return linear.register_forward_hook(lambda _, x, y: calls.append((name, x[0], weight, y)))

    hooks = [watch(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)]
    model(prompt)
    for hook in hooks:
        hook.remove()
    # Both end in a layer that returns to the size which the one before it left. In an MLP it narrows.
    pairs = [(a, b) for a, b in itertools.pairwise(calls) if len(b[2]) == a[2].shape[1] and not a[1].is_set_to(b[1])]
    mlps = [(a, b) for a, b in pairs if len(a[2]) >= b[2].shape[1] > len(b[2])]
    if not (found := mlps or [(a, b) for a, b in pairs if a[0].rpartition(".")[0] == b[0].rpartition(".")[0]]):
        sys.exit(f"{type(model).__name__} has no MLP of linear layers; try a Llama-family model")
    (_, x, up, _), (name, inner, down, y) = found[len(found) // 2]
    tensors = [each.detach().flatten(0, -2).half().cpu().contiguous() for each in (x, up, inner, down, y)]
    return name.rpartition(".")[0], tensors


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add_model_argument(parser)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate (16)")
    add_cpu_argument(parser)
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")
    if under_torchrun():
        parser.error("this demo starts its own ranks: run it with python, not torchrun")
    require_transformers()
    return args


def main(argv: list[str]) -> int:
    args = parse_arguments(argv)
    device = default_device(cpu=args.cpu)
    exact, half = (load_reference(args.model, dtype, device) for dtype in (torch.float32, torch.float16))
    tokenizer = Tokenizer(args.model)
    tokens = tokenizer.encode(args.prompt)
    if len(tokens) < 2:
        sys.exit(f"--prompt needs at least two tokens, one for each rank; {args.prompt!r} has {len(tokens)}")
    prompt = torch.tensor([tokens], device=device)

    print(f"{args.model} on {device.type}\nPrompt: {args.prompt!r}", flush=True)
    name, tensors = middle_mlp(exact, prompt)
    attention_matches = check_attention(exact, half, tokenizer, tokens, args.tokens)
    print(f"\n{name} on the prompt's {prompt.shape[1]} tokens, over two ranks:", flush=True)
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(tensors, file.name)
        status = torchrun(2, f"{__package__}.real_layer", file.name, device.type)
    return int(status != 0 or not attention_matches)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
