"""Tensor-parallel collectives, hidden behind their matmuls."""

from ..gemm.weights import QuantizedWeight, from_nz, pack_int4
from .gather import all_gather, all_gather_matmul, streamed
from .reduce import (
    all_reduce,
    all_reduce_rms_norm,
    matmul_all_reduce,
    matmul_all_reduce_rms_norm,
    matmul_reduce_scatter,
)
from .reduce_plan import Reduction
from .stream_plan import Streaming
from .timing import Phases, time_phases

__all__ = [
    "Phases",
    "QuantizedWeight",
    "Reduction",
    "Streaming",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "from_nz",
    "matmul_all_reduce",
    "matmul_all_reduce_rms_norm",
    "matmul_reduce_scatter",
    "pack_int4",
    "streamed",
    "time_phases",
]
