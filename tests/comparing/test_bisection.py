import pytest

import legato
from legato.comparing.bisection import frontier, shortest_failing
from tests.textual import parsed


@pytest.mark.parametrize("culprit", [0, 1, 500, 999])
def test_the_first_failing_node_is_found_in_few_trials(culprit):
    tried = []

    def trial(prefix):
        tried.append(prefix)
        return f"{len(prefix)} fail" if culprit in prefix else None

    assert shortest_failing(range(1000), trial) == (range(culprit + 1), f"{culprit + 1} fail")
    assert len(tried) <= 11


def test_nothing_is_blamed_if_the_whole_passes():
    assert shortest_failing(range(9), lambda _: None) is None
    assert shortest_failing([], lambda _: "fails") is None


def test_the_frontier_leaves_out_what_an_engine_may_fuse():
    text = """(float[2] x) => (float[2] a, float[2] y) {
        a = Sin(x)  b = Cos(a)  c = Exp(b)  y = Neg(c) }"""
    graph = legato.load(parsed(text)).module.graph
    assert [y.name for y in frontier(graph, graph.nodes[:3])] == ["a", "c"]
