"""The substitutes, by op."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from legato.lowerings.registry import Function, Rule, import_all

NEAR_ZERO = "in the last digits of results near 0"  # where several substitutes are inexact


class Substitute(Rule):
    spreads: Sequence[str] = ()


_substitutes: dict[str, list[Substitute]] = defaultdict(list)


def substitute(
    *ops: str, inexact: str = "", spreads: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Register another formula for an op, for a target that refuses it.

    Substitutes may go in circles, as Neg and Sub do. The legalizer takes the cheapest rewrite that
    ends in legal nodes. One that is `inexact` ("at infinities") serves only where no other does,
    with a warning. If it `spreads` an `INFINITY` or `NAN`, it does not serve where the model
    shows that there may be one. A rule for several ops may take the keyword `op_type`.
    """

    def register(function: Function) -> Function:
        rule = Substitute(function, 0, inexact)
        rule.spreads = spreads
        for op in ops:
            _substitutes[op].append(rule)
        return function

    return register


@functools.cache
def _all_substitutes() -> dict[str, list[Substitute]]:
    import_all("legato.legalize.substitutes")
    return _substitutes


def substitutes_for(op: str) -> list[Substitute]:
    return _all_substitutes().get(op, [])
