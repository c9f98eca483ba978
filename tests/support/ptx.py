"""Checks of memory ordering and width in compiled PTX, which the interpreter cannot see."""

import collections
import re


def instructions(ptx):
    """(predicated, opcode, operands) for each instruction, and the index that each label stands at."""
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma)\b.*", "", ptx[ptx.index(".entry") :], flags=re.M)
    code, labels = [], collections.defaultdict(list)
    for text in body[body.index("{") + 1 : body.index("$L__func_end0")].split(";"):
        while label := re.match(r"[\s{}]*([$\w]+):(?!:)", text):
            labels[label[1]].append(len(code))
            text = text[label.end() :]
        if parts := re.match(r"[\s{}]*(@\S+\s+)?([\w.:]+)\s*(.*)", text, re.S):
            code.append((bool(parts[1]), parts[2], parts[3]))
    return code, labels


def releases(ptx):
    """The opcodes that release."""
    return [opcode for _, opcode, _ in instructions(ptx)[0] if _releases(opcode)]


def unfenced_releases(ptx):
    """The releases that some path reaches from a global store with no barrier in between."""
    code, labels = instructions(ptx)
    before = collections.defaultdict(list)
    for at, (predicated, opcode, operands) in enumerate(code):
        if opcode.startswith("bra"):
            before[min(labels[operands.strip()], key=lambda target: abs(target - at))].append(at)
        if predicated or not opcode.startswith(("bra", "ret")):
            before[at + 1].append(at)

    def follows_a_store(release):
        frontier, seen = list(before[release]), set()
        while frontier:
            at = frontier.pop()
            opcode = code[at][1]
            if opcode.startswith("st.global"):
                return True
            if at not in seen and not opcode.startswith(("bar.sync", "barrier.sync", "barrier.cta.sync")):
                seen.add(at)
                frontier += before[at]
        return False

    return [opcode for at, (_, opcode, _) in enumerate(code) if _releases(opcode) and follows_a_store(at)]


def store_widths(ptx):
    """How many global stores there are of each width in bits."""
    stores = re.findall(r"\bst\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return collections.Counter(int(lanes or 1) * int(bits) for lanes, bits in stores)


def _releases(opcode):
    return bool({"release", "acq_rel"} & set(opcode.split(".")))
