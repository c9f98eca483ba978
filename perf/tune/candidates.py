"""Finds what a case's plans would ask of a table, and compiles each answer in a pool of processes."""

import contextlib
import dataclasses
import functools
import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

from triton_ascend_port.runtime import Card, assume
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.runtime.tuning import Question, Table

from ..cases import SWEEPS, Case, cases_of, imagined
from ..resources import Usage, compile_case

Entries = Mapping[str, Mapping[str, Any]]


class Compiled(NamedTuple):
    usages: list[Usage]  # of the kernels that multiply
    flaws: list[str]
    error: str | None = None  # why it cannot run


class Job(NamedTuple):
    case: Case
    question: Question
    compiled: dict[Any, Future[Compiled]]  # for each candidate


@functools.cache
def all_cases(tiny: bool) -> dict[str, Case]:
    """By name, key cases first. Eager ones time the host, which no tile changes."""
    cases = sorted((case for sweep in SWEEPS for case in cases_of(sweep, tiny=tiny)), key=lambda case: not case.key)
    return {name_of(case): case for case in cases if case.tunable and not case.eager}


def name_of(case: Case) -> str:
    return f"{case.op} {case.name}"


def answering(card: Card, key: str, choice: Any, others: Entries) -> Card:
    """`card` with a table that gives `choice` for `key`, or for None the default."""
    entries = {each: entry for each, entry in others.items() if each != key}
    if choice is not None:
        entries[key] = {"choice": choice._asdict()}
    return card._replace(table=Table(card.sm_count, entries))


class _Listener(Table):
    def __init__(self, sm_count: int) -> None:
        super().__init__(sm_count, {})
        self.questions: dict[str, Question] = {}

    def answer(self, question: Question) -> Any:
        self.questions[question.key] = question
        return question.default


def questions_of(case: Case, card: Card) -> list[Question]:
    listener = _Listener(card.sm_count)
    with diverted(lambda *_: None):
        with assume(card._replace(table=None)):
            trial = case.build(imagined(case)[0])
        with assume(card._replace(table=listener)):
            trial.ours()
    return list(listener.questions.values())


@contextlib.contextmanager
def compiling(cases: list[Case], card: Card, tiny: bool, workers: int) -> Iterator[list[Job]]:
    """The workers run ahead of the caller, and leave each binary in Triton's cache on disk."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))  # CUDA does not survive a fork

    def job(case: Case, question: Question) -> Job:
        build = functools.partial(_compile, name_of(case), tiny, case.ranks)
        key, default, candidates = question
        answers = {default: None} | {each: each for each in candidates if each != default}
        futures = {each: pool.submit(build, answering(card, key, answers[each], {})) for each in answers}
        return Job(case, question, futures)

    try:
        yield [job(case, question) for case in cases for question in questions_of(case, card)]
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(name: str, tiny: bool, ranks: int, card: Card) -> Compiled:
    if card.interpreted:
        return Compiled([], [])
    try:
        binaries = compile_case(dataclasses.replace(all_cases(tiny)[name], ranks=ranks), card)
    except Exception as error:
        return Compiled([], [], f"{type(error).__name__}: {error}")
    binaries = [binary for binary in binaries if binary.mma]
    flaws = [f"{binary.name} spills in a loop" for binary in binaries if binary.spills_in_loop]
    flaws += [warning for binary in binaries for warning in binary.ptxas_warnings]
    return Compiled([Usage.of(binary) for binary in binaries], flaws)
