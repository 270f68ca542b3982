"""Finding a target by name, and reading a user's own from TOML."""

import functools
import math
import os
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from legato.errors import LegatoError, about
from legato.frontends.formats import decode
from legato.ir import schemas
from legato.legalize.targets.forms import Form, is_condition
from legato.legalize.targets.target import BUILT_IN, OUTPUT_KINDS, Operands, Span, Target
from legato.lowerings.spelling import find_dtype, find_ops, known_ops
from legato.messages import suggestion

VERSION = 1
_KEYS = {
    "version": int, "extends": str, "opset": int, "allow": list, "deny": list,
    "deny_dtypes": list, "limits": dict, "operands": dict, "faults": dict, "ir_version": int,
    "static_shapes": bool, "max_rank": int, "max_dim": int, "io_dtypes": list, "source": str,
    "max_opset": int, "symbolic_value_info": bool, "cast_outputs": list,
}  # fmt: skip
_KINDS = {
    int: "a whole number", str: "a string", list: "a list of strings", dict: "a table",
    bool: "true or false",
}  # fmt: skip
_LEAST = {"ir_version": 4, "max_rank": 1, "max_dim": 1, "max_opset": schemas.OLDEST_WRITTEN}
_SHIPPED = Path(__file__).with_name("shipped")
_VALUE_TYPES = {"INT": (int, bool), "FLOAT": (int, float), "STRING": (str,)}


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
        _check_keys(settings)
        with about("extends"):
            base = _find(settings.get("extends", "onnx"), (*heirs, path))
        return _extended(replace(base, name=name), settings)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(path.read_bytes()))
    except OSError as error:
        raise LegatoError(f"cannot read it: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise LegatoError(f"it is not valid TOML: {error}") from None


def _check_keys(settings: dict[str, Any]) -> None:
    version = settings.get("version", VERSION)
    if isinstance(version, int) and version != VERSION:
        remedy = "; upgrade Legato" if version > VERSION else ""
        raise LegatoError(f"it has version {version}, and Legato reads version {VERSION}{remedy}")
    for key, value in settings.items():
        if key not in _KEYS:
            raise LegatoError(f"there is no key '{key}'{suggestion(key, _KEYS)}")
        holds_others = isinstance(value, list) and not all(isinstance(v, str) for v in value)
        if type(value) is not _KEYS[key] or holds_others:
            raise LegatoError(f"'{key}' must be {_KINDS[_KEYS[key]]}")
        if key in _LEAST and settings[key] < _LEAST[key]:
            raise LegatoError(f"'{key}' must be at least {_LEAST[key]}")
    if settings.get("io_dtypes") == []:
        raise LegatoError("'io_dtypes' names no dtype")
    if unknown := set(settings.get("cast_outputs", ())).difference(OUTPUT_KINDS):
        kind = min(unknown)
        raise LegatoError(f"'cast_outputs' has no kind '{kind}'{suggestion(kind, OUTPUT_KINDS)}")


def _extended(base: Target, settings: dict[str, Any]) -> Target:
    known = known_ops()
    newest = min(base.newest_opset, settings.get("max_opset", base.newest_opset))
    plain = ("ir_version", "static_shapes", "symbolic_value_info", "max_rank", "max_dim", "source")
    base = replace(base, newest_opset=newest, **{k: settings[k] for k in plain if k in settings})
    base = replace(base, cast_outputs=frozenset(settings.get("cast_outputs", base.cast_outputs)))
    if "io_dtypes" in settings:
        with about("io_dtypes"):
            base = replace(base, io_dtypes=frozenset(map(find_dtype, settings["io_dtypes"])))
    opset = settings.get("opset", base.opset and min(base.opset, newest))
    if opset is not None and not schemas.OLDEST_WRITTEN <= opset <= base.newest_opset:
        raise LegatoError(f"'opset' must be {schemas.OLDEST_WRITTEN} to {base.newest_opset}")
    with about("allow"):
        allow = _ops(settings.get("allow", ()), known)
    with about("deny"):
        deny = find_ops(settings.get("deny", ()), known)
    with about("deny_dtypes"):
        deny_dtypes = frozenset(map(find_dtype, settings.get("deny_dtypes", ())))
    if both := allow & deny:
        raise LegatoError(f"{min(both)} is in both 'allow' and 'deny'")
    limits = dict(base.limits)
    for name, given in settings.get("limits", {}).items():
        with about(f"limits.{name}"):
            for op in _ops([name], known):
                limits[op] = {**limits.get(op, {}), **_limits(op, given)}
    operands, faults = dict(base.operands), dict(base.faults)
    for name, given in settings.get("operands", {}).items():
        with about(f"operands.{name}"):
            for op in _ops([name], known):
                operands[op] = _operands(operands.get(op, Operands()), given)
    for name, given in settings.get("faults", {}).items():
        with about(f"faults.{name}"):
            for op in _ops([name], known):
                faults[op] = (*faults.get(op, ()), *_faults(op, given))
    if "allow" in settings:
        base = _allowing(base, allow)
    return replace(
        base, opset=opset, deny=base.deny | deny, deny_dtypes=base.deny_dtypes | deny_dtypes,
        limits=limits, operands=operands, faults=faults,
    )  # fmt: skip


def _allowing(base: Target, ops: frozenset[str]) -> Target:
    """A list adds to a target that is a list itself. Of any other, it is all that stays."""
    if base.primitives_only:
        return replace(base, also=base.also | ops, deny=base.deny - ops)
    foreign = {op for op in ops if "::" in op}
    listed = ops | (base.allow or frozenset())
    return replace(base, allow=listed, also=base.also | foreign, deny=base.deny - ops)


def _ops(names: Iterable[str], known: set[str]) -> frozenset[str]:
    """A name that the default domain has means no other op."""
    meant = (find_ops([name], known) for name in names)
    return frozenset().union(*({op for op in ops if "::" not in op} or ops for ops in meant))


def _limits(op: str, given: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(given, dict):
        raise LegatoError("it must be a table of attributes")
    versions = (schemas.schema(op, opset) for opset in range(1, schemas.NEWEST + 1))
    formals: dict[str, Any] = {}
    for schema in filter(None, versions):
        formals |= schema.attributes
    limits: dict[str, tuple[Any, ...]] = {}
    for name, value in given.items():
        if "::" not in op and name not in formals:
            raise LegatoError(f"{op} has no attribute '{name}'{suggestion(name, formals)}")
        kind = formals[name].type.name.removesuffix("S") if name in formals else "PLAIN"
        if isinstance(value, dict) and kind != "STRING":
            limits[name] = _span(name, value)
            continue
        limits[name] = tuple(value) if isinstance(value, list) else (value,)
        if not all(type(v) in _VALUE_TYPES.get(kind, (int, float, str)) for v in limits[name]):
            raise LegatoError(f"'{name}' must be a flat list of {kind.lower()} values")
    return limits


def _span(name: str, given: dict[str, Any]) -> Span:
    are_numbers = all(type(value) in (int, float) for value in given.values())
    if not given or given.keys() - {"min", "max"} or not are_numbers:
        raise LegatoError(f"'{name}' must be a list, or a range such as {{ min = 1, max = 7 }}")
    span = Span(given.get("min", -math.inf), given.get("max", math.inf))
    if span.low > span.high:
        raise LegatoError(f"'{name}' has a min above its max")
    return span


def _operands(base: Operands, given: Any) -> Operands:
    if not isinstance(given, dict):
        raise LegatoError("it must be a table")
    changes: dict[str, Any] = {}
    for key, value in given.items():
        listed = value if isinstance(value, list) else [value]
        if key == "dtypes":
            changes[key] = frozenset(map(find_dtype, listed))
        elif key not in ("constant", "rank"):
            known = ("constant", "rank", "dtypes")
            raise LegatoError(f"there is no key '{key}'{suggestion(key, known)}")
        elif all(type(n) is int and n >= 0 for n in listed):
            changes[key] = tuple(listed)
        else:
            raise LegatoError(f"'{key}' must be a list of whole numbers, none below 0")
    return replace(base, **changes)


def _faults(op: str, given: Any) -> list[Form]:
    if not isinstance(given, list) or not all(isinstance(text, str) for text in given):
        raise LegatoError("it must be a list of strings")
    for word in " ".join(given).split():
        if not is_condition(op, word):
            raise LegatoError(f"'{word}' is not a condition of {op}")
    return [frozenset(text.split()) for text in given]
