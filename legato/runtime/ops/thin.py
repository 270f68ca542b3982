"""Products of a few rows with a computed B: one token's attention to the keys and the values."""

import functools
from dataclasses import replace

from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import Call
from legato.runtime.kernels import thin
from legato.runtime.planning.tasks import Access, Sharing, Task, Tiles, Turn
from legato.runtime.planning.views import Buffer, View, dense_bands, offsets
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, divides, is_fixed, typical

_MOST_ROWS = 8  # of A: for more, packing B pays
_HEAD_WIDTHS = range(16, 513)  # of B's adjacent axis: at least a vector, and short as a head is
_DEPTH_AXIS, _COLUMN_AXIS = 2, 3  # of B
_LEAST_TILE = 2**12  # elements of B
_FARTHEST_MOVE = 64  # tasks


def adjacent_axis(a: View, b: View) -> int | None:
    """B's axis that is short and adjacent in memory, if the product is of this kind."""
    _, planes, m, _ = a.shape
    is_plain = all(len(axis) == 1 for axis in (a.axes[3], *b.axes[2:])) and a.stride(3) == 1
    is_thin = planes == 1 and is_fixed(m) and m <= _MOST_ROWS
    if not (is_plain and is_thin) or a.buffer.element != FLOAT32 or b.is_weight:
        return None
    axes = (x for x in (_DEPTH_AXIS, _COLUMN_AXIS) if b.stride(x) == 1 and is_fixed(b.shape[x]))
    return next((axis for axis in axes if b.shape[axis] in _HEAD_WIDTHS), None)


def add(work: Worklist, task: Task, a: View, b: View, c: View, adjacent: int) -> None:
    """In the place of `task`, which is the same product by the microkernel."""
    (batches, _, m, depth), n = a.shape, b.shape[3]
    left, into = (thin.Rows(x.place, offsets(x.axes[0]), offsets(x.axes[2])) for x in (a, c))
    is_depth_adjacent = adjacent == _DEPTH_AXIS
    stride = b.stride(_COLUMN_AXIS if is_depth_adjacent else _DEPTH_AXIS)
    right = b.place, offsets(b.axes[0]), stride

    def calls(bands: Size) -> list[Call]:
        arguments = thin.Arguments(m, n, depth, batches * m // bands, left, *right, into)
        return [thin.call(arguments, is_depth_adjacent)]

    if batches == 1:  # a deeper one is shared out along its depth, by the microkernel
        work.compile_ahead("microkernel", functools.partial(work.add, task))
    task = replace(task, kind="thin product", calls=calls, scratch=None, finisher=None)
    heads, read_of_a = dense_bands(b.buffer, b.axes[0]), task.reads[0]
    if typical(heads) >= max(work.threads, 2) and _postpone(work, b.buffer, heads, read_of_a):
        tiles = Tiles(max(_LEAST_TILE // typical(depth * n), 1), n, n)
        task = replace(task, bands=heads, reads=[read_of_a, Access(b.buffer, heads)], tiles=tiles)
    work.add(task)


def _postpone(work: Worklist, b: Buffer, heads: Size, a: Access) -> bool:
    """Have the loops that write B wait for A, so that they share the product's step.

    One thread then extends a head's cache and reads it, before that leaves its core. Returns
    whether there were such loops.
    """
    tasks, places = work.tasks, []
    changed: set[Buffer] = set()  # by the tasks that they would pass
    for place in reversed(range(max(len(tasks) - _FARTHEST_MOVE, 0), len(tasks))):
        task, read = tasks[place], {x.buffer.owner for x in tasks[place].reads}
        if isinstance(task, Turn) or b in read:
            break
        if task.write.buffer.owner is not b:
            changed.add(task.write.buffer.owner)
        elif _goes_by_heads(task, heads) and changed.isdisjoint(read):
            places.append(place)
        else:
            break
    for task in reversed([tasks.pop(place) for place in places]):
        work.add(replace(task, bands=heads, reads=[*task.reads, a], sharing=Sharing(team=b)))
    return bool(places)


def _goes_by_heads(task: Task, heads: Size) -> bool:
    is_plain_loop = task.kind == "loop" and task.sharing == Sharing()
    return is_plain_loop and divides(heads, task.bands) and divides(heads, task.write.bands)
