"""What a tuned file says of itself in `metadata_props`, and the files that lie beside a model."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from legato.data.text_files import read_text
from legato.errors import LegatoError, about
from legato.ir import Module

LABELS, PREPROCESSING, VERSION = "labels", "preprocessing", 1
_FORMAT = "legato-preprocessing"


def _entry(module: Module, key: str) -> Any:
    """None where another tool has put something other than JSON under the key."""
    text = next((e.value for e in module.header.metadata_props if e.key == key), "null")
    try:
        return json.loads(text)
    except ValueError:
        return None


def stored_preprocessing(module: Module) -> dict[str, Any]:
    found = _entry(module, PREPROCESSING)
    if not isinstance(found, dict) or found.pop("format", None) != _FORMAT:
        return {}
    if (version := found.pop("version", None)) != VERSION:
        raise LegatoError(f"its preprocessing has version {version}; this Legato reads {VERSION}")
    return found


def stored_classes(module: Module, path: Path | None) -> list[str] | None:
    """By Legato, by scikit-learn's exporter, or in Hugging Face's `config.json`."""
    if isinstance(names := _entry(module, LABELS), list):
        return list(map(str, names))
    for node in module.graph.nodes:
        if node.op == "ai.onnx.ml::ZipMap":
            given = node.attrs.get("classlabels_strings") or node.attrs.get("classlabels_int64s")
            return list(map(str, given or ())) or None
    config = beside(path, "config.json")
    try:
        by_number = read_json(config).get("id2label") if config else None
    except LegatoError:  # many programs have a file of that name
        return None
    if isinstance(by_number, dict) and by_number.get("0", "LABEL_0") != "LABEL_0":
        return [str(by_number.get(str(number))) for number in range(len(by_number))]
    return None


def with_metadata(
    module: Module, classes: list[str] | None, preprocessing: dict[str, Any], is_new_head: bool
) -> Module:
    """A new head makes the class names of the old one wrong, so they go."""
    entries = {} if classes is None else {LABELS: json.dumps(classes, ensure_ascii=False)}
    if preprocessing:
        entries[PREPROCESSING] = json.dumps({"format": _FORMAT, "version": VERSION} | preprocessing)
    stale = {*entries, LABELS} if is_new_head else set(entries)
    kept = {e.key: e.value for e in module.header.metadata_props if e.key not in stale}
    header = copy.deepcopy(module.header)
    onnx.helper.set_model_props(header, kept | entries)
    return replace(module, header=header)


def beside(model: Path | None, name: str) -> Path | None:
    """A file in the model's folder, or in its parent, as when the model lies in `onnx/`."""
    folders = () if model is None else model.absolute().parents[:2]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any]:
    with about(str(path)):
        try:
            found = json.loads(read_text(path))
        except ValueError as error:
            raise LegatoError(f"it is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise LegatoError("it is not a JSON object")
        return found
