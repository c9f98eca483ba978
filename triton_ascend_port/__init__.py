"""Five Huawei Ascend inference operators, ported to NVIDIA GPUs in Triton."""

from .runtime import DeviceValueError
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
