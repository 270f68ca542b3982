"""The lowerings, by op."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import runpy
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from legato.errors import LegatoError, ModelError, RuleError, UnsupportedError
from legato.frontends.ledger import note_input
from legato.frontends.reader import qualified
from legato.ir import Builder, Node, Tensor, dtypes, schemas

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")


def is_built_in(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("legato.")


def import_all(package: str) -> None:
    """Import every module of a package of rules, which registers them."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def load_rules(path: Path) -> dict[str, Any]:
    """Run a user's Python file, which registers its rules. Returns what it defines."""
    if not path.is_file():
        raise LegatoError(f"{path}: there is no such file of rules")
    note_input(path)
    try:
        return runpy.run_path(str(path), run_name="rules")
    except Exception as error:
        raise _located(error, str(path)) from error


def _located(error: Exception, file: str, line: int | None = None) -> RuleError:
    """At the last line of `file` that it came through, or else at `line`."""
    frames = traceback.extract_tb(error.__traceback__)
    line = next((frame.lineno for frame in reversed(frames) if frame.filename == file), line)
    where = f"line {line}: " if line else ""
    return RuleError(f"{file}: {where}{type(error).__name__}: {error}")


@contextlib.contextmanager
def about_rule(function: Callable[..., Any]) -> Iterator[None]:
    """Blame a user's rule for what goes wrong within, unless it was raised on purpose."""
    try:
        yield
    except (LegatoError, MemoryError, RecursionError):
        raise
    except Exception as error:
        if is_built_in(function):
            raise
        if code := getattr(inspect.unwrap(function), "__code__", None):
            raise _located(error, code.co_filename, code.co_firstlineno) from error
        raise _located(error, repr(function)) from error


def as_tensors(results: Any) -> list[Tensor | None]:
    """What a rule returned, as a list."""
    listed = list(results) if isinstance(results, Iterable) else [results]
    for y in listed:
        if y is not None and not isinstance(y, Tensor):
            raise TypeError(f"a rule must return tensors, not {type(y).__name__}")
    return listed


class Rule:
    def __init__(self, function: Callable[..., Any], priority: int, inexact: str = "") -> None:
        self.function, self.priority = function, priority
        self.inexact = inexact  # where its result is not the op's

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def keywords(self) -> set[str] | None:
        """The attributes that it takes, or None if it takes any."""
        parameters = self.signature.parameters
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        return None if takes_any else set(parameters)

    def _check_operands(self, node: Node) -> None:
        """A built-in rule's signature is the only schema of an op that ONNX does not define."""
        try:
            bound = self.signature.bind(None, *node.inputs, **self._attrs(node))
        except TypeError as error:
            raise ModelError(f"it is not a valid {node.op}: {error}") from None
        for name, value in bound.arguments.items():
            is_needed = bound.signature.parameters[name].annotation in (Tensor, "Tensor")
            if is_needed and value is None:
                raise ModelError(f"input '{name}' of {node.op} is missing")

    def _attrs(self, node: Node) -> dict[str, Any]:
        told = {"outputs": len(node.outputs), "op_type": node.op}
        return node.attrs | {k: v for k, v in told.items() if k in self.signature.parameters}

    def __call__(self, g: Builder, node: Node) -> list[Tensor | None] | None:
        if self.keywords is not None and (unknown := node.attrs.keys() - self.keywords):
            raise UnsupportedError(f"attribute '{min(unknown)}' of {node.op} is not supported")
        is_ours = node.domain == "legato" and node.proto is None
        if self.priority != _USER and not is_ours and not schemas.schema(node.op):
            self._check_operands(node)
        with about_rule(self.function):
            results = self.function(g, *node.inputs, **self._attrs(node))
            return None if results is None else as_tensors(results)


_USER = 2
_rules: dict[str, list[Rule]] = defaultdict(list)


def lowering(*ops: str, domain: str = "", first: bool = False) -> Callable[[Function], Function]:
    """Register `rule(g, *inputs, **attributes)` as the meaning of an op.

    The rule gets the newest opset's spelling, with None for an input that is left out. It returns
    the output or a sequence of outputs. A rule with a keyword `outputs` is told how many the node
    has. A rule that does not apply returns None, and the op's next rule is tried: a user's go
    first, then those marked `first`, which make the smallest change.
    """

    def register(function: Function) -> Function:
        rule = Rule(function, int(first) if is_built_in(function) else _USER)
        for op in ops:
            rules = _rules[qualified(domain, op)]
            rules.insert(0, rule)
            rules.sort(key=lambda other: -other.priority)
        return function

    return register


def formulas(wrapper: Callable[..., Any] | None = None, /, **rules: Callable[..., Any]) -> None:
    """Register a table of short rules for ops that have a schema, which checks their operands."""
    for op, rule in rules.items():
        lowering(op)(rule if wrapper is None else wrapper(rule))


def record_of(kind: Callable[..., Record], attrs: dict[str, Any]) -> Record:
    """Attributes as a NamedTuple, whose fields are those that are supported."""
    if unknown := attrs.keys() - kind._fields:  # type: ignore[attr-defined]
        raise UnsupportedError(f"attribute '{min(unknown)}' is not supported")
    return kind(**attrs)


@functools.cache
def _all_rules() -> dict[str, list[Rule]]:
    import_all("legato.lowerings.rules")
    return _rules


def rules_for(op: str) -> list[Rule]:
    return _all_rules().get(op, [])


def lowered_ops() -> set[str]:
    return {op for op, rules in _all_rules().items() if rules}


def has_user_rules() -> bool:
    return any(rule.priority == _USER for rules in _rules.values() for rule in rules)


def has_user_lowering(op: str) -> bool:
    rules = rules_for(op)
    return bool(rules) and rules[0].priority == _USER


def in_float32(rule: Function) -> Function:
    """Make a lowering compute in float32 when its first input is float16 or bfloat16."""

    @functools.wraps(rule)
    def widened(g: Builder, *inputs: Any, **attrs: Any) -> Any:
        half = inputs[0].dtype
        if half not in dtypes.HALVES:
            return rule(g, *inputs, **attrs)
        wide = (
            x.astype(dtypes.FLOAT32) if x is not None and x.dtype in dtypes.HALVES else x
            for x in inputs
        )
        results = rule(g, *wide, **attrs)
        if results is None:
            return None
        results = [results] if isinstance(results, Tensor) else results
        return [
            y.astype(half) if y is not None and y.dtype == dtypes.FLOAT32 else y for y in results
        ]

    return widened  # type: ignore[return-value]
