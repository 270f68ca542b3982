"""One session at many sizes, so that plans are bound again, refused by guards, and found again."""

import contextlib

import numpy as np

import legato
from tests import oracles
from tests.interpreter import Interpreter

TOLERANCE = 2e-4
_LARGEST_FEED = 150_000  # elements
_LARGEST_VALUE = 100


def a_series_of_sizes_equals_the_oracle(g, threads):
    """Every size of an input is made symbolic. It applies if the graph is valid at other sizes."""
    model = _with_every_size_free(g.model())
    session, every = legato.Session(model, threads), [*dict.fromkeys(g.results + g.outputs)]
    truth = _Truth(_with_every_size_free(g.model(every)))
    sizes, compared = sorted({n for x in g.feeds.values() for n in x.shape}), 0
    changes = [{}]
    for size in g.rng.permutation(sizes)[:2].tolist():
        changes += [
            {size: n} for n in (0, 1, g.pick([2, 3, 5, 7]), g.pick([13, 31]), 2 * size + 131)
        ]
    for change in [*changes, *changes[-2:0:-3], {}]:
        shapes = {name: [change.get(n, n) for n in x.shape] for name, x in g.feeds.items()}
        if any(np.prod(shape) > _LARGEST_FEED for shape in shapes.values()):
            continue
        feeds = {name: np.resize(x, shapes[name]) for name, x in g.feeds.items()}
        values = truth(feeds) if change else [y.array for y in every]
        if values is None:
            if max(change.values()) < 100:  # a result or a refusal, and the session goes on
                with contextlib.suppress(legato.LegatoError):
                    session.run(None, feeds)
            continue
        try:
            got = session.run(None, feeds)
        except legato.errors.ModelError:
            is_norm = any(node.op_type == "LayerNormalization" for node in g.nodes)
            if change and (g.rows or is_norm):  # both oracles let weights of other sizes pass
                continue
            raise
        _assert_close(got, [values[every.index(y)] for y in g.outputs])
        compared += bool(change)
    return compared > 0


def _with_every_size_free(model):
    for x in model.graph.input:
        for dim in x.type.tensor_type.shape.dim:
            dim.dim_param = dim.dim_param or f"s{dim.dim_value}"
    return model


def _assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        oracles.assert_close([a], [b], TOLERANCE if b.dtype.itemsize > 2 else None)


class _Truth:
    """Every tensor's value, where onnxruntime and NumPy both accept the inputs and agree."""

    def __init__(self, model):
        self.model, self.oracles = model, None

    def __call__(self, feeds):
        try:
            self.oracles = self.oracles or (
                oracles.onnxruntime_session(self.model),
                Interpreter(self.model),
            )
            interpreted = self.oracles[1](feeds)  # first, as it refuses what might crash the other
            is_empty = not all(x.size for x in (*feeds.values(), *interpreted))
            expected = (
                oracles.on_reference(self.model, feeds)
                if is_empty
                else self.oracles[0].run(None, feeds)
            )
            _assert_close(interpreted, expected)
        except Exception:
            return None
        is_moderate = all(
            np.abs(y).max(initial=0) <= _LARGEST_VALUE or y.dtype.kind != "f" for y in expected
        )
        return expected if is_moderate else None
