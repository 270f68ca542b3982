"""Tables as text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from legato.messages import printable


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, never cut or wrapped. Those that hold numbers align to the right."""
    rows = list(rows)
    columns = []
    for title, *values in zip(header, *rows):
        cells = list(map(printable, (title, *values)))
        width = max(map(cell_len, cells))
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        is_numeric = all(isinstance(value, int | float) for value in values)
        columns.append([gap + c if is_numeric else c + gap for c, gap in zip(cells, gaps)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns))
