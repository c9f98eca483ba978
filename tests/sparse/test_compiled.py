"""What a GPU would get at production shapes."""

import itertools

import pytest
import torch

import triton_ascend_port as tap
from perf.sparse import ASCEND, LAYERS, ODD, TOKENS
from tests.support.marks import long_runs, quick
from tests.support.ptx import releases, unfenced_releases
from triton_ascend_port.runtime import CARDS, CPU, capture, cdiv, round_up
from triton_ascend_port.sparse.plan import plan_matmul, resident_warps, sparse_kernels

H100 = CARDS[90]
LLAMA = [(m, n, k) for n, k in LAYERS.values() for m in TOKENS]


def plan_of(shape, card=H100):
    return plan_matmul(*shape, card, sparse_kernels(card))


def launch_of(shape, card=H100):
    m, n, k = shape
    with capture(card) as launches, torch.device("meta"):
        x, bias = torch.empty(m, k, dtype=torch.int8), torch.empty(n, dtype=torch.bfloat16)
        tap.sparse_quant_matmul(x, tap.SparseWeight.zeros((n, k)), torch.empty(m), torch.empty(n), bias)
    (launch,) = launches
    return launch


def kernel_name(shape):
    plan = plan_of(shape)
    rows = plan.rows if plan.kernel == "mma" else 32 * plan.warps  # a wgmma tile's own rows are a run-time value
    return f"{plan.kernel}-{plan.tokens}x{rows}-{plan.warps}warps{'-split' if plan.splits > 1 else ''}"


# One shape for each kernel that the benchmarks compile. The aligned shapes come last, and so win.
ONE_OF_EACH = {kernel_name(shape): shape for shape in (*ASCEND, (1, 1024, 4096), (16, 1024, 4096), *LLAMA)}
# And of those the largest tile, for each instruction and number of warps, with and without a split.
LARGEST = {
    (plan.kernel, plan.warps, plan.splits > 1): name
    for plan, name in sorted((plan_of(shape), name) for name, shape in ONE_OF_EACH.items())
}


def main_loop(binary):
    return next(loop for loop in binary.loops if any("MMA" in line for line in loop))


def count(lines, prefix):
    return sum(line.startswith(prefix) for line in lines)


@pytest.mark.compiles
@pytest.mark.parametrize("name", quick(ONE_OF_EACH, LARGEST.values()))
def test_hopper_gets_sparse_instructions_in_a_clean_loop(name):
    plan, launch = plan_of(ONE_OF_EACH[name]), launch_of(ONE_OF_EACH[name])
    binary, loop = launch.binary, main_loop(launch.binary)
    assert (launch.arguments["workspace"] is None) == (plan.splits == 1)
    assert not binary.spills_in_loop
    assert not count(loop, "BAR")
    if plan.kernel == "mma":
        assert binary.mma == ["IMMA.SP.16864.S8.S8"]
        assert 32 * binary.registers * resident_warps(plan) <= 65536
        assert count(loop, "LDG.E.EF.128") == 5 * plan.rows // 32
    else:
        assert binary.mma == [f"IGMMA.SP.64x{plan.tokens}x64.S8.S8"]
        assert not binary.ptxas_warnings
        assert (count(loop, "IGMMA"), count(loop, "LDS.128"), count(loop, "WARPGROUP.DEPBAR")) == (4, 5, 1)
        assert len(loop) <= 48
        assert not count(binary.sass, "STG.E.U16")
        assert binary.shared_bytes % 1024 < 256  # Triton's own use, which must stay within the arena's slack
    if plan.splits > 1:
        assert releases(binary.ptx)
        assert not unfenced_releases(binary.ptx)


@pytest.mark.compiles
@pytest.mark.parametrize("shape", ODD, ids=str)
def test_odd_shapes_do_not_spill(shape):
    assert not launch_of(shape).binary.spill_bytes


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("arch", "m"), [(80, 1), (100, 4096), *long_runs((80, 32), (80, 4096), (86, 32), (89, 16), (120, 1))]
)
def test_other_cards_get_the_warp_level_instruction(arch, m):
    binary = launch_of((m, 14336, 4096), CARDS[arch]).binary
    assert binary.mma == ["IMMA.SP.16864.S8.S8"]
    assert not binary.spills_in_loop


@pytest.mark.compiles
@pytest.mark.parametrize("m", quick([1, 512], [1]))
def test_the_portable_kernel_compiles_too(m):
    binary = launch_of((m, 4096, 4096), CPU._replace(name="H100 that failed its self-check", interpreted=True)).binary
    assert (binary.name, bool(binary.mma)) == ("sparse_portable", True)


@pytest.mark.compiles
@pytest.mark.parametrize("k", [576, 4096, 28672, 65536])
def test_the_quantiser_makes_wide_accesses_and_does_not_spill(k):
    with capture(90) as launches:
        tap.quantize_per_token(torch.empty(64, k, dtype=torch.bfloat16, device="meta"))
    binary = launches[0].binary
    assert {line.split()[0] for line in binary.sass if line.startswith("LDG")} == {"LDG.E.128"}
    assert not binary.spill_bytes


@pytest.mark.compiles
def test_a_new_number_of_tokens_is_no_new_kernel():
    shapes = [(m, 4096, 4096) for m in itertools.chain(range(1, 70), range(2040, 2081))]
    planned = {kernel_name((m if m <= 32 else round_up(m, 32), n, k)) for m, n, k in shapes}  # as the call rounds
    assert len({launch_of(shape).binary.compiled.hash for shape in shapes}) == len(planned) <= 6


@pytest.mark.parametrize("shape", [*LLAMA, *ASCEND[:2], *ODD], ids=str)
def test_the_work_is_spread_over_the_sms(shape):
    m, n, _ = shape
    plan = plan_of(shape)
    items = plan.tiles(m, n) * plan.splits
    assert plan.splits == 1 or items <= H100.sm_count
    if m <= 16:
        assert items >= 128
    else:  # a persistent grid: the share of its SMs' turns that have work
        assert items / (cdiv(items, H100.sm_count) * H100.sm_count) >= (0.9 if m >= 128 else 0.8)
    if m <= 32:
        assert m <= plan.tokens  # so the weights are read once
