"""What a tuned file says of itself in `metadata_props`. `docs/preparation.md` gives the format."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from legato.data.companions import CONFIG, GENAI_CONFIG, Companions
from legato.data.reading import Reading
from legato.errors import LegatoError
from legato.ir import Module

LABELS, PREPROCESSING, VERSION = "labels", "preprocessing", 2
_NORMALIZED = "normalized_inputs"
_FORMAT = "legato-preprocessing"
_FILE = f"{PREPROCESSING}/"  # before the name of a file that the model carries

# Version 1 did not record these, since it always prepared data so.
_TOKENS_OF_VERSION_1 = {
    "pad_token_id": None,
    "padding_side": "right",
    "padded_length": None,
    "pad_to_multiple_of": None,
    "truncation_side": "right",
    "truncation_strategy": "longest_first",
    "first_position": 0,
}
_TONES_OF_VERSION_1 = {"heeds_alpha": False, "whites": {"uint16": 65535}}


def _entry(module: Module, key: str) -> Any:
    """None where another tool has put something other than JSON under the key."""
    text = next((e.value for e in module.header.metadata_props if e.key == key), "null")
    try:
        return json.loads(text)
    except ValueError:
        return None


def stored_preprocessing(module: Module) -> dict[str, Any]:
    """The record of any release, as this one writes it, with the carried files under "files"."""
    found = _entry(module, PREPROCESSING)
    if not isinstance(found, dict) or found.pop("format", None) != _FORMAT:
        return {}
    version = found.pop("version", None)
    if version == 1:
        return from_version_1(found)
    if version != VERSION:
        reads = f"this Legato reads 1 to {VERSION}; upgrade it"
        raise LegatoError(f"its preprocessing has version {version}, and {reads}")
    return found | {"files": carried_files(module)}


def from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    if "image" in record:
        return record | {"tones": _TONES_OF_VERSION_1}
    return record if "columns" in record else record | {"tokens": _TOKENS_OF_VERSION_1}


def carried_files(module: Module) -> dict[str, str]:
    entries = (e for e in module.header.metadata_props if e.key.startswith(_FILE))
    return {entry.key.removeprefix(_FILE): entry.value for entry in entries}


def files_to_carry(reading: Reading) -> dict[str, str]:
    """Those for the kinds of input that the model takes, whatever it is trained on."""
    takes_images = any(
        len(x.known_shape or ()) >= 4 for x in reading.inputs if x not in reading.tokens.roles
    )
    return reading.companions.to_carry(reading.tokens.ids is not None, takes_images)


def stored_classes(module: Module, path: Path | None) -> list[str] | None:
    """By Legato, by scikit-learn's exporter, or in Hugging Face's `config.json`."""
    if isinstance(names := _entry(module, LABELS), list):
        return list(map(str, names))
    for node in module.graph.nodes:
        if node.op == "ai.onnx.ml::ZipMap":
            given = node.attrs.get("classlabels_strings") or node.attrs.get("classlabels_int64s")
            return list(map(str, given or ())) or None
    stored = stored_preprocessing(module)
    if "head" in stored:  # which is not the one that a config describes
        return None
    by_number = Companions(path, stored.get("files", {})).settings(CONFIG).get("id2label")
    if isinstance(by_number, dict) and by_number.get("0", "LABEL_0") != "LABEL_0":
        return [str(by_number.get(str(number))) for number in range(len(by_number))]
    return None


def with_metadata(
    module: Module, classes: list[str] | None, preprocessing: dict[str, Any], is_new_head: bool
) -> Module:
    """A new head makes the class names of the old one wrong, and generating impossible."""
    entries = {} if classes is None else {LABELS: json.dumps(classes, ensure_ascii=False)}
    record = dict(preprocessing)
    files = {_FILE + name: text for name, text in record.pop("files", {}).items()}
    if record or files:
        entries[PREPROCESSING] = json.dumps({"format": _FORMAT, "version": VERSION} | record)
    stale = {*entries, LABELS} if is_new_head else set(entries)
    kept = {e.key: e.value for e in module.header.metadata_props if e.key not in stale}
    properties = kept | entries | files
    if is_new_head:
        properties.pop(_FILE + GENAI_CONFIG, None)
    header = copy.deepcopy(module.header)
    onnx.helper.set_model_props(header, properties)
    return replace(module, header=header)


def normalized_inputs(module: Module) -> dict[str, Any]:
    """The `mean` and `std` by which the graph normalizes each of these inputs itself."""
    found = _entry(module, _NORMALIZED)
    return found if isinstance(found, dict) else {}


def with_normalized_inputs(
    module: Module, added: Mapping[str, Any], renamed: Mapping[str, str]
) -> Module:
    records = normalized_inputs(module) | dict(added)
    if not records:
        return module
    text = json.dumps({renamed.get(name, name): record for name, record in records.items()})
    header = copy.deepcopy(module.header)
    properties = {entry.key: entry.value for entry in header.metadata_props}
    onnx.helper.set_model_props(header, properties | {_NORMALIZED: text})
    return replace(module, header=header)
