"""What each rank of two torchrun agents runs."""

import os

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.collectives import calls
from triton_ascend_port import npu

dist.init_process_group("gloo")
me = calls.Rank(dist.get_rank(), 2, torch.device("cpu"))

calls.matmul_all_reduce(me, 3, 16, 32, bias=True)
calls.all_gather_matmul(me, 2, 16, 32, "a8w8")
assert tap.transport_of() == "distributed"

for needs_a_window in (
    lambda: tap.SymmetricBuffer(64, device="cpu"),
    lambda: npu.open_window(dist.group.WORLD, 64, device="cpu"),
    lambda: tap.TokenExchange(None, [0], [1], hidden=16, capacity=2, experts=2, top_k=1, device="cpu"),
    tap.streamed(torch.ones(2, 2)).__enter__,
):
    with pytest.raises(tap.CommunicationError, match="torchrun started them as nodes 0 and 1"):
        needs_a_window()
calls.all_reduce(me, 8)

tap.release()
os.environ["TRITON_ASCEND_PORT_TRANSPORT"] = "window"  # they do share a machine
calls.all_reduce(me, 8)
assert tap.transport_of() == "window"
dist.destroy_process_group()
