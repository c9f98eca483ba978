import random

import pytest
import torch

import triton_ascend_port as tap
from perf.attention import cases
from perf.resources import compile_case
from tests.support.marks import long_runs
from tests.support.ptx import early_accesses
from triton_ascend_port.runtime import capture

pytestmark = pytest.mark.compiles

KEY_CASES = {case.name: case for case in cases(False, random.Random(0)) if case.key}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def key_loop(binary):
    return next(loop for loop in binary.loops if any("MMA" in line for line in loop))


@pytest.mark.parametrize("name", KEY_CASES)
def test_hot_loops_on_hopper(name):
    binaries = compile_case(KEY_CASES[name], 90)
    assert not any(binary.spills_in_loop for binary in binaries)
    assert not any(early_accesses(binary.ptx) for binary in binaries if binary.compiled.metadata.launch_pdl)
    attention = [binary for binary in binaries if binary.name == "attention_kernel"]
    assert attention[0].mma[0].startswith("HGMMA" if "prefill" in name or "prefix" in name else "HMMA")
    for binary in attention:
        loop = key_loop(binary)
        assert any(line.startswith("LDGSTS.E.BYPASS.128") for line in loop)
        assert not any(line.startswith(("LDG.", "I2F", "LDS.U8")) for line in loop)
        assert any(line.startswith("BRA") for line in loop[: len(loop) * 2 // 3])  # past the mask
        assert not binary.ptxas_warnings


def test_a_mixed_batch_releases_its_parts_before_it_counts_them():
    case = next(case for case in KEY_CASES.values() if case.name.startswith("mixed"))
    *_, last = compile_case(case, 90)
    before, after = last.ptx.split("atom.global.gpu.acq_rel.add")
    assert before.rindex("bar.sync") > before.rindex("st.global")
    assert after.index("bar.sync") < after.index("ld.global")


@pytest.mark.parametrize(
    ("name", "arch"), [("fp8", 80), ("MLA", 100), *long_runs(("mixed", 80), ("mixed", 100), ("fp8", 100), ("MLA", 80))]
)
def test_other_cards(name, arch):
    case = next(case for case in KEY_CASES.values() if case.name.startswith(name))
    assert all(binary.mma for binary in compile_case(case, arch) if binary.name == "attention_kernel")


@pytest.mark.parametrize(
    ("arch", "dtype", "dim"),
    [(90, torch.float32, 128), *long_runs((90, torch.bfloat16, 256), (89, torch.float16, 576))],
)
def test_wide_tiles_fit_in_shared_memory(arch, dtype, dim):
    q, k, v = (meta(1, 512, 2, dim, dtype=dtype) for _ in "qkv")
    with capture(arch) as launches:
        tap.fused_attention(q, k, v, bias=meta(512, 512, dtype=dtype), softcap=30.0)
    assert launches[0].binary.mma


def test_a_cache_of_one_page_fits_in_shared_memory():
    cache, table = meta(1, 64, 1, 576), meta(2, 8, dtype=torch.int32)
    lengths = tap.Lengths(kv_lens=meta(2, dtype=torch.int32))
    with capture(90) as launches:
        tap.fused_attention(meta(2, 1, 16, 576), cache, cache[..., :512], page_table=table, lengths=lengths)
    assert launches[1].binary.mma


def test_a_window_over_wide_heads_keeps_wgmma_asynchronous():
    with capture(90) as launches:
        tap.fused_attention(*(meta(1, 4096, 8, 256) for _ in "qkv"), window=(1023, 0))
    assert not launches[0].binary.ptxas_warnings


def test_a_quantised_latent_cache_is_loaded_ahead():
    cache = tap.Quantized(meta(1, 64, 1, 512, dtype=torch.int8), meta(1))
    with capture(90) as launches:
        tap.fused_attention(meta(1, 1, 16, 512), cache, cache)
    assert not any(line.startswith("LDG.") for line in key_loop(launches[0].binary))


def test_neither_kernels_nor_scratch_grow_with_length():
    q, cache, lens = meta(4, 1, 32, 128), meta(9000, 16, 8, 128), meta(4, dtype=torch.int32)
    v = torch.empty_like(cache)
    with capture(90) as launches:
        for width in range(1, 2000, 10):
            table = meta(4, width, dtype=torch.int32)
            tap.fused_attention(q, cache, v, page_table=table, lengths=tap.Lengths(kv_lens=lens))
    assert len({launch.binary.compiled.hash for launch in launches}) == 3
    assert len({launch.arguments["records"].numel() for launch in launches[1::3]}) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.int32], ids=str)
@pytest.mark.parametrize("scales", [(8, 128), (90, 16, 1, 1), (90, 16, 8, 1)], ids=str)
def test_append(dtype, scales):
    cache = meta(90, 16, 8, 16 if dtype == torch.int32 else 128, dtype=dtype)
    if dtype != torch.bfloat16:
        cache = tap.Quantized(cache, meta(*scales), None if dtype.is_floating_point else meta(*scales))
    with capture(90) as launches:
        tap.append_kv(meta(7, 8, 128), meta(7, 8, 128), cache, cache, meta(7, dtype=torch.int64))
    assert "ld.global.v4" in launches[0].binary.ptx


def test_merge():
    with capture(90) as launches:
        tap.merge_attention([meta(70, 8, 128)] * 2, [meta(8, 70, dtype=torch.float32)] * 2)
    assert "st.global.v4" in launches[0].binary.ptx
