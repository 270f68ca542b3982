"""NonMaxSuppression: each round of a Loop picks the best box left, for all classes at once."""

import numpy as np

from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import lowering


def _corners(g: Builder, boxes: Tensor, center_point_box: int) -> tuple[Tensor, Tensor]:
    a, b = g.narrow(boxes, -1, 0, 2), g.narrow(boxes, -1, 2, 2)
    return (a - b / 2, a + b / 2) if center_point_box else (g.minimum(a, b), g.maximum(a, b))


def _area(g: Builder, low: Tensor, high: Tensor) -> Tensor:
    sides = g.maximum(high - low, 0)
    return g.gather(sides, 0, -1) * g.gather(sides, 1, -1)


@lowering("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if most is None:
        return g.const(np.zeros((0, 3), np.int64))
    most, count = most.reshape(), scores.shape_of_rank(3)[2]
    limit = 0 if iou_threshold is None else iou_threshold.reshape()
    corners = _corners(g, boxes, center_point_box)
    low, high = (g.unsqueeze(corner, 1) for corner in corners)  # (batch, 1, boxes, 2)
    areas = _area(g, low, high)

    def pick(i: Tensor, going: Tensor, left: Tensor) -> list[Tensor]:
        top = g.max(g.where(left, scores, -np.inf), 2, keepdims=True)
        is_top = (left & g.equal(scores, top)).astype(dtypes.INT32)
        best, found = g.op("ArgMax", is_top, axis=2), g.max(is_top, 2)
        a, b = (g.op("GatherND", c, g.unsqueeze(best, 3), batch_dims=1) for c in corners)
        shared = _area(g, g.maximum(low, a), g.minimum(high, b))
        overlaps = shared / (areas + _area(g, a, b) - shared) > limit
        rest = g.expand(left & ~overlaps & ~g.equal(g.arange(count), best), left.shape)
        return [g.sum(found) > 0, rest, g.squeeze(best, 2), found]

    floor = None if score_threshold is None else score_threshold.reshape()
    left = g.equal(scores, scores) if floor is None else scores > floor
    rounds = g.where(most < count, most, count)
    _, best, found = g.ops("Loop", 3, rounds, g.const(True), left, body=pick)
    picks = g.op("NonZero", g.moveaxis(found, 0, 2) > 0).mT  # batch, class, round
    chosen = g.op("GatherND", g.moveaxis(best, 0, 2), picks)
    return g.concat([g.narrow(picks, 1, 0, 2), chosen[:, None]], 1)
