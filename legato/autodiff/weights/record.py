"""What a rewrite knew of the weights, and its result no longer shows: a file's `legato.weights`."""

import copy
import json
from dataclasses import asdict, dataclass, field, replace

import onnx

from legato.errors import LegatoError
from legato.ir import Module

KEY, VERSION = "legato.weights", 1


@dataclass(frozen=True)
class WeightsRecord:
    """All is by the names of tensors and nodes. `docs/weights.md` gives the format."""

    trained: list[str] = field(default_factory=list)
    frozen: dict[str, str] = field(default_factory=dict)  # with the reason
    # Arrays that are no longer one weight each, and what became of them.
    entangled: dict[str, str] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # weights that were folded into constants
    rounded: list[str] = field(default_factory=list)  # quantized ops, in plain arithmetic
    overridden: list[str] = field(default_factory=list)  # nodes with a user's gradient, likewise
    batch_normalized: list[str] = field(default_factory=list)  # norms in training mode, likewise


def read_record(module: Module) -> WeightsRecord:
    text = next((entry.value for entry in module.header.metadata_props if entry.key == KEY), None)
    if text is None:
        return WeightsRecord()
    try:
        found = json.loads(text)
        if (version := found.pop("version")) != VERSION:
            raise LegatoError(f"its '{KEY}' has version {version}; this Legato reads {VERSION}")
        record = WeightsRecord(**found)
        for name, blank in asdict(WeightsRecord()).items():
            part = getattr(record, name)
            texts = [*part, *(part.values() if isinstance(part, dict) else ())]
            if type(part) is not type(blank) or not all(isinstance(text, str) for text in texts):
                raise TypeError(name)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise LegatoError(f"its metadata '{KEY}' is damaged; write the file again") from None
    return record


def with_record(module: Module, record: WeightsRecord) -> Module:
    """An empty one is not written."""
    entries = {entry.key: entry.value for entry in module.header.metadata_props}
    parts = {name: part for name, part in asdict(record).items() if part}
    if entries.pop(KEY, None) is None and not parts:
        return module
    if parts:
        entries[KEY] = json.dumps({"version": VERSION} | parts, ensure_ascii=False)
    header = copy.deepcopy(module.header)
    onnx.helper.set_model_props(header, entries)
    return replace(module, header=header)
