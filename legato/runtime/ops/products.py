"""Matrix products of views, as tasks for the microkernel."""

import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from legato.host.memory import require_memory
from legato.ir import dims
from legato.ir.dtypes import BFLOAT16, FLOAT32, INT32
from legato.runtime.codegen import Call
from legato.runtime.kernels import dots, gemm, outliers
from legato.runtime.kernels.microkernel import IS_NARROW
from legato.runtime.ops import thin, tiling, words
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Finisher, Sharing, Task, Tiles
from legato.runtime.planning.views import Axis, Buffer, NoView, Place, View, joined, offsets
from legato.runtime.planning.worklist import PARTS_PER_THREAD, Worklist
from legato.runtime.sizes import Size, ceil_div, divides, is_fixed, typical

_PRODUCTS_PER_OPERATION = 2  # multiply-adds in the time of one elementwise operation
_ROWS_PER_READ = 3  # that could be multiplied in the time that it takes to read B
_SPLIT_DEPTH = 2048  # from here, a product with a small result is shared out along its depth
_PART_DEPTH = 512
_SMALL_RESULT = 2**17
_PACKING_ROWS, _PACKING_SIZES = 384, range(2**16, 2**25)  # of A and of B, to pack that ahead
_PACKING_COST = 8  # elementwise operations for each element
_PACKED_TOGETHER = 32  # rows of B, each of which is a stream to prefetch


def transposed_matmul(work: Worklist, a: View, b: View) -> Formula:
    """The product of two matrices, stored by columns, for a reader that transposes it."""
    if b.is_weight:
        return matmul(work, a, b)
    flipped = matmul(work, b.transpose((1, 0)), a.transpose((1, 0)))
    return flipped.moved(lambda view: view.transpose((1, 0)))


def matmul(
    work: Worklist, a: View, b: View, follow: int | None = None, sharing: Sharing | None = None
) -> Formula:
    """As NumPy's, but a vector's axis of size 1 stays.

    `follow` is 0 or 1 for an operand to go through in its own order, so as to share its tiles.
    """
    a = a.reshape((1, *a.shape)) if len(a.axes) == 1 else a
    b = b.reshape((*b.shape, 1)) if len(b.axes) == 1 else b
    stack = dims.broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand((*stack, *x.shape[-2:])) for x in (a, b))
    c = View.new(dots.word(a.buffer.dtype), (*stack, a.shape[-2], b.shape[-1]))
    # The last axes of the stack that B ignores are just more rows.
    split = max(
        (i + 1 for i, axis in enumerate(b.axes[:-2]) if any(s != 0 for _, s in axis)), default=0
    )
    a, c_rows = (
        replace(x, axes=(joined(*x.axes[:split]), (), joined(*x.axes[split:-1]), x.axes[-1]))
        for x in (a, c)
    )
    b = replace(b, axes=(joined(*b.axes[:split]), (), *b.axes[-2:]))
    batches, _, _, depth = a.shape
    by_depth = dense(a, 3).bands, dense(b, 2).bands
    if follow is not None and sharing and by_depth[follow] == batches * depth != batches:
        c.buffer.fill = 0
        chained = sharing._replace(chains=batches)
        _add_along_depth(work, a, b, result(c_rows, c.place), depth, chained)
    else:
        multiply(work, a, b, c_rows, sharing)
    return formulas.load(c)


def multiply(work: Worklist, a: View, b: View, c: View, sharing: Sharing | None = None) -> None:
    """Each operand has the axes (batch, plane, row, column). C's columns must be adjacent."""
    for x, dtype in ((a, a.buffer.dtype), (b, a.buffer.dtype), (c, dots.word(a.buffer.dtype))):
        views.require_within(x.place, itertools.chain(*x.axes), dtype)
    with contextlib.suppress(NoView):  # go through the depth in the order of A's memory
        steps = views.in_memory_order(views.levels([a.axes[3], b.axes[2]]), 0)
        along = [views.axis_of(steps, i) for i in (0, 1)]
        a = replace(a, axes=(*a.axes[:3], along[0]))
        b = replace(b, axes=(*b.axes[:2], along[1], b.axes[3]))
    if len(a.axes[1]) > 1 or len(b.axes[1]) > 1:
        a, b = (work.plain(formulas.load(x), [1]) for x in (a, b))
    if not _is_packable(b) and not any(axis[-1][1] == 1 for axis in b.axes[2:] if axis):
        b = work.copy(formulas.load(b))
    if dots.per_word(a.buffer.dtype) > 1:
        a, b = words.in_words(work, a, b, _is_packable(b))

    batches, planes, m, depth = a.shape
    n, whole = b.shape[3], c.buffer.size == batches * planes * m * b.shape[3]
    is_deep = typical(depth) >= max(_SPLIT_DEPTH, 4 * typical(m), 4 * typical(n))
    is_deep = is_deep and typical(c.buffer.size) <= _SMALL_RESULT
    if not _is_packable(b) and whole and batches == 1:
        parts = max(min(PARTS_PER_THREAD * work.threads, typical(depth) // _PART_DEPTH), 2)
        partial = work.partial_results("Add", c.buffer, parts)
        if is_deep and work.threads > 1:
            each = result(c, Place(partial, c.offset, per_part=c.buffer.size))
            apart = Sharing(follows=False, most_parts=parts)
            _add_along_depth(work, a, b, each, ceil_div(depth, parts), apart)
            return work.combine_parts("Add", partial, c.buffer)
        kind = partial.dtype, partial.size, parts
        work.compile_ahead(("sum", kind), lambda: work.combine_parts("Add", partial, c.buffer))
        work.compile_ahead(("fill", kind), lambda: work.fill(partial))
    _add_along_rows(work, a, b, c, sharing)


def matrix(view: View) -> gemm.Matrix:
    batch, _, rows, columns = view.axes
    return gemm.Matrix(view.place, offsets(batch), view.stride(1), offsets(rows), offsets(columns))


def result(view: View, place: Place) -> gemm.Destination:
    return gemm.Destination(place, offsets(view.axes[0]), view.stride(1), offsets(view.axes[2]))


def _is_packable(b: View) -> bool:
    return b.is_weight and is_fixed(*b.shape[1:])


def _packed(work: Worklist, a: View, b: View) -> gemm.PackedMatrix:
    """Matrices that a batch only repeats are packed once."""
    distinct = tuple(factor for factor in b.axes[0] if factor[1] != 0)
    run = _outliers_run(a)
    packed = work.shared(_pack, b.buffer.array, b.offset, (distinct, *b.axes[1:]), run)
    size = packed.shape[-1]
    batches: list[views.Factor] = []
    step = size * b.shape[1]
    for count, stride in reversed(b.axes[0]):
        batches.insert(0, (count, 0 if stride == 0 else step))
        step *= 1 if stride == 0 else count
    return gemm.PackedMatrix(View.of(packed).place, offsets(batches), size, b.shape[3], run > 0)


def _outliers_run(a: View) -> int:
    """How many of A's words are adjacent in depth, if B's outliers are set apart. Otherwise 0."""
    size, stride = a.axes[3][-1] if a.axes[3] else (1, 1)
    run = int(size) if stride == 1 and is_fixed(size) else 1
    return run if outliers.are_set_apart(a.buffer.element, run) else 0


def _pack(array: np.ndarray, offset: int, axes: tuple[Axis, ...], run: int) -> np.ndarray:
    view = View.within(array, offset, axes)
    require_memory(2 * math.prod(view.shape) * array.itemsize)  # it may be a broadcast
    if array.itemsize >= 4:
        return gemm.pack(view.numpy())
    # A copy that goes column by column seldom has to transpose narrow elements, which is slow.
    columns = dots.as_signed(view.transpose((0, 1, 3, 2)).numpy())
    if run:
        columns = np.array(columns, order="C")
        appendix = outliers.take_out(columns, run)
        return gemm.pack(columns.view(INT32).mT, appendix)
    word = FLOAT32 if columns.dtype == BFLOAT16 else INT32
    return gemm.pack(np.ascontiguousarray(columns).view(word).mT)


def _packed_first(work: Worklist, a: View, b: View) -> gemm.PackedMatrix | None:
    """By a step of its own, where that pays for a B that the run computes or is given.

    Each tile would otherwise fetch narrow panels line by line, with nothing to hide the wait.
    """
    (batches, planes, m, depth), n, dtype = a.shape, b.shape[3], b.buffer.dtype
    width = gemm.panel_width(dtype)
    if not (IS_NARROW and dtype == FLOAT32 and divides(width, n)):
        return None
    packed = Buffer(dtype, depth * n)
    call = gemm.packing_call(dtype, matrix(b), Place(packed))  # compiled, whatever the sizes
    is_large = typical(m) >= _PACKING_ROWS and typical(depth * n) in _PACKING_SIZES
    if not (batches == planes == 1 and is_large):
        return None
    is_by_rows = b.axes[3][-1][1] == 1
    task = Task(
        kind="packing", origin=work.origin, reads=[Access(b.buffer.owner)], write=Access(packed),
        bands=depth, work=_PACKING_COST * packed.size, calls=lambda _: [call], sharing=ALONE,
        tiles=Tiles(_PACKED_TOGETHER, n, n) if is_by_rows else Tiles(depth, 4 * width, n),
    )  # fmt: skip
    work.add(task)
    return gemm.PackedMatrix(Place(packed), offsets(()), 0, n)


def work_of(m: Size, depth: Size, n: Size) -> Size:
    """For a few rows, it is mostly that of reading B."""
    return (m + _ROWS_PER_READ) * depth * n // _PRODUCTS_PER_OPERATION


def _task(
    worklist: Worklist, a: View, b: View, right: gemm.Matrix | gemm.PackedMatrix,
    c: gemm.Destination, along_depth: bool, **fields: Any,
) -> Task:  # fmt: skip
    (batches, planes, m, depth), n, dtype = a.shape, b.shape[3], a.buffer.dtype
    extent, element = batches * (depth if along_depth else m), a.buffer.element
    scratch = Buffer(np.dtype(np.uint8), gemm.scratch_bytes(dtype))
    unit = None if element == dtype else worklist.amx()

    def calls(bands: Size) -> list[Call]:
        options: Any = {"planes": planes, "scale": extent // bands, "along_depth": along_depth}
        options["requantizes"] = c.data.buffer.dtype != dtype
        return [gemm.call(element, matrix(a), right, c, Place(scratch), unit=unit, **options)]

    return Task(
        kind="product" if element == dtype else f"product of {element}",
        bands=extent, work=batches * planes * work_of(m, depth, n), calls=calls, scratch=scratch,
        flops=2 * batches * planes * m * depth * n * dots.per_word(element), **fields,
    )  # fmt: skip


def dense(view: View, axis: int) -> Access:
    bands = views.dense_bands(view.buffer, view.axes[0] + view.axes[axis])
    return Access(view.buffer.owner, bands)


def _add_along_rows(work: Worklist, a: View, b: View, c: View, sharing: Sharing | None) -> None:
    (batches, planes, _, depth), n, dtype = a.shape, b.shape[3], a.buffer.dtype
    right: gemm.Matrix | gemm.PackedMatrix = matrix(b)
    if _is_packable(b):
        right = _packed(work, a, b)
    elif sharing is None:  # no step may come between the products of a team
        right = _packed_first(work, a, b) or right
    is_packed = isinstance(right, gemm.PackedMatrix)
    fields: dict[str, Any] = {
        "origin": work.origin,
        "reads": [dense(a, 2), Access(right.data.buffer.owner)],
        "tiles": tiling.tiles(work, a.shape, n, is_packed, dtype),
        "sharing": sharing
        or Sharing(follows=tiling.can_follow(work, a.shape, n, is_packed, dtype)),
    }

    def finished(matrix: View, table: View) -> Task:
        target = replace(matrix, axes=((), (), *matrix.axes))
        into = result(target, target.place)._replace(finish=table.place)
        return _task(work, a, b, right, into, False, write=dense(target, 2), **fields)

    is_bytes = a.buffer.element == dots.LEFT_BYTES and is_packed
    can_finish = dtype == FLOAT32 or (is_bytes and depth <= gemm.single_pass(work.amx()))
    is_matrix = batches == planes == 1 and c.is_whole and is_fixed(n)
    finisher = Finisher(n, finished) if can_finish and is_matrix else None
    into = result(c, c.place)
    task = _task(work, a, b, right, into, False, write=dense(c, 2), finisher=finisher, **fields)
    if sharing is None and (adjacent := thin.adjacent_axis(a, b)):
        return thin.add(work, task, a, b, c, adjacent)
    work.add(task)


def _add_along_depth(
    work: Worklist, a: View, b: View, total: gemm.Destination, height: Size, sharing: Sharing
) -> None:
    """Its bands are steps in depth, and each tile adds its share to `total`."""
    n = b.shape[3]
    task = _task(
        work, a, b, matrix(b), total, along_depth=True, reads=[dense(a, 3), dense(b, 2)],
        write=Access(total.data.buffer), tiles=Tiles(height, n, n), sharing=sharing,
        origin=work.origin,
    )  # fmt: skip
    work.add(task)
