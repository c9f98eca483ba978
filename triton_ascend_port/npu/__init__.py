"""torch_npu's signatures over the native operators: `from triton_ascend_port import npu as torch_npu`."""

from .attention import *  # noqa: F403
from .collectives import *  # noqa: F403
from .quantization import *  # noqa: F403
from .tokens import *  # noqa: F403
