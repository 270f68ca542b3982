"""Lengthens an inner loop that only a small operand keeps short.

In a channels-last group norm, the statistics change every few channels. Repeated to one value for
each channel, they let the loop run along all of them.
"""

import math
from collections.abc import Callable

from legato.runtime.planning import views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.loops import Loop, LoopRecipe, merged
from legato.runtime.planning.views import Level, View
from legato.runtime.sizes import Size, divides, typical

SHORT_LOOP = 32
_SMALLER = 4  # times than the formula, that a repeated operand must stay


def widened(formula: Formula, add: Callable[[Loop], None]) -> Formula:
    """The same values. `add` receives the loops that make the repeated copies."""
    if len(formula.parts) < 3:
        return formula
    recipe = LoopRecipe(formula)
    loops = recipe.loops()
    *_, middle, inner = [Level(1, ()), Level(1, ()), *merged(loops)]
    if typical(inner.size) >= SHORT_LOOP or middle.size == 1:
        return formula
    odd = [i for i, step in enumerate(inner.strides) if middle.strides[i] != step * inner.size]
    small = typical(math.prod(formula.shape)) // (_SMALLER * max(typical(inner.size), 1))
    for i in odd:
        is_still = recipe.operands[i].op == "Load" and inner.strides[i] == 0
        if not is_still or typical(recipe.views[i].footprint) > small:
            return formula
    copies = {
        recipe.views[i]: _repeated(recipe.operands[i], i, loops, inner.size, add) for i in odd
    }
    return formula.moved(lambda view: copies.get(view, view))


def _repeated(
    operand: Formula, index: int, loops: list[Level], count: Size, add: Callable[[Loop], None]
) -> View:
    """A copy of an operand that also moves along the innermost loops, `count` steps in all."""
    inside = [divides(math.prod(x.size for x in loops[i:]), count) for i in range(len(loops))]
    kept = [x for x, is_inner in zip(loops, inside) if x.strides[index] != 0 or is_inner]
    rank = len(operand.shape)
    target, strides = views.laid_out(operand.dtype, rank, kept)
    pairs = [x._replace(strides=(s, x.strides[index])) for x, s in zip(kept, strides)]
    add(Loop(LoopRecipe(operand), target.place, merged(pairs)))
    along = dict(zip(kept, strides))
    return views.through(target.buffer, rank, loops, [along.get(x, 0) for x in loops])
