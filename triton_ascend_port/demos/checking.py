"""Whether a 16-bit run of a model is right: fed the tokens of transformers' fp32 run, no step's logits may be further
from that run's than twice the furthest of transformers' own 16-bit run.

Equal tokens would prove less and fail more, since transformers' own attention paths choose different ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """One sequence's generation."""

    tokens: list[int]
    logits: Tensor  # fp32 [len(tokens), vocabulary], on the CPU


@torch.inference_mode()
def decode(model: Any, prompt: list[int], steps: int, label: str, forced: list[int] | None = None) -> Run:
    """transformers' `generate`: greedy tokens up to the end of the text, or the `forced` ones."""
    from tqdm import tqdm

    def steer(so_far: Tensor, scores: Tensor) -> Tensor:
        progress.update()
        if forced:
            scores = torch.full_like(scores, -torch.inf)
            scores[:, forced[so_far.shape[1] - len(prompt)]] = 0
        return scores

    steps, ids = len(forced) if forced else steps, torch.tensor([prompt], device=model.device)
    with tqdm(total=steps, desc=label, unit="token", leave=False, disable=None) as progress:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=steps,
            do_sample=False,
            logits_processor=[steer],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return Run(output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).float().cpu())


def errors(run: Run, truth: Run) -> Tensor:
    """The largest logit error of each step."""
    assert run.tokens == truth.tokens, "the two runs were fed different tokens"
    return (run.logits - truth.logits).abs().amax(-1)


def judge(label: str, ours: Run, theirs: Run, truth: Run) -> bool:
    """Apply the rule to one sequence, and print a line. A NaN or an infinity in any of the runs fails."""
    # The yardstick is the error of their whole run. Step against step, rounding alone makes even transformers' own
    # two attention paths differ by more than a factor of two now and then.
    our_error, their_error = errors(ours, truth).max(), errors(theirs, truth).max()
    matches = bool(their_error.isfinite() & (our_error <= 2 * their_error))
    figures = f"ours {our_error:.1e}, transformers' {their_error:.1e}, allowed {2 * their_error:.1e}"
    print(f"{label}: {figures}  {'ok' if matches else 'MISMATCH'}", flush=True)
    return matches
