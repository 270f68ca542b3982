"""Target files: finding one by name, reading it, and writing one with comments."""

import functools
import json
import os
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from legato.errors import LegatoError, about
from legato.frontends.formats import decode
from legato.frontends.ledger import note_input
from legato.ir import schemas
from legato.legalize.targets.keys import FileKey, Span
from legato.legalize.targets.target import BUILT_IN, KEYS, Target
from legato.messages import suggestion

Place = tuple[str, ...]  # in a file, such as ("opset",), ("deny", "Erf"), or () for its start
Comments = Mapping[Place, str]

VERSION = 1
_WIDTH, _INDENT = 100, "    "
_SHIPPED = Path(__file__).with_name("shipped")


def find_target(name: str | os.PathLike[str]) -> Target:
    return _find(os.fspath(name), ())


def target_names() -> list[str]:
    return [*BUILT_IN, *sorted(path.stem for path in _SHIPPED.glob("*.toml"))]


@functools.cache
def _shipped(name: str) -> Target:
    return replace(_find(str(_SHIPPED / f"{name}.toml"), ()), name=name)


def _find(name: str, heirs: tuple[Path, ...]) -> Target:
    """`heirs` are the files that extend it, and the last of them says where paths start."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name in target_names():
        return _shipped(name)
    path = heirs[-1].parent / name if heirs else Path(name)
    if path.suffix.lower() != ".toml" and not path.is_file():
        choices = [*target_names(), "FILE.toml"]
        raise LegatoError(f"there is no target '{name}'{suggestion(name, choices)}")
    with about(str(path)):
        if any(path.resolve() == heir.resolve() for heir in heirs):
            raise LegatoError("it extends itself")
        settings = _read(path)
        _check_version(FileKey(int).parsed("version", settings.pop("version", VERSION)))
        extends = FileKey(str).parsed("extends", settings.pop("extends", "onnx"))
        with about("extends"):
            base = _find(extends, (*heirs, path))
        return _extended(replace(base, name=name), settings)


def _read(path: Path) -> dict[str, Any]:
    note_input(path)
    try:
        return tomllib.loads(decode(path.read_bytes()))
    except OSError as error:
        raise LegatoError(f"cannot read it: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise LegatoError(f"it is not valid TOML: {error}") from None


def _check_version(version: int) -> None:
    if version != VERSION:
        remedy = "; upgrade Legato" if version > VERSION else ""
        raise LegatoError(f"it has version {version}, and Legato reads version {VERSION}{remedy}")


def _extended(base: Target, settings: dict[str, Any]) -> Target:
    own, changes = {}, {}
    for name, given in settings.items():
        if name not in KEYS:
            choices = ["version", "extends", *KEYS]
            raise LegatoError(f"there is no key '{name}'{suggestion(name, choices)}")
        own[name] = KEYS[name].parsed(name, given)
        changes[name] = KEYS[name].joined(getattr(base, name), own[name])
    target = replace(base, **changes)
    if "allow" in own:
        target = _allowing(target, own["allow"], own.get("deny", frozenset()))
    opset = own.get("opset", base.opset and min(base.opset, target.max_opset))
    if opset is not None and not schemas.OLDEST_WRITTEN <= opset <= target.max_opset:
        raise LegatoError(f"'opset' must be {schemas.OLDEST_WRITTEN} to {target.max_opset}")
    return replace(target, opset=opset)


def _allowing(target: Target, allowed: frozenset[str], denied: frozenset[str]) -> Target:
    """What a file allows is legal, though its base denies it or is only the primitives."""
    if both := allowed & denied:
        raise LegatoError(f"{min(both)} is in both 'allow' and 'deny'")
    target = replace(target, deny=target.deny - allowed)
    if target.primitives_only:
        return replace(target, allow=None, also=target.also | allowed)
    return replace(target, also=target.also | {op for op in allowed if "::" in op})


def target_text(target: Target, base: Target | None, comments: Comments) -> str:
    """A file that extends `base` with the keys in which the target differs from it."""
    lines = [*_comment(comments, ()), f"version = {VERSION}"]
    if base is not None:
        lines.append(f"extends = {_inline(base.name)}")
    for name, key in KEYS.items():
        value = getattr(target, name)
        if value == getattr(base or BUILT_IN["onnx"], name):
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
