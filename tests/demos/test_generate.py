"""The demo through its command line, on tiny checkpoints. It judges itself by transformers' logits."""

import contextlib
import io
import json
import re
from unittest import mock

import pytest
import torch

import triton_ascend_port as tap
from tests.demos import models
from tests.demos.graphs import counted_replays
from tests.support.ranks import run_ranks
from triton_ascend_port.demos import checkpoints, sparsify
from triton_ascend_port.demos.checking import Run
from triton_ascend_port.demos.generate import __main__ as cli
from triton_ascend_port.demos.generate import cache, comparing, loop, tensor_parallel
from triton_ascend_port.demos.generate.streaming import Printer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.end_to_end

BATCH = ["--prompt", "Fifteen letters", "--prompt", "b", "--tokens", "3"]  # the first crosses a page while decoding
SYSTEM = ["--system", "More than one page"]


def run(device, *argv):
    """Whether the demo passed, and what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return cli.run(cli.parse_arguments([*BATCH, *map(str, argv)]), device), printed.getvalue()


def distances(printed):
    found = [float(each) for each in re.findall(r"largest logit error (\S+),", printed)]
    assert len(found) == 2, printed
    return found


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, []) for name in models.FAMILIES] + [("llama3", [*SYSTEM, "--dtype", "bf16"]), ("mistral", SYSTEM)],
)
def test_each_family_matches_transformers(name, options, tmp_path, device):
    passed, printed = run(device, models.save(tmp_path, name), *options)
    assert passed, printed
    assert printed.count("  ok") == 2
    assert ("the first 20 shared" in printed) == bool(options)


@pytest.mark.parametrize("fault", [{"window": (5, 0)}, {"prefix": None}, {"scale": 0.255}])
def test_a_small_fault_in_attention_fails_the_run(fault, tmp_path):
    real = tap.fused_attention
    with mock.patch.object(tap, "fused_attention", lambda *args, **options: real(*args, **options | fault)):
        assert cli.main([models.save(tmp_path, "mistral"), "--prompt=abcd", "--prompt=e", "--tokens=1", *SYSTEM]) == 1


def test_after_another_choice_of_token_it_is_fed_transformers_own(tmp_path, device):
    real = cli.generate

    def stray(*args, **options):
        first, second = real(*args, **options)
        return [Run(first.tokens[:1], first.logits[:1] + 1), second]

    with mock.patch.object(cli, "generate", stray):
        passed, printed = run(device, models.save(tmp_path))
    assert passed
    assert "Running again" in printed


def test_each_sequence_ends_at_any_of_the_stop_tokens(tmp_path, device):
    def generated():
        passed, printed = run(device, tmp_path)
        assert passed
        return [list(map(int, line.split())) for line in re.findall(r"^> .*\n(.*)", printed, re.M)]

    models.save(tmp_path, "qwen3")
    first, second = generated()
    assert first[0] != second[0] != second[1] != first[0]
    transformers.GenerationConfig(eos_token_id=[first[0], second[1]], repetition_penalty=9.0).save_pretrained(tmp_path)
    assert generated() == [first[:1], second[:2]]


@pytest.mark.parametrize(("kind", "most"), [("int8", 0.03), ("fp8", 0.2)])
def test_an_8_bit_cache_is_near(kind, most, tmp_path, device):
    passed, printed = run(device, models.save(tmp_path), "--cache", kind, *SYSTEM)
    assert passed
    assert most / 20 < max(distances(printed)) < most


@pytest.mark.parametrize("name", ["bitmask", "static"])
def test_a_sparse_checkpoint_is_near_its_own_weights(name, device):
    passed, printed = run(device, models.SPARSE / name)
    assert passed
    assert max(distances(printed)) < 0.02


def test_sparsify_saves_what_generate_runs(tmp_path, device):
    dense = models.save(tmp_path / "dense", vocab_size=256)
    models.save_tokenizer(dense)
    sparsify.main([dense, "--out", str(tmp_path / "sparse")])
    assert checkpoints.Tokenizer(str(tmp_path / "sparse")).own is not None
    assert max(distances(run(device, tmp_path / "sparse")[1])) < 0.1
    for argv in [dense, "--out", dense], [str(tmp_path / "sparse"), "--out", str(tmp_path / "new")]:
        with pytest.raises(SystemExit, match="2"):
            sparsify.main(argv)


def run_with_graphs(rank, world, device, cases):
    results = []
    for argv in cases:
        with counted_replays(device) as replays:
            results.append(run(device, *argv, "--tokens=4"))
            assert replays() >= 2
    return results


@pytest.mark.ranks
def test_split_over_three_ranks(tmp_path, device):
    """Two KV heads and 72 channels, which three ranks cannot share equally."""
    biased = models.save(tmp_path, "biased", num_hidden_layers=1)
    exact = [[biased], [biased, "--ffn-ranks=1", *SYSTEM], [biased, "--ffn-ranks=2"]]
    results = run_ranks(run_with_graphs, 3, device, [*exact, [models.SPARSE / "bitmask", "--cache=int8"]])
    assert all(passed for each in results for passed, _ in each), results[0]
    assert [printed.count("  ok") for _, printed in results[0]] == [2, 2, 2, 0]
    assert max(distances(results[0][-1][1])) < 0.02
    assert not any(printed for each in results[1:] for _, printed in each)


@pytest.mark.long
@pytest.mark.ranks
@pytest.mark.parametrize("options", [["--ranks=2"], ["--ranks=4", "--ffn-ranks=2"]])
def test_it_starts_its_own_ranks(options, tmp_path, capfd):
    assert cli.main([models.save(tmp_path, "biased"), *BATCH, *options]) == 0
    assert capfd.readouterr().out.count("  ok") == 2


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [[], ["--system=Be brief.", "--cache=int8"], ["--ranks=3"], ["--ffn-ranks=1"]], ids=" ".join
)
def test_the_real_model(options, capfd):
    assert cli.main(["--prompt=What is the capital of France?", "--prompt=Hi", "--tokens=6", *options]) == 0
    assert "Paris" in capfd.readouterr().out


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (14, 2), (4, 4), (6, 1)])
def test_any_number_of_ranks_up_to_the_heads_shares_them_out(heads, kv_heads):
    for world in range(1, heads + 1):
        shares = [tensor_parallel.share_heads(heads, kv_heads, world, rank) for rank in range(world)]
        assert [head for mine, _ in shares for head in mine] == list(range(heads))
        for mine, kv in shares:
            read = [kv[nth // (len(mine) // len(kv))] for nth in range(len(mine))]
            assert read == [head // (heads // kv_heads) for head in mine] != []


@pytest.mark.parametrize(
    ("prompts", "shared"), [([[1, 2, 3, 4], [1, 5, 3, 4]], 1), ([[1, 2, 3], [1, 2]], 1), ([[1, 2, 3]], 2), ([[1]], 0)]
)
def test_prompts_share_their_common_start_but_no_last_token(prompts, shared):
    assert loop.common_start(prompts) == shared


def test_no_check_never_runs_transformers(tmp_path, device):
    with mock.patch.object(checkpoints, "load_reference", side_effect=AssertionError):
        passed, printed = run(device, models.save(tmp_path), "--no-check", "--tokens=1")
    assert passed
    assert ("tokens a second" in printed) == (device.type == "cuda")


def test_sequences_get_pages_of_their_own():
    assert cache.page_table([0, 33, 16, 17]).tolist() == [[-1, -1, -1], [0, 3, 5], [1, -1, -1], [2, 4, -1]]


@pytest.mark.parametrize(
    ("fields", "argv", "message"),
    [
        ({"model_type": "gemma2"}, [], "its model_type is 'gemma2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, [], "its rope_type is 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, [], "its partial_rotary_factor is 0.5"),
        ({"is_causal": False}, [], "its is_causal is False"),
        ({"sliding_window": 8}, [], "its sliding_window is 8"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"]}, [], "entry is 'chunked_attention'"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "cannot load .*awq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, ["--ffn-ranks=1"], "needs a dense"),
        ({}, ["--ranks=5"], "has 4 heads, too few to share between 5 ranks"),
        ({}, ["--ranks=2", "--ffn-ranks=2"], "leaves none for attention"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(fields, argv, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **models.SIZES, **fields}))
    with pytest.raises(SystemExit, match=message):
        cli.main([str(tmp_path), *argv])


def test_text_is_printed_as_it_comes_but_no_half_character(capsys):
    show, printed = Printer(["one", "two"], lambda tokens: bytes(tokens).decode(errors="replace")), []
    first, second = "aé".encode(), b"vwxyz"
    for step in range(1, 6):
        show([list(first[:step]), list(second[:step])], [step >= 3, step >= 5])
        printed.append(capsys.readouterr().out)
    assert printed == ["\n> one\na", "", "é\n\n> two\nvwx", "y", "z\n"]


def test_both_speeds_count_the_whole_batch_over_the_median_step(tmp_path, device):
    theirs = checkpoints.load_reference(models.save(tmp_path, eos_token_id=list(range(120))), torch.float16, device)
    request = cli.Request([[1, 2, 3], [4]], 1, checkpoints.stop_tokens(theirs), torch.float16)
    for speed, model in (comparing.our_speed, cli.Llama(theirs)), (comparing.their_speed, theirs):
        clock = mock.Mock(**{"perf_counter.side_effect": [0, 100, 100.5, 101]})
        with mock.patch.multiple(comparing, TIMED_STEPS=4, time=clock):
            assert speed(model, request) == 4
