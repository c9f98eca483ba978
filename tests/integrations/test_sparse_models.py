import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.traffic import count_traffic
from triton_ascend_port import prune_2_4
from triton_ascend_port.integrations import transformers as hf
from triton_ascend_port.nn import SparseLinear
from triton_ascend_port.reference import sparse as reference

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.end_to_end

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests/data/sparse/checkpoints"
TOKENS = torch.arange(3, 250, 19)[None]
DOWN = "model.layers.0.mlp.down_proj"


class TorchLayer(torch.nn.Module):
    def __init__(self, *operands):
        super().__init__()
        self.operands = operands

    def forward(self, x):
        return reference.sparse_linear(x, *self.operands)


def expand(values, bitmask):
    kept = (bitmask[..., None] >> torch.arange(8, device=bitmask.device) & 1).flatten(1).bool()
    return torch.zeros_like(kept, dtype=values.dtype).masked_scatter(kept, values)


def in_torch(folder, device):
    """The checkpoint's model, built with none of the loader's code."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    tensors = safetensors.load_file(folder / "model.safetensors", str(device))
    for name in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        own = {key.removeprefix(f"{name}."): tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        weight = own["weight"] if "weight" in own else expand(own["compressed"], own["bitmask"])
        vectors = map(own.get, ("weight_scale", "bias", "input_scale", "input_zero_point"))
        model.set_submodule(name, TorchLayer(weight, *vectors))
    model.load_state_dict(tensors)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def sparse_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLinear)}


def tiny_model(**options):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=3, num_key_value_heads=1, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(CHECKPOINTS / "bitmask", tmp_path / "model"))


def edit_config(folder, path, value):
    """`path` starts inside `quantization_config`."""
    config = json.loads((folder / "config.json").read_text())
    *parents, key = path.split(".")
    section = config["quantization_config"]
    for parent in parents:
        section = section[parent]
    section[key] = value
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", ["bitmask", "dense", "static"])
def test_llmcompressors_checkpoints_match_torch(device, name):
    model = hf.load_sparse_model(CHECKPOINTS / name, device=device)
    assert (len(sparse_layers(model)), model.dtype, model.training) == (7, torch.bfloat16, False)
    assert torch.equal(logits(model), logits(in_torch(CHECKPOINTS / name, device)))
    assert not {"compressed_tensors", "llmcompressor"} & sys.modules.keys()


def test_a_loaded_model_generates_in_another_dtype(device):
    model = hf.load_sparse_model(str(CHECKPOINTS / "static"), device=device, dtype=torch.float32)
    tokens = model.generate(TOKENS.to(device), max_new_tokens=2, do_sample=False)
    assert logits(model).dtype == torch.float32
    assert tokens[0, TOKENS.shape[1]] == logits(model)[0, -1].argmax()


def test_no_dense_layer_is_ever_materialised(monkeypatch):
    from triton_ascend_port.integrations.transformers import sparse_loading

    read_layer, blanks = sparse_loading._read_layer, []
    monkeypatch.setattr(sparse_loading, "_read_layer", lambda *args: blanks.append(args[2].weight) or read_layer(*args))
    with count_traffic() as traffic:
        hf.load_sparse_model(CHECKPOINTS / "dense")
    assert [blank.device.type for blank in blanks] == ["meta"] * 7
    assert not traffic.kernels


@pytest.mark.parametrize("bitmask_form", [False, True])
@pytest.mark.parametrize("pattern", [DOWN, "re:.*down_proj$"])
def test_an_ignored_layer_stays_in_floating_point(folder, pattern, bitmask_form):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    values = tensors[f"{DOWN}.compressed"] * tensors.pop(f"{DOWN}.weight_scale")
    weight = expand(values, tensors[f"{DOWN}.bitmask"])
    if bitmask_form:
        tensors[f"{DOWN}.compressed"] = values
    else:
        tensors = {name: each for name, each in tensors.items() if DOWN not in name} | {f"{DOWN}.weight": weight}
    safetensors.save_file(tensors, folder / "model.safetensors")
    edit_config(folder, "ignore", ["lm_head", pattern])
    model = hf.load_sparse_model(folder)
    assert len(sparse_layers(model)) == 6
    assert torch.equal(model.get_submodule(DOWN).weight, weight)


WEIGHTS, INPUTS = (f"config_groups.group_0.{each}" for each in ("weights", "input_activations"))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("quant_method", "gptq"),
        ("format", "pack-quantized"),
        ("quantization_status", "initialized"),
        ("kv_cache_scheme", {"num_bits": 8}),
        ("transform_config", {"config_groups": {}}),
        ("sparsity_config.format", "sparse-bitmask"),
        ("ignore", "lm_head"),
        ("ignore", ["re:("]),
        ("config_groups", {}),
        (f"{WEIGHTS}.type", "float"),
        (f"{WEIGHTS}.num_bits", 4),
        (f"{WEIGHTS}.strategy", "group"),
        (f"{WEIGHTS}.symmetric", False),
        (INPUTS, None),
        (f"{INPUTS}.symmetric", False),
        (f"{INPUTS}.strategy", "tensor"),
        (f"{INPUTS}.dynamic", "local"),
        ("config_groups.group_0.output_activations", {"num_bits": 8}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, path, value):
    edit_config(folder, path, value)
    with pytest.raises(ValueError, match=f"config.json: quantization_config.{path} "):
        hf.load_sparse_model(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{DOWN}.weight_scale", None, "missing"),
        (f"{DOWN}.weight_scale", lambda scale: scale[:5], r"must have shape \[64\]"),
        (f"{DOWN}.weight_scale", lambda scale: scale / 0, "finite"),
        (f"{DOWN}.bitmask", None, "missing"),
        (f"{DOWN}.bitmask", lambda bitmask: bitmask | 7, "not 2:4: row 0, group 0"),
        (f"{DOWN}.compressed", lambda values: values[:, :8].contiguous(), r"shape \[64, 64\]"),
        (f"{DOWN}.compressed", lambda values: values.to(torch.float8_e4m3fn), "float8"),
        (f"{DOWN}.shape", lambda shape: shape.flip(0), r"config.json implies \[64, 128\]"),
        (f"{DOWN}.weight_zero_point", lambda _: torch.ones(64, 1, dtype=torch.int8), "symmetric"),
        (f"{DOWN}.input_scale", lambda _: torch.ones(1), "no use"),
        ("model.embed_tokens.weight", lambda weight: weight[1:], r"shape \[256, 64\]"),
        ("model.norm.weight", None, "missing"),
        ("lm_head.weight", lambda weight: weight.to(torch.int8), "int8"),
    ],
)
def test_an_inconsistent_tensor_is_named_with_its_file(folder, name, change, message):
    edit_tensors(folder, lambda all_: all_.update({name: change(all_.get(name))}) if change else all_.pop(name))
    with pytest.raises(ValueError, match=f"model.safetensors, tensor {name}: .*{message}"):
        hf.load_sparse_model(folder)


def test_zero_points_of_zero_are_accepted(folder):
    zeros = {f"{DOWN}.{part}_zero_point": torch.zeros(1, dtype=torch.int8) for part in ("weight", "input")}
    edit_tensors(folder, lambda tensors: tensors.update(zeros))
    assert hf.load_sparse_model(folder).get_submodule(DOWN).offset is None


def test_a_dense_weight_that_is_not_2_4_is_refused(tmp_path):
    folder = Path(shutil.copytree(CHECKPOINTS / "dense", tmp_path / "model"))
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.weight"][9, 4:8].fill_(1))
    with pytest.raises(ValueError, match=f"tensor {DOWN}.weight: weight is not 2:4 sparse: row 9, group 1"):
        hf.load_sparse_model(folder)


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model.safetensors", -1, r"model.safetensors, tensor model.layers.0.\S+: the file is truncated"),
        ("model.safetensors", 100, "model.safetensors is truncated"),
        ("model.safetensors", 0, "model.safetensors is truncated"),
        ("config.json", 100, "config.json: "),
    ],
)
def test_a_truncated_file_is_named(folder, file, keep, message):
    (folder / file).write_bytes((folder / file).read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        hf.load_sparse_model(folder)


@pytest.mark.parametrize(("field", "value"), [("model_type", "lama"), ("hidden_act", "SILU"), ("vocab_size", "many")])
def test_a_config_that_transformers_rejects_is_named(folder, field, value):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {field: value}))
    with pytest.raises(ValueError, match=f"(?s)config.json: .*{value}"):
        hf.load_sparse_model(folder)


def test_a_folder_with_no_sparse_model_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"folder that holds config\.json"):
        hf.load_sparse_model(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantization_config is None"):
        hf.load_sparse_model(tmp_path)


def test_sparsify_ranks_by_weight_times_input_norm_without_the_padding():
    model, name, seen = tiny_model(), "model.layers.1.mlp.down_proj", []
    dense = copy.deepcopy(model).get_submodule(name)
    hook = model.get_submodule(name).register_forward_pre_hook(lambda module, args: seen.append(args[0][0]))
    batch = {"input_ids": TOKENS, "attention_mask": (torch.arange(13) < 5)[None].long()}
    assert hf.sparsify(model, calibration=[batch, TOKENS[0, 7:]], ignore=["re:.*self_attn"]) is model
    hook.remove()
    norms = torch.cat([seen[0][:5], seen[1]]).float().norm(dim=0)
    expected, _ = reference.quantize_per_token(prune_2_4(dense.weight, dense.weight.abs() * norms))
    assert torch.equal(model.get_submodule(name).weight.to_dense(), expected)
    assert not torch.equal(expected != 0, prune_2_4(dense.weight) != 0)
    assert len(sparse_layers(model)) == 6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"calibration": "some text"}, TypeError, "tokenizer"),
        ({"calibration": torch.zeros(1, 4)}, TypeError, "input_ids must be torch.int32"),
        ({"calibration": []}, ValueError, "never reached"),
        ({"calibration": None, "ignore": ["down_proj"]}, ValueError, "'down_proj', which matches no"),
        ({"calibration": None}, ValueError, r"layers.1.mlp.up_proj: weight\[0, 0\] is NaN"),
    ],
)
def test_a_refused_sparsify_changes_nothing(arguments, error, message):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(error, match=message):
        hf.sparsify(model, **arguments)
    assert not sparse_layers(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_dense_to_saved_to_loaded_in_a_fresh_process(device, tmp_path):
    model = hf.sparsify(tiny_model(tie_word_embeddings=True).to(device), TOKENS, ignore=["re:.*0.mlp.up_proj"])
    model.generation_config.max_new_tokens = 77
    hf.save_sparse_model(model, tmp_path / "model", max_shard_size="20KB")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 1
    script = f"""
import sys, torch
from triton_ascend_port.integrations.transformers import load_sparse_model
model = load_sparse_model(sys.argv[1] + "/model", device="{device}")
assert model.lm_head.weight is model.model.embed_tokens.weight and model.generation_config.max_new_tokens == 77
torch.save(model(torch.tensor({TOKENS.tolist()}, device="{device}")).logits, sys.argv[1] + "/logits.pt")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True, timeout=300)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits(model))


def test_what_is_saved_is_what_llmcompressor_saves(tmp_path):
    hf.save_sparse_model(hf.load_sparse_model(CHECKPOINTS / "bitmask"), tmp_path)
    ours, theirs = (safetensors.load_file(each / "model.safetensors") for each in (tmp_path, CHECKPOINTS / "bitmask"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)  # our scales are fp32


def test_static_and_dynamic_layers_are_saved_together(tmp_path):
    model = hf.load_sparse_model(CHECKPOINTS / "static")
    model.set_submodule(DOWN, hf.load_sparse_model(CHECKPOINTS / "dense").get_submodule(DOWN))
    hf.save_sparse_model(model, tmp_path)
    assert torch.equal(logits(hf.load_sparse_model(tmp_path)), logits(model))


def test_saving_destroys_nothing_and_needs_a_sparse_model(folder):
    with pytest.raises(FileExistsError, match=r"config\.json exists"):
        hf.save_sparse_model(hf.load_sparse_model(folder), folder)
    with pytest.raises(ValueError, match="sparsify"):
        hf.save_sparse_model(tiny_model(), folder / "other")


def test_shards_that_disagree_with_their_index_are_named(tmp_path):
    hf.save_sparse_model(hf.sparsify(tiny_model(), None), tmp_path, max_shard_size="40KB")
    index = tmp_path / "model.safetensors.index.json"
    listed = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {"extra": listed["lm_head.weight"]} | listed}))
    with pytest.raises(ValueError, match=f"{listed['lm_head.weight']}, tensor extra: it is missing"):
        hf.load_sparse_model(tmp_path)
    (tmp_path / listed["lm_head.weight"]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{listed['lm_head.weight']} is missing; .* tensor extra"):
        hf.load_sparse_model(tmp_path)
