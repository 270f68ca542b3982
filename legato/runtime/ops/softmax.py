"""Softmax: one task where its axis is innermost in memory, and otherwise its formula."""

from dataclasses import replace

import numpy as np

from legato.runtime.codegen import Call
from legato.runtime.kernels import softmax as kernels
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.loops import Loop, LoopRecipe, merged
from legato.runtime.planning.views import Buffer, Place, View
from legato.runtime.planning.worklist import Worklist, axis_order, with_target
from legato.runtime.sizes import Size

_COST = 24  # elementwise operations for each element


def softmax(work: Worklist, x: Formula, axis: int) -> Formula:
    x = _with_adjacent_operands(work, x, axis)
    recipe = LoopRecipe(x)
    loops = recipe.loops()
    is_inner = [level.axis == axis for level in loops]
    if len(loops) < 2 or not is_inner[-1] or any(is_inner[:-1]):  # threads share a single row
        return _by_formula(work, formulas.load(work.store(x)), axis)
    y, strides = views.laid_out(x.dtype, len(x.shape), loops)
    *outer, row = with_target(loops, strides)
    loop = Loop(recipe, y.place, [*merged(outer), row])
    size = kernels.scratch_size(row.size, x.dtype.name) * x.dtype.itemsize
    scratch = Buffer(np.dtype(np.uint8), size)

    def calls(bands: Size) -> list[Call]:
        (call,) = loop.calls(bands, kernels.softmax)
        return [call._replace(args=[*call.args, Place(scratch)])]

    task = loop.task(work.origin, loop.extent // row.size)
    cost = task.work + _COST * loop.extent
    work.add(replace(task, kind="softmax", work=cost, calls=calls, scratch=scratch))
    return formulas.load(y)


def _with_adjacent_operands(work: Worklist, x: Formula, axis: int) -> Formula:
    """An operand that lies across the rows, as a bias may, is turned once for all its readers."""
    recipe, order = LoopRecipe(x), axis_order(x)
    across = {y for y in x.views if y.axes[axis] and y.axes[axis][-1][1] not in (0, 1)}
    across -= {part.view for part in x.parts if part.op != "Load"}
    if order[-1] != axis or recipe.views[recipe.dominant()] in across:
        return x

    def turned(view: View) -> View:
        if (key := (view, *order)) not in work.copies:
            distinct = (each if any(step != 0 for _, step in each) else () for each in view.axes)
            source = formulas.load(replace(view, axes=tuple(distinct)))
            work.copies[key] = work.copy(source, order).expand(view.shape)
        return work.copies[key]

    return x.moved(lambda view: turned(view) if view in across else view)


def _by_formula(work: Worklist, x: Formula, axis: int) -> Formula:
    def combined(op: str, each: Formula, fold: str) -> Formula:
        total = formulas.load(work.store(work.reduce(fold, each, [axis])))
        return formulas.apply(op, *work.compatible([each, work.expand(total, each.shape)]))

    powers = work.store(formulas.apply("Exp", combined("Sub", x, "Max")))
    return combined("Div", formulas.load(powers), "Add")
