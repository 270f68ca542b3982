"""Finding a target by name, and reading a user's own from TOML."""

import functools
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from legato.errors import LegatoError, about
from legato.frontends.formats import decode
from legato.ir import schemas
from legato.legalize.targets.keys import FileKey
from legato.legalize.targets.target import BUILT_IN, KEYS, Target
from legato.messages import suggestion

VERSION = 1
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
        field, key = KEYS[name]
        own[name] = key.parsed(name, given)
        changes[field] = key.joined(getattr(base, field), own[name])
    target = replace(base, **changes)
    if "allow" in own:
        target = _allowing(target, own["allow"], own.get("deny", frozenset()))
    opset = own.get("opset", base.opset and min(base.opset, target.newest_opset))
    if opset is not None and not schemas.OLDEST_WRITTEN <= opset <= target.newest_opset:
        raise LegatoError(f"'opset' must be {schemas.OLDEST_WRITTEN} to {target.newest_opset}")
    return replace(target, opset=opset)


def _allowing(target: Target, allowed: frozenset[str], denied: frozenset[str]) -> Target:
    """What a file allows is legal, though its base denies it or is only the primitives."""
    if both := allowed & denied:
        raise LegatoError(f"{min(both)} is in both 'allow' and 'deny'")
    target = replace(target, deny=target.deny - allowed)
    if target.primitives_only:
        return replace(target, allow=None, also=target.also | allowed)
    return replace(target, also=target.also | {op for op in allowed if "::" in op})
