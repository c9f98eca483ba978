"""Tokens leave in one call and come back in another, with no tensor between the two for autograd to follow.

So the sender leaves a link for the combining operator to take as an input, and a backward pass towards the tokens then
meets that operator and raises. The links are kept outside the operators, where `torch.compile` can see them.
"""

from typing import Any

import torch


def link_to(*sources: Any) -> torch.Tensor | None:
    """A scalar that depends on each of `sources` that needs a gradient, or None if none does. Nothing reads it."""
    link = None
    if torch.is_grad_enabled():
        for source in sources:
            if source is not None and getattr(source, "requires_grad", False):
                # One element, not none: inductor would drop a backward pass whose gradient goes nowhere.
                part = source[(slice(1),) * source.ndim].sum(dtype=torch.float32)
                link = part if link is None else link + part
    return link
