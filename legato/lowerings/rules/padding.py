"""Pad in all its forms, as Pad with a constant on every axis or as a Concat with the borders."""

from collections.abc import Callable, Sequence

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dims, dtypes, shapes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.movement import counts


def _reflect(g: Builder, positions: Tensor, size: Dim) -> Tensor:
    period = dims.maximum(2 * size - 2, 1)
    phase = positions % period
    return g.where(phase < size, phase, period - phase)


# Which element stands at positions outside an axis.
_SOURCES: dict[str, Callable[[Builder, Tensor, Dim], Tensor]] = {
    "reflect": _reflect,
    "edge": lambda g, positions, size: g.where(positions < 0, 0, size - 1),
    "wrap": lambda g, positions, size: positions % dims.maximum(size, 1),
}


@lowering("Pad")
def pad(
    g: Builder,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor | None:
    if axes is not None:
        return g.op("Pad", x, on_every_axis(g, pads, axes, x.rank), value, mode=mode)
    return None if mode == "constant" else with_borders(g, x, pads, mode)


def on_every_axis(g: Builder, pads: Tensor, axes: Tensor, rank: int) -> Tensor:
    """The pads for all axes, from those for some."""
    count = int(axes.size)
    dims.same(pads.size, 2 * count, "the number of pads and twice that of axes")
    places = g.op(
        "ScatterElements",
        g.const(np.full((2, rank), 2 * count)),  # where the 0 is appended
        g.expand(axes.astype(dtypes.INT64), (2, count)),
        g.const(np.arange(2 * count).reshape(2, count)),
        axis=1,
    )
    return g.gather(g.concat([pads, g.const([0])], 0), places.reshape(-1))


def added_and_cut(g: Builder, pads: Tensor) -> tuple[list[Dim], list[Dim]]:
    """How many elements each pad adds, and how many it crops. One of the two is 0."""
    added, cut = ([dims.maximum(n, 0) for n in counts(g, amounts)] for amounts in (pads, -pads))
    return added, cut


def with_borders(g: Builder, x: Tensor, pads: Tensor, mode: str) -> Tensor:
    """Negative pads crop first, and the borders repeat what is left."""
    if mode not in _SOURCES:
        raise ModelError(f"there is no padding mode '{mode}'")
    rank = x.rank
    dims.same(pads.size, 2 * rank, "the number of pads and twice the rank")
    added, cut = added_and_cut(g, pads)
    for axis in range(rank):
        size = x.shape[axis] - cut[axis] - cut[rank + axis]
        parts = [x := g.narrow(x, axis, cut[axis], size)]
        before, after = added[axis::rank]
        for place, start, count in ((0, -before, before), (2, size, after)):
            if count != 0:
                sources = _SOURCES[mode](g, g.arange(count) + start, size)
                parts.insert(place, g.gather(x, sources, axis))
        x = g.concat(parts, axis)
    return x


@lowering("CenterCropPad")
def center_crop_pad(
    g: Builder, x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None
) -> Tensor:
    chosen = shapes.distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    wanted = dict(zip(chosen, counts(g, shape), strict=True))
    growths = [wanted.get(axis, n) - n for axis, n in enumerate(x.shape)]
    before = [dims.maximum(n, 0) // 2 - dims.maximum(-n, 0) // 2 for n in growths]
    return g.pad(x, before, [n - part for n, part in zip(growths, before)])
