"""Tuning tables: finding them, refusing bad ones, and what the plans do with them."""

import itertools
import json

import pytest
import torch

from triton_ascend_port.attention.plan import Footprint, tiling
from triton_ascend_port.collectives.reduce_plan import Problem, Reduction, plan_reduction
from triton_ascend_port.gemm.plan import plan_tiles
from triton_ascend_port.runtime import CARDS, CPU, card, tuning
from triton_ascend_port.runtime.tuning import Table, file_name, find_table, read_table, write_table
from triton_ascend_port.sparse.plan import plan_matmul, sparse_kernels

H100 = CARDS[90]
PAGED = Footprint(256, 128, 512, 0, 0, False, True, False, True)
PLANS = {
    "sparse": lambda card, m: plan_matmul(m, 4096, 14336, card, sparse_kernels(card)),
    "gemm": lambda card, m: plan_tiles(card, m, 8192, 3584, 2, split=True, fill_waves=True),
    "attention": lambda card, m: tiling(m, PAGED, card),
}


class Listener(Table):
    def answer(self, question):
        self.question = question
        return question.default


def tuned_cards(plan):
    """A card for each answer to the question that `plan(card)` asks."""
    listener = Listener(132, {})
    plan(H100._replace(table=listener))
    key, _, candidates = listener.question
    return [H100._replace(table=Table(132, {key: {"choice": each._asdict()}})) for each in candidates]


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_table_decides_its_bucket_and_no_other(plan, tmp_path):
    first, *_, last = tuned_cards(lambda card: plan(card, 32))
    assert plan(first, 32) == plan(H100, 32)
    write_table(tmp_path, H100.name, last.table)
    tuned = H100._replace(table=read_table(tmp_path, H100.name, 132))
    assert plan(tuned, 17) == plan(tuned, 32) == plan(last, 32) != plan(H100, 32)
    assert all(plan(tuned, m) == plan(H100, m) for m in (16, 33))
    assert plan(tuned._replace(sm_count=66), 32) == plan(H100._replace(sm_count=66), 32)


def test_a_kernel_that_failed_its_self_check_is_not_chosen():
    for tuned in tuned_cards(lambda card: PLANS["sparse"](card, 32)):
        assert plan_matmul(32, 4096, 14336, tuned, frozenset({"mma"})).kernel == "mma"


@pytest.mark.parametrize(("m", "code_bits"), list(itertools.product((8, 128, 129, 4096), (0, 4))))
def test_no_choice_changes_the_wire_or_sets_fused_apart_from_serial(m, code_bits):
    def gemm(card, paired=True):
        return plan_tiles(card, m, 8192, 3584, 2, split=True, paired=paired, code_bits=code_bits, fill_waves=True)

    def shared(card):
        problem = Problem("matmul_all_reduce", torch.bfloat16, False, (m, 8192), m, 8192, 4, 1 << 25, Reduction())
        plan = plan_reduction(problem, card, gemm(card))
        return [each.header for each in plan.rounds], plan.pitch, plan.stages

    for tuned in tuned_cards(gemm) + tuned_cards(lambda card: gemm(card, False)):
        assert shared(tuned) == shared(H100)
        fused, serial = gemm(tuned), gemm(tuned, False)
        assert fused == serial or fused.splits == serial.splits == 1


def test_a_card_reads_its_own_file_from_the_users_folder(tmp_path, monkeypatch):
    assert find_table("cpu", 4) is None
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    assert card._installed.__wrapped__(torch.device("cpu")) == CPU
    entries = {"sparse m=1 n=64 k=256": {"choice": {"rows": 128}}}
    write_table(tmp_path, "cpu", Table(4, entries))
    assert card._installed.__wrapped__(torch.device("cpu")).table.entries == entries
    assert find_table("cpu", 8) is None
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path / "mistyped"))
    with pytest.raises(ValueError, match="TRITON_ASCEND_PORT_TABLES must name a folder"):
        find_table("cpu", 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "must be an object"),
        ({"card": "A100"}, "is for 'A100' with 132 SMs"),
        ({"entries": {"spares m=1": {"choice": {}}}}, "has the key 'spares m=1'"),
        ({"entries": {"sparse m=1": {"tokens": 8}}}, 'holds a "choice"'),
    ],
)
def test_a_malformed_table_is_refused_by_name(content, message, tmp_path):
    if isinstance(content, dict):
        content = json.dumps({"card": "H100", "sm_count": 132, "entries": {}} | content)
    (tmp_path / file_name("H100", 132)).write_text(content)
    with pytest.raises(ValueError, match=f"h100_132_sms.json .*{message}"):
        read_table(tmp_path, "H100", 132)


def test_a_choice_that_is_not_on_offer_is_refused():
    table = Table(132, {"sparse m=32 n=4096 k=14336": {"choice": {"kernel": "wgmma", "tokens": 7}}})
    with pytest.raises(ValueError, match=r'(?s)does not offer.*give one of:.*"tokens": 32'):
        PLANS["sparse"](H100._replace(table=table), 32)


def test_every_shipped_entry_was_measured():
    for file in tuning.SHIPPED.glob("*.json"):
        content = json.loads(file.read_text())
        table = read_table(tuning.SHIPPED, content["card"], content["sm_count"])
        assert content["card"] != CPU.name
        assert all(entry["us"] and entry["triton"] for entry in table.entries.values())
