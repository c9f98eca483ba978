"""Memory ordering in the compiled PTX of every kernel that touches a window.

`test_properties.py` shows that the releases and acquires in the source order all accesses between programs. These
show that they survive compiling, and that they cover all the threads of a program.
"""

import functools
import importlib
import pkgutil
import re
import typing

import pytest
from triton import JITFunction

import triton_ascend_port as tap
from tests.collectives.test_compiled import CALLS, launched
from tests.dispatch.test_compiled import native_loop, npu_loop
from tests.support import ptx
from tests.support.marks import quick
from triton_ascend_port.runtime import capture
from triton_ascend_port.symmetric import LocalRank, Peers

pytestmark = pytest.mark.compiles

SIGNALS, WAITS = "signals", "waits"

# What each does at system scope.
KERNELS = {
    "_abandon_kernel": set(),
    "gather_kernel": {SIGNALS, WAITS},
    "reduce_kernel": {SIGNALS, WAITS},
    "_fill_kernel": {SIGNALS},
    "_send_kernel": {SIGNALS, WAITS},
    "_close_kernel": {SIGNALS},
    "_claim_kernel": {WAITS},
    "_sort_kernel": {SIGNALS},  # and waits, unless `_claim_kernel` has
    "_gather_kernel": {SIGNALS},
    "_return_kernel": {SIGNALS},
    "_await_kernel": {WAITS},
    "_combine_kernel": {WAITS},
}

RULES = [
    ptx.unfenced_releases,
    ptx.unfenced_acquires,
    ptx.unshared_polls,
    ptx.noncoherent_loads,
    ptx.branches_on_the_clock,
]


def abandoning(arch):
    with capture(arch) as launches, tap.SymmetricBuffer(8, LocalRank(0, 8), device="meta") as buffer:
        buffer.abandon()
    return [launch.binary for launch in launches]


def collective(name, m, arch):
    return [launch.binary for launch in launched(name, m, arch)]


def exchange(arch, **options):
    return [binary for binaries in native_loop(arch, **options).values() for binary in binaries]


# The calls of the operators' own tests, so that nothing is compiled twice.
SOURCES = {
    "abandon": abandoning,
    "TokenExchange": exchange,
    "TokenExchange asynchronous": functools.partial(exchange, int8=True, synchronous=False),
    "TokenExchange checking slots": functools.partial(exchange, check_slots=True),
    "npu tokens": npu_loop,
    **{f"{name} {m}": functools.partial(collective, name, m) for name in CALLS for m in (64, 4096)},
}
QUICK = ["abandon", "TokenExchange", "TokenExchange asynchronous", "npu tokens", "ring 4096", "norm 64", "reduce 4096"]
CASES = [(name, arch) for name in SOURCES for arch in (80, 90, 100)]


@functools.cache
def compiled(source, arch=90):
    return [binary for binary in SOURCES[source](arch) if binary.name in KERNELS]


def broken_rules(binary, code):
    rules = list(RULES)
    if binary.name == "gather_kernel":  # the only one whose descriptors address a window
        rules.append(ptx.unfenced_descriptor_loads)
    if binary.compiled.metadata.launch_pdl:
        rules.append(ptx.early_accesses)
    return {rule.__name__: found for rule in rules if (found := rule(code))}


@pytest.mark.parametrize("case", quick(CASES, [(name, 90) for name in QUICK]), ids="{0[0]}-{0[1]}".format)
def test_ordering_survives_compiling(case):
    assert compiled(*case)
    for binary in compiled(*case):
        assert not broken_rules(binary, binary.ptx), binary.name
        if SIGNALS in KERNELS[binary.name]:
            assert any(".sys" in opcode for opcode in ptx.releases(binary.ptx)), binary.name
        if WAITS in KERNELS[binary.name]:
            assert any(".sys" in opcode for opcode in ptx.acquires(binary.ptx)), binary.name
            assert binary.ptx.count("%globaltimer") >= 2, binary.name


def holds_peers(annotation):
    members = typing.get_args(annotation)
    if hasattr(annotation, "_fields"):
        members = annotation.__annotations__.values()
    return annotation is Peers or any(map(holds_peers, members))


def test_no_kernel_is_missed():
    """A kernel can reach another rank only through a `Peers`, and mypy insists on annotations."""
    kernels = set()
    for package in tap.__path__:
        for found in pkgutil.walk_packages([package], f"{tap.__name__}."):
            if not re.search(r"__main__|\.demos\.|\.integrations\.", found.name):
                for value in vars(importlib.import_module(found.name)).values():
                    if isinstance(value, JITFunction) and value.__name__.endswith("_kernel"):
                        kernels.add(value.fn)
    communicating = [kernel.__name__ for kernel in kernels if any(map(holds_peers, kernel.__annotations__.values()))]
    assert sorted(communicating) == sorted(KERNELS)
    assert {binary.name for source in QUICK for binary in compiled(source)} == set(KERNELS)


@pytest.mark.parametrize(
    ("source", "kernel", "old", "new", "rule"),
    [
        ("TokenExchange", "_return_kernel", r"bar(rier)?(\.cta)?\.sync[^;]*;", "", "unfenced_releases"),
        ("TokenExchange", "_combine_kernel", r"bar(rier)?(\.cta)?\.sync[^;]*;", "", "unfenced_acquires"),
        ("TokenExchange", "_combine_kernel", r"ld\.shared", "mov", "unshared_polls"),
        ("TokenExchange", "_combine_kernel", r"ld\.global\.v4", "ld.global.nc.v4", "noncoherent_loads"),
        ("TokenExchange", "_gather_kernel", r"griddepcontrol\.wait ?;", "", "early_accesses"),
        ("ring 4096", "gather_kernel", r"fence\.proxy\.async\.global;", "", "unfenced_descriptor_loads"),
        (
            "norm 64",
            "reduce_kernel",
            r"mov\.u64 (%\w+), %globaltimer;",
            r"\g<0> setp.eq.u64 %late, \1, 0; @%late bra $L__late; $L__late:",
            "branches_on_the_clock",
        ),
    ],
)
def test_each_rule_can_be_broken(source, kernel, old, new, rule):
    [binary] = [binary for binary in compiled(source) if binary.name == kernel]
    assert rule in broken_rules(binary, re.sub(old, new, binary.ptx))
