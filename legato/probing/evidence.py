"""From the forms of an op that work and that fail, to the conditions that tell them apart."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from legato.comparing.difference import Difference
from legato.legalize.targets.conditions import Condition, Form, OfOperand, parse_form, spelled
from legato.probing.priors import UNUSUAL, depends_on_shape, is_incidental, unlikeliness

_EXTREME = Condition(OfOperand.EXTREME)
_SAME_PADDING = parse_form("same-padding")
_SAME_PADDINGS = parse_form("auto_pad=SAME_LOWER auto_pad=SAME_UPPER")  # which fail alike
_NEGATIVE_PADDING = parse_form("same-padding stride-over-kernel")  # at some sizes
_SHORT = 3  # conditions
_OFTEN = 0.25  # the share of failures from which a form that sometimes works may be banned
_MOSTLY = 0.5  # the share of failures from which a setting, or a whole op, is not trusted
_BEAM = 24
_ENOUGH = 12  # guesses that cover a failure, which then needs no search of its own
_CONVINCING = 4  # failures with one explanation
_SUSPICIOUS = 0.5  # the explanations that are merged, times the share of wrong results under them
_RIVALS = 2  # other explanations of fewer wrong results, which are kept too


class Failure(NamedTuple):
    is_silent: bool  # whether it gave a wrong result, and no error
    text: str
    difference: Difference | None = None  # of a wrong result


class Explanation(NamedTuple):
    conditions: Form
    samples: int
    example: str


@dataclass
class Evidence:
    is_primitive: bool = False  # then little can stand in for the op, and doubt does not ban it
    passes: set[Form] = field(default_factory=set)
    failures: dict[Form, Failure] = field(default_factory=dict)

    def add(self, form: Form, failure: Failure | None) -> None:
        if failure is None:
            self.passes.add(form)
        elif failure.is_silent or form not in self.failures:
            self.failures[form] = failure

    def faults(self) -> list[Explanation]:
        """Few and short conditions that cover the failures, and no form that works."""
        failures = {
            form: failure
            for form, failure in sorted(self.failures.items(), key=lambda e: not e[1].is_silent)
            if failure.is_silent or not self.is_primitive or not any(form <= p for p in self.passes)
        }
        passes = [p for p in self.passes if not any(form <= p for form in failures)]
        found = _Search(list(failures), passes, self.is_primitive).cover(
            [failure.is_silent for failure in failures.values()]
        )
        found = [self._generalized(conditions, failures) for conditions in found]
        found += self._hidden_settings(found, failures)
        if self._is_erratic(found):
            found = [frozenset()]
        wrong = [form for form, failure in failures.items() if failure.is_silent]
        fewer = _merged(_loosest(found), wrong, passes)
        # One that was replaced may also have explained errors.
        unexplained = [form for form in failures if not any(cause <= form for cause in fewer)]
        needed = [cause for cause in found if any(cause <= form for form in unexplained)]
        kept = _loosest([*fewer, *needed])
        return [_with_evidence(conditions, kept, failures) for conditions in kept]

    def _is_erratic(self, explanations: list[Form]) -> bool:
        """Whether its ordinary forms are mostly wrong, and only shapes tell them from the rest."""
        is_by_shape = any(map(depends_on_shape, explanations))
        if self.is_primitive or len(explanations) < 2 or not is_by_shape:
            return False
        wrong = sum(f.is_silent and not UNUSUAL & form for form, f in self.failures.items())
        right = sum(map(UNUSUAL.isdisjoint, self.passes))
        return wrong >= _CONVINCING and wrong > _MOSTLY * (wrong + right)

    def _generalized(self, conditions: Form, failures: dict[Form, Failure]) -> Form:
        """The conditions, or a broader cause that all of the failures under them share.

        A fault of large values or of an unusual setting shows only at some sizes, so conditions
        that name those sizes would miss the next one.
        """
        covered = [form for form in failures if conditions <= form]
        common = frozenset.intersection(*covered)
        if conditions and not self.is_primitive and _EXTREME in common:
            dtype = (c for c in conditions if c.kind == OfOperand.DTYPE and not c.subject)
            return frozenset({_EXTREME, *dtype})
        is_wrong = any(failures[form].is_silent for form in covered)
        if is_wrong and common >= _NEGATIVE_PADDING and conditions - _SAME_PADDING:
            return _NEGATIVE_PADDING
        if is_wrong and conditions & _SAME_PADDINGS:
            conditions = conditions - _SAME_PADDINGS | _SAME_PADDING
        shared = sorted(UNUSUAL & common, key=str)
        has_incidental = any(map(is_incidental, conditions))
        if not has_incidental and not is_wrong:
            return conditions
        is_doubtful = len(conditions) > 1 and (len(covered) < _CONVINCING or len(conditions) > 2)
        is_by_shape = depends_on_shape(conditions.difference(shared))
        if not has_incidental and not is_doubtful and not is_by_shape:
            shared = [c for c in shared if c in conditions and self._share_failing(c) > _MOSTLY]
        return frozenset({max(shared, key=self._share_failing)}) if shared else conditions

    def _hidden_settings(self, found: list[Form], failures: dict[Form, Failure]) -> list[Form]:
        """The unusual settings common to the wrong results that only incidental causes explain."""
        wrong = [form for form, failure in failures.items() if failure.is_silent]
        hidden: list[Form] = []
        for cause in (cause for cause in found if any(map(is_incidental, cause))):
            own = [form for form in wrong if [other for other in found if other <= form] == [cause]]
            shared = UNUSUAL.intersection(*own) if own else frozenset()
            hidden += (frozenset({setting}) for setting in sorted(shared, key=str))
        return hidden

    def _share_failing(self, condition: Condition) -> float:
        bad = sum(condition in form for form in self.failures)
        return bad / (bad + sum(condition in form for form in self.passes) + 2)


def _with_evidence(
    conditions: Form, kept: list[Form], failures: dict[Form, Failure]
) -> Explanation:
    """Its example is the failure that the fewest of the others explain."""
    covered = [form for form in failures if conditions <= form]
    telling = min(covered, key=lambda form: sum(cause <= form for cause in kept))
    return Explanation(conditions, len(covered), failures[telling].text)


def _merged(explanations: list[Form], wrong: list[Form], right: list[Form]) -> list[Form]:
    """The explanations, with several replaced by one or two conditions that their failures share.

    A fault that depends on sizes or values shows in only some of its forms, which the search finds
    one by one. An explanation of one condition stays, and its samples are left out of the count.
    """
    certain = [cause for cause in explanations if len(cause) == 1]
    wrong, right = (
        [form for form in forms if not any(cause <= form for cause in certain)]
        for forms in (wrong, right)
    )
    shown = {cause: [form for form in wrong if cause <= form] for cause in explanations}
    shared = {cause: frozenset.intersection(*forms) for cause, forms in shown.items() if forms}

    def parts(candidate: Form) -> list[Form]:
        return [cause for cause, common in shared.items() if candidate <= common]

    def suspicion(candidate: Form) -> float:
        bad, good = (sum(map(candidate.issubset, forms)) for forms in (wrong, right))
        return len(parts(candidate)) * bad / (bad + good + 2)

    def merit(candidate: Form) -> tuple[float, str]:
        doubt = len(candidate) + sum(map(unlikeliness, candidate))
        return suspicion(candidate) * 0.97**doubt, spelled(candidate)

    candidates = {
        frozenset(pair)
        for first, second in itertools.combinations(shared.values(), 2)
        for pair in itertools.combinations_with_replacement(first & second, 2)
    }
    best = max(candidates, key=merit, default=None)
    if best is None or suspicion(best) < _SUSPICIOUS:
        return explanations
    others = [cause for cause in explanations if cause not in parts(best)]
    return _merged([*others, best], wrong, right)


def _loosest(explanations: list[Form]) -> list[Form]:
    distinct = dict.fromkeys(explanations)
    return [cause for cause in distinct if not any(other < cause for other in distinct)]


class _Guess(NamedTuple):
    """Conditions, and the samples that have them all, as the bits of an int."""

    conditions: Form
    failing: int
    passing: int

    @property
    def precision(self) -> float:
        bad = self.failing.bit_count()
        return bad / (bad + self.passing.bit_count() + 2)

    def merit(self, unexplained: int) -> tuple[float, int, float, str]:
        """The failures that it newly explains, discounted for each condition by its prior."""
        doubt = sum(map(unlikeliness, self.conditions))
        counts = (self.failing & unexplained).bit_count(), self.failing.bit_count()
        purity = counts[0] / (counts[0] + self.passing.bit_count())
        worth = 0.75 ** len(self.conditions) * 0.97**doubt * purity
        return (counts[0] + 0.1 * counts[1]) * worth, counts[1], -doubt, spelled(self.conditions)


class _Search:
    def __init__(self, failing: list[Form], passing: list[Form], is_primitive: bool) -> None:
        self.forms, self.is_primitive = failing, is_primitive
        self.failing, self.passing = _index(failing), _index(passing)
        self.anything = _Guess(frozenset(), 2 ** len(failing) - 1, 2 ** len(passing) - 1)

    def cover(self, are_silent: list[bool]) -> list[Form]:
        """A greedy set cover of the failures by guesses."""
        guesses: list[_Guess] = []
        for place, form in enumerate(self.forms):
            if sum(guess.failing >> place & 1 for guess in guesses) < _ENOUGH:
                guesses += self._guesses(form)
        silent = sum(1 << place for place, is_silent in enumerate(are_silent) if is_silent)
        left, chosen = self.anything.failing, dict[Form, None]()
        while left:
            useful = [guess for guess in guesses if guess.failing & left]
            best, *others = sorted(set(useful), key=lambda guess: guess.merit(left), reverse=True)
            chosen[best.conditions] = None
            is_weak = best.failing & silent and best.failing.bit_count() < _CONVINCING
            if is_weak and not self.is_primitive:  # better to ban too much than to be wrong
                rivals = (g.conditions for g in others if g[1:] == best[1:] and g.conditions)
                chosen |= dict.fromkeys(itertools.islice(rivals, _RIVALS))
            left &= ~best.failing
        return list(chosen)

    def _unusual(self, conditions: list[Condition]) -> _Guess | None:
        """The one of these settings that fails most often."""
        guesses = (
            _Guess(frozenset({condition}), self.failing[condition], self.passing[condition])
            for condition in conditions
            if condition in UNUSUAL
        )
        return max(guesses, key=lambda guess: guess.precision, default=None)

    def _guesses(self, form: Form) -> list[_Guess]:
        """Subsets of a failing form that no pass has, by a beam search."""
        conditions = sorted(form, key=lambda condition: (unlikeliness(condition), str(condition)))
        beam, clean, nearest = [self.anything], list[_Guess](), self.anything
        lucky: list[_Guess] = []
        if not self.anything.passing:
            return beam
        for length in itertools.count(1):
            grown: dict[tuple[int, int], _Guess] = {}
            for guess, condition in itertools.product(beam, conditions):
                failing = guess.failing & self.failing[condition]
                passing = guess.passing & self.passing[condition]
                if passing != guess.passing:
                    longer = _Guess(guess.conditions | {condition}, failing, passing)
                    grown.setdefault((failing, passing), longer)
            clean += (guess for guess in grown.values() if not guess.passing)
            unclean = (guess for guess in grown.values() if guess.passing)
            beam = sorted(unclean, key=lambda guess: -guess.precision)[:_BEAM]
            if length < _SHORT:  # with an unusual setting, a pass may be luck with the sizes
                lucky += (
                    guess
                    for guess in grown.values()
                    if UNUSUAL & guess.conditions and guess.precision >= _OFTEN
                    if not any(unlikeliness(condition) >= 1 for condition in guess.conditions)
                )
                nearest = max([nearest, *beam[:1]], key=lambda guess: guess.precision)
            if length >= _SHORT and clean:
                break
            if length > _SHORT and not self.is_primitive:  # the cause is no known condition
                return lucky or [self._unusual(conditions) or nearest]
            if not beam:
                break
        clean.sort(key=lambda guess: guess.merit(self.anything.failing), reverse=True)
        return clean[: 2 * _RIVALS + 2] + lucky


def _index(forms: list[Form]) -> dict[Condition, int]:
    """By condition, the forms that have it, as the bits of an int."""
    having: dict[Condition, int] = defaultdict(int)
    for place, form in enumerate(forms):
        for condition in form:
            having[condition] |= 1 << place
    return having
