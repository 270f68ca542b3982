"""What `inspect` finds, as data and as text."""

from typing import Any

from legato.columns import table
from legato.inputs.sizes import show_sizes
from legato.messages import printable

_MOST_OPTIONAL = 8  # inputs with a default that are listed
_LONGEST_NOTE = 72  # characters of a value of the metadata that are shown


class Inspection(dict[str, Any]):
    """What `legato inspect --json` prints. As a string, it is what the command prints without."""

    def __str__(self) -> str:
        parts = [
            f"{self['model'] or 'model'}: {_summary(self)}",
            table(("", "name", "type"), _signature_rows(self)),
            table(("op", "nodes"), self["ops"].items()),
        ]
        if notes := _metadata_rows(self):
            parts.insert(2, table(("metadata", "value"), notes))
        if "layers" in self:
            parts.append(_layers_text(self))
        if "target" in self:
            parts.append(_refusals_text(self))
        if "graph" in self:
            parts.append("\n".join(map(printable, self["graph"])))
        return "\n\n".join(parts)


def _summary(data: dict[str, Any]) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items())
    producer = f"; from {data['producer']}" if data["producer"] else ""
    cost = "its FLOPs are not known, as its shapes are not"
    if data["flops"] is not None:
        sizes = f" at {show_sizes(data['flops_at'])}" if data["flops_at"] else ""
        bound = "" if data["flops_are_whole"] else "at least "
        cost = f"{bound}{_scaled(data['flops'])}FLOP{sizes}"
    weights = f"{data['parameters']:,} parameters in {_scaled(data['weight_bytes'])}B"
    versions = f"{opsets}; IR {data['ir_version']}{producer}"
    return f"{versions}\n{data['nodes']:,} nodes; {weights}; {cost}"


def _scaled(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}"


def _signature_rows(data: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Old files list every weight among the inputs, so many defaults are only counted."""
    rows = [("input", x["name"], x["type"]) for x in data["inputs"] if not x["has_default"]]
    optional = [("optional", x["name"], x["type"]) for x in data["inputs"] if x["has_default"]]
    if len(optional) > _MOST_OPTIONAL:
        optional = [("optional", f"{len(optional)} with defaults", "")]
    return rows + optional + [("output", y["name"], y["type"]) for y in data["outputs"]]


def _metadata_rows(data: dict[str, Any]) -> list[tuple[str, str]]:
    """A value may be a whole tokenizer, so only its start is shown."""

    def shortened(text: str) -> str:
        line = " ".join(text[: 4 * _LONGEST_NOTE].split())
        if len(text) <= _LONGEST_NOTE:
            return line
        return f"{line[: _LONGEST_NOTE - 16]}... ({_scaled(len(text.encode()))}B)"

    described = [("description", data["description"])] if data["description"] else []
    return [(key, shortened(value)) for key, value in (*described, *data["metadata"].items())]


def _layers_text(data: dict[str, Any]) -> str:
    layers = data["layers"]
    columns = {
        "layer": [layer["name"] for layer in layers],
        "op": [layer["op"] for layer in layers],
        "result": [", ".join(layer["results"]) for layer in layers],
    }
    for title in ("parameters", "FLOPs", "bytes"):
        counts = (layer[title.lower()] for layer in layers)
        cells = ["?" if count is None else f"{count:,}" for count in counts]
        width = max(map(len, (title, *cells)))
        columns[title.rjust(width)] = [cell.rjust(width) for cell in cells]
    if "target" in data:
        columns["legal"] = ["yes" if layer["is_legal"] else "no" for layer in layers]
    return table(list(columns), zip(*columns.values()))


def _refusals_text(data: dict[str, Any]) -> str:
    rows = [(entry["op"], len(entry["nodes"]), entry["reason"]) for entry in data["refused"]]
    if not rows and not data["obstacle"]:
        return f"target '{data['target']}' refuses nothing"
    listed = table((f"refused by '{data['target']}'", "nodes", "because"), rows)
    return f"{listed}\n{data['obstacle'] or '`legato legalize` can rewrite them all'}"
