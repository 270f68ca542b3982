"""Results that are only a little off, as when an engine fuses a Gelu into its tanh form.

Such an error passes the tolerance some way behind its cause, at a node that is right. So a rewrite
must be seen to lessen it, or the search would go through the model node by node.
"""

import contextlib
from collections.abc import Iterable, Iterator

from legato.errors import UnsupportedError
from legato.ir import traits
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.target import Target
from legato.probing.blame import Blame, Suspect
from legato.probing.evidence import Failure
from legato.probing.judge import Judge
from legato.probing.priors import at_any_shape

_SLIGHT = 30  # times the tolerance
_LESSENED = 0.5  # the share of an error that a rewrite may leave


def is_slight(failure: Failure) -> bool:
    found = failure.difference
    return found is not None and found.error < _SLIGHT * found.allowed


def computing_forms(found: Blame) -> Iterator[Suspect]:
    """The forms of the nodes that compute floats before the failure, the nearest first."""
    nodes = list(found.prefix.graph.walk())
    computing = (node for node in reversed(nodes) if node.op not in traits.MOVES)
    floats = (node for node in computing if any(x.is_float for x in node.reads()))
    return (Suspect(node.op, at_any_shape(form_of(node))) for node in floats)


def curing(
    found: Blame, suspects: Iterable[Suspect], target: Target, judge: Judge
) -> Iterator[Suspect]:
    """The suspects without which the failing prefix of the model is much nearer to the truth."""
    for suspect in dict.fromkeys(suspects):
        with contextlib.suppress(UnsupportedError):
            job = plan(found.prefix, target.with_fault(*suspect))
            left = judge.failure(carry_out(found.prefix, job)[0], found.prefix)
            if left is None or _error(left) < _LESSENED * _error(found.failure):
                yield suspect


def _error(failure: Failure) -> float:
    return float("inf") if failure.difference is None else failure.difference.error
