"""Reading .csv and .tsv files.

Some programs put the cells of a .tsv in quotes, as in a .csv, and to others a quote is a character
like any other. A file is read in the second way if the first fails, or would swallow rows.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from legato.data.headers import find_header
from legato.data.sheet import Row, Sheet, is_number
from legato.data.text_files import TextFile
from legato.errors import InputError

_HEAD = 200  # lines, which must hold the header, and which show what rows look like
_LONGEST_CELL = 2**31 - 1
_NO_SEPARATOR = "\0"
_QUOTING = 'a quoted cell must end in a quote, and has "" for each quote within'
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class _StrayQuoteError(InputError):
    """A quote that opens no quoted cell."""


class _Record(NamedTuple):
    line: int
    cells: list[str]
    texts: list[str]  # the lines that it spans


def read_delimited(path: Path, expected: Collection[str], trusts_quotes: bool = False) -> Sheet:
    """`expected` has the keys of columns by which the header is known."""
    csv.field_size_limit(_LONGEST_CELL)
    file = _Delimited(path, expected, trusts_quotes)
    try:
        return file.sheet()
    except _StrayQuoteError:
        if not file.may_be_unquoted:
            raise
    file.is_quoted = False
    return file.sheet()


class _Delimited:
    def __init__(self, path: Path, expected: Collection[str], trusts_quotes: bool) -> None:
        self.file, self.trusts_quotes = TextFile(path), trusts_quotes
        head = list(itertools.islice(self.file.lines(), _HEAD))
        header = find_header(head, "\t" if path.suffix.lower() == ".tsv" else ",", expected)
        self.start, text = header.number, head[header.number - 1]
        self.has_tabs = header.separator == "\t"
        self.separator = header.separator if header.separator in text else _NO_SEPARATOR
        self.may_be_unquoted = self.has_tabs and '"' not in text
        self.is_quoted = True
        self.notes = self.file.notes
        if any(text.strip(f"{header.separator} \n") for text in head[: self.start - 1]):
            self.notes.append(
                f"{path.name}: the lines above the header, on line {self.start}, go unread"
            )

    def sheet(self) -> Sheet:
        """It reads all rows once, so that a bad one is refused before any work is done."""
        count, marks = 0, set[str]()
        for row in self._rows():
            count += 1
            if "other" not in marks:
                marks.update(
                    _decimal_mark(cell) for cell in row.cells if "," in cell or "." in cell
                )
        names = next(self._records()).cells
        names[0] = names[0].removeprefix("# ")  # as NumPy writes a header
        header, has_commas = (
            f"the header on line {self.start}",
            marks & {"comma", "other"} == {"comma"},
        )
        return Sheet(header, names, count, self._rows, self.notes, has_commas)

    def _records(self) -> Iterator[_Record]:
        """Those that are not empty, from the header on."""
        texts: list[str] = []

        def lines() -> Iterator[str]:
            for text in itertools.islice(self.file.lines(), self.start - 1, None):
                texts.append(text)
                yield text

        line = self.start
        reader = csv.reader(
            lines(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for found in reader:
                if any(cells := [cell.strip() for cell in found]):
                    yield _Record(line, cells, texts.copy())
                line += len(texts)
                texts.clear()
        except csv.Error as error:
            raise _StrayQuoteError(f"line {line}: {error}; {_QUOTING}") from None

    def _rows(self) -> Iterator[Row]:
        records = self._records()
        names = next(records).cells
        head = list(itertools.islice(records, _HEAD))
        seen = {pair for record in head for pair in enumerate(record.cells) if pair[1]}
        least = len(names) - names.count("")
        for record in itertools.chain(head, records):
            line, cells, texts = record
            if len(texts) > 1 and not self.trusts_quotes:
                self._require_one_row(record, len(names), seen)
            if len(cells) < least or any(cells[len(names) :]):
                raise self._ragged(record, len(names))
            if cells == names and len(names) > 1:
                raise InputError(f"line {line} repeats the header")
            yield Row(f"line {line}", (cells + [""] * len(names))[: len(names)])

    def _ragged(self, record: _Record, width: int) -> InputError:
        found = f"line {record.line} has {len(record.cells)} cells"
        found += f", but the header on line {self.start} has {width}"
        if len(record.cells) < width:
            joins_cells = self.has_tabs and self.separator in "".join(record.cells)
            kind = _StrayQuoteError if joins_cells else InputError
            return kind(f"{found}; complete the row, or delete the line")
        remedy = f"put a cell that holds {self.separator!r} in quotes, as with a decimal comma"
        return InputError(f"{found}; {remedy}")

    def _require_one_row(self, record: _Record, width: int, seen: set[tuple[int, str]]) -> None:
        """A quoted cell may span lines. But if each is a whole row, two stray quotes have met.

        Texts hold commas, so with those the lines must also share cells with `seen`, as labels do.
        """
        rows = [text.split(self.separator) for text in record.texts if text.strip()]
        if any(len(row) != width for row in rows):
            return
        pairs = ([(i, cell.strip()) for i, cell in enumerate(row)] for row in rows)
        are_familiar = width > 1 and 3 * sum(not seen.isdisjoint(p) for p in pairs) > 2 * len(rows)
        last = record.line + len(record.texts) - 1
        found = f"line {record.line}: a quote joins the lines up to {last}, which look like rows"
        message = f"{found}; if they are, quote that cell and double its quotes; if not, use .jsonl"
        if are_familiar or (self.has_tabs and width > 1 and len(rows) > 2):
            raise _StrayQuoteError(message)
        if self.has_tabs:
            raise InputError(message)


def _decimal_mark(cell: str) -> str:
    """What a cell tells of how the file writes numbers. `1,234` tells nothing."""
    if _DECIMAL_COMMA.fullmatch(cell):
        return "" if _THOUSANDS.fullmatch(cell) else "comma"
    return "other" if is_number(cell) else ""
