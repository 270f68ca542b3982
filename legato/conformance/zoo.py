"""Folders in the model zoo's layout: a model, and `test_data_set_N/input_M.pb` beside it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from legato.comparing.oracle import OracleError
from legato.conformance.compare import Comparison
from legato.conformance.report import Report, Trial
from legato.errors import InputError, ModelError, about
from legato.frontends.arrays import read_arrays
from legato.inputs.feeding import read_inputs

STORED = "the stored outputs"
_USUAL = "model.onnx"
_DATA_SET = r"test_data_set_(\d+)"


def _onnx_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix.lower() == ".onnx")
    return sorted(file for file in files if not (file.name.startswith(".") or file.is_dir()))


def model_in(folder: Path) -> Path:
    models = _onnx_files(folder)
    if folder / _USUAL in models:
        return folder / _USUAL
    if len(models) != 1:
        raise ModelError(f"{folder}: it must hold one .onnx file, and holds {len(models)}")
    return models[0]


def models_under(path: Path) -> list[Path]:
    """A model itself, or the .onnx files and zoo folders in a folder, however deep."""
    if not path.is_dir():
        return [path]
    found, seen = list[Path](), set[Path]()
    for name, inner, _ in os.walk(path, onerror=_raise, followlinks=True):
        if (real := (folder := Path(name)).resolve()) in seen:  # by way of a link
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        models = _onnx_files(folder)
        if _numbered(folder, _DATA_SET):  # which are for the one that `model_in` takes
            others = models if folder / _USUAL in models else []
            models = [folder, *(model for model in others if model.name != _USUAL)]
        found += models
    if not found:
        raise ModelError(f"{path}: it holds no .onnx file")
    return sorted(found)


def _raise(error: OSError) -> None:
    """A folder that cannot be read would be left out without a word."""
    raise ModelError(f"cannot read {error.filename}: {error.strerror}")


def _numbered(folder: Path, pattern: str) -> list[Path]:
    matches = ((re.fullmatch(pattern, file.name), file) for file in folder.iterdir())
    return [file for _, file in sorted((int(match[1]), file) for match, file in matches if match)]


def _read_tensor(file: Path) -> np.ndarray:
    with about(str(file)):
        return next(iter(read_arrays(file).values()))


def run_data_sets(comparison: Comparison, folder: Path) -> Report:
    """Legato is held to the oracle and to the stored outputs. Either will do if one is missing."""
    data_sets = _numbered(folder, _DATA_SET)
    if not data_sets:
        return comparison.run()
    for data_set in data_sets:
        sources = [str(file) for file in _numbered(data_set, r"input_(\d+)\.pb")]
        feeds = read_inputs(comparison.model.graph, sources)
        stored = [] if comparison.against else _numbered(data_set, r"output_(\d+)\.pb")
        trials = comparison.report.trials
        try:
            comparison.add(data_set.name, feeds)
        except OracleError as error:
            if not stored:
                raise
            comparison.note(f"only {STORED} were compared, since {' '.join(str(error).split())}")
            comparison.report.oracle = STORED
        else:
            if not comparison.report:
                break
        if stored and not (trials and trials[-1].random_nodes):
            trials.append(_stored_trial(comparison, feeds, stored))
        if not comparison.report:
            comparison.report.oracle = STORED
            break
    else:
        comparison.report.unchecked += comparison.coverage.unchecked(is_given=True)
    return comparison.report


def _stored_trial(comparison: Comparison, feeds: Mapping[str, object], files: list[Path]) -> Trial:
    case = comparison.case(feeds).at_own_precision()
    names, folder = case.ours.outputs, files[0].parent.name
    stored = {int(file.stem.removeprefix("output_")): file for file in files}
    if (count := max(stored) + 1) > len(names):
        raise InputError(f"{folder} holds {count} outputs, and the model has {len(names)}")
    got, expected = case.got(), {names[i]: _read_tensor(file) for i, file in stored.items()}
    trial = Trial.of(f"{STORED} of {folder}", case.differences(got, expected))
    if not trial.agrees:
        trial.is_rounding = case.is_rounding(got, expected)
        trial.agrees = trial.is_rounding and case.tolerance.is_default
    if not trial.agrees and comparison.report.oracle != STORED:
        trial.notes.append(f"{comparison.report.oracle} agrees with Legato, and not with these")
    return trial
