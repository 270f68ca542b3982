"""`predict`, into memory or into a file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from legato.api.keywords import filled, takes_fields
from legato.api.model import Model, load
from legato.data.opening import Source
from legato.data.row_files import ROW_FILES, require_table_file, writing_rows
from legato.errors import LegatoError
from legato.frontends import files
from legato.frontends.extensions import ARRAYS
from legato.frontends.ledger import inputs_guarded
from legato.messages import Names, listed
from legato.predicting.array_files import writing_arrays
from legato.predicting.options import PredictOptions
from legato.predicting.predictions import Predictions, joined
from legato.predicting.predictor import Predictor
from legato.progress import SILENT, Progress


@takes_fields(PredictOptions)
def predict(
    model: files.Source | Model,
    data: Source | None = None,
    *,
    text: Names = None,
    output: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
    **keywords: Any,
) -> Predictions | None:
    """A model's outputs by name, for data without labels. Their `table` has the predictions.

    The keywords are the flags of `legato predict`. With `output`, the results go to that file
    instead, so that they need not fit in memory.
    """
    options, source = filled(PredictOptions, keywords), source_of(data, text)
    if output is None:
        return joined(list(_predictor(model, options).windows(source, progress)))
    predict_to_file(model, source, Path(output), options, progress)
    return None


def source_of(data: Source | None, text: Names) -> Source:
    if (data is None) == (text is None):
        raise LegatoError("give either --data or --text")
    return {"text": listed(text)} if data is None else data


def predict_tables(
    model: files.Source | Model, data: Source, options: PredictOptions, progress: Progress
) -> Iterator[dict[str, list[Any]]]:
    """The table of predictions, some rows at a time."""
    predictor = _predictor(model, options)
    progress.note(str(predictor.meaning))
    return (window.table for window in predictor.windows(data, progress))


def predict_to_file(
    model: files.Source | Model,
    data: Source,
    out: Path,
    options: PredictOptions,
    progress: Progress,
) -> int:
    """Returns the number of samples."""
    with inputs_guarded():
        require_table_file(out, (*ROW_FILES, ARRAYS))
        predictor, count = _predictor(model, options), 0
        is_arrays = out.suffix.lower() == ARRAYS
        if not is_arrays:
            predictor.meaning.require_flat()
            progress.note(str(predictor.meaning))
        writing: Any = writing_arrays if is_arrays else writing_rows
        with writing(out) as add:
            for window in predictor.windows(data, progress):
                add(window if is_arrays else window.table)
                count += window.count
    return count


def _predictor(model: files.Source | Model, options: PredictOptions) -> Predictor:
    model = load(model)
    return Predictor(model.module, None if model.source is None else Path(model.source), options)
