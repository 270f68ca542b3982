"""Max pooling, as a fold over a view of all windows."""

import math
from dataclasses import replace
from typing import Any

from legato.ir import Window, dtypes
from legato.runtime.codegen import Nest
from legato.runtime.ops.convolution import border_after, positions_and_taps
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import View, joined, offsets
from legato.runtime.planning.worklist import Worklist


def max_pool(
    work: Worklist, x: Formula, attrs: dict[str, Any], with_indices: bool
) -> list[Formula]:
    """The maxima and, if asked for, their indices."""
    sizes = x.shape[2:]
    window: Any = Window.for_pooling(sizes, **attrs).trimmed(sizes)
    counts, after = window.output(sizes), border_after(window, sizes)
    shape = (*x.shape[:2], *counts)

    def tapped(view: View) -> Formula:
        starts, taps = positions_and_taps(view, window, counts)
        windows = replace(view, axes=(*view.axes[: -window.rank], *starts))
        return formulas.tap(windows.expand(shape), offsets(joined(*taps)))

    if any(n != 0 for n in (*window.before, *after)):
        lowest = formulas.constant(dtypes.lowest(x.dtype), x.dtype, ())
        values = tapped(work.pad(x, window.before, after, lowest))
    else:
        values = tapped(work.plain(x, range(2, len(x.shape))))
    count = math.prod(window.kernel)
    maxima = formulas.fold("Max", count, values)
    if not with_indices:
        return [maxima]
    places = View.counting(sizes)
    if attrs.get("storage_order"):
        places = View.counting(sizes[::-1]).transpose(range(window.rank)[::-1])
    outside = formulas.constant(-1, dtypes.INT64, ())
    labels = tapped(work.pad(formulas.load(places), window.before, after, outside))
    starts = Nest(((shape[0] * shape[1], math.prod(sizes)),))
    planes = View.listing(starts, (*shape[:2], *[1] * window.rank))
    within = formulas.fold("Arg", count, values, labels)
    return [maxima, formulas.apply("Add", within, formulas.load(planes.expand(shape)))]
