"""Every property on random graphs: the same few each time, or new ones for as long as asked.

    LEGATO_RANDOM_GRAPHS=5000 pytest tests/random_graphs

A failure prints its `Case`. `Case(...).draft().model()` is the graph.
"""

import os

import hypothesis

from tests.random_graphs.cases import cases
from tests.random_graphs.properties import LEAST_SHARES

ASKED = os.environ.get("LEGATO_RANDOM_GRAPHS")


def test_every_property_holds_and_applies_to_its_share_of_the_graphs():
    applied = []

    @hypothesis.settings(
        max_examples=int(ASKED or 80),
        derandomize=not ASKED,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def check(case):
        g = case.draft()
        hypothesis.assume(g.nodes)
        applied.append({holds for holds in LEAST_SHARES if case.check(g, holds)})

    check()
    for holds, least in LEAST_SHARES.items():
        share = sum(holds in each for each in applied) / len(applied)
        print(f"{holds.__name__} applied to {share:.0%}")
        assert share >= least, f"{holds.__name__} applied to only {share:.0%} of the graphs"
