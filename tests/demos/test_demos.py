import argparse
import runpy
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import triton_ascend_port as tap
from tests.demos import models
from tests.support.ranks import run_ranks
from triton_ascend_port.demos import attention_ffn, real_model, tour, trials

pytestmark = pytest.mark.end_to_end


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)


def test_the_demo_runs_all_five():
    finished = python("triton_ascend_port", "demo")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("  ok") == 5


def tour_with_one_wrong_value(rank, world, device):
    real = tap.all_gather_matmul

    def wrong(x, weight):
        result = real(x, weight)
        result[-1, -1] += 10 * rank
        return result

    already_joined = mock.MagicMock(**{"return_value.__enter__.return_value": device})
    with mock.patch.object(tap, "all_gather_matmul", wrong), mock.patch.object(tour, "joined", already_joined):
        return tour.run(argparse.Namespace(cpu=True))


@pytest.mark.ranks
def test_one_wrong_value_on_one_rank_fails_the_demo():
    assert run_ranks(tour_with_one_wrong_value, 2, torch.device("cpu")) == [1, 1]


def test_a_nan_is_infinitely_far_and_an_outlier_hides_nothing():
    expected = torch.tensor([[1000.0, 0.0], [1.0, 0.0], [0.0, 0.0]])
    assert trials.distance(expected, expected) == 0
    assert trials.distance(expected + torch.tensor([[0.0], [0.5], [0.0]]), expected) == 0.5
    assert trials.distance(expected * torch.nan, expected) == torch.inf


@pytest.mark.ranks
def test_a_model_goes_through_all_five(tmp_path, capfd):
    pytest.importorskip("transformers")
    assert real_model.main([models.save(tmp_path), "--prompt=Hello", "--tokens=2"]) == 0
    assert capfd.readouterr().out.count(" ok") == 5


@pytest.mark.long
def test_a_real_model():
    pytest.importorskip("transformers")
    finished = python("triton_ascend_port.demos.real_model", "--tokens", 7)
    if "cannot load" in finished.stderr:
        pytest.skip("the model cannot be downloaded here")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "The capital of France is Paris" in finished.stdout
    assert finished.stdout.count(" ok") == 5


@pytest.mark.parametrize("demo", ["generate", "sparsify", "real_model", "attention_ffn"])
def test_a_demo_without_transformers_says_how_to_install_it(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(sys, "argv", [demo, *["--out=unused"] * (demo == "sparsify")])
    with warnings.catch_warnings(action="ignore"), pytest.raises(SystemExit, match=r"run: pip install .transformers"):
        runpy.run_module(f"triton_ascend_port.demos.{demo}", run_name="__main__")


SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "sizes", "name", "up", "down"),
    [
        ("llama", {"intermediate_size": 48}, "model.layers.0.mlp", (48, 32), (32, 48)),
        ("phi3", {"intermediate_size": 48, "pad_token_id": 0}, "model.layers.0.mlp", (96, 32), (32, 48)),
        ("gpt2", {}, "transformer.h.0.mlp", (128, 32), (32, 128)),
        (
            "mixtral",
            {"intermediate_size": 48, "num_key_value_heads": 1},
            "model.layers.0.self_attn",
            (16, 32),
            (32, 32),
        ),
    ],
)
def test_a_layer_is_found_in_each_family(family, sizes, name, up, down):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **sizes))
    found, tensors = real_model.middle_mlp(model.eval(), torch.tensor([[5, 6, 7]]))
    assert found == name
    assert [each.shape for each in tensors] == [(3, 32), up, (3, down[1]), down, (3, 32)]
    torch.testing.assert_close(tensors[2] @ tensors[3].T, tensors[4], atol=1e-3, rtol=0)


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match=f"cannot load {tmp_path} as a causal language model"):
        real_model.main([str(tmp_path)])


@torch.no_grad()
def expert_block(rank, world, device):
    with mock.patch.object(attention_ffn, "LAYERS", 2):
        return attention_ffn.run(device)


@pytest.mark.ranks
def test_the_expert_block_reproduces_transformers(device):
    pytest.importorskip("transformers")
    assert run_ranks(expert_block, 2, device) == [True, True]


@pytest.mark.long
@pytest.mark.ranks
def test_the_expert_block_starts_four_ranks():
    pytest.importorskip("transformers")
    finished = python("triton_ascend_port.demos.attention_ffn")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("from transformers  ok") == 4
