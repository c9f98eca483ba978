"""Making a dense weight 2:4 sparse. Nothing else in the package drops a weight."""

import torch
import torch.nn.functional as F

from ..runtime import cdiv
from ..runtime.checks import FLOATS, check_tensor, common_device
from .groups import first_where


@torch.no_grad()
def prune_2_4(weight: torch.Tensor, scores: torch.Tensor | None = None) -> torch.Tensor:
    """A copy of an int8 or float `[N, K]` weight that keeps the two best of each group of four along K.

    The best have the highest `scores`, `[N, K]`, or else the largest magnitude. Ties go to the lower column.
    """
    check_tensor("weight", weight, (torch.int8, *FLOATS, torch.float64), ("N", "K"))
    if scores is not None:
        check_tensor("scores", scores, shape=weight.shape)
        common_device(weight=weight, scores=scores)
    given = weight if scores is None else scores
    if nan := first_where(given.isnan()):
        raise ValueError(f"{'weight' if scores is None else 'scores'}{nan} is NaN, which cannot be ranked")
    merit = given.to(torch.float32 if given.element_size() < 4 or given.dtype == torch.float32 else torch.float64)
    if scores is None:
        merit = merit.abs()  # only after widening: in int8, abs(-128) is -128

    rows, columns = weight.shape
    quads = F.pad(merit, (0, -columns % 4), value=-torch.inf).reshape(rows, cdiv(columns, 4), 4)
    beaten_by = torch.zeros_like(quads, dtype=torch.uint8)
    for rival in range(4):
        beaten_by[..., :rival] += quads[..., rival, None] > quads[..., :rival]
        beaten_by[..., rival + 1 :] += quads[..., rival, None] >= quads[..., rival + 1 :]
    return weight.masked_fill(beaten_by.flatten(1)[:, :columns] >= 2, 0)
