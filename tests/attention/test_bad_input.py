import pytest
import torch

import triton_ascend_port as tap
from tests.support.traffic import count_traffic

from .batches import PagedBatch

Q, K = torch.zeros(2, 3, 4, 32).half(), torch.zeros(2, 9, 2, 32).half()
INT8, LENS, TABLE = K.to(torch.int8), torch.tensor([9, 9]), torch.zeros(2, 1).int()


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, "q must be .* without query_starts"),
        ({"q": Q.double()}, "q must be torch.float16"),
        ({"q": Q[:, :, :3]}, "3 heads.* multiple of k's 2"),
        ({"q": Q.transpose(1, 2), "k": K.transpose(1, 2), "v": K.transpose(1, 2)}, "heads-first tensor as x.transpose"),
        ({"k": K[..., :16]}, "k's head size is 16 but q's is 32"),
        ({"k": K.bfloat16()}, "k must be torch.float16"),
        ({"k": K.to("meta")}, "k is on meta"),
        ({"v": K[:, :8]}, "v must have k's tokens"),
        ({"v": K.repeat(1, 1, 1, 20)}, r"v's head size must be in 1\.\.576, got 640"),
        ({"k": K[:1], "v": K[:1]}, "batch size is 1.*page_table"),
        ({"k": INT8}, "needs a scale"),
        ({"k": tap.Quantized(INT8, torch.ones(5))}, "k_scale must broadcast"),
        ({"k": tap.Quantized(INT8, torch.ones(2, 9, 2, 32))}, "k_scale must broadcast"),
        ({"k": [K[0]], "v": [K[0]]}, "a tensor for each of 2"),
        ({"page_table": TABLE}, "page_table needs lengths.kv_lens"),
        ({"page_table": TABLE.float(), "lengths": tap.Lengths(kv_lens=LENS)}, "page_table must be torch.int32"),
        ({"lengths": LENS}, "lengths must be a triton_ascend_port.Lengths, such as Lengths.kv_lens="),
        ({"lengths": tap.Lengths(kv_lens=[9, 9])}, "kv_lens must be a torch.Tensor"),
        ({"lengths": tap.Lengths(kv_lens=LENS[:1])}, r"kv_lens must have shape \[2\]"),
        ({"mask": torch.zeros(3, 9)}, "additive mask as bias"),
        ({"mask": torch.ones(3, 8).bool()}, "mask covers 8 keys"),
        ({"mask": torch.ones(2, 3, 9).bool()}, "mask must broadcast"),
        ({"bias": torch.ones(2, 9)}, "a row for each of 3 queries"),
        ({"window": 4}, "window must be a pair"),
        ({"softcap": -1.0}, "softcap"),
        ({"sinks": torch.zeros(2)}, r"sinks must have shape \[4\]"),
        ({"prefix": tap.SharedPrefix(K[0])}, "prefix.value"),
        ({"prefix": tap.SharedPrefix(K[0], K[0], 10)}, "prefix.length is 10"),
        ({"out": Q[:1].expand_as(Q)}, "out is an expanded tensor"),
        ({"out": K}, "out must have shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_before_any_launch(changes, message):
    with count_traffic() as traffic, pytest.raises((TypeError, ValueError), match=message):
        tap.fused_attention(**{"q": Q, "k": K, "v": K} | changes)
    assert not traffic.kernels


def reported(batch, message, **options):
    out = torch.zeros_like(batch.q)

    def run():
        batch.run(out=out, **options)
        out.cpu()
        tap.check()

    with pytest.raises(tap.DeviceValueError, match=message):
        run()
    out.cpu()
    if out.is_cuda:  # the launches of that call may have reported it again after it was raised
        torch.cuda.synchronize()
        tap.runtime.status_word(out.device).zero_()
    tap.check()
    return out


@pytest.mark.parametrize("length", [-1, 10**6, 2**32 + 5])
def test_a_bad_length_spoils_only_its_sequence(device, length):
    batch = PagedBatch(device, [1, 2, 1], [20, 30, 40])
    kv_lens = torch.tensor([20, length, 40], device=device)
    out = reported(batch, r"kv_lens\[1\]", lengths=batch.lengths._replace(kv_lens=kv_lens))
    assert out[1:3].isnan().all()
    batch.check(out, sequences=(0, 2))


@pytest.mark.parametrize("page", [-1, 2**31 - 1, 2**32])
def test_a_bad_page_spoils_only_its_sequence(device, page):
    batch = PagedBatch(device, [1, 1, 1], [20, 900, 40])
    table = batch.table.long()
    table[1, 40] = page
    out = reported(batch, r"page_table\[1\]", page_table=table)
    assert out[1].isnan().all()
    batch.check(out, sequences=(0, 2))


@pytest.mark.parametrize("starts", [[0, 1, 99, 4], [0, 4, 0, 4], [1, 1, 3, 4], [0, -7, 3, 4]], ids=str)
def test_bad_starts_are_reported(device, starts):
    batch = PagedBatch(device, [1, 2, 1], [20, 30, 40])
    batch.lengths.query_starts.copy_(torch.tensor(starts))
    reported(batch, "query_starts must rise")


def test_a_mask_narrower_than_a_length_is_reported(device):
    batch = PagedBatch(device, [1, 1], [20, 30])
    out = reported(batch, "sequence 1 has 30 keys", mask=torch.ones(1, 25, dtype=torch.bool, device=device))
    batch.check(out, sequences=(0,))


def test_a_schedule_serves_many_steps_and_notices_a_missing_refresh(device):
    batch = PagedBatch(device, [1, 40, 1], [300, 40, 9])
    schedule = tap.AttentionSchedule(batch.lengths)
    for query_lens, kv_lens in (([1, 40, 1], [300, 40, 9]), ([20, 1, 3], [20, 310, 0])):
        batch.fill(query_lens, kv_lens)
        schedule.refresh()
        for window in ((None, None), (15, 0)):
            batch.check(batch.run(lengths=schedule, window=window), window=window)
    batch.fill([20, 1, 3], [300, 310, 0])
    assert reported(batch, "refresh", lengths=schedule)[:20].isnan().all()
