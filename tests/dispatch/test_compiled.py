"""What a GPU would run: ordering, widths and instructions, which the interpreter cannot show."""

import functools
import re

import pytest
import torch

import triton_ascend_port as tap
from tests.support import ptx
from triton_ascend_port import npu
from triton_ascend_port.runtime import capture
from triton_ascend_port.symmetric import LocalRank

pytestmark = pytest.mark.compiles

empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
ints = functools.partial(empty, dtype=torch.int32)
floats = functools.partial(empty, dtype=torch.float32)


def native_loop(arch, tokens=128, rank=0, layer=0, micro_batch=0, **options):
    """The launches of each call."""
    sizes = {"hidden": 7168, "capacity": 512, "experts": 256, "top_k": 8, "shared_experts": 1, "micro_batches": 2}
    calls = {}
    with capture(arch) as launches:
        worker, server = (
            tap.TokenExchange(LocalRank(index, 8), range(4), range(4, 8), device="meta", **sizes, **options)
            for index in (rank, 4 + rank)
        )

        def made_by(name, result=None):
            calls[name], launches[:] = [launch.binary for launch in launches], []
            return result

        made_by("dispatch", worker.dispatch(empty(tokens, 7168), ints(tokens, 8), layer=layer, micro_batch=micro_batch))
        batch = made_by("receive", server.receive(9 * tokens, micro_batch=micro_batch))
        made_by("reply", server.reply(empty(9 * tokens, 7168), batch))
        made_by("combine", worker.combine(floats(tokens, 8), micro_batch=micro_batch))
        made_by("close", worker.close())
    return calls


UNUSUAL = {"int8": True, "synchronous": False}
LONG = [pytest.param(*case, marks=pytest.mark.long) for case in [(90, UNUSUAL), (80, {}), (100, {})]]


@pytest.mark.parametrize(("arch", "options"), [(90, {}), (80, UNUSUAL), *LONG], ids=str)
def test_the_native_loop(arch, options):
    calls = native_loop(arch, **options)
    assert [len(calls[name]) for name in ("dispatch", "receive", "reply", "combine")] == [1, 2, 1, 1]
    [send], [_, gather], [reply], [combine], [close] = calls.values()
    for binary in (binary for binaries in calls.values() for binary in binaries):
        assert ptx.unfenced_releases(binary.ptx) == []
        assert binary.spill_bytes == 0, binary.name
    for binary in send, gather, reply, combine:
        widths = ptx.store_widths(binary.ptx)
        assert widths[128] >= 2
        assert (widths[16], widths[8]) == (0, int(binary is send and "int8" in options))  # a scale's bytes

    def scopes(binary):
        return ["sys" if ".sys" in opcode else "gpu" for opcode in ptx.releases(binary.ptx)]

    assert list(map(scopes, (send, gather, reply, combine, close))) == [
        ["sys"] * 2,
        ["gpu", "sys"],
        ["sys"],
        [],
        ["sys"],
    ]
    assert 32 not in ptx.store_widths(reply.ptx)  # so no flag is a plain store
    assert ".sys.acquire" in combine.ptx or ".acquire.sys" in combine.ptx


def test_all_warps_of_a_spin_see_the_same_flags():
    """Each poll must pass through shared memory before anything branches on it, or warps could part ways."""
    calls = native_loop(90)
    for binary in *calls["dispatch"], calls["receive"][0], *calls["combine"]:
        opcodes = [opcode for _, opcode, _ in ptx.instructions(binary.ptx)[0]]
        polls = [at for at, opcode in enumerate(opcodes) if "acquire" in opcode]
        assert polls
        for poll in polls:
            until_branch = " ".join(opcodes[poll:]).split(" bra")[0]
            assert re.search(r"st\.shared.* bar(rier)?(\.cta)?\.sync.* ld\.shared", until_branch)


def test_combine_has_every_slot_in_flight_at_once():
    [combine] = native_loop(90)["combine"]
    opcodes = [line.split()[0] for line in combine.sass]
    loads = [at for at, opcode in enumerate(opcodes) if opcode.startswith("LDG.E.128")]
    assert len(loads) == 9
    assert not {"FMUL", "FADD"} & set(opcodes[loads[0] : loads[-1]])


def test_lengths_layers_micro_batches_and_ranks_cause_no_new_compile():
    def hashes(*args):
        return [binary.compiled.hash for binaries in native_loop(90, *args).values() for binary in binaries]

    assert hashes() == hashes(1, 1, 1, 1) == hashes(37, 3, 16, 0)


def test_every_size_may_be_one():
    """Triton turns an argument of 1 into a constant, and gives a block of one lane another layout."""
    sizes = {"hidden": 1, "capacity": 1, "experts": 1, "top_k": 1, "int8": True, "synchronous": False}
    with capture(90) as launches:
        worker, server = (tap.TokenExchange(LocalRank(rank, 2), [0], [1], device="meta", **sizes) for rank in (0, 1))
        worker.dispatch(empty(1, 1), ints(1, 1))
        batch = server.receive()
        weight = empty(1, 1, 1, dtype=torch.int8)
        server.reply(tap.grouped_matmul(batch.rows, weight, batch.offsets, batch.scales, floats(1, 1)), batch)
        worker.combine(floats(1, 1))
    assert [ptx.unfenced_releases(launch.binary.ptx) for launch in launches] == [[]] * 6


def npu_loop(arch):
    inbox, returns, hidden = [3, 2, 64, 9, 7296], [2, 64, 9, 7168], 7168
    sizes = 3, 2, 64, 9, 256, 7296, 2 * hidden
    with capture(arch) as launches:
        groups = LocalRank(0, 5), LocalRank(4, 5)
        holders = []
        for mode, (role, group) in enumerate(zip(("ffn", "attention"), reversed(groups), strict=True)):
            window = npu.open_window(group, 1 << 26, device="meta")
            where = {f"{role}_window": window.data_ptr(), f"{role}_window_size": len(window)}
            holders.append(npu._afd.create_schedule_context_holder(mode, *sizes, **where))
        ffn, attention = (holder.get_schedule_context_tensor() for holder in holders)

        npu.npu_attention_to_ffn(
            empty(1, 64, hidden), ints(1), ints(1), ints(1), ints(1, 64, 8), ints(2, 257, 5), groups[0], 5,
            [3, 2, 578], inbox, returns[:3], 256,
            scales=floats(2, 257, hidden), active_mask=empty(1, 64, dtype=torch.bool),
            quant_mode=2, ffn_start_rank_id=3,
        )  # fmt: skip
        npu.ffn_worker_scheduler_(ffn)
        for schedule in 0, 1:
            _, _, *ids, _, count = npu.npu_ffn_worker_batching(
                ffn, 256, [3, 64, 9, hidden], token_dtype=2, need_schedule=schedule, layer_num=2 * schedule
            )
        npu.npu_ffn_to_attention(empty(len(ids[0]), hidden), *ids, count, groups[1], 5, returns[:3], returns)
        npu.attention_worker_scheduler_(attention)
        npu.npu_attention_worker_combine(attention, floats(64, 8), ints(1), hidden, token_dtype=1)
    for group in groups:
        npu.close_window(group)
    return [launch.binary for launch in launches]


def test_the_npu_loop():
    for binary in npu_loop(90):
        assert ptx.unfenced_releases(binary.ptx) == []
        assert binary.spill_bytes == 0, binary.name
        moves_rows = binary.name not in ("_fill_kernel", "_claim_kernel", "_sort_kernel", "_await_kernel")
        assert 128 in ptx.store_widths(binary.ptx) or not moves_rows


@pytest.mark.parametrize(("dtype", "mma"), [(torch.bfloat16, "HGMMA"), (torch.int8, "IGMMA")], ids=str)
@pytest.mark.parametrize("rows_each", [8, 512])
def test_grouped_matmul_is_pipelined_on_the_tensor_cores(rows_each, dtype, mma):
    def compiled(rows):
        scales = (floats(rows), floats(2, 32, 4096)) if dtype == torch.int8 else ()
        with capture(90) as launches:
            x, w = empty(rows, 7168, dtype=dtype), empty(2, 32, 4096, 7168, dtype=dtype)
            tap.grouped_matmul(x, w, ints(33), *scales, layer=ints(1))
        return launches[0].binary

    binary = compiled(32 * rows_each)
    assert all(name.startswith(mma) for name in binary.mma)
    loop = next(loop for loop in binary.loops if any(mma in line for line in loop))
    assert any(line.startswith("UTMALDG" if rows_each > 128 else "LDGSTS") for line in loop)
    assert (binary.spill_bytes, binary.ptxas_warnings) == (0, [])
    assert compiled(32 * rows_each - 3).compiled.hash == binary.compiled.hash
