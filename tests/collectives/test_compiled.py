"""What a GPU would get at Llama-3 70B's shapes on eight ranks."""

import re
from collections import Counter

import pytest
import torch

import triton_ascend_port as tap
from tests.support.marks import long_runs
from tests.support.ptx import releases, store_widths, unfenced_releases
from triton_ascend_port.runtime import CARDS, capture
from triton_ascend_port.symmetric import LocalRank

pytestmark = pytest.mark.compiles

N, K = 8192, 3584
INT8 = torch.int8


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def int4(offset):
    scale = meta(N, K // 128)
    return tap.QuantizedWeight(meta(N, K // 8, dtype=torch.int32), scale, scale if offset else None, group_size=128)


CALLS = {
    "gather": lambda g, m: tap.all_gather_matmul(meta(m // 8, N), meta(2 * K, N), g),
    "qkv": lambda g, m: tap.all_gather_matmul(meta(m // 8, N), meta(1280, N), g),
    "int4 gather": lambda g, m: tap.all_gather_matmul(meta(m // 8, K), int4(True), g),
    "ring": lambda g, m: tap.all_gather_matmul(
        meta(m // 8, N, dtype=INT8),
        meta(1280, N, dtype=INT8),
        g,
        x_scale=meta(m // 8),
        return_gathered=True,
        streaming=tap.Streaming("ring"),
    ),
    "reduce": lambda g, m: tap.matmul_all_reduce(meta(m, K), meta(N, K), g),
    "scatter": lambda g, m: tap.matmul_reduce_scatter(meta(m, K), meta(N, K), g),
    "norm": lambda g, m: tap.matmul_all_reduce_rms_norm(meta(m, K), meta(N, K), meta(m, N), meta(N), g),
    "int8 wire": lambda g, m: tap.matmul_all_reduce(
        meta(m, K, dtype=INT8), meta(N, K, dtype=INT8), g, w_scale=meta(N), wire_scales=(meta(N), meta(N))
    ),
    "int4": lambda g, m: tap.matmul_all_reduce(meta(m, K), int4(False), g),
    "int4 offset": lambda g, m: tap.matmul_all_reduce(meta(m, K), int4(True), g),
    "e4m3": lambda g, m: tap.matmul_all_reduce(
        meta(m, K), tap.QuantizedWeight(meta(N, K, dtype=torch.float8_e4m3fn), meta(N)), g
    ),
    "serial": lambda g, m: tap.all_gather_matmul(meta(m // 8, N, dtype=INT8), meta(K, N, dtype=INT8), g, mode="serial"),
    "bare gather": lambda g, m: tap.all_gather(meta(m // 8, N), g),
    "bare norm": lambda g, m: tap.all_reduce_rms_norm(meta(m, N), meta(m, N), meta(N), g),
}


def launched(name, m, arch=90, rank=3):
    with capture(arch) as launches:
        CALLS[name](LocalRank(rank, 8), m)
    return launches


def assert_sends_well(binary):
    assert releases(binary.ptx)
    assert not unfenced_releases(binary.ptx)
    assert store_widths(binary.ptx)[128]
    assert not {8, 16} & set(store_widths(binary.ptx))


@pytest.mark.parametrize(
    ("name", "m"),
    [
        *(("gather", 64), ("gather", 4096), ("reduce", 8), ("reduce", 4096), ("norm", 64), ("ring", 4096)),
        *(("scatter", 4096), ("int8 wire", 4096), ("int4", 16), ("int4", 4096)),
        *long_runs(("gather", 8), ("reduce", 64), ("norm", 8), ("norm", 4096), ("ring", 64), ("qkv", 4096)),
        *long_runs(("int4", 32), ("int4 gather", 16), ("int4 gather", 32)),
    ],
)
def test_waits_leave_the_loop_pipelined(name, m):
    first = launched(name, m)[0]
    binary = first.binary
    loop = next(loop for loop in binary.loops if any("GMMA" in line for line in loop))
    assert any(line.startswith("UTMALDG" if m > 128 and name != "int4" else "LDGSTS") for line in loop)
    assert not any("STRONG" in line for line in loop)
    assert int(re.search(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", binary.ttgir)[1]) >= 3
    assert (binary.spill_bytes, binary.ptxas_warnings) == (0, [])
    assert_sends_well(binary)
    if name in ("gather", "ring") and m > 128:
        assert "fence.proxy.async.global" in binary.ptx
    if first.grid[0] > CARDS[90].sm_count:  # the plan counts on two programs to an SM
        assert 2 * (binary.shared_bytes + 1024) <= CARDS[90].shared_bytes + 1024
        assert 2 * 32 * binary.compiled.metadata.num_warps * binary.registers <= 65536


@pytest.mark.parametrize(
    ("name", "m"), [("bare gather", 64), ("serial", 64), ("bare norm", 4), *long_runs(("bare norm", 1024))]
)
def test_copies_are_wide_and_do_not_spill(name, m):
    binary = launched(name, m)[0].binary
    assert binary.spill_bytes == 0
    assert_sends_well(binary)


def test_int8_weights_load_wide_at_decode():
    weight = tap.QuantizedWeight(meta(N, K, dtype=torch.int8), meta(N))
    with capture(90) as launches:
        tap.matmul_all_reduce(meta(16, K), weight, LocalRank(0, 8))
    opcodes = {line.split()[0] for line in launches[0].binary.hot_loop}
    assert {name for name in opcodes if name.startswith(("LDGSTS", "I2F", "LDS.U"))} == {"LDGSTS.E.BYPASS.128"}


@pytest.mark.parametrize("m", [16, *long_runs((32,))])
def test_int4_loads_wide_and_decodes_in_registers_with_few_instructions(m):
    binary = launched("int4", m)[0].binary
    loop = next(loop for loop in binary.loops if any("GMMA" in line for line in loop))
    opcodes = Counter(line.split()[0] for line in loop)
    assert {name for name in opcodes if name.startswith(("LDGSTS", "I2F"))} == {"LDGSTS.E.BYPASS.128"}
    assert opcodes["LDSM.16.M88.4"] == 4  # all of a thread's 128 weights in a step
    assert sum(line.startswith("STS") for line in loop) <= m // 4 + 2  # only x and the scales change layout
    assert len(loop) < 3.25 * 128 + 4 * m
    layout = re.search(r"memdesc<\d+x64x64xi16, (#\w+)", binary.ttgir)[1]
    assert re.search(rf"{layout} = .*vec = 8, perPhase = 1, maxPhase = 8", binary.ttgir)  # no bank conflicts


@pytest.mark.parametrize(
    ("arch", "name", "m", "mma"),
    [
        (80, "e4m3", 16, "HMMA"),
        (100, "gather", 4096, "UTCHMMA"),
        (100, "int4 offset", 16, "MMA"),
        *long_runs((80, "gather", 4096, "HMMA"), (86, "norm", 64, "HMMA"), (89, "int8 wire", 4096, "IMMA")),
        *long_runs((100, "reduce", 4096, "UTCHMMA"), (120, "scatter", 4096, "HMMA")),
    ],
)
def test_other_cards(arch, name, m, mma):
    binary = launched(name, m, arch)[0].binary
    assert any(mma in instruction for instruction in binary.mma)
    assert_sends_well(binary)


@pytest.mark.parametrize("name", ["gather", "reduce"])
def test_no_compile_for_a_new_length_or_rank(name):
    calls = [launched(name, m, rank=m % 7) for m in (2048, 2056, 4096, 4104, 5000, 16384, 20000)]
    assert len({each.binary.compiled.hash for launches in calls for each in launches}) == 1
