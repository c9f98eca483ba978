"""A decode step is one CUDA graph: a real one on a GPU, and that of `graphs` on the CPU."""

import itertools
import re
from unittest import mock

import pytest
import torch

from tests.demos import models
from tests.demos.graphs import counted_replays
from tests.support.operators import recorded_launches
from triton_ascend_port.demos import checkpoints
from triton_ascend_port.demos.generate import __main__ as cli
from triton_ascend_port.demos.generate import cache, loop
from triton_ascend_port.demos.generate.llama import Llama

pytest.importorskip("transformers")
pytestmark = pytest.mark.end_to_end

PROMPTS = [[7, 8, 9, *range(14)], [7, 8, 9, 50]]  # the first replay takes the first one onto a new page
REQUEST = loop.Request(PROMPTS, steps=5, stops=[], cache_dtype=torch.float16, shared=3)


def load(folder, device="cpu"):
    return Llama(checkpoints.load_model(str(folder), torch.float16)).to(device)


@pytest.mark.parametrize("sparse", [False, True])
def test_replays_give_the_bits_of_eager_steps(sparse, tmp_path, device):
    model = load(models.SPARSE / "static" if sparse else models.save(tmp_path, "mistral"), device)
    request = REQUEST._replace(cache_dtype=torch.int8) if sparse else REQUEST
    with mock.patch.object(loop, "Graphed", lambda step, _: step):
        eager = loop.generate(model, request)
    with counted_replays(device) as replays:
        replayed = loop.generate(model, request)
        assert replays() == 3
    for one, other in zip(eager, replayed, strict=True):
        assert one.tokens == other.tokens
        assert torch.equal(one.logits, other.logits)


@pytest.mark.interpreter
def test_steps_make_identical_launches_and_one_schedule(tmp_path, device):
    steps, launches = loop.steps(load(models.save(tmp_path, "biased")), REQUEST._replace(shared=0)), []
    list(itertools.islice(steps, 2))
    for _ in range(2):
        with recorded_launches() as recorded:
            next(steps)
        launches.append(recorded)
    assert launches[0] == launches[1]
    kernels = [name for name, *_ in launches[0]]
    assert [kernels.count(name) for name in ("schedule_kernel", "append_kernel", "attention_kernel")] == [1, 2, 2]


@pytest.mark.interpreter
def test_a_read_on_the_host_would_be_noticed(tmp_path, device):
    model, slots = load(models.save(tmp_path)), cache.Batch.slots
    reading = mock.patch.object(cache.Batch, "slots", lambda batch: slots(batch) * int(batch.tokens[0] >= 0))
    with reading, counted_replays(device), pytest.raises(AssertionError, match="calls __int__"):
        loop.generate(model, REQUEST._replace(shared=0))


@pytest.mark.gpu
def test_a_gpu_prints_both_speeds(tmp_path, capsys):
    assert cli.main([models.save(tmp_path, "qwen2"), "--tokens=20"]) == 0
    assert re.search(r"Decode: [1-9]\d* tokens a second; transformers.*: [1-9]", capsys.readouterr().out)
