"""Results that are only a little off, as when an engine fuses a Gelu into its tanh form.

Such an error passes the tolerance some way behind its cause, at a node that is right. So a rewrite
must be seen to lessen it, or the search would go through the model node by node.
"""

import contextlib
from collections.abc import Iterable, Iterator

from legato.errors import UnsupportedError
from legato.ir import Node, traits
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.forms import Form, form_of
from legato.legalize.targets.target import Target
from legato.probing.blame import Blame
from legato.probing.evidence import Failure, at_any_shape
from legato.probing.judge import Judge

_SLIGHT = 30  # times the tolerance
_LESSENED = 0.5  # the share of an error that a rewrite may leave


def is_slight(failure: Failure) -> bool:
    found = failure.difference
    return found is not None and found.error < _SLIGHT * found.allowed


def computing_forms(found: Blame) -> Iterator[tuple[str, Form]]:
    """Of the nodes that the error may have come from, the nearest first."""
    nodes: list[Node] = list(found.start.graph.walk())
    computing = (node for node in reversed(nodes) if node.op not in traits.MOVES)
    floats = (node for node in computing if any(x.is_float for x in node.reads()))
    return ((node.op, at_any_shape(form_of(node))) for node in floats)


def curing(
    found: Blame, suspects: Iterable[tuple[str, Form]], target: Target, judge: Judge
) -> Iterator[tuple[str, Form]]:
    """The suspects without which the failing start of the model is much nearer to the truth."""
    for op, conditions in dict.fromkeys(suspects):
        with contextlib.suppress(UnsupportedError):
            job = plan(found.start, target.with_fault(op, conditions))
            left = judge.failure(carry_out(found.start, job)[0], found.start)
            if left is None or _error(left) < _LESSENED * _error(found.failure):
                yield op, conditions


def _error(failure: Failure) -> float:
    return float("inf") if failure.difference is None else failure.difference.error
