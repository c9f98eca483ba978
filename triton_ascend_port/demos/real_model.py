"""A real language model through all five operators.

It generates text with our attention in fp16, and checks the logits: fed the tokens of transformers' fp32 run, each
step's error may be at most twice that of transformers' own fp16 run. Then one MLP's weights and activations go through
the other four operators. Only that one is pruned, since a whole model pruned without retraining talks nonsense.
"""

import argparse
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..integrations import transformers as hf
from ..symmetric.buffer import resolve_device
from .ranks import torchrun, under_torchrun

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.inference_mode()
def decode(
    model: Any, prompt: Tensor, steps: int, label: str, forced: list[int] | None = None
) -> tuple[list[int], Tensor]:
    """Greedy tokens up to the end of the text, or the `forced` ones, and each step's fp32 logits."""
    from tqdm import tqdm

    def steer(so_far: Tensor, scores: Tensor) -> Tensor:
        progress.update()
        if forced:
            scores = torch.full_like(scores, -torch.inf)
            scores[:, forced[so_far.shape[1] - prompt.shape[1]]] = 0
        return scores

    steps = len(forced) if forced else steps
    with tqdm(total=steps, desc=label, unit="token", leave=False) as progress:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=steps,
            do_sample=False,
            logits_processor=[steer],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return output.sequences[0, prompt.shape[1] :].tolist(), torch.cat(output.logits).float()


def check_attention(exact: Any, half: Any, spell: Callable[[list[int]], object], prompt: Tensor, steps: int) -> bool:
    """`exact` is the model in fp32, and `half` in fp16."""
    tokens, truth = decode(exact, prompt, steps, "transformers, fp32")
    _, theirs = decode(half, prompt, steps, "transformers, fp16", tokens)
    hf.register()
    half.set_attn_implementation("triton_ascend_port")
    if half.config._attn_implementation != "triton_ascend_port":
        sys.exit(f"{type(half).__name__} does not let its attention be replaced; try a Llama-family model")
    generated, ours = decode(half, prompt, steps, "our attention, fp16")
    print(f"Generated: {spell(generated)!r}")
    if generated != tokens:
        _, ours = decode(half, prompt, steps, "our attention, fed the fp32 tokens", tokens)

    # The yardstick is the error of their whole run. Step against step, rounding alone makes even transformers' own
    # two attention paths differ by more than a factor of two now and then.
    our_error, their_error = ((logits - truth).abs().amax(-1) for logits in (ours, theirs))
    matches = bool((our_error <= 2 * their_error.max()).all())
    print("Largest logit error against fp32 in each step")
    for name, errors in ("transformers, fp16", their_error), ("ours, fp16", our_error):
        print(f"  {name:<20}{' '.join(f'{error:.1e}' for error in errors.tolist())}")
    print(f"  allowed {2 * their_error.max():.1e}: {'ok' if matches else 'MISMATCH'}", flush=True)
    return matches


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


def encode(model: str, text: str, vocabulary: int) -> tuple[list[int], Callable[[list[int]], object]]:
    """The tokens of `text`, and what turns tokens into something to print."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        if not tokenizer.encode("a", add_special_tokens=False):  # some classes load from no files at all
            raise ValueError("its vocabulary is empty")
    except (OSError, ValueError, ImportError) as error:
        print(f"{model} has no tokenizer that loads: {' '.join(str(error).split())}", file=sys.stderr)
        print("With no tokenizer, the prompt's bytes stand for tokens.")
        return [byte % vocabulary for byte in text.encode()], list
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        tokens = tokenizer.encode(text)
    if max(tokens, default=0) >= vocabulary:
        sys.exit(f"{model}'s tokenizer gives token {max(tokens)}, but the model has only {vocabulary}")
    return tokens, lambda generated: tokenizer.decode(generated, skip_special_tokens=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"a hub name or a folder ({DEFAULT_MODEL})")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate (16)")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even where there is a GPU")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")
    if under_torchrun():
        parser.error("this demo starts its own ranks: run it with python, not torchrun")
    if importlib.util.find_spec("transformers") is None:
        parser.error('this demo needs transformers: in the checkout, run pip install ".[transformers]"')
    return args


def main() -> int:
    args = parse_arguments()
    from transformers import AutoModelForCausalLM

    device = resolve_device("cpu" if args.cpu else None)
    try:
        exact, half = (
            AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
            for dtype in (torch.float32, torch.float16)
        )
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {args.model} as a causal language model: {error}")
    tokens, spell = encode(args.model, args.prompt, exact.get_input_embeddings().num_embeddings)
    if len(tokens) < 2:
        sys.exit(f"--prompt needs at least two tokens, one for each rank; {args.prompt!r} has {len(tokens)}")
    prompt = torch.tensor([tokens], device=device)

    print(f"{args.model} on {device.type}\nPrompt: {args.prompt!r}", flush=True)
    name, tensors = middle_mlp(exact, prompt)
    attention_matches = check_attention(exact, half, spell, prompt, args.tokens)
    print(f"\n{name} on the prompt's {prompt.shape[1]} tokens, over two ranks:", flush=True)
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(tensors, file.name)
        status = torchrun(2, f"{__package__}.real_layer", file.name, device.type)
    return int(status != 0 or not attention_matches)


if __name__ == "__main__":
    sys.exit(main())
