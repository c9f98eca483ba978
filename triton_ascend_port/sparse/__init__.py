"""The 2:4 sparse int8 matmul, its weights and its quantiser."""

from .matmul import sparse_quant_matmul
from .pruning import prune_2_4
from .quantize import quantize_per_token
from .weight import SparseWeight

__all__ = ["SparseWeight", "prune_2_4", "quantize_per_token", "sparse_quant_matmul"]
