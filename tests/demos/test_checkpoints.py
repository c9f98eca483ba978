import pytest
import torch

from tests.demos import models
from triton_ascend_port.demos import checkpoints
from triton_ascend_port.demos.checking import Run, judge

transformers = pytest.importorskip("transformers")


def tokenizer_in(folder, template=None, vocab_size=256):
    transformers.LlamaConfig(vocab_size=vocab_size).save_pretrained(folder)
    models.save_tokenizer(folder, template)
    return checkpoints.Tokenizer(str(folder))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_without_a_tokenizer_bytes_are_tokens(family, tmp_path):
    transformers.AutoConfig.for_model(family, vocab_size=100).save_pretrained(tmp_path)
    tokenizer = checkpoints.Tokenizer(str(tmp_path))
    assert tokenizer.decode(tokenizer.encode("az")) == "97 22"


@pytest.mark.parametrize(
    ("template", "alone", "with_system"),
    [
        (None, "hi", "be brief\n\nhi"),
        ("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}", "user:hi;", "system:be brief;user:hi;"),
    ],
)
def test_a_chat_template_is_used_where_there_is_one(template, alone, with_system, tmp_path):
    tokenizer = tokenizer_in(tmp_path, template)
    assert tokenizer.decode(tokenizer.encode("hi")) == alone
    assert tokenizer.decode(tokenizer.encode("hi", "be brief")) == with_system


@pytest.mark.parametrize(
    ("options", "prompt", "message"),
    [
        ({"template": "{{ raise_exception('no system role') }}"}, "hi", "chat template refuses .*: no system role"),
        ({"vocab_size": 10}, "hi", "gives token 72, but the model has only 10"),
        ({}, "", "the prompt '' has no tokens"),
    ],
)
def test_a_prompt_that_cannot_be_encoded(options, prompt, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        tokenizer_in(tmp_path, **options).encode(prompt)


def test_missing_or_damaged_weights_are_not_made_up(tmp_path):
    folder = models.save(tmp_path)
    transformers.AutoConfig.from_pretrained(folder, mlp_bias=True).save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"it has no model\.layers\.0\.mlp\.down_proj\.bias"):
        checkpoints.load_model(folder, torch.float16)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SystemExit, match=f"cannot load {folder}"):
        checkpoints.load_model(folder, torch.float16)


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        ([0.5, -0.5], [0.0, 0.25], True),
        ([0.0, -0.51], [0.25, 0.25], False),
        ([0.0, torch.nan], [0.25, 0.25], False),
        ([0.0, 9.0], [0.25, torch.inf], False),
    ],
)
def test_the_rule_allows_twice_their_error_and_no_more(ours, theirs, passes):
    runs = (Run([1, 2], torch.tensor(errors)[:, None]) for errors in (ours, theirs, [0.0, 0.0]))
    assert judge("", *runs) == passes
