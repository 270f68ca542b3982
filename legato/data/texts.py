"""Texts and chats, from a table or a .txt file. They are tokenized once, and padded by batch."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from legato.data.chats import encode_chats, holds_chats
from legato.data.reading import LabelKind, Reading
from legato.data.rows import Rows
from legato.data.tables import Table
from legato.data.text_files import read_text
from legato.data.tokenizing import Encoded, Tokenizing
from legato.errors import InputError, LegatoError
from legato.frontends.formats import decode
from legato.inputs.tokens import Tokens
from legato.ir import Arrays

MAX_LENGTH, MAX_CHAT_LENGTH = 256, 2048
_AT_ONCE = 4096  # texts; the tokenizer's results take ten times the memory of their numbers


class Texts(Rows):
    lengths: np.ndarray

    def __init__(self, source: Table | Path, reading: Reading) -> None:
        self._tokenizing = tokenizing = Tokenizing(reading)
        table = source if isinstance(source, Table) else None
        are_chats = table is not None and holds_chats(table, reading)
        if table is not None and not are_chats:
            table.role("text")
        has_own_labels = are_chats and reading.labels is LabelKind.EITHER
        super().__init__(
            table, replace(reading, labels=LabelKind.NONE) if has_own_labels else reading
        )
        self._tokens, self.has_tokens = reading.tokens, True
        self._is_streamed = reading.is_streamed  # then this is a piece, and its counts say little
        self._most = self._max_length(reading, MAX_CHAT_LENGTH if are_chats else MAX_LENGTH)
        self._sides = self._encode(source, reading, are_chats)
        self.count = len(self._sides[0])
        for side in self._sides:
            for sample, text in enumerate(side):
                tokenizing.require_known(text.ids, self.place(sample))
        lengths = np.array([[len(text.ids) for text in side] for side in self._sides])
        self.lengths, self.longest = lengths.max(0), int(lengths.max())
        self.is_padded = lengths.min() < self._padded_length(self.longest)
        self.preprocessing = {"max_length": self._most, "tokens": asdict(tokenizing.settings)}
        longest = "" if self._is_streamed else f"; the longest text has {self.longest} tokens"
        self.notes.append(f"tokenizer: {tokenizing.file.source}{longest}")

    def _max_length(self, reading: Reading, usual: int) -> int:
        limit = self._tokens.fixed_length or reading.most_tokens
        if reading.max_length is None:
            usual = self._tokens.fixed_length or self._tokenizing.usual_length(usual)
            usual = reading.preprocessing.get("max_length", usual)
            return min(usual, limit or usual)
        if limit is not None and reading.max_length > limit:
            raise LegatoError(
                f"--max-length {reading.max_length} is past the model's {limit} tokens"
            )
        return reading.max_length

    def _encode(
        self, source: Table | Path, reading: Reading, are_chats: bool
    ) -> list[list[Encoded]]:
        """The samples, and for pairs also their positives."""
        if not isinstance(source, Table):
            if reading.in_pairs:
                raise InputError("pairs need a table with the columns text and positive")
            return [_windows(_plain_text(source, reading), self._tokenizing, self._most)]
        if are_chats:
            chats, note = encode_chats(source, reading, self._tokenizing)
            self.notes.append(note)
            self._note_cuts(sum(len(chat.ids) > self._most for chat in chats))
            return [[self._cut_chat(sample, chat) for sample, chat in enumerate(chats)]]
        texts: Sequence[Any] = source.role("text").texts()
        has_second = "text_pair" in source.roles
        if has_second:
            texts = list(zip(texts, source.roles["text_pair"].texts()))
        if self._most <= self._tokenizing.tokenizer.num_special_tokens_to_add(has_second):
            raise LegatoError(f"--max-length {self._most} leaves no room beside the special tokens")
        sides = [texts, source.role("positive").texts()] if reading.in_pairs else [texts]
        return list(map(self._encode_texts, sides))

    def _encode_texts(self, texts: Sequence[Any]) -> list[Encoded]:
        tokenizer, cut = self._tokenizing.cutting(self._most), 0
        encoded: list[Encoded] = []
        for start in range(0, len(texts), _AT_ONCE):
            try:
                results = tokenizer.encode_batch(texts[start : start + _AT_ONCE])
            except Exception as error:  # it raises plain Exceptions
                raise InputError(f"cannot tokenize from {self.place(start)} on: {error}") from None
            encoded += (
                Encoded(np.array(r.ids, np.int32), np.array(r.type_ids, np.uint8)) for r in results
            )
            cut += sum(bool(result.overflowing) for result in results)
        self._note_cuts(cut)
        return encoded

    def _note_cuts(self, count: int) -> None:
        self.cut += count
        if count and not self._is_streamed:
            side = self._tokenizing.settings.truncation_side
            self.notes.append(
                f"texts that are cut on the {side} to --max-length {self._most}: {count:,}"
            )

    def _cut_chat(self, sample: int, chat: Encoded) -> Encoded:
        is_left = self._tokenizing.settings.truncation_side == "left"
        kept = slice(-self._most, None) if is_left else slice(self._most)
        assert chat.taught is not None
        if not chat.taught[kept][1:].any():
            found = f"{self.place(sample)}: --max-length {self._most} leaves nothing of the answer"
            raise InputError(f"{found}; raise it to {len(chat.ids)}, or shorten the prompt")
        return Encoded(chat.ids[kept], chat.types[kept], chat.taught[kept])

    def _padded_length(self, longest: int) -> int:
        settings = self._tokenizing.settings
        step = settings.pad_to_multiple_of or 1
        length = -(-max(longest, settings.padded_length or 0) // step) * step
        return self._tokens.fixed_length or min(length, self._most)

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens]:
        settings = self._tokenizing.settings
        texts = [side[sample] for side in self._sides for sample in samples]
        places = np.arange(self._padded_length(self.lengths[among].max()))
        places = places[::-1] if settings.padding_side == "left" else places
        mask = places < np.array([[len(text.ids)] for text in texts])

        def padded(rows: list[Any], padding: Any) -> np.ndarray:
            array = np.full(mask.shape, padding)
            array[mask] = np.concatenate(rows)
            return array

        ids, types, taught = map(list, zip(*texts))
        tokens = Tokens(
            padded(ids, settings.pad_token_id),
            mask,
            padded(types, 0),
            taught=None if taught[0] is None else padded(taught, False),
        )
        return self._tokens.filled(tokens, self.inputs), tokens

    def _identity(self) -> str:
        digest = hashlib.sha256(self.lengths.tobytes())
        for array in (*(text.ids for side in self._sides for text in side), *self.labels.values()):
            digest.update(array.tobytes())
        return f"{digest.hexdigest()} {self.classes}"

    def _contents(self) -> Iterator[np.ndarray]:
        return (text.taught for text in self._sides[0] if text.taught is not None)


def _plain_text(path: Path, reading: Reading) -> str:
    if reading.is_version_1:  # which kept a carriage return that stood alone
        with contextlib.suppress(OSError, UnicodeDecodeError):
            return decode(path.read_bytes()).replace("\r\n", "\n")
    return read_text(path)


def _windows(text: str, tokenizing: Tokenizing, length: int) -> list[Encoded]:
    """A last window of one token is left out, since nothing follows that token."""
    ids = np.array(tokenizing.encode(text).ids, np.int32)
    if min(len(ids), length) < 2 or not text.strip():
        raise InputError("a text needs at least two tokens, and so does --max-length")
    windows = (ids[start : start + length] for start in range(0, len(ids) - 1, length))
    return [Encoded(window, np.zeros(len(window), np.uint8)) for window in windows]
