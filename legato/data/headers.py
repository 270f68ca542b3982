"""Which of a .csv file's first lines is its header, below any title, comments or `sep=` line."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from legato.data.sheet import is_number, key_of
from legato.errors import InputError

_SEPARATORS = ",;\t|"
_LONGEST_TITLE = 5  # lines, above a single column, whose rows look the same
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)


class Line(NamedTuple):
    number: int
    separator: str
    cells: list[str]  # without the empty ones at its end

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")

    @property
    def is_numeric(self) -> bool:
        return 2 * sum(map(is_number, self.cells)) > sum(map(bool, self.cells))

    @property
    def is_numbering(self) -> bool:
        """Whether it counts from 0, as pandas does for columns that have no names."""
        names = [cell for cell in self.cells if cell]
        return len(self.cells) > 1 and names == list(map(str, range(len(names))))

    def is_shaped_like(self, other: "Line") -> bool:
        return (self.separator, len(self.cells)) == (other.separator, len(other.cells))


def find_header(texts: Sequence[str], usual: str, expected: Collection[str]) -> Line:
    """`usual` is the separator of the file's extension, and `expected` has keys of columns."""
    lines = _split(texts, usual)
    if not lines:
        raise InputError("it has no rows")
    return _by_names(lines, expected) or _above_numbers(lines)


def _split(texts: Sequence[str], usual: str) -> list[Line]:
    """Each on its own, since a title need not balance its quotes."""
    lines, separators = list[Line](), usual + _SEPARATORS
    for number, text in enumerate(texts, 1):
        if not lines and (hint := _EXCELS_HINT.fullmatch(text.rstrip("\n"))):
            separators = hint[1]
            continue
        separator = max(separators, key=re.sub(r'"[^"]*"', "", text).count)
        found = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        cells = [cell.strip() for cell in found]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append(Line(number, separator, cells))
    return lines


def _by_names(lines: list[Line], expected: Collection[str]) -> Line | None:
    """The first line with the most expected names, unless it may be a row that holds one."""

    def known(line: Line) -> int:
        return len({key for key in map(key_of, line.cells) if key in expected})

    header = max(lines, key=lambda line: (known(line), not line.is_comment))
    if not known(header):
        return None
    index = lines.index(header)
    below = lines[index + 1 :]
    alike = [x for x in lines[:index] if x.is_shaped_like(header) and not x.is_comment]
    if len(header.cells) == 1 or not alike:
        return header if len(alike) <= _LONGEST_TITLE else None
    is_set_off = alike[-1].number < header.number - 1
    if known(header) == 1 and not is_set_off and not (below and below[0].is_numeric):
        return None
    seen = {pair for line in below for pair in enumerate(line.cells) if pair[1]}
    for line in alike:
        if line.is_numeric or not seen.isdisjoint(enumerate(line.cells)):
            found = f"line {line.number} looks like a row, but the header is on line"
            raise InputError(f"{found} {header.number}; move the header up, or delete that line")
    return header


def _above_numbers(lines: list[Line]) -> Line:
    """The first line that is as wide as most, above the first row of numbers."""
    ((width, _),) = Counter(len(line.cells) for line in reversed(lines)).most_common(1)
    above = []
    for line in lines:
        is_wide = len(line.cells) >= width
        if is_wide and line.is_numeric and not line.is_numbering:
            break
        if is_wide and not line.is_comment:
            return line
        above.append(line)
    if not above or (len(above[-1].cells) == 1 < width):
        found = f"line {lines[len(above)].number} holds numbers, and there is no header above it"
        raise InputError(f"{found}; add a line that names the columns")
    return above[-1]
