"""What a round exchanges, as the ranks compare it."""

import functools
import hashlib
from collections.abc import Sequence

from .rounds import SLOT_WORDS

_WORD_BITS = 60
_WORDS = 5  # after the digest
_NUMBER_BITS = 40

assert SLOT_WORDS.value >= 3 + _WORDS

_kinds: dict[int, "Header"] = {}


class Header:
    """Declares, at import, one kind of round and the terms that fix its wire layout.

    A term is `int`, or the sequence of values that it may take. Local matters (a bias, strides, the card) stay out,
    and nothing else may bear on where data and flags go.

        GATHER = Header("all_gather", dtype=HALF_FLOATS, rows=int, columns=int)
        GATHER.pack(torch.float16, 8, 4096)
    """

    def __init__(self, operator: str, **terms: type[int] | Sequence[object]) -> None:
        self._operator, self._id = operator, _digest(operator) & 0xFFFF
        self._choices = {name: None if isinstance(term, type) else tuple(term) for name, term in terms.items()}
        self._widths = [_NUMBER_BITS if c is None else len(c).bit_length() for c in self._choices.values()]
        assert 16 + sum(self._widths) <= _WORDS * _WORD_BITS
        assert _kinds.setdefault(self._id, self) is self, f"{operator} needs another name"
        self.pack = functools.lru_cache(4096)(self._pack)

    def _pack(self, *values: object) -> tuple[int, ...]:
        bits, at = self._id, 16
        for value, choices, width in zip(values, self._choices.values(), self._widths, strict=True):
            number = value if choices is None else choices.index(value)
            assert isinstance(number, int)
            assert 0 <= number < 1 << width
            bits, at = bits | number << at, at + width
        words = [_digest(bits), *(bits >> _WORD_BITS * word for word in range(_WORDS))]
        # Always 64 bits wide and 2 modulo 4: Triton compiles anew for a 1, a multiple of 16 or another width.
        return tuple(1 << 62 | word % (1 << _WORD_BITS) << 2 | 2 for word in words)

    @staticmethod
    def describe(words: Sequence[int]) -> str:
        """The call that `pack` gave these words for."""
        bits = sum((word >> 2) % (1 << _WORD_BITS) << _WORD_BITS * at for at, word in enumerate(words[1 : 1 + _WORDS]))
        if (kind := _kinds.get(bits & 0xFFFF)) is None:
            return "an operator that this rank does not have"
        bits, shown = bits >> 16, []
        for (name, choices), width in zip(kind._choices.items(), kind._widths, strict=True):
            bits, number = divmod(bits, 1 << width)
            shown.append(f"{name}={number if choices is None else choices[number]}")
        return f"{kind._operator}({', '.join(shown)})"


def describe_mismatch(rank: int, its_words: Sequence[int], other: int, other_words: Sequence[int]) -> str:
    """Each rank's words are its count of refusals, and then its header."""
    its_call, other_call = Header.describe(its_words[1:]), Header.describe(other_words[1:])
    detail = f"rank {rank} called {its_call} and rank {other} called {other_call}"
    if its_words[0] != other_words[0]:
        detail += (
            f", after rank {rank if its_words[0] > other_words[0] else other} alone had a call refused and went on"
        )
    return detail


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(str(value).encode(), digest_size=8).digest(), "little")
