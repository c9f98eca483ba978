from pathlib import Path

import pytest
import torch

from triton_ascend_port import npu

CASES = torch.load(Path(__file__).parents[1] / "data/attention/attention_vectors.pt", weights_only=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_upstream_reference(device, case):
    def placed(value):
        if isinstance(value, str) and value == "compressed":
            value = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        return value.to(device) if isinstance(value, torch.Tensor) else value

    kwargs = {name: placed(value) for name, value in case["kwargs"].items()}
    out, lse = getattr(npu, case["op"])(*map(placed, case["args"]), **kwargs)
    torch.testing.assert_close(out.cpu(), case["out"], atol=case["atol"], rtol=0)
    torch.testing.assert_close(lse.cpu(), case["lse"], atol=case["lse_atol"], rtol=0)
