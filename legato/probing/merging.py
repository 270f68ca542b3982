"""One explanation in the place of several.

A fault that depends on sizes or values shows in only some of its forms. A search for conditions
that no right result has then finds the places where it happened to show, and misses the next one.
"""

import itertools
from collections.abc import Iterable

from legato.legalize.targets.conditions import Form, spelled
from legato.probing.priors import unlikeliness

# The explanations that are replaced, times the share of wrong results under the new one.
_SUSPICIOUS = 0.5


def merged(explanations: list[Form], wrong: Iterable[Form], right: Iterable[Form]) -> list[Form]:
    """The explanations, with several replaced by one or two conditions that their failures share.

    An explanation of one condition stays, and the samples that have it are left out of the count.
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
    return merged([*others, best], wrong, right)
