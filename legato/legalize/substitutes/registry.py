"""The substitutes, by op."""

import functools
from collections import defaultdict
from collections.abc import Callable

from legato.lowerings.registry import Function, Rule, import_all

NEAR_ZERO = "in the last digits of results near 0"  # where several substitutes are inexact

_substitutes: dict[str, list[Rule]] = defaultdict(list)


def substitute(*ops: str, inexact: str = "") -> Callable[[Function], Function]:
    """Register another formula for an op, for a target that refuses it.

    Substitutes may go in circles, as Neg and Sub do. The legalizer takes the cheapest rewrite that
    ends in legal nodes. One that is `inexact` ("at infinities") serves only where no other does,
    with a warning. A rule for several ops may take the keyword `op_type`.
    """

    def register(function: Function) -> Function:
        for op in ops:
            _substitutes[op].append(Rule(function, 0, inexact))
        return function

    return register


@functools.cache
def _all_substitutes() -> dict[str, list[Rule]]:
    import_all("legato.legalize.substitutes")
    return _substitutes


def substitutes_for(op: str) -> list[Rule]:
    return _all_substitutes().get(op, [])
