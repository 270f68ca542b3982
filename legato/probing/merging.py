"""One explanation in the place of several.

A fault that depends on sizes or values shows in only some of its forms. A search for conditions
that no right result has then finds the places where it happened to show, and misses the next one.
"""

import itertools
from collections.abc import Callable, Iterable

from legato.legalize.targets.forms import Form

# The explanations that are replaced, times the share of wrong results under the new one.
_SUSPICIOUS = 0.5


def merged(
    explanations: list[Form],
    wrong: Iterable[Form],
    right: Iterable[Form],
    unlikeliness: Callable[[str], float],
) -> list[Form]:
    """Those of one word stay, and the samples that they explain say nothing of the others."""
    certain = [words for words in explanations if len(words) == 1]
    wrong, right = (
        [form for form in forms if not any(words <= form for words in certain)]
        for forms in (wrong, right)
    )
    shown = {words: [form for form in wrong if words <= form] for words in explanations}
    shared = {words: frozenset.intersection(*forms) for words, forms in shown.items() if forms}

    def parts(candidate: Form) -> list[Form]:
        return [words for words, common in shared.items() if candidate <= common]

    def suspicion(candidate: Form) -> float:
        bad, good = (sum(map(candidate.issubset, forms)) for forms in (wrong, right))
        return len(parts(candidate)) * bad / (bad + good + 2)

    def merit(candidate: Form) -> tuple[float, list[str]]:
        doubt = len(candidate) + sum(map(unlikeliness, candidate))
        return suspicion(candidate) * 0.97**doubt, sorted(candidate)

    candidates = {
        frozenset(pair)
        for first, second in itertools.combinations(shared.values(), 2)
        for pair in itertools.combinations_with_replacement(first & second, 2)
    }
    best = max(candidates, key=merit, default=None)
    if best is None or suspicion(best) < _SUSPICIOUS:
        return explanations
    others = [words for words in explanations if words not in parts(best)]
    return merged([*others, best], wrong, right, unlikeliness)
