"""A target as a file, with comments for the person who reads it."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from legato.legalize.targets.keys import Span
from legato.legalize.targets.target import BUILT_IN, KEYS, Target
from legato.legalize.targets.target_file import VERSION

Place = tuple[str, ...]  # in a file, such as ("opset",), ("deny", "Erf"), or () for its start
Comments = Mapping[Place, str]

_WIDTH, _INDENT = 100, "    "


def target_text(target: Target, base: Target | None, comments: Comments) -> str:
    """A file that extends `base` with the keys in which the target differs from it."""
    lines = [*_comment(comments, ()), f"version = {VERSION}"]
    if base is not None:
        lines.append(f"extends = {_inline(base.name)}")
    for name, (field, key) in KEYS.items():
        value = getattr(target, field)
        if value == getattr(base or BUILT_IN["onnx"], field):
            continue
        lines += ("", *_comment(comments, (name,)))
        if key.toml_type is dict:
            lines.append(f"[{name}]")
            for op in sorted(value):
                lines += _assignment((name, op), key.write(value[op]), comments)
        else:
            lines += _assignment((name,), key.write(value), comments)
    return "\n".join(lines) + "\n"


def _assignment(place: Place, value: Any, comments: Comments) -> Iterator[str]:
    """A list gets a line for each item if any has a comment, and a long set is wrapped."""
    name, text = _name(place[-1]), _inline(value)
    items = sorted(value, key=str) if isinstance(value, frozenset) else value
    if isinstance(items, list) and any((*place, item) in comments for item in items):
        yield f"{name} = ["
        for item in items:
            yield from _comment(comments, (*place, item), _INDENT)
            yield f"{_INDENT}{_inline(item)},"
        yield "]"
    elif isinstance(value, frozenset) and len(name + text) > _WIDTH - len(" = "):
        yield from (f"{name} = [", *_wrapped(text[1:-1], _INDENT, _INDENT), "]")
    else:
        yield f"{name} = {text}"


def _inline(value: Any) -> str:
    if isinstance(value, Span):
        value = value._asdict()
    elif isinstance(value, frozenset):
        value = sorted(value, key=str)
    elif isinstance(value, np.dtype):
        value = "string" if value.kind == "O" else value.name
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_name(k)} = {_inline(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", " ")


def _name(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else _inline(name)


def _comment(comments: Comments, place: Place, indent: str = "") -> list[str]:
    printable = "".join(c if c.isprintable() else " " for c in comments.get(place, ""))
    return _wrapped(printable, f"{indent}# ", f"{indent}#   ")


def _wrapped(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
