"""CUDA graphs, streams and other GPUs; and on the CPU, what makes a graph's replay right."""

import pytest
import torch

import triton_ascend_port as tap
from tests.support.operators import recorded_launches
from triton_ascend_port.runtime import CPU, assume

from .calls import CALLS, CAPTURABLE, FROM_THE_HOST, assert_same, copied, drawn, tensors


def launches_of(call, args):
    with assume(CPU), recorded_launches(run=False) as launches:
        call(*args)
    return launches


@pytest.mark.parametrize("name", CAPTURABLE)
def test_launches_do_not_depend_on_device_values(name):
    """Nor can the host read one: a meta tensor has none."""
    first, second, valueless = (launches_of(*drawn(name, 5, device)) for device in ("cpu", "cpu", "meta"))
    assert first
    assert first == second
    assert [launch[0] for launch in valueless] == [launch[0] for launch in first]
    assert first != launches_of(*drawn(name, 6, "cpu"))


def overwrite(args, new):
    for target, source in zip(tensors(args), tensors(new), strict=True):
        target.copy_(source)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_graph_replays_with_new_lengths_pages_and_values(device, name):
    call, args = drawn(name, 5, device)
    call(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call(*args)
    for _ in range(3):
        _, new = drawn(name, 5, device)
        overwrite(args, new)
        graph.replay()
        assert_same(results, call(*new))
    tap.check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FROM_THE_HOST)
def test_what_a_replay_would_freeze_is_refused_even_after_an_eager_call(device, name):
    call, args = drawn(name, 5, device)
    call(*args)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        args[0].add_(1)  # an empty graph is warned about
        with pytest.raises(ValueError, match="pass a tensor on cuda"):
            call(*args)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_the_compilers_own_graphs(device, name):
    torch.compiler.reset()
    compiled = torch.compile(drawn(name, 5, device)[0], fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        call, args = drawn(name, 5, device)
        expected = call(*copied(args))
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled(*args), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_on_the_current_stream_and_never_waits_for_it(device, name):
    call, args = drawn(name, 5, device)
    _, new = drawn(name, 5, device)
    expected = call(*copied(new))
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda.synchronize()
        call(*copied(args))  # so that this stream has its memory
        torch.cuda._sleep(200_000_000)  # a launch on another stream would read the old values
        overwrite(args, new)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = call(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(results, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CALLS)
def test_inputs_on_a_gpu_that_is_not_the_current_one(device, name):
    other = torch.device("cuda", 1)
    results = []
    for place in (device, other, other):
        torch.manual_seed(0)
        call, args = drawn(name, 5, place)
        results.append(call(*args))
        assert all(result.device == place for result in results[-1])
        assert torch.cuda.current_device() == 0
        assert_same(results[-1], results[0])
