"""The rules that turn ONNX's ops into LiteRT's builtins, by op."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from legato.ir import Node
from legato.lowerings.registry import Function, Rule, import_all


class Entry(NamedTuple):
    rule: Rule
    fits: Callable[[Node], object]
    transposes: bool


_entries: dict[str, Entry] = {}


def translates(
    *ops: str, fits: Callable[[Node], object] = lambda node: True, transposes: bool = False
) -> Callable[[Function], Function]:
    """Register `rule(g, *inputs, **attributes)`, which is written as a lowering is.

    The `litert-builtins` target says which dtypes and ranks reach it. A typed node of which `fits`
    does not hold is rewritten by the legalizer too. A rule that `transposes` its operand for the
    builtin is applied before the layout pass, which removes most such Transposes.
    """

    def register(function: Function) -> Function:
        _entries.update(dict.fromkeys(ops, Entry(Rule(function, 0), fits, transposes)))
        return function

    return register


@functools.cache
def entries() -> dict[str, Entry]:
    import_all("legato.litert.rules")
    return _entries
