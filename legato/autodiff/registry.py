"""The gradient rules, by op, and for formulas of several ops."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from legato.frontends.reader import qualified
from legato.ir import Node
from legato.ir.match import Match, Pattern
from legato.lowerings.registry import Function, has_user_lowering, import_all, is_built_in


class _Whole(NamedTuple):
    pattern: Pattern
    inner: Collection[str]
    rule: Callable[..., Any]


_wholes: dict[str, list[_Whole]] = {}  # by the last op
_built_in: dict[str, Callable[..., Any]] = {}
_users: dict[str, Callable[..., Any]] = {}


def gradient(*ops: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `rule(g, node, *cotangents)` as the gradient of an op.

    It gets one cotangent for each output, None where nothing depends on that output. It returns
    the first input's gradient, or a sequence with one for each input and None for those that have
    none. A gradient may have any shape that its input broadcasts to or from: the driver sums or
    expands it. What nobody asked for is removed afterwards, so a rule need not check.
    """

    def register(function: Function) -> Function:
        table = _built_in if is_built_in(function) else _users
        table.update({qualified(domain, op): function for op in ops})
        return function

    return register


def gradient_of_whole(last: str, *inner: str, pattern: Pattern) -> Callable[[Function], Function]:
    """Register `rule(g, found, y, dy)` for a formula whose parts' slopes give NaN where its own is
    finite, or take longer. It returns pairs of a tensor and its gradient. It spans the ops `last`
    and `inner`.
    """

    def register(function: Function) -> Function:
        _wholes.setdefault(last, []).append(_Whole(pattern, inner, function))
        return function

    return register


@functools.cache
def _load() -> None:
    import_all("legato.autodiff.rules")


def has_user_gradient(op: str) -> bool:
    return op in _users


def gradient_rule(op: str) -> Callable[..., Any] | None:
    """A user's lowering of an op switches its built-in rule off."""
    _load()
    return _users.get(op) or (None if has_user_lowering(op) else _built_in.get(op))


def whole_rule(node: Node) -> tuple[Callable[..., Any], Match] | None:
    """That of a formula which ends in a node, unless a user has given one of its ops a gradient."""
    _load()
    for pattern, inner, rule in _wholes.get(node.op, ()):
        if _users.keys().isdisjoint((node.op, *inner)) and (found := pattern.match(node.output)):
            return rule, found
    return None
