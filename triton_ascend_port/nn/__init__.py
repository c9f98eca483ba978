"""Modules for inference."""

from .parallel import ColumnParallelLinear, RowParallelLinear
from .sparse_linear import SparseLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "SparseLinear"]
