"""Tasks for Winograd's convolution, where it is the quicker one."""

from typing import Any

import numpy as np

from legato.ir import Window
from legato.ir.dtypes import BFLOAT16, FLOAT32
from legato.runtime.alignment import aligned_empty
from legato.runtime.codegen import Call
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import gemm, winograd
from legato.runtime.kernels.winograd import Filters, Images, Winograd
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Sharing, Task, Tiles
from legato.runtime.planning.views import Buffer, Place, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, divides, floor_div, is_fixed, larger, typical

CHANNELS_LAST = (0, 2, 3, 1)
_WEIGHT_BANDS = 32  # channels in a tile of the weights' transform
_FLOPS_PER_OPERATION = 8  # of the direct convolution, in the time of an elementwise operation
_WEIGHT_COST = 8  # elementwise operations for each transformed weight


def convolve(work: Worklist, x: Formula, w: View, window: Window) -> Formula | None:
    """`x` is (batch, 1, channel, y, x) and `w` is (1, filter, channel, 3, 3), if it applies."""
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    is_supported = w.shape[0] == 1 and x.dtype in (FLOAT32, BFLOAT16) and is_fixed(*w.shape)
    if not is_supported or (x.dtype == BFLOAT16 and work.amx()):
        return None
    batch, _, channels, *sizes = x.shape
    counts: Any = window.output(sizes)
    winograd.compile_kernels()  # whether or not this shape needs them
    usual = winograd.choose(
        *map(typical, (batch, *counts)), w.shape[2], w.shape[1], work.threads, w.is_weight
    )
    if usual is None:
        return None
    chosen = usual._replace(batch=batch, height=counts[0], width=counts[1])
    x = work.move(x.astype(FLOAT32), lambda view: view.reshape((batch, channels, *sizes)))
    source = work.plain(x, range(4))
    if source.stride(1) != 1 and channels != 1:
        source = work.copy(formulas.load(source), CHANNELS_LAST)
    filters = work.plain(formulas.load(w.reshape(w.shape[1:])).astype(FLOAT32), range(4))
    y = View.new(FLOAT32, (batch, chosen.outputs, *counts), CHANNELS_LAST)
    work.add(_task(work, chosen, usual.blocking(work.threads), source, filters, y, window.before))
    return formulas.load(y)


def _strides(view: View, *axes: int) -> list[Any]:
    return [view.stride(axis) for axis in axes]


def images(view: View, pads: Any) -> Images:
    fields: Any = view.place, *view.shape[2:], *_strides(view, 0, 2, 3), *pads
    return Images(*fields)


def _filters(view: View) -> Filters:
    fields: Any = view.place, *_strides(view, 0, 1, 2, 3)
    return Filters(*fields)


def _prepared(work: Worklist, chosen: Winograd, filters: View) -> Buffer:
    plain = chosen._replace(batch=1, height=1, width=1)
    strides = tuple(_strides(filters, 0, 1, 2, 3))
    u = work.shared(_transform, plain, filters.buffer.array, filters.offset, strides)
    return View.of(u).buffer


def _transform(chosen: Winograd, array: np.ndarray, offset: int, strides: Any) -> np.ndarray:
    u = aligned_empty((chosen.planes * chosen.u_stride,), FLOAT32)
    u.fill(0)
    filters: Any = array.ctypes.data + offset * array.itemsize, *strides
    call = chosen.weight_call(Filters(*filters), u)
    whole = Grid(chosen.channels, chosen.outputs, chosen.channels, chosen.outputs)
    StepTable([Step([call], whole)]).run()
    return u


def _transformed(work: Worklist, chosen: Winograd, filters: View) -> Buffer:
    u = Buffer(FLOAT32, chosen.planes * chosen.u_stride)
    call = chosen.weight_call(_filters(filters), Place(u))
    task = Task(
        kind="Winograd's weights", origin=work.origin, reads=[Access(filters.buffer)],
        write=Access(u), bands=chosen.channels, work=_WEIGHT_COST * u.size, calls=lambda _: [call],
        tiles=Tiles(_WEIGHT_BANDS, gemm.panel_width(FLOAT32), chosen.outputs), sharing=ALONE,
    )  # fmt: skip
    work.add(task)
    return u


def _task(
    work: Worklist, chosen: Winograd, tile: tuple[int, int], x: View, w: View, y: View, pads: Any
) -> Task:
    """Its bands are rows of squares. Each worker keeps one tile's V and M."""
    u = (_prepared if w.is_weight else _transformed)(work, chosen, w)
    source, target = images(x, pads), images(y, (0, 0))
    height, columns = larger(floor_div(tile[0], chosen.across), 1), tile[1]
    private = [Buffer(FLOAT32, chosen.squares * n) for n in (chosen.v_stride, chosen.m_stride)]
    v, m = map(Place, private)

    def calls(bands: Size) -> list[Call]:
        scale = chosen.squares // bands
        return [
            chosen.input_call(source, v, scale),
            chosen.product_call(v, Place(u), m, scale),
            chosen.output_call(m, target, scale),
            chosen.mending_call(source, _filters(w), target, v, m, scale),
        ]

    bands = chosen.batch * chosen.down
    flops = 2 * 3 * 3 * chosen.channels * y.buffer.size  # those of the direct convolution
    return Task(
        kind="Winograd", origin=work.origin, reads=list(map(Access, (x.buffer, u, w.buffer))),
        write=Access(y.buffer, bands if divides(chosen.side, chosen.height) else chosen.batch),
        bands=bands, work=flops // _FLOPS_PER_OPERATION, calls=calls, flops=flops, private=private,
        tiles=Tiles(height, columns, chosen.outputs),
        sharing=Sharing(follows=False),
    )  # fmt: skip
