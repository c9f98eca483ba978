import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from triton_ascend_port.runtime import CARDS, capture, describe, dry_run, launch

pytestmark = pytest.mark.compiles


@triton.jit
def gram_kernel(x, out, steps, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    acc = tl.zeros((SIZE, SIZE), tl.float32)
    for step in range(steps):
        tile = tl.load(x + step * SIZE * SIZE + at)
        acc = tl.dot(tile, tile.T, acc)
    tl.store(out + at, acc)


@triton.jit
def hoard_kernel(x, steps):
    at = tl.arange(0, 512)
    kept = tl.load(x + at)
    for step in range(steps):
        kept = kept * tl.load(x + at + step * 512) + tl.sum(kept)
    tl.store(x + at, kept)


def gram(x):
    out = x.new_zeros(64, 64, dtype=torch.float32)
    launch(gram_kernel, (describe(x.device).sm_count,), x.device, x, out, 8, SIZE=64, maxnreg=255)
    return out


@pytest.mark.parametrize(("arch", "instruction"), [(80, "HMMA"), (90, "HGMMA"), (100, "UTCHMMA")])
def test_compiles_for_the_card_and_runs_nothing(arch, instruction):
    x = torch.ones(8, 64, 64, dtype=torch.bfloat16)
    with capture(arch) as launches:
        assert not gram(x).any()
    (only,) = launches
    assert only.grid == (CARDS[arch].sm_count,)
    assert only.arguments["x"] is x
    assert only.arguments["SIZE"] == 64
    assert [name.split(".")[0] for name in only.binary.mma] == [instruction]
    assert 16 < only.binary.registers < 255
    assert only.binary.spill_bytes == 0
    assert not only.binary.spills_in_loop
    assert only.binary.ptxas_warnings == []


def test_alignment_is_specialised_as_in_a_real_launch():
    x = torch.empty(8 * 64 * 64 + 1, dtype=torch.bfloat16, device="meta")
    with capture(90) as launches:
        gram(x)
        gram(x[1:])
    assert ["cp.async.cg" in each.binary.ptx for each in launches] == [True, False]


def test_too_much_shared_memory_raises():
    with pytest.raises(OutOfResources, match="gram_kernel on H100"), capture(CARDS[90]._replace(shared_bytes=1024)):
        gram(torch.empty(8, 64, 64, dtype=torch.bfloat16, device="meta"))


def test_a_spill_in_a_loop_is_seen():
    x = torch.empty(1, dtype=torch.float64, device="meta")
    with capture(90) as launches:
        launch(hoard_kernel, (1,), x.device, x, 8, num_warps=1, maxnreg=24)
    assert launches[0].binary.spill_bytes > 0
    assert launches[0].binary.spills_in_loop


@triton.jit
def nested_kernel(group, flag):
    if flag:
        tl.store(group[0][0] + 4 * group[0][1], group[1])


def test_a_constant_in_a_nested_tuple_survives_a_branch():
    x = torch.empty(8, dtype=torch.int32, device="meta")
    with capture(90) as launches:
        launch(nested_kernel, (1,), x.device, ((x, 1), 5), 3)
    assert any(line.startswith("STG") and "+0x10]" in line for line in launches[0].binary.sass)


def test_a_repeated_launch_hands_over_what_triton_would():
    x, out = torch.empty(2, 8 * 64 * 64 + 16, dtype=torch.bfloat16)
    binaries = set()
    with dry_run(90) as handed:
        for tensor, steps, warps in [(x, 8, 4), (x[1:], 8, 4), (x, 1, 4), (x, 8, 8), (x, 9, 4)] * 2:
            gram_kernel[(3, 2)](tensor, out, steps, SIZE=64, num_warps=warps, enable_fp_fusion=True)
            theirs = handed.pop()
            handed.append(None)
            launch(gram_kernel, (3, 2), x.device, tensor, out, steps, SIZE=64, num_warps=warps)
            ours = handed[0]
            assert ours[:6] == theirs[:6]  # the grid, the stream, the binary and its metadata
            assert all(mine is expected for mine, expected in zip(ours[9:], theirs[9:], strict=True))
            binaries.add(ours[4])
    assert ours[6:9] == (None, None, None)  # it took the short path
    assert len(binaries) == 4
