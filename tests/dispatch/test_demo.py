import pytest

from triton_ascend_port.demos.ranks import torchrun


@pytest.mark.end_to_end
@pytest.mark.ranks
def test_the_demo_reproduces_transformers(capfd):
    pytest.importorskip("transformers")
    assert torchrun(4, "triton_ascend_port.demos.attention_ffn") == 0
    assert capfd.readouterr().out.count("from transformers  ok") == 4
