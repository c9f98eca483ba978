"""Runs compiled PTX in numpy, for the kernels that Triton's interpreter cannot run.

Warps are coroutines, scheduled at random across the resident programs. Asynchronous copies land late and out of order,
memory starts as garbage, and every access is checked for bounds and alignment. The model cannot see a missing memory
fence, a fault of ptxas, or an operand layout that it has wrong in the same way as the packer.
"""

from .device import modelled, run
from .memory import Fault

__all__ = ["Fault", "modelled", "run"]
