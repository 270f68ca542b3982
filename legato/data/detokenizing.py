"""From tokens to text, piece by piece.

A token's text depends on its neighbours: it may be a part of a character, or begin with a space
that is dropped at the start. The stream of `tokenizers` fails where a stray byte spoils the
characters before it, as small models and sampling make happen.
"""

from collections.abc import Sequence
from typing import Any

_UNDECODED = "\ufffd"  # stands for bytes that are no whole character


class Detokenizer:
    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        """`before` are tokens whose text has been seen already."""
        self._tokenizer, self._before = tokenizer, list(before)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that it completes, which is none within a character."""
        self._waiting.append(token)
        text = self._new_text()
        if not text or text.endswith(_UNDECODED):
            return ""
        self._before, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """What still waits at the end, without the character that was cut off."""
        return self._new_text().rstrip(_UNDECODED)

    def _new_text(self) -> str:
        decode = self._tokenizer.decode  # which skips special tokens
        seen, whole = decode(self._before), decode(self._before + self._waiting)
        return whole.removeprefix(seen) if whole.startswith(seen) else decode(self._waiting)
