"""TopK and NonMaxSuppression, for a target that lacks them or settles their ties wrongly."""

from typing import Any

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.legalize.substitutes.order import nans
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.rules.movement import counts

_MOST_RANKED = 4096  # elements, each of which is compared with every other
_LEAST_HEAT = 32  # elements
_BLIND_ROUNDS = 3  # of heats, on an axis whose length is not known


def _best_places(g: Builder, rows: Tensor, count: Dim, largest: int) -> Tensor:
    """An element's rank is the number of those that beat it. Of equals, the earlier one wins.

    NaN is the largest of all. It ties with every number, and so is moved to the front or the back.
    """
    own, other = g.unsqueeze(rows, -1), g.unsqueeze(rows, -2)
    size = rows.shape[-1]
    places = g.arange(size, dtypes.FLOAT32)
    order = places + nans(g, rows) * (-size if largest else size) if rows.is_float else places
    is_better, is_worse = (own < other, other < own) if largest else (other < own, own < other)
    wins_tie = ~is_worse & (g.unsqueeze(order, -2) < g.unsqueeze(order, -1))
    ranks = g.sum((is_better | wins_tie).astype(dtypes.FLOAT32), -1)
    wanted = g.unsqueeze(g.arange(count, dtypes.FLOAT32), -1)
    is_chosen = g.equal(g.unsqueeze(ranks, -2), wanted).astype(dtypes.FLOAT32)
    return g.sum(is_chosen * places, -1).astype(dtypes.INT64)


def _worst(g: Builder, rows: Tensor, largest: int) -> Tensor:
    if not rows.is_float:
        return (g.min if largest else g.max)(rows, 1, keepdims=True)
    if largest:
        return g.const(-np.inf, rows.dtype)
    has_nan = g.max(nans(g, rows), 1, keepdims=True) > 0
    return g.where(has_nan, g.const(np.nan, rows.dtype), np.inf)


def _winners(g: Builder, rows: Tensor, count: int, heat: int, largest: int) -> list[Tensor]:
    """The values and places of the best in each run of `heat` elements.

    The last run is filled up with the row's worst value, which loses every tie by coming last.
    """
    height, size = rows.shape
    heats = size // heat + 1
    filling = g.expand(_worst(g, rows, largest), (height, heats * heat - size))
    filled = g.concat([rows, filling], 1)
    runs = filled.reshape(height * heats, heat)
    best = _best_places(g, runs, count, largest)
    places = best.reshape(height, heats, count) + g.unsqueeze(g.arange(heats) * heat, 1)
    values = g.op("GatherElements", runs, best, axis=1)
    return [y.reshape(height, heats * count) for y in (values, places)]


def _tournament(g: Builder, rows: Tensor, count: int, largest: int) -> Tensor:
    """`_best_places` of long rows, with work in proportion to their length."""
    heat, trail = max(3 * count, _LEAST_HEAT), list[Tensor]()

    def is_long(size: Dim) -> bool:
        return size > 2 * heat if isinstance(size, int) else len(trail) < _BLIND_ROUNDS

    while is_long(rows.shape[1]):
        rows, places = _winners(g, rows, count, heat, largest)
        trail.append(places)
    best = _best_places(g, rows, count, largest)
    for places in reversed(trail):
        best = g.op("GatherElements", places, best, axis=1)
    return best


@substitute("TopK")
def top_by_ranks(
    g: Builder, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, **_: int
) -> list[Tensor]:
    moved, count = g.moveaxis(x, axis, -1), counts(g, k)[0]
    *others, size = moved.shape
    rows = moved.reshape(dims.product(others), size)
    if isinstance(count, int) and 3 * count <= _MOST_RANKED:
        best = _tournament(g, rows, count, largest)
    elif isinstance(size, int) and size <= _MOST_RANKED:
        best = _best_places(g, rows, count, largest)
    else:
        raise UnsupportedError(
            f"without it, k must be a constant of up to {_MOST_RANKED // 3}, "
            f"or the axis fixed at up to {_MOST_RANKED}"
        )
    indices = g.moveaxis(best.reshape(*others, count), -1, axis)
    return [g.op("GatherElements", x, indices, axis=axis), indices]


@substitute("NonMaxSuppression")
def suppression_past_the_threshold(
    g: Builder, boxes: Tensor, scores: Tensor, *limits: Tensor | None, **attrs: Any
) -> Tensor | None:
    """For an engine that also drops a box whose overlap equals the threshold."""
    most, overlap, *score = (*limits, None, None)[: max(len(limits), 2)]
    threshold = np.zeros(1, np.float32) if overlap is None else overlap.numpy()
    if most is None or (threshold >= 1).any():
        return None
    above = np.maximum(np.nextafter(threshold, np.float32(1)), np.float32(1e-30))
    return g.op("NonMaxSuppression", boxes, scores, most, g.const(above), *score, **attrs)
