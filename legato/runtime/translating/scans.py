"""CumSum and TopK."""

import math
from collections.abc import Sequence

from legato.ir import Node, dims, dtypes
from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels import scans
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Access, Task
from legato.runtime.planning.views import Place, View
from legato.runtime.planning.worklist import across, picking
from legato.runtime.translating.translator import Translator, translation

_SUM_COST, _SEARCH_COST = 4, 32  # elementwise operations for each element


@translation("CumSum")
def cumulative_sum(translator: Translator, node: Node) -> Formula:
    work, x = translator.work, node.inputs[0]
    axis, dtype = dims.axis_index(node.inputs[1].item(), x.rank), dtypes.accumulator(x.dtype)
    sums = work.copy(translator[x].astype(dtype)).buffer
    outer, count, width = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    start, step = ((count - 1) * width, -width) if node.attrs.get("reverse") else (0, width)
    first = Place(sums, start)
    add_up = kernel(scans.running_sum, dtype.name, width == 1, bool(node.attrs.get("exclusive")))
    task = Task(
        kind="running sum", origin=work.origin, reads=[Access(sums, outer)],
        write=Access(sums, outer), bands=outer, work=_SUM_COST * x.size,
        calls=lambda bands: [Call(add_up, [first, outer // bands, count, width, step])],
    )  # fmt: skip
    work.add(task)
    return formulas.load(View.dense(sums, x.shape)).astype(x.dtype)


@translation("TopK")
def top_k(translator: Translator, node: Node) -> Sequence[Formula]:
    work, x, shape = translator.work, node.inputs[0], node.output.shape
    axis, dtype = dims.axis_index(node.attrs.get("axis", -1), x.rank), dtypes.accumulator(x.dtype)
    order = [*(other for other in range(x.rank) if other != axis), axis]
    values = work.copy(translator[x].astype(dtype), order)
    places, rows = View.new(dtypes.INT64, shape, order), math.prod(dims.replaced(x.shape, axis))
    search = kernel(scans.top_indices, dtype.name, bool(node.attrs.get("largest", 1)))
    sizes = x.shape[axis], shape[axis]
    task = Task(
        kind="search", origin=work.origin, reads=[Access(values.buffer, rows)],
        write=Access(places.buffer, rows), bands=rows, work=_SEARCH_COST * x.size,
        calls=lambda bands: [Call(search, [values.place, places.place, rows // bands, *sizes])],
    )  # fmt: skip
    work.add(task)
    index, parameters = formulas.load(places), picking(values, axis, work.error("it has no place"))
    best = Formula("Pick", dtype, (index,), across(values, axis, shape), parameters=parameters)
    return [best.astype(x.dtype), index]
