"""Five Huawei Ascend inference operators, ported to NVIDIA GPUs in Triton."""

from . import nn as nn
from .attention import *  # noqa: F403
from .collectives import *  # noqa: F403
from .dispatch import *  # noqa: F403
from .runtime import DeviceValueError
from .sparse import *  # noqa: F403
from .symmetric import CommunicationError, PeerMismatchError, PeerTimeoutError, SymmetricBuffer, check, prepare, release

__all__ = [
    "CommunicationError",
    "DeviceValueError",
    "PeerMismatchError",
    "PeerTimeoutError",
    "SymmetricBuffer",
    "check",
    "prepare",
    "release",
]
