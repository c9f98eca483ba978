"""Fused inference attention: one kernel for prefill and decode, over any layout, cache form and mask."""

from .api import fused_attention
from .append import append_kv
from .merge import merge_attention
from .options import EmptyRows, Lengths, Mask, OutputQuantization, Quantized, SharedPrefix
from .schedule import AttentionSchedule

__all__ = [
    "AttentionSchedule",
    "EmptyRows",
    "Lengths",
    "Mask",
    "OutputQuantization",
    "Quantized",
    "SharedPrefix",
    "append_kv",
    "fused_attention",
    "merge_attention",
]
