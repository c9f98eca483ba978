from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
import triton

from triton_ascend_port import doctor
from triton_ascend_port.runtime import CARDS

OPERATORS = ["sparse_quant_matmul", "fused_attention", "TokenExchange", "all_gather_matmul", "matmul_all_reduce"]


def report(capsys, arch=None):
    status = doctor.run(Namespace(arch=arch))
    return status, capsys.readouterr().out


def test_it_gives_versions_and_every_operators_kernels(capsys):
    status, text = report(capsys)
    assert status == 0
    assert torch.__version__ in text
    assert triton.__version__ in text
    for operator in OPERATORS:
        lines = [line for line in text.splitlines() if line.startswith(f"  {operator}")]
        assert len(lines) >= 2
        assert all(line.endswith(("warps)", "tiles")) for line in lines)


@pytest.mark.parametrize(("arch", "kernel"), [(80, "sparse_mma"), (90, "sparse_wgmma")])
def test_the_path_depends_on_the_card(capsys, arch, kernel):
    (line,) = (line for line in report(capsys, arch)[1].splitlines() if "sparse_quant_matmul, prefill" in line)
    assert kernel in line


def test_a_failing_section_leaves_the_others_and_secrets_stay_out(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "gpu_obstacle", lambda *_: 1 / 0)
    monkeypatch.setattr(doctor, "describe", lambda _: CARDS[90])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    monkeypatch.setenv("TRITON_ASCEND_PORT_TIMEOUT", "17")
    monkeypatch.setenv("TRITON_CACHE_TOKEN", "hunter2")
    status, text = report(capsys, 90)
    assert status == 1
    for part in ("FAILED: ZeroDivisionError", "H100, sm_90, 132 SMs, 80 GiB", "matmul_all_reduce, prefill", " 17\n"):
        assert part in text
    assert "hunter2" not in text

    monkeypatch.setattr(doctor, "gpu_obstacle", lambda first, second: f"GPUs {first} and {second} have no peer access")
    assert "GPUs 1 and 0 have no peer access" in report(capsys, 90)[1]
