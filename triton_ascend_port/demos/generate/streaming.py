"""Prints a batch's text as it comes."""

from collections.abc import Callable


class Printer:
    """Streams the first sequence that has not ended, and holds the later ones back, which also suits a pipe."""

    def __init__(self, titles: list[str], decode: Callable[[list[int]], str]) -> None:
        self._titles, self._decode = titles, decode
        self._current = self._printed = 0

    def __call__(self, texts: list[list[int]], ended: list[bool]) -> None:
        for nth in range(self._current, len(texts)):
            text = f"\n> {self._titles[nth]}\n{self._decode(texts[nth])}"
            text = text + "\n" if ended[nth] else text.rstrip("\ufffd")  # a character may take several tokens
            print(text[self._printed :], end="", flush=True)
            if not ended[nth]:
                self._printed = len(text)
                return
            self._current, self._printed = nth + 1, 0
