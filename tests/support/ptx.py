"""Checks of memory ordering and width in compiled PTX, which the interpreter cannot see."""

import collections
import functools
import re

_BARRIER = r"bar(rier)?(\.cta)?\.sync"
_RELEASE = r".*\.(release|acq_rel)\b"
_ACQUIRE = r"(ld|atom)\..*\b(acquire|acq_rel)\b"
_ACCESS = r"(ld|st)\.global(?!.*\.(acquire|relaxed))|cp\.async\.(c[ag]|bulk\.tensor)"


@functools.lru_cache(8)
def instructions(ptx):
    """(predicate or None, opcode, operands) for each instruction, and the index that each label stands at."""
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma)\b.*", "", ptx[ptx.index(".entry") :], flags=re.M)
    code, labels = [], collections.defaultdict(list)
    for text in body[body.index("{") + 1 : body.index("$L__func_end0")].split(";"):
        while label := re.match(r"[\s{}]*([$\w]+):(?!:)", text):
            labels[label[1]].append(len(code))
            text = text[label.end() :]
        if parts := re.match(r"[\s{}]*(?:@!?(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S):
            code.append(parts.groups())
    return code, labels


def releases(ptx):
    """The opcodes that release."""
    return _matching(ptx, _RELEASE)


def acquires(ptx):
    return _matching(ptx, _ACQUIRE)


def unfenced_releases(ptx):
    """The releases that follow a global store or load with no barrier between. One thread releases for all."""
    return _reached(ptx, _ACCESS, _RELEASE, _barrier_of(ptx))


def unfenced_acquires(ptx):
    """The global loads and stores that follow an acquire with no barrier between. One thread acquires for all."""
    return _reached(ptx, _ACQUIRE, _ACCESS, _barrier_of(ptx))


def unshared_polls(ptx):
    """The branches that follow an acquire before the threads have shared what it read, so that they could part ways."""
    return _reached(ptx, _ACQUIRE, r"@bra", r"ld\.shared" + r"|shfl|redux" * _one_warp(ptx))


def unfenced_descriptor_loads(ptx):
    """The TMA loads that follow an acquire with no proxy fence between."""
    return _reached(ptx, _ACQUIRE, r"cp\.async\.bulk\.tensor", r"fence\.proxy\.async\.global")


def early_accesses(ptx):
    """What touches global memory before the kernel has waited for the one that it was launched beside."""
    return _reached(ptx, None, rf"{_ACCESS}|atom\.|{_ACQUIRE}", r"griddepcontrol\.wait")


def noncoherent_loads(ptx):
    """They may be served from a cache that no acquire invalidates."""
    return _matching(ptx, r"ld\.global.*\.nc\b")


def branches_on_the_clock(ptx):
    """Each warp reads its own clock, so such a branch could split a program around a barrier."""
    code, timed, count = instructions(ptx)[0], {"%globaltimer"}, 0
    flows = [
        (re.findall(r"%\w+", target), re.findall(r"%\w+", sources))
        for _, opcode, operands in code
        if not opcode.startswith(("atom.", "st.", "bra"))  # Triton broadcasts what an atomic returns
        for target, sources in [re.match(r"(\{.*?\}|[^,]*)(.*)", operands, re.S).groups()]
    ]
    while count < (count := len(timed)):
        timed.update(*[targets for targets, sources in flows if not timed.isdisjoint(sources)])
    return [opcode for predicate, opcode, _ in code if opcode.startswith("bra") and predicate in timed]


def store_widths(ptx):
    """How many global stores there are of each width in bits."""
    stores = re.findall(r"\bst\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return collections.Counter(int(lanes or 1) * int(bits) for lanes, bits in stores)


def _matching(ptx, pattern):
    return [opcode for _, opcode, _ in instructions(ptx)[0] if re.match(pattern, opcode)]


def _one_warp(ptx):
    return bool(re.search(r"\.reqntid 32\b", ptx))


def _barrier_of(ptx):
    return _BARRIER + r"|bar\.warp\.sync" * _one_warp(ptx)


def _reached(ptx, source, target, guard):
    """The `target`s on some path from a `source`, or from the entry, that has no `guard` before them.

    Each is a pattern for the start of an opcode. `@bra` is a branch that has a predicate.
    """
    code, labels = instructions(ptx)

    def following(at):
        predicate, opcode, operands = code[at]
        if opcode.startswith("bra"):  # inline assembly repeats its labels
            yield min(labels[operands.strip()], key=lambda label: abs(label - at))
        if predicate or not opcode.startswith(("bra", "ret")):
            yield at + 1

    starts = [at for at, (_, opcode, _) in enumerate(code) if source and re.match(source, opcode)]
    frontier, seen, found = [at for start in starts for at in following(start)] if source else [0], set(), []
    while frontier:
        if (at := frontier.pop()) not in seen and at < len(code):
            seen.add(at)
            predicate, opcode, _ = code[at]
            if re.match(target, "@bra" if predicate and opcode.startswith("bra") else opcode):
                found.append(opcode)
            if not re.match(guard, opcode):
                frontier += following(at)
    return found
