"""From the forms of an op that work and that fail, to the conditions that tell them apart."""

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from legato.comparing.difference import Difference
from legato.legalize.targets.forms import Form
from legato.probing.merging import merged

# What is the likeliest cause, where the samples cannot tell: an attribute, then as listed here.
_LESS_LIKELY = (
    "dtype=|float|integer", "rank", "negative|broadcast|derived|extreme|fed|intricate", "computed",
    "symbolic", r"given|(^|\.)absent|single|puts>", "constant|static|from=",
)  # fmt: skip
# Settings that few models have, and that a rewrite can do without at little cost.
UNUSUAL = re.compile(
    r"(auto_pad|ceil_mode|output_shape|\w+_window_size|softcap|clip):set|(dilations|outputs)>1"
    r"|output_padding>0|reduction:set|(pads|indices)\.negative|implied-strides"
    r"|same-padding|fractional-nearest|(more|partial)-indices|mode=(wrap|cubic)|volumetric"
    r"|mixed-signs"
)
# Conditions that tell little unless many samples bear them out.
_INCIDENTAL = re.compile(r"(kernel_shape|strides|pads|output_shape|group)\W|dilations[=:]|static")
_OF_SHAPE_OR_SOURCE = re.compile(
    r"rank|static|symbolic|single|square|constant|computed|derived|from=|given|puts>"
)
_SAME_PADDINGS = frozenset({"auto_pad=SAME_LOWER", "auto_pad=SAME_UPPER"})  # which fail alike
_NEGATIVE_PADDING = frozenset({"same-padding", "stride-over-kernel"})  # at some sizes
_SHORT = 3  # conditions
_OFTEN = 0.25  # the share of failures from which a form that sometimes works may be banned
_MOSTLY = 0.5  # the share of failures from which a setting, or a whole op, is not trusted
_BEAM = 24
_ENOUGH = 12  # guesses that cover a failure, which then needs no search of its own
_CONVINCING = 4  # failures with one explanation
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
        found = [self._widened(conditions, failures) for conditions in found]
        found += self._hidden_settings(found, failures)
        if self._is_erratic(found):
            found = [frozenset()]
        wrong = [form for form, failure in failures.items() if failure.is_silent]
        fewer = merged(_loosest(found), wrong, passes, _unlikeliness)
        # One that was replaced may also have explained errors.
        unexplained = [form for form in failures if not any(words <= form for words in fewer)]
        needed = [words for words in found if any(words <= form for form in unexplained)]
        kept = _loosest([*fewer, *needed])
        return [_with_evidence(conditions, kept, failures) for conditions in kept]

    def _is_erratic(self, explanations: list[Form]) -> bool:
        """Whether its ordinary forms are mostly wrong, and only shapes tell them from the rest."""
        by_shape = (any(map(_OF_SHAPE_OR_SOURCE.search, words)) for words in explanations)
        if self.is_primitive or len(explanations) < 2 or not any(by_shape):
            return False
        wrong = sum(f.is_silent and _is_ordinary(form) for form, f in self.failures.items())
        right = sum(map(_is_ordinary, self.passes))
        return wrong >= _CONVINCING and wrong > _MOSTLY * (wrong + right)

    def _widened(self, conditions: Form, failures: dict[Form, Failure]) -> Form:
        """Where an unusual setting fails at some sizes, others cannot be trusted either."""
        covered = [form for form in failures if conditions <= form]
        if conditions and not self.is_primitive and all("extreme" in form for form in covered):
            return frozenset({"extreme"}) | {w for w in conditions if w.startswith("dtype=")}
        is_wrong = any(failures[form].is_silent for form in covered)
        common = frozenset.intersection(*covered)
        if is_wrong and common >= _NEGATIVE_PADDING and conditions - {"same-padding"}:
            return _NEGATIVE_PADDING
        if is_wrong and not conditions.isdisjoint(_SAME_PADDINGS):
            conditions = conditions - _SAME_PADDINGS | {"same-padding"}
        shared = sorted(filter(UNUSUAL.fullmatch, common))
        is_incidental = any(map(_is_incidental, conditions))
        if not is_incidental and not is_wrong:
            return conditions
        is_doubtful = len(conditions) > 1 and (len(covered) < _CONVINCING or len(conditions) > 2)
        is_by_shape = any(map(_OF_SHAPE_OR_SOURCE.search, conditions.difference(shared)))
        if not is_incidental and not is_doubtful and not is_by_shape:
            shared = [w for w in shared if w in conditions and self._share_failing(w) > _MOSTLY]
        return frozenset({max(shared, key=self._share_failing)}) if shared else conditions

    def _hidden_settings(self, found: list[Form], failures: dict[Form, Failure]) -> list[Form]:
        """Incidental conditions may stand for an unusual setting, which all of the wrong results
        have that only they explain."""
        hidden: list[Form] = []
        for conditions in (words for words in found if any(map(_is_incidental, words))):
            own = [
                form
                for form, failure in failures.items()
                if failure.is_silent and [words for words in found if words <= form] == [conditions]
            ]
            shared = filter(UNUSUAL.fullmatch, frozenset.intersection(*own) if own else ())
            hidden += (frozenset({word}) for word in sorted(shared))
        return hidden

    def _share_failing(self, word: str) -> float:
        bad = sum(word in form for form in self.failures)
        return bad / (bad + sum(word in form for form in self.passes) + 2)


def _with_evidence(
    conditions: Form, kept: list[Form], failures: dict[Form, Failure]
) -> Explanation:
    """Its example is the failure that the fewest of the others explain."""
    covered = [form for form in failures if conditions <= form]
    telling = min(covered, key=lambda form: sum(words <= form for words in kept))
    return Explanation(conditions, len(covered), failures[telling].text)


def _loosest(explanations: list[Form]) -> list[Form]:
    distinct = dict.fromkeys(explanations)
    return [words for words in distinct if not any(other < words for other in distinct)]


def _is_incidental(word: str) -> bool:
    return bool(_INCIDENTAL.match(word)) and not UNUSUAL.fullmatch(word)


def _is_ordinary(form: Form) -> bool:
    return not any(map(UNUSUAL.fullmatch, form))


def at_any_shape(form: Form) -> Form:
    """For a fault that the values decide, so that a pass at another shape was only luck."""
    return frozenset(word for word in form if not _OF_SHAPE_OR_SOURCE.search(word))


@functools.cache
def _unlikeliness(word: str) -> float:
    kind = max((i for i, p in enumerate(_LESS_LIKELY, 1) if re.search(p, word)), default=0)
    return kind + 0.5 * ("." in word) + 0.25 * bool(re.search(r"=\d|>[2-9]", word))


class _Guess(NamedTuple):
    """Conditions, and the samples that have them all, as the bits of an int."""

    words: Form
    failing: int
    passing: int

    @property
    def precision(self) -> float:
        bad = self.failing.bit_count()
        return bad / (bad + self.passing.bit_count() + 2)

    def merit(self, unexplained: int) -> tuple[float, int, float, list[str]]:
        """Each condition must earn its place, and an unlikely one the more."""
        doubt = sum(map(_unlikeliness, self.words))
        counts = (self.failing & unexplained).bit_count(), self.failing.bit_count()
        purity = counts[0] / (counts[0] + self.passing.bit_count())
        worth = 0.75 ** len(self.words) * 0.97**doubt * purity
        return (counts[0] + 0.1 * counts[1]) * worth, counts[1], -doubt, sorted(self.words)


class _Search:
    def __init__(self, failing: list[Form], passing: list[Form], is_primitive: bool) -> None:
        self.forms, self.is_primitive = failing, is_primitive
        self.failing, self.passing = _index(failing), _index(passing)
        self.anything = _Guess(frozenset(), 2 ** len(failing) - 1, 2 ** len(passing) - 1)

    def cover(self, are_silent: list[bool]) -> list[Form]:
        """The guess that explains most goes first."""
        guesses: list[_Guess] = []
        for place, form in enumerate(self.forms):
            if sum(guess.failing >> place & 1 for guess in guesses) < _ENOUGH:
                guesses += self._guesses(form)
        silent = sum(1 << place for place, is_silent in enumerate(are_silent) if is_silent)
        left, chosen = self.anything.failing, dict[Form, None]()
        while left:
            useful = [guess for guess in guesses if guess.failing & left]
            best, *others = sorted(set(useful), key=lambda guess: guess.merit(left), reverse=True)
            chosen[best.words] = None
            is_weak = best.failing & silent and best.failing.bit_count() < _CONVINCING
            if is_weak and not self.is_primitive:  # better to ban too much than to be wrong
                rivals = (g.words for g in others if g[1:] == best[1:] and g.words)
                chosen |= dict.fromkeys(itertools.islice(rivals, _RIVALS))
            left &= ~best.failing
        return list(chosen)

    def _unusual(self, words: list[str]) -> _Guess | None:
        """The one of these settings that fails most often."""
        guesses = (
            _Guess(frozenset({word}), self.failing[word], self.passing.get(word, 0))
            for word in filter(UNUSUAL.fullmatch, words)
        )
        return max(guesses, key=lambda guess: guess.precision, default=None)

    def _guesses(self, form: Form) -> list[_Guess]:
        """Subsets of a failing form that no pass has, by a beam search."""
        words = sorted(form, key=lambda word: (_unlikeliness(word), word))
        beam, clean, nearest = [self.anything], list[_Guess](), self.anything
        lucky: list[_Guess] = []
        if not self.anything.passing:
            return beam
        for length in itertools.count(1):
            grown: dict[tuple[int, int], _Guess] = {}
            for guess, word in itertools.product(beam, words):
                samples = (
                    guess.failing & self.failing[word],
                    guess.passing & self.passing.get(word, 0),
                )
                if samples[1] != guess.passing:
                    grown.setdefault(samples, _Guess(guess.words | {word}, *samples))
            clean += (guess for guess in grown.values() if not guess.passing)
            unclean = (guess for guess in grown.values() if guess.passing)
            beam = sorted(unclean, key=lambda guess: -guess.precision)[:_BEAM]
            if length < _SHORT:  # with an unusual setting, a pass may be luck with the sizes
                lucky += (
                    guess
                    for guess in grown.values()
                    if any(map(UNUSUAL.fullmatch, guess.words)) and guess.precision >= _OFTEN
                    if not any(_unlikeliness(word) >= 1 for word in guess.words)
                )
                nearest = max([nearest, *beam[:1]], key=lambda guess: guess.precision)
            if length >= _SHORT and clean:
                break
            if length > _SHORT and not self.is_primitive:  # the cause is none of the words
                return lucky or [self._unusual(words) or nearest]
            if not beam:
                break
        clean.sort(key=lambda guess: guess.merit(self.anything.failing), reverse=True)
        return clean[: 2 * _RIVALS + 2] + lucky


def _index(forms: list[Form]) -> dict[str, int]:
    having: dict[str, int] = {}
    for place, form in enumerate(forms):
        for word in form:
            having[word] = having.get(word, 0) | 1 << place
    return having
