"""PTX text to a list of instructions."""

import collections
import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str | None
    negated: bool
    name: str  # "ld"
    modifiers: list[str]  # ["global", "v4", "b32"]
    operands: list  # each a string, or a list of them for a vector


class Kernel(NamedTuple):
    code: list[Instruction]
    labels: dict[str, list[int]]  # inline PTX repeats its labels
    threads: int
    parameter_count: int

    def target(self, label, near):
        return min(self.labels[label], key=lambda at: abs(at - near))


@functools.lru_cache(maxsize=8)
def parse(ptx):
    entry = re.sub(r"//.*|^\s*\.loc\b.*", "", ptx[ptx.index(".entry") : ptx.index("$L__func_end0")], flags=re.M)
    header, body = entry.split("{", 1)
    code, labels = [], collections.defaultdict(list)
    for text in body.split(";"):
        while label := re.match(r"[\s{}]*([$\w]+):(?!:)", text):
            labels[label[1]].append(len(code))
            text = text[label.end() :]
        statement = re.match(r"[\s{}]*(?:@(!?)(\S+)\s+)?\.?([a-z][\w.:]*)(.*)", text, re.S)
        if statement and statement[3] not in ("reg", "pragma"):
            name, *modifiers = statement[3].split(".")
            operands = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+", statement[4])
            operands = [re.findall(r"[^{},\s]+", each) if each[0] == "{" else each for each in operands]
            code.append(Instruction(statement[2], statement[1] == "!", name, modifiers, operands))
    return Kernel(code, labels, int(re.search(r"\.reqntid (\d+)", header)[1]), header.count(".param "))
