"""Pooling, as a fold over a view of all windows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import Window, dtypes
from legato.runtime.codegen import Nest
from legato.runtime.kernels.loop import identity
from legato.runtime.ops import planes
from legato.runtime.ops.convolution import border_after, positions_and_taps
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import View, joined, offsets
from legato.runtime.planning.worklist import Worklist, is_by_planes
from legato.runtime.sizes import is_fixed

WINDOW_SUMS = "legato::WindowSums"  # an AveragePool before its division
_FEWEST_COLUMNS = 4  # of a result, for vectors to run along its rows


class _Windows:
    def __init__(self, work: Worklist, x: Formula, attrs: dict[str, Any]) -> None:
        sizes = x.shape[2:]
        self.work, self.x = work, x
        self.window: Any = Window.for_pooling(sizes, **attrs).trimmed(sizes)
        self.counts, self.after = self.window.output(sizes), border_after(self.window, sizes)
        self.shape, self.taps = (*x.shape[:2], *self.counts), math.prod(self.window.kernel)

    def tapped(self, padded: View) -> Formula:
        starts, taps = positions_and_taps(padded, self.window, self.counts)
        windows = replace(padded, axes=(*padded.axes[: -self.window.rank], *starts))
        return formulas.tap(windows.expand(self.shape), offsets(joined(*taps)))

    def values(self, border: float) -> Formula:
        x, before = self.x, self.window.before
        if all(n == 0 for n in (*before, *self.after)):
            return self.tapped(self.work.plain(x, range(2, len(x.shape))))
        fill = formulas.constant(border, x.dtype, ())
        return self.tapped(self.work.pad(x, before, self.after, fill, in_one_step=is_by_planes(x)))

    def folded(self, op: str) -> Formula:
        x, border, width = self.x, identity(op, self.x.dtype), self.counts[-1]
        is_wide = not is_fixed(width) or width >= _FEWEST_COLUMNS
        if is_wide and x.dtype == dtypes.FLOAT32 and planes.fits(x, self.window):
            return planes.folded(self.work, op, x, self.window, View.of(np.array(border, x.dtype)))
        return formulas.fold(op, self.taps, self.values(border))


def window_sums(work: Worklist, x: Formula, attrs: dict[str, Any]) -> Formula:
    return _Windows(work, x, attrs).folded("Add")


def max_pool(
    work: Worklist, x: Formula, attrs: dict[str, Any], with_indices: bool
) -> list[Formula]:
    """The maxima and, if asked for, their indices."""
    windows, sizes = _Windows(work, x, attrs), x.shape[2:]
    if not with_indices:
        return [windows.folded("Max")]
    values, window, shape = windows.values(dtypes.lowest(x.dtype)), windows.window, windows.shape
    maxima = formulas.fold("Max", windows.taps, values)
    places = View.counting(sizes)
    if attrs.get("storage_order"):
        places = View.counting(sizes[::-1]).transpose(range(window.rank)[::-1])
    outside = formulas.constant(-1, dtypes.INT64, ())
    labels = windows.tapped(work.pad(formulas.load(places), window.before, windows.after, outside))
    starts = Nest(((shape[0] * shape[1], math.prod(sizes)),))
    planes = View.listing(starts, (*shape[:2], *[1] * window.rank))
    within = formulas.fold("Arg", windows.taps, values, labels)
    return [maxima, formulas.apply("Add", within, formulas.load(planes.expand(shape)))]
