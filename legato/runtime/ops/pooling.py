"""Max pooling, as a fold over a view of all windows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import dtypes
from legato.ir.limits import require_memory
from legato.ir.window import Window
from legato.runtime.ops.convolution import positions_and_taps
from legato.runtime.ops.products import joined
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import View, offsets
from legato.runtime.planning.worklist import Worklist


def max_pool(
    work: Worklist, x: Formula, attrs: dict[str, Any], with_indices: bool
) -> list[Formula]:
    """The maxima and, if asked for, their indices."""
    sizes = x.shape[2:]
    window: Any = Window.for_pooling(sizes, **attrs).trimmed(sizes)
    counts, after = window.output(sizes), [max(n, 0) for n in window.overhang(sizes)]
    shape = (*x.shape[:2], *counts)

    def tapped(view: View) -> Formula:
        starts, taps = positions_and_taps(view, window, counts)
        windows = replace(view, axes=(*view.axes[: -window.rank], *starts))
        return formulas.tap(windows.expand(shape), offsets(joined(*taps)))

    if any(window.before) or any(after):
        lowest = formulas.constant(dtypes.lowest(x.dtype), x.dtype, ())
        values = tapped(work.pad(x, window.before, after, lowest))
    else:
        values = tapped(work.plain(x, range(2, len(x.shape))))
    count = math.prod(window.kernel)
    maxima = formulas.fold("Max", count, values)
    if not with_indices:
        return [maxima]
    labelled = math.prod(map(sum, zip(sizes, window.before, after))) + shape[0] * shape[1]
    require_memory(2 * dtypes.INT64.itemsize * labelled)
    places = np.arange(math.prod(sizes)).reshape(
        sizes, order="F" if attrs.get("storage_order") else "C"
    )
    labels = tapped(View.of(np.pad(places, list(zip(window.before, after)), constant_values=-1)))
    planes = np.arange(math.prod(shape[:2])).reshape(*shape[:2], *[1] * window.rank) * places.size
    within = formulas.fold("Arg", count, values, labels)
    indices = formulas.apply("Add", within, formulas.load(View.of(planes).expand(shape)))
    return [maxima, indices]
