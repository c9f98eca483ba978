import pytest
import torch
import triton
import triton.language as tl

from triton_ascend_port.runtime import (
    DeviceValueError,
    capture,
    launch,
    message_code,
    raise_reported,
    report,
    status_word,
)

BAD_ID = message_code("ids[{index}] is {value}")


@triton.jit
def check_ids_kernel(ids, status):
    at = tl.arange(0, 8)
    values = tl.load(ids + at)
    report(status, BAD_ID, at, values, (values < 0) | (values > 9))
    report(status, BAD_ID, 0, 7, tl.load(ids) == 7)


def check_ids(ids, device):
    launch(check_ids_kernel, (2,), device, torch.tensor(ids, device=device), status_word(device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    raise_reported(device)


@pytest.mark.parametrize(
    ("index", "value", "shown"), [(5, -3, -3), (7, 10, 10), (1, 2**40, 2**31 - 1), (0, 7, 7)], ids=str
)
def test_a_report_is_raised_once(index, value, shown, device):
    with pytest.raises(DeviceValueError, match=rf"ids\[{index}\] is {shown}$"):
        check_ids([value * (at == index) for at in range(8)], device)
    check_ids([1] * 8, device)


@pytest.mark.compiles
def test_a_report_is_a_plain_store():
    meta = torch.device("meta")
    with capture(90) as launches:
        launch(check_ids_kernel, (1,), meta, torch.empty(8, dtype=torch.int32, device=meta), status_word(meta))
    assert "st.global.b64" in launches[0].binary.ptx
    assert "atom" not in launches[0].binary.ptx
