"""Texts, from a table or a .txt file. They are tokenized once, and padded batch by batch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from legato.data.metadata import beside
from legato.data.reading import Reading, most_positions
from legato.data.rows import Rows
from legato.data.tables import Table
from legato.data.text_files import read_text
from legato.errors import InputError, LegatoError, about
from legato.inputs.tokens import Tokens
from legato.ir import Arrays

MAX_LENGTH = 256
_AT_ONCE = 4096  # texts; the tokenizer's results take ten times the memory of their numbers


class Encoded(NamedTuple):
    ids: np.ndarray
    types: np.ndarray


class Texts(Rows):
    def __init__(self, source: Table | Path, reading: Reading) -> None:
        tokens = reading.tokens
        if tokens.ids is None:
            raise InputError("it holds text, and the model has no input of token numbers")
        if unknown := [x for x in reading.inputs if x is not tokens.ids and x not in tokens.roles]:
            raise InputError(f"a text cannot fill the input '{unknown[0].name}'; use an .npz")
        if isinstance(source, Table):
            source.role("text")
        super().__init__(source if isinstance(source, Table) else None, reading)
        self._tokens, self.has_tokens = tokens, True
        length = tokens.ids.shape[1] if tokens.ids.known_shape else None
        self._fixed_length = length if isinstance(length, int) else None
        most = self._max_length(reading)
        file, tokenizer = _open_tokenizer(reading)
        self._padding = _padding_token(tokenizer)
        tokenizer.no_padding()
        if isinstance(source, Table):
            self._sides = self._encode_table(source, tokenizer, most, reading.in_pairs)
        elif reading.in_pairs:
            raise InputError("pairs need a table with the columns text and positive")
        else:
            self._sides = [_windows(read_text(source), tokenizer, most)]
        self.count = len(self._sides[0])
        self._lengths = np.max([[len(text.ids) for text in side] for side in self._sides], 0)
        self.longest = int(self._lengths.max())
        self.is_padded = self._lengths.min() < self.longest
        self._require_known_tokens(file, reading.table_sizes.get(tokens.ids))
        self.preprocessing = {"max_length": most}
        self.notes.append(f"tokenizer: {file}; the longest text has {self.longest} tokens")

    def _max_length(self, reading: Reading) -> int:
        limit = self._fixed_length or most_positions(reading.graph)
        if reading.max_length is None:
            usual = reading.preprocessing.get("max_length", self._fixed_length or MAX_LENGTH)
            return min(usual, limit or usual)
        if limit is not None and reading.max_length > limit:
            raise LegatoError(
                f"--max-length {reading.max_length} is past the model's {limit} tokens"
            )
        return reading.max_length

    def _encode_table(
        self, table: Table, tokenizer: Any, most: int, in_pairs: bool
    ) -> list[list[Encoded]]:
        texts: Sequence[Any] = table.role("text").texts()
        has_second = "text_pair" in table.roles
        if has_second:
            texts = list(zip(texts, table.roles["text_pair"].texts()))
        if most <= tokenizer.num_special_tokens_to_add(has_second):
            raise LegatoError(f"--max-length {most} leaves no room beside the special tokens")
        tokenizer.enable_truncation(most)
        sides, cut = [], 0
        for side in [texts, table.role("positive").texts()] if in_pairs else [texts]:
            encoded: list[Encoded] = []
            for start in range(0, len(side), _AT_ONCE):
                try:
                    results = tokenizer.encode_batch(side[start : start + _AT_ONCE])
                except Exception as error:  # it raises plain Exceptions
                    raise InputError(
                        f"cannot tokenize from {self.place(start)} on: {error}"
                    ) from None
                encoded += (
                    Encoded(np.array(r.ids, np.int32), np.array(r.type_ids, np.uint8))
                    for r in results
                )
                cut += sum(bool(result.overflowing) for result in results)
            sides.append(encoded)
        if cut:
            self.notes.append(f"texts that are cut to --max-length {most}: {cut:,}")
        return sides

    def _require_known_tokens(self, tokenizer: Path, size: int | None) -> None:
        for side in self._sides:
            for sample, text in enumerate(side):
                if not len(text.ids):
                    raise InputError(f"{self.place(sample)}: the text has no tokens")
                if size is not None and (token := text.ids.max()) >= size:
                    found = f"{self.place(sample)}: token {token} is out of range"
                    raise InputError(f"{found}, as the model has {size}; is {tokenizer} its own?")
        self._padding = self._padding if size is None or self._padding < size else 0

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, Tokens]:
        texts = [side[sample] for side in self._sides for sample in samples]
        shape = len(texts), self._fixed_length or self._lengths[among].max()
        mask = np.arange(shape[1]) < np.array([[len(text.ids)] for text in texts])
        tokens = Tokens(np.full(shape, self._padding), mask, np.zeros(shape, np.int64))
        tokens.ids[mask] = np.concatenate([text.ids for text in texts])
        tokens.types[mask] = np.concatenate([text.types for text in texts])
        return self._tokens.filled(tokens, self.inputs), tokens

    def _identity(self) -> str:
        digest = hashlib.sha256(self._lengths.tobytes())
        for array in (*(text.ids for side in self._sides for text in side), *self.labels.values()):
            digest.update(array.tobytes())
        return f"{digest.hexdigest()} {self.classes}"


def _open_tokenizer(reading: Reading) -> tuple[Path, Any]:
    remedy = 'pip install "tokenizers<1"'
    try:
        import tokenizers
    except ImportError:
        raise LegatoError(f"text needs tokenizers: {remedy}") from None
    if not tokenizers.__version__.startswith("0."):
        raise LegatoError(f"tokenizers {tokenizers.__version__} is not supported: {remedy}")
    file = reading.tokenizer or beside(reading.path, "tokenizer.json")
    if file is None:
        raise LegatoError("there is no tokenizer.json beside the model; name one with --tokenizer")
    file = file / "tokenizer.json" if file.is_dir() else file
    with about(str(file)):
        text = read_text(file)
        try:
            return file, tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # it raises plain Exceptions
            raise LegatoError(f"it is not a tokenizer.json: {error}") from None


def _padding_token(tokenizer: Any) -> int:
    """RoBERTa finds the padding by this token when it counts positions. Others use the mask."""
    if tokenizer.padding:
        return tokenizer.padding["pad_id"]
    return tokenizer.token_to_id("<pad>") or tokenizer.token_to_id("[PAD]") or 0


def _windows(text: str, tokenizer: Any, length: int) -> list[Encoded]:
    """A last window of one token is left out, since nothing follows that token."""
    tokenizer.no_truncation()
    ids = np.array(tokenizer.encode(text.replace("\r\n", "\n")).ids, np.int32)
    if min(len(ids), length) < 2 or not text.strip():
        raise InputError("a text needs at least two tokens, and so does --max-length")
    windows = (ids[start : start + length] for start in range(0, len(ids) - 1, length))
    return [Encoded(window, np.zeros(len(window), np.uint8)) for window in windows]
