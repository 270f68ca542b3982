"""Pooling and depthwise convolution that run along the rows of row-major planes, and turn nothing.

An operand's last two axes are those of the window, and all others count planes.
"""

import itertools
import math

from legato.ir import Window
from legato.ir.dtypes import FLOAT32
from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels import dots, planes
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Access, Task
from legato.runtime.planning.views import View, joined, offsets
from legato.runtime.planning.worklist import Worklist, axis_order
from legato.runtime.sizes import is_fixed

_MOST_TAPS, _LONGEST_STRIDE, _WIDEST = 64, 4, 256  # of a window that is compiled in
_HEIGHT = 4  # rows of the result that are made together, if they share most of their input


def fits(x: Formula, window: Window) -> bool:
    if x.dtype not in (FLOAT32, dots.LEFT_BYTES) or not planes.has_quick_masks(x.dtype):
        return False
    if window.rank != 2 or not is_fixed(*window.kernel) or not is_row_major(x):
        return False
    if window.kernel[0] == 1:  # a loop's wider steps are quicker along a single row
        return False
    is_small = 0 < math.prod(window.kernel) <= _MOST_TAPS and window.extents[-1] <= _WIDEST
    return is_small and window.strides[-1] <= _LONGEST_STRIDE


def is_row_major(x: Formula) -> bool:
    """Whether its last two axes are also the innermost in memory."""
    return 0 not in x.shape and axis_order(x)[-2:] == list(range(len(x.shape)))[-2:]


def folded(
    work: Worklist, op: str, x: Formula, window: Window, fill: View, w: View | None = None
) -> Formula:
    """As `planes.windows` says. `w` has the shape of the planes, followed by that of the kernel."""
    source = _with_adjacent_rows(work, x)
    y = View.new(dots.word(x.dtype), (*x.shape[:-2], *window.output(x.shape[-2:])))
    target, reads = _planes(y), [_access(source), Access(fill.buffer)]
    weights = planes.Weights(0, 0, 0)
    if w is not None:
        views.require_within(w.place, itertools.chain(*w.axes), y.buffer.dtype)
        tables = (offsets(joined(*axes)) for axes in (w.axes[:-2], w.axes[-2:]))
        weights, reads = planes.Weights(w.place, *tables), [*reads, Access(w.buffer)]
    height = _HEIGHT if window.strides[0] == window.dilations[0] == 1 else 1
    height = min(height, target.height) if is_fixed(target.height) else height
    compiled = kernel(planes.windows, _stencil(x, window), op, height)
    arguments = [_input(source, window, fill), target, weights]
    rows, count = target.starts.size * target.height, y.buffer.size * math.prod(window.kernel)
    task = Task(
        kind="planes", origin=work.origin, reads=reads, write=Access(y.buffer, rows), bands=rows,
        work=count, flops=0 if w is None else 2 * count,
        calls=lambda bands: [Call(compiled, [rows // bands, *arguments])],
    )  # fmt: skip
    work.add(task)
    return formulas.load(y)


def weight_gradients(
    work: Worklist, x: Formula, slopes: Formula, window: Window, fill: View
) -> Formula:
    """Those of a depthwise convolution by `window`, for each plane by itself."""
    source, factors = (_with_adjacent_rows(work, each) for each in (x, slopes))
    y = View.new(FLOAT32, (*x.shape[:-2], *window.kernel))
    compiled = kernel(planes.weight_gradient, _stencil(x, window))
    arguments = [_input(source, window, fill), _planes(factors), y.place]
    count, products = math.prod(x.shape[:-2]), y.buffer.size * math.prod(slopes.shape[-2:])
    task = Task(
        kind="planes", origin=work.origin, write=Access(y.buffer, count), bands=count,
        reads=[_access(source), _access(factors), Access(fill.buffer)],
        work=products, flops=2 * products,
        calls=lambda bands: [Call(compiled, [count // bands, *arguments])],
    )  # fmt: skip
    work.add(task)
    return formulas.load(y)


def _with_adjacent_rows(work: Worklist, x: Formula) -> View:
    view = work.plain(x, range(len(x.shape) - 2, len(x.shape)))
    return view if view.stride(-1) == 1 else work.copy(formulas.load(view))


def _stencil(x: Formula, window: Window) -> planes.Stencil:
    return planes.Stencil(
        x.dtype.name, tuple(map(int, window.kernel)), window.strides, window.dilations
    )


def _planes(x: View) -> planes.Planes:
    views.require_within(x.place, itertools.chain(*x.axes), x.buffer.dtype)
    starts, pitch = offsets(joined(*x.axes[:-2])), x.stride(-2)
    return planes.Planes(x.place, starts, pitch, *x.shape[-2:])


def _input(x: View, window: Window, fill: View) -> planes.Input:
    top, left = window.before
    return planes.Input(_planes(x), top, left, fill.place)


def _access(x: View) -> Access:
    return Access(x.buffer, views.dense_bands(x.buffer, itertools.chain(*x.axes[:-2])))
