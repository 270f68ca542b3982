"""The gradient rules, by op."""

import functools
from collections.abc import Callable
from typing import Any

from legato.frontends.reader import qualified
from legato.lowerings.registry import Function, has_user_lowering, import_all, is_built_in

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


@functools.cache
def _load() -> None:
    import_all("legato.autodiff.rules")


def has_user_gradient(op: str) -> bool:
    return op in _users


def gradient_rule(op: str) -> Callable[..., Any] | None:
    """A user's lowering of an op switches its built-in rule off."""
    _load()
    return _users.get(op) or (None if has_user_lowering(op) else _built_in.get(op))
