"""`legato predict`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from legato.cli import feeds, options, output
from legato.cli.data_flags import reading_flags
from legato.cli.output import Result
from legato.columns import table
from legato.predicting.options import ANSWERS, PredictOptions

_PAGE = 1000  # rows that are aligned together
_WIDEST = 60  # characters of one of the user's cells
_LONGEST = 4  # numbers of a vector
_RESULTS = ("tokens", "prediction", "probability")


@options.command(example="legato predict classifier.onnx --data new.csv -o labels.csv")
@options.model
@click.option(
    "--data", type=options.FILE,
    help="What `train` takes, without labels; also an image, an .npy, or a text on each line of "
    "a .txt file.",
)  # fmt: skip
@click.option("--text", multiple=True, help="A text, in place of --data. May be repeated.")
@options.out(
    required=False, help="A .csv, .tsv or .jsonl for the rows, or an .npz for the outputs."
)
@click.option(
    "--of", multiple=True, metavar="NAME",
    help="The tensors to compute. The table shows the first of floats.  [default: the outputs]",
)  # fmt: skip
@click.option(
    "--answer", type=click.Choice(ANSWERS),
    help="Whether that scores one class or any number of them, or is plain numbers.  "
    "[default: as the model says]",
)  # fmt: skip
@reading_flags
@feeds.threads
def predict(
    model: Path, data: Path | None, text: Sequence[str], out: Path | None, **flags: Any
) -> Result:
    """Label new texts, rows or pictures."""
    from legato.api.prediction import predict_tables, predict_to_file, source_of
    from legato.cli.progress import Display
    from legato.data.row_files import records

    source, how = source_of(data, text or None), PredictOptions(**flags)
    with Display() as shown:
        if out is not None:
            count = predict_to_file(model, source, out, how, shown)
            return Result({"samples": count, "output": out}, f"samples: {count:,}\nwrote {out}")
        tables = predict_tables(model, source, how, shown)
        if click.get_current_context().params["as_json"]:
            rows = [row for columns in tables for row in records(columns)]
            return Result({"samples": len(rows), "output": None, "rows": rows}, "")
        for page in _pages(tables):
            with shown.paused():
                output.show(page)
    return Result(None, "")


def _pages(tables: Iterable[dict[str, list[Any]]]) -> Iterator[str]:
    rows: list[Any] = []
    for columns in tables:
        if len(rows) >= _PAGE:
            yield table(list(columns), rows)
            rows = []
        rows += zip(*([_cell(name, c) for c in cells] for name, cells in columns.items()))
    yield table(list(columns), rows)


def _cell(column: str, cell: Any) -> object:
    if column not in _RESULTS:
        text = "" if cell is None else str(cell)
        return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."
    if isinstance(cell, list):
        return ", ".join(str(_cell(column, each)) for each in cell)
    if getattr(cell, "ndim", 0):
        first = _cell(column, list(cell.flat[:_LONGEST]))
        return (
            first if cell.size <= _LONGEST else f"{first}, ... ({' x '.join(map(str, cell.shape))})"
        )
    if cell is None or isinstance(cell, str | int):
        return "" if cell is None else cell
    return f"{cell:.3f}" if column == "probability" else str(cell)
