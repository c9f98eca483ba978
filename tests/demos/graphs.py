"""CUDA graphs for the CPU, so that the code that captures and replays one runs without a GPU."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from triton_ascend_port.demos.generate import loop
from triton_ascend_port.runtime import launcher

HOST_TRAFFIC = {"item", "tolist", "numpy", "cpu", "nonzero", "tensor", "__bool__", "__int__", "__float__", "__index__"}


class Graph(TorchFunctionMode):
    """A capture freezes torch calls and launches with their very tensors, and changes no tensor that exists.

    A replay runs none of the Python around them, and writes each result where the capture put it.
    """

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # Planning, and a schedule's handle, which is on the host beside a GPU too.
        if any(tensor.is_meta or hasattr(tensor.untyped_storage(), "tables") for tensor in tensors):
            return function(*args, **kwargs)
        masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors)
        assert name not in HOST_TRAFFIC, f"a captured step calls {name}"
        assert not masked, "a captured step indexes by a mask"
        if name in ("__iadd__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            self.nodes.append((function, args, kwargs, ()))
            return args[0]
        result = function(*args, **kwargs)
        new = isinstance(result, torch.Tensor) and not result.is_meta and _memory(result) not in map(_memory, tensors)
        if new:
            self.nodes.append((function, args, kwargs, (result,)))
        return result

    @contextlib.contextmanager
    def capturing(self, **_):
        interpret = launcher.interpret
        with self, mock.patch.object(launcher, "interpret", lambda *args: self.nodes.append((interpret, args, {}, ()))):
            yield

    def replay(self):
        for function, args, kwargs, results in self.nodes:
            value = function(*args, **kwargs)
            for result in results:
                result.copy_(value)


class Stream:
    """A class, since modules that are imported meanwhile use torch's in annotations."""

    def __init__(self, device):
        pass

    def wait_stream(self, other):
        pass


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def counted_replays(device):
    """Make `Graphed` take a GPU's path on any device. Yields a function that counts the replays so far."""
    with contextlib.ExitStack() as stack:
        if device.type != "cuda":
            start, gpu = loop.Graphed.__init__, torch.device("cuda")
            streams = {"Stream": Stream, "current_stream": Stream, "stream": contextlib.nullcontext}
            stack.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=Graph.capturing, **streams))
            stack.enter_context(mock.patch.object(loop.Graphed, "__init__", lambda *args: start(*args[:2], gpu)))
        replay, count = torch.cuda.CUDAGraph.replay, mock.Mock()

        def counted(graph):
            count()  # without the graph, which the collector could then destroy during a later capture
            replay(graph)

        stack.enter_context(mock.patch.object(torch.cuda.CUDAGraph, "replay", counted))
        yield lambda: count.call_count
