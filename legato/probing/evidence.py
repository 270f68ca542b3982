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
from legato.legalize.targets.conditions import (
    Condition,
    Form,
    OfAttribute,
    OfNode,
    OfOperand,
    parse_form,
)
from legato.legalize.targets.features import features, is_setting

_ENOUGH_FOR_OP, _ENOUGH_FOR_FEATURE = 4, 2  # different rows that work
_GRAPHS_FOR_A_NODE = 8  # passes within graphs that weigh as much as one of a node alone
_SLIGHT = 30  # times the tolerance
_LONGEST = 3  # conditions in an explanation
_EACH_MORE, _EACH_MORE_IF_SILENT = 0.6, 0.4  # how much less likely each further one makes it
_PECULIAR = 0.05  # what a pass counts against a peculiarity, which holds wherever sizes allow it
_PRECISE = 0.8  # the share of failures among what an explanation covers
_LEAST_PRECISION = 0.25  # below which no form of a primitive is given up
_REPLACEABLE = ("Conv", "Equal", "Less", "Mod", "Round")  # primitives that are not missed much
_CHOICES = (OfAttribute.SET, OfAttribute.EQUAL, OfAttribute.BELOW)
_TOO_VARIED = parse_form("no-contraction")  # for a few samples to vouch for all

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

    @property
    def is_slight(self) -> bool:
        """Whether the error may have begun well before the node where it shows."""
        found = self.difference
        return found is not None and found.error < _SLIGHT * found.allowed


class Observation(NamedTuple):
    """What one node did on the engine."""

    form: Form
    failure: Failure | None = None
    sample: str = ""  # a row's name, and after a slash that of its variant
    is_corner: bool = False  # whether its values were chosen to be hard
    is_alone: bool = True  # and not within a graph


class Explanation(NamedTuple):
    conditions: Form
    samples: int
    example: str


def is_essential(op: str) -> bool:
    """Whether little can stand in for it, so that no more of it is given up than fails."""
    return op in primitives.NAMES and op not in _REPLACEABLE


def explanations(
    op: str, seen: Sequence[Observation], at_fixed_sizes: bool = False
) -> list[Explanation]:
    """Faults that cover the failures: from the plainest failure on.

    Where all sizes are fixed, few forms differ, and a peculiarity holds only if it is so. Then
    every pass counts in full against the cause of an error.
    """
    working = [each for each in seen if not each.failure]
    failing = sorted(
        (each for each in seen if each.failure),
        key=lambda each: (each.is_corner, len(features(op, each.form))),
    )
    found = []

    def ban(conditions: Form, first: Observation) -> None:
        count = sum(conditions <= each.form for each in failing)
        text = f"{first.sample}: {first.failure and first.failure.text}"
        found.append(Explanation(conditions, count, text))
        for group in (failing, working):
            group[:] = [each for each in group if not conditions <= each.form]

    for is_last in (False, True):
        for first in (each for each in list(failing) if each in failing):
            conditions, precision = _likeliest(op, first, failing, working, at_fixed_sizes)
            if precision >= _least_precision(op, first, is_last):
                ban(conditions, first)
    # A wrong result for which no broad ban can be afforded gets the narrow one of an error.
    for first in (each for each in list(failing) if at_fixed_sizes and each in failing):
        if first.failure and first.failure.is_silent:
            refused = first._replace(failure=first.failure._replace(is_silent=False))
            if conditions := _likeliest(op, refused, [refused], working, at_fixed_sizes)[0]:
                ban(conditions, first)
    for guess in list(found):
        others = [each for each in found if each is not guess]
        if _is_needless(guess.conditions, [each.conditions for each in others], seen):
            found = others
    return found


def _is_needless(guess: Form, others: Sequence[Form], seen: Sequence[Observation]) -> bool:
    """Whether it is part of another fault, or adds only forms that were seen to work."""
    added = [x for x in seen if guess <= x.form and not any(other <= x.form for other in others)]
    is_refuted = bool(added) and not any(each.failure for each in added)
    return is_refuted or any(other < guess for other in others)


def _least_precision(op: str, failed: Observation, is_last: bool) -> float:
    """A vague cause of an error waits until the precise ones have taken their failures."""
    if not is_last and not (failed.failure and failed.failure.is_silent):
        return _PRECISE
    return _LEAST_PRECISION if is_essential(op) and not failed.is_corner else 0


def _likeliest(
    op: str,
    first: Observation,
    failing: Sequence[Observation],
    passes: Sequence[Observation],
    at_fixed_sizes: bool,
) -> tuple[Form, float]:
    """Those of a failure's conditions that cover most others and fewest working forms.

    Also the share of failures among what they cover.
    """
    is_silent = bool(first.failure and first.failure.is_silent)
    counts_all = at_fixed_sizes and not is_silent
    working = [each.form for each in passes] if counts_all else list(_counted(first, passes))
    if is_silent:  # an error has another cause
        failing = [each for each in failing if each.failure and each.failure.is_silent]
    price = (1 if is_silent else 4) * (3 if is_essential(op) and not first.is_alone else 1)
    holders = {
        _holders(condition, failing, working): condition
        for condition in sorted(
            _suspects(op, first, failing), key=lambda c: (_likelihood(c), str(c))
        )
    }
    everything = (2 ** len(failing) - 1, 2 ** len(working) - 1)
    is_broad = first.is_corner or (is_silent and not is_essential(op))
    best, merit, precision = Form(), 0.0, 0.0
    for length in range(2 if is_broad else _LONGEST + 1):
        penalty = (_EACH_MORE_IF_SILENT if is_silent else _EACH_MORE) ** max(length - 1, 0)
        for chosen in itertools.combinations(holders, length) if penalty > merit else ():
            covered, lost = (
                functools.reduce(int.__and__, bits).bit_count() for bits in zip(everything, *chosen)
            )
            odds = penalty * math.prod(_likelihood(holders[each]) for each in chosen)
            is_peculiar = [holders[each].kind for each in chosen] == [OfNode.PECULIARITY]
            loss = (
                price * lost * (_PECULIAR if is_peculiar and not (is_silent or counts_all) else 1)
            )
            if (score := odds * covered / (covered + loss + 2)) > merit:
                best, merit = Form(holders[each] for each in chosen), score
                precision = covered / (covered + lost)
    return best, precision


def _counted(failed: Observation, passes: Sequence[Observation]) -> set[Form]:
    """A wrong result may hide within a graph, or in all the variants of a row that is spared."""
    if not (failed.failure and failed.failure.is_silent and failed.is_alone):
        return {each.form for each in passes}
    alone = (each for each in passes if each.is_alone)
    like = (each for each in alone if "/" in failed.sample or "/" not in each.sample)
    in_graphs = [each for each in passes if not each.is_alone][::_GRAPHS_FOR_A_NODE]
    return {each.form for each in (*like, *in_graphs)}


def _holders(
    condition: Condition, failing: Iterable[Observation], working: Iterable[Form]
) -> tuple[int, int]:
    """The failing and the working forms that have a condition, as the bits of two ints."""
    return (
        sum(1 << place for place, each in enumerate(failing) if condition in each.form),
        sum(1 << place for place, form in enumerate(working) if condition in form),
    )


def _suspects(op: str, failed: Observation, failing: Sequence[Observation]) -> Iterator[Condition]:
    """Where the values decide a wrong result, the shapes that it showed at are an accident."""
    is_silent = failed.failure and failed.failure.is_silent
    is_pointwise = op in traits.ELEMENTWISE and not is_essential(op) and failed.is_alone
    for condition in failed.form:
        if condition.kind == OfNode.SINCE and "/opset" not in failed.sample:
            continue  # any other sample has its version by chance
        if condition.kind == OfOperand.EXTREME and not is_silent:
            continue  # a refusal comes before the values
        if is_silent and (condition.kind, condition.value) == (OfOperand.DTYPE, "float32"):
            continue  # the other dtypes have too few samples to be cleared
        is_attribute = condition.kind in _CHOICES and is_setting(condition)
        if is_attribute and failed.is_corner:  # hard values may have met it by chance
            is_attribute = sum(condition in each.form for each in failing) > 1
        is_accident = is_silent and is_pointwise and condition.kind != OfOperand.BROADCAST
        is_of_values = _is_of_values(condition, failed.form)
        if is_attribute or is_of_values or not (failed.is_corner or is_accident):
            yield condition


def _is_of_values(condition: Condition, form: Form) -> bool:
    """Whether it may stand for hard values. A fault of float16 is one of its own range."""
    if condition.kind in (OfOperand.EXTREME, OfOperand.FLOAT):
        return Condition(OfOperand.DTYPE, "", "float16") not in form
    return condition.kind in (OfOperand.DTYPE, OfNode.PECULIARITY)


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
    for form, failure, sample, *_ in seen:
        if not failure and not any(fault <= form for fault in faults):
            rows.add(row := sample.partition("/")[0])
            for feature in features(op, form):
                having[feature].add(row)
    if len(rows) < _ENOUGH_FOR_OP:
        return None
    enough = Form(feature for feature in having if len(having[feature]) >= _ENOUGH_FOR_FEATURE)
    return enough.union(_ranks_between(enough)) - _TOO_VARIED


def _ranks_between(known: Form) -> Iterator[Condition]:
    """An engine's code for a rank is special at the ends of its range, and not within."""
    ranks = [each for each in known if each.kind == OfOperand.RANK]
    for low, high in itertools.permutations(ranks, 2):
        if low.subject == high.subject:
            yield from (low._replace(value=n) for n in range(int(low.value), int(high.value)))
