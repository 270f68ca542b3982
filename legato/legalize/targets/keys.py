"""The kinds of key in a target file: how each is checked, read and joined with its base's value.

A field of `Target` that is declared with `key` is a key of the file.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, NamedTuple, TypedDict

from legato.errors import LegatoError, about
from legato.ir import DType, dtypes
from legato.legalize.targets.conditions import Form, parse_form
from legato.legalize.targets.forms import is_condition, versions
from legato.lowerings.spelling import EVERY_DTYPE, find_dtype, find_ops, known_ops
from legato.messages import suggestion

OUTPUT_KINDS = ("captured", "carried", "clipped", "int64", "reshaped")
_TYPE_NAMES = {
    int: "a whole number", str: "a string", list: "a list of strings", dict: "a table",
    bool: "true or false",
}  # fmt: skip
_VALUE_TYPES = {"INT": (int, bool), "FLOAT": (int, float), "STRING": (str,)}


class Span(NamedTuple):
    """The legal values of an attribute, with both ends."""

    min: float = -math.inf
    max: float = math.inf


class Operands(TypedDict, total=False):
    constant: tuple[int, ...]  # the positions of the inputs that must be stored
    rank: tuple[int, ...]  # of the first input
    dtypes: frozenset[DType]  # likewise


class FileKey(NamedTuple):
    """In a table that is `by_op`, `read` also takes the op, and all three act on one entry."""

    toml_type: type[Any]
    read: Callable[..., Any] = lambda given: given
    join: Callable[[Any, Any], Any] = lambda inherited, own: own
    write: Callable[[Any], Any] = lambda value: value
    least: int | None = None
    by_op: bool = True

    def parsed(self, name: str, given: Any) -> Any:
        holds_others = isinstance(given, list) and not all(isinstance(v, str) for v in given)
        if type(given) is not self.toml_type or holds_others:
            raise LegatoError(f"'{name}' must be {_TYPE_NAMES[self.toml_type]}")
        if self.least is not None and given < self.least:
            raise LegatoError(f"'{name}' must be at least {self.least}")
        if self.toml_type is not dict or not self.by_op:
            with about(name):
                return self.read(given)
        entries, known = list[tuple[str, Any]](), known_ops()
        for spelling, entry in given.items():
            with about(f"{name}.{spelling}"):
                entries += ((op, self.read(op, entry)) for op in _meant(spelling, known))
        return entries

    def joined(self, inherited: Any, own: Any) -> Any:
        if self.toml_type is not dict or not self.by_op:
            return self.join(inherited, own)
        table = dict(inherited)
        for op, entry in own:
            table[op] = self.join(table[op], entry) if op in table else entry
        return table


def key(default: Any, *arguments: Any, **options: Any) -> Any:
    """A dataclass field that is also a `FileKey`."""
    metadata = {FileKey: FileKey(*arguments, **options)}
    return field(default_factory=lambda: default, metadata=metadata)


def _meant(name: str, known: set[str]) -> frozenset[str]:
    """A name that the default domain has means no other op."""
    ops = find_ops([name], known)
    return frozenset(op for op in ops if "::" not in op) or ops


def read_allowed(names: list[str]) -> frozenset[str]:
    known = known_ops()
    return frozenset(op for name in names for op in _meant(name, known))


def read_denied(names: list[str]) -> frozenset[str]:
    return find_ops(names, known_ops())


def read_dtypes(names: Iterable[str]) -> frozenset[DType]:
    return frozenset(find_dtype(name, EVERY_DTYPE) for name in names)


def read_some_dtypes(names: list[str]) -> frozenset[DType]:
    if not names:
        raise LegatoError("it names no dtype")
    return read_dtypes(names)


def read_float_type(name: str) -> DType:
    return find_dtype(name, {"float16": dtypes.FLOAT16, "float32": dtypes.FLOAT32})


def read_output_kinds(kinds: list[str]) -> frozenset[str]:
    for kind in kinds:
        if kind not in OUTPUT_KINDS:
            raise LegatoError(f"there is no kind '{kind}'{suggestion(kind, OUTPUT_KINDS)}")
    return frozenset(kinds)


def read_limits(op: str, given: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(given, dict):
        raise LegatoError("it must be a table of attributes")
    formals = {name: f for schema in versions(op) for name, f in schema.attributes.items()}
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
    span = Span(**given)
    if span.min > span.max:
        raise LegatoError(f"'{name}' has a min above its max")
    return span


def read_operands(op: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise LegatoError("it must be a table")
    operands: dict[str, Any] = {}
    for name, value in given.items():
        listed = value if isinstance(value, list) else [value]
        if name not in (known := Operands.__annotations__):
            raise LegatoError(f"there is no key '{name}'{suggestion(name, known)}")
        if name != "dtypes" and not all(type(n) is int and n >= 0 for n in listed):
            raise LegatoError(f"'{name}' must be a list of whole numbers, none below 0")
        operands[name] = read_dtypes(listed) if name == "dtypes" else tuple(listed)
    return operands


def read_faults(op: str, given: Any) -> tuple[Form, ...]:
    if not isinstance(given, list) or not all(isinstance(text, str) for text in given):
        raise LegatoError("it must be a list of strings")
    faults = tuple(map(parse_form, given))
    if unknown := [str(c) for fault in faults for c in fault if not is_condition(op, c)]:
        raise LegatoError(f"'{min(unknown)}' is not a condition of {op}")
    return faults


def read_features(op: str, given: Any) -> Form:
    return Form().union(*read_faults(op, given))
