"""From the forms of an op that worked and that failed on an engine, to what may be trusted.

Each failure is put down to the few conditions that best tell the failing forms from the working
ones. A feature is trusted if several samples have shown it to work, outside of those faults.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from legato.comparing.difference import Difference
from legato.ir import primitives, traits
from legato.legalize.targets.conditions import Condition, Form, OfAttribute, OfNode, OfOperand
from legato.legalize.targets.features import features, is_setting

_ENOUGH_FOR_OP, _ENOUGH_FOR_FEATURE = 4, 2  # different rows that work
_LONGEST = 3  # conditions in an explanation
_EACH_MORE = 0.6  # how much less likely each further one makes it
_LEAST_PRECISION = 0.25  # below which no form of a primitive is given up
_REPLACEABLE = ("Conv", "Equal", "Mod", "Round")  # primitives that are not missed much

# How likely a condition that is no setting is to be the cause of a failure.
_LIKELIHOOD: dict[str, float] = {
    **dict.fromkeys((OfOperand.DTYPE, OfOperand.INTEGER, OfNode.MIXED_FLOATS), 0.95),
    **dict.fromkeys((OfOperand.EXTREME, OfOperand.INTRICATE, OfOperand.COMPUTED), 0.9),
    OfOperand.FED: 0.85,
    **dict.fromkeys((OfOperand.RANK_ABOVE, OfOperand.RANK_BELOW, OfNode.SINCE), 0.8),
    **dict.fromkeys((OfOperand.GIVEN, OfOperand.DERIVED, OfNode.REPEATED_INPUT), 0.8),
    **dict.fromkeys((OfOperand.SYMBOLIC, OfOperand.CONSTANT, OfOperand.RANK), 0.7),
    **dict.fromkeys((OfOperand.SYMBOLIC_CHANNELS, OfOperand.SYMBOLIC_LAST), 0.7),
    **dict.fromkeys((OfOperand.FLOAT, OfNode.ANY_SYMBOLIC, OfNode.ALL_CONSTANT), 0.7),
    **dict.fromkeys((OfOperand.ABSENT, OfOperand.SINGLE, OfOperand.FROM), 0.55),
}
_UNLIKELY = 0.3


class Failure(NamedTuple):
    is_silent: bool  # whether it gave a wrong result, and no error
    text: str
    difference: Difference | None = None  # of a wrong result


class Observation(NamedTuple):
    """What one node did on the engine."""

    form: Form
    failure: Failure | None = None
    sample: str = ""  # a row's name, and after a slash that of its variant
    is_corner: bool = False  # whether its values were chosen to be hard


class Explanation(NamedTuple):
    conditions: Form
    samples: int
    example: str


def is_essential(op: str) -> bool:
    """Whether little can stand in for it, so that no more of it is given up than fails."""
    return op in primitives.NAMES and op not in _REPLACEABLE


def explanations(op: str, seen: Sequence[Observation]) -> list[Explanation]:
    """Faults that cover the failures, from the plainest failure on."""
    working = list(dict.fromkeys(each.form for each in seen if not each.failure))
    failing = sorted(
        (each for each in seen if each.failure),
        key=lambda each: (each.is_corner, len(features(op, each.form))),
    )
    found = []
    while failing:
        conditions = _likeliest(op, failing, working)
        if conditions is None:
            del failing[0]
            continue
        example, count = failing[0], sum(conditions <= each.form for each in failing)
        text = f"{example.sample}: {example.failure and example.failure.text}"
        found.append(Explanation(conditions, count, text))
        failing = [each for each in failing if not conditions <= each.form]
        working = [form for form in working if not conditions <= form]
    return [a for a in found if not any(b.conditions < a.conditions for b in found)]


def _likeliest(op: str, failing: Sequence[Observation], working: Sequence[Form]) -> Form | None:
    """The conditions of the first failure that cover most others and fewest working forms."""
    first = failing[0]
    is_silent = bool(first.failure and first.failure.is_silent)
    # A wrong result may hide at other sizes, so a working form counts for less against it.
    price = (3 if is_essential(op) else 1) * (1 if is_silent else 4)
    holders = {
        _holders(condition, failing, working): condition
        for condition in sorted(_suspects(op, first), key=lambda c: (_likelihood(c), str(c)))
    }
    everything = (2 ** len(failing) - 1, 2 ** len(working) - 1)
    is_broad = first.is_corner or (is_silent and not is_essential(op))
    best, merit, precision = Form(), 0.0, 0.0
    for length in range(2 if is_broad else _LONGEST + 1):
        penalty = _EACH_MORE ** max(length - 1, 0)
        for chosen in itertools.combinations(holders, length) if penalty > merit else ():
            covered, lost = (
                functools.reduce(int.__and__, bits).bit_count() for bits in zip(everything, *chosen)
            )
            odds = penalty * math.prod(_likelihood(holders[each]) for each in chosen)
            if (score := odds * covered / (covered + price * lost + 2)) > merit:
                best, merit = Form(holders[each] for each in chosen), score
                precision = covered / (covered + lost)
    return None if is_essential(op) and precision < _LEAST_PRECISION and not is_broad else best


def _holders(
    condition: Condition, failing: Iterable[Observation], working: Iterable[Form]
) -> tuple[int, int]:
    """The failing and the working forms that have a condition, as the bits of two ints."""
    return (
        sum(1 << place for place, each in enumerate(failing) if condition in each.form),
        sum(1 << place for place, form in enumerate(working) if condition in form),
    )


def _suspects(op: str, failed: Observation) -> Iterator[Condition]:
    """Where the values decide a wrong result, the shapes that it showed at are an accident."""
    is_silent = failed.failure and failed.failure.is_silent
    is_pointwise = op in traits.ELEMENTWISE and not is_essential(op)
    for condition in failed.form:
        is_attribute = isinstance(condition.kind, OfAttribute) and is_setting(condition)
        is_of_values = condition.kind in (OfOperand.DTYPE, OfOperand.EXTREME)
        if is_attribute or is_of_values or not (failed.is_corner or (is_silent and is_pointwise)):
            yield condition


@functools.cache
def _likelihood(condition: Condition) -> float:
    """That it is the cause of a failure, before any evidence. The first operand's goes first."""
    if is_setting(condition):
        return 1 if condition.kind != OfAttribute.ABOVE else 0.9
    is_later = isinstance(condition.kind, OfOperand) and condition.subject != ""
    is_usual = condition.value == "float32"
    return _LIKELIHOOD.get(condition.kind, _UNLIKELY) - 0.02 * is_later - 0.25 * is_usual


def trusted(op: str, seen: Iterable[Observation], faults: Sequence[Form]) -> Form | None:
    """The features that work. None if there is too little evidence for the op itself."""
    rows, having = set(), defaultdict(set)
    for form, failure, sample, _ in seen:
        if not failure and not any(fault <= form for fault in faults):
            rows.add(row := sample.partition("/")[0])
            for feature in features(op, form):
                having[feature].add(row)
    if len(rows) < _ENOUGH_FOR_OP:
        return None
    return Form(feature for feature in having if len(having[feature]) >= _ENOUGH_FOR_FEATURE)
