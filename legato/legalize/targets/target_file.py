"""Finding a target by name, and reading a user's own from TOML."""

import os
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from legato.errors import LegatoError, about
from legato.frontends.formats import decode
from legato.ir import schemas
from legato.legalize.spelling import find_dtype, find_ops, known_ops
from legato.legalize.targets.target import BUILT_IN, Target
from legato.messages import suggestion

VERSION = 1
_KEYS = {
    "version": int, "extends": str, "opset": int, "allow": list, "deny": list,
    "deny_dtypes": list, "limits": dict,
}  # fmt: skip
_KINDS = {int: "a whole number", str: "a string", list: "a list of strings", dict: "a table"}
_VALUE_TYPES = {"INT": (int, bool), "FLOAT": (int, float), "STRING": (str,)}


def find_target(name: str | os.PathLike[str]) -> Target:
    return _find(os.fspath(name), ())


def _find(name: str, heirs: tuple[Path, ...]) -> Target:
    """`heirs` are the files that extend it, and the last of them says where paths start."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = heirs[-1].parent / name if heirs else Path(name)
    if path.suffix.lower() != ".toml" and not path.is_file():
        choices = [*BUILT_IN, "FILE.toml"]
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


def _extended(base: Target, settings: dict[str, Any]) -> Target:
    known = known_ops()
    opset = settings.get("opset", base.opset)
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
    if "allow" in settings:
        base = _allowing(base, allow)
    return replace(
        base, opset=opset, deny=base.deny | deny, deny_dtypes=base.deny_dtypes | deny_dtypes,
        limits=limits,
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
    limits = {}
    for name, value in given.items():
        if "::" not in op and name not in formals:
            raise LegatoError(f"{op} has no attribute '{name}'{suggestion(name, formals)}")
        limits[name] = tuple(value) if isinstance(value, list) else (value,)
        kind = formals[name].type.name.removesuffix("S") if name in formals else "PLAIN"
        if not all(type(v) in _VALUE_TYPES.get(kind, (int, float, str)) for v in limits[name]):
            raise LegatoError(f"'{name}' must be a flat list of {kind.lower()} values")
    return limits
