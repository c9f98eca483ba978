"""Launching kernels on a GPU or the CPU, and compiling them with neither. The only user of Triton's private API."""

from .binary import Binary
from .capturing import Launch, capture, compile_for, dry_run
from .card import CARDS, CPU, Card, assume, describe
from .integers import cdiv, next_power_of_2, round_up
from .interleaving import interleaved
from .interpreter import interpreted_as
from .launcher import launch, launches_run, preload
from .status import DeviceValueError, message_code, raise_reported, report, status_word

__all__ = [
    "CARDS",
    "CPU",
    "Binary",
    "Card",
    "DeviceValueError",
    "Launch",
    "assume",
    "capture",
    "cdiv",
    "compile_for",
    "describe",
    "dry_run",
    "interleaved",
    "interpreted_as",
    "launch",
    "launches_run",
    "message_code",
    "next_power_of_2",
    "preload",
    "raise_reported",
    "report",
    "round_up",
    "status_word",
]
