"""The Markdown tables that the benchmarks print, and that `all.py` reads back."""

import re
import statistics
import sys

from timing import PairedTimes

MEAN = "Geometric mean"


class Ratio(float):
    """A cell that has two decimals, and counts in its column's geometric mean."""


Cell = str | float


class MarkdownTable:
    """Prints each row as it comes. The first columns are labels, and the others are figures."""

    def __init__(self, *header: str, labels: int = 1) -> None:
        self.rows: list[tuple[Cell, ...]] = []
        alignments = "---|" * labels + "---:|" * (len(header) - labels)
        print(f"\n| {' | '.join(header)} |\n|{alignments}", flush=True)

    def add(self, label: str, *cells: Cell) -> None:
        self.rows.append(cells)
        print(f"| {' | '.join(map(_text, (label, *cells)))} |", flush=True)

    def add_means(self) -> None:
        columns = [[x for x in column if isinstance(x, Ratio)] for column in zip(*self.rows)]
        self.add(MEAN, *(Ratio(statistics.geometric_mean(x)) if x else "" for x in columns))


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Ratio):
        return f"{cell:.2f}"
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"


def time_cells(times: PairedTimes, per_second: float = 1e3) -> tuple[float, float, Ratio]:
    """Each side's time, in milliseconds by default, and their ratio."""
    return times.ours * per_second, times.theirs * per_second, Ratio(times.ratio)


def within(what: str, figure: float, limit: float) -> bool:
    if figure > limit:
        print(f"{what} is {figure:.3g}, over its limit of {limit}", file=sys.stderr)
    return figure <= limit


def tables_in(output: str) -> str:
    """The tables of a script's output, without whatever its libraries printed."""
    rows = "".join(re.findall(r"^\|.*\n", output, re.MULTILINE))
    return re.sub(r"\n(?=.*\n\|---)", "\n\n", rows)  # a blank line before each later header


def cells(table: str, title: str) -> dict[str, str]:
    """Those under a title, by the labels of their rows."""
    lines = table.splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: row[header.index(title)] for row in rows}


def column(table: str, title: str) -> dict[str, float]:
    return {label: float(cell) for label, cell in cells(table, title).items()}
