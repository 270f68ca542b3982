"""The task for Winograd's convolution of bytes, where it is exact and the quicker one."""

import itertools
from typing import Any

import numpy as np

from legato.ir import Window
from legato.ir.dtypes import INT32
from legato.runtime.kernels import byte_winograd, dots
from legato.runtime.kernels.byte_winograd import CHANNELS, SIDE, ByteWinograd
from legato.runtime.kernels.winograd import LINE
from legato.runtime.ops.winograd import CHANNELS_LAST, images
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Finisher, Task, Tiles
from legato.runtime.planning.views import Buffer, Place, View, offsets
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import is_fixed, typical

_FLOPS_PER_OPERATION = 32  # of the direct convolution, in the time of an elementwise operation


def choose(work: Worklist, x: Formula, w: np.ndarray, window: Window) -> ByteWinograd | None:
    """`x` is (batch, channel, y, x), and `w` has all of those channels."""
    outputs, channels = w.shape[:2]
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    if channels not in CHANNELS or outputs % LINE or not dots.has_pairs() or work.amx():
        return None
    batch, (height, width) = x.shape[0], window.output(x.shape[2:])
    usual = ByteWinograd(
        SIDE, typical(batch), typical(height), typical(width), channels // 2, outputs
    )
    if not is_fixed(batch, height, width):
        usual.compile_kernels()  # whether or not this shape needs them
    if not (usual.pays(work.threads) and byte_winograd.is_exact(dots.as_signed(w))):
        return None
    return usual._replace(batch=batch, height=height, width=width)


def convolve(
    work: Worklist, chosen: ByteWinograd, x: View, w: np.ndarray, window: Window, fill: View
) -> Formula:
    """`fill` is what the border holds."""
    if max(map(len, x.axes)) > 1 or x.stride(1) != 1:
        x = work.copy(formulas.load(x), CHANNELS_LAST)
    views.require_within(x.place, itertools.chain(*x.axes), dots.LEFT_BYTES)
    shape, origin = (chosen.batch, chosen.outputs, chosen.height, chosen.width), work.origin
    y = View.new(INT32, shape, CHANNELS_LAST)
    u = View.of(work.shared(byte_winograd.transformed, w))
    private = [Buffer(INT32, chosen.squares * n) for n in (chosen.v_stride, chosen.m_stride)]
    flops = 2 * w[0].size * y.buffer.size

    def task(target: View, table: View | None = None) -> Task:
        operands: Any = images(x, window.before), fill.place, u.place, *map(Place, private)
        operands += target.place, offsets(target.axes[0]), table and table.place
        return Task(
            kind="Winograd of bytes", origin=origin, write=Access(target.buffer),
            reads=[Access(x.buffer.owner), Access(fill.buffer)],
            bands=chosen.squares, work=flops // _FLOPS_PER_OPERATION,
            calls=lambda _: chosen.calls(*operands), flops=flops, private=private,
            tiles=Tiles(chosen.tile_height(work.threads), chosen.outputs, chosen.outputs),
            sharing=ALONE, finisher=None if table else Finisher(chosen.outputs, task),
        )  # fmt: skip

    work.add(task(View.dense(y.buffer, [y.buffer.size // chosen.outputs, chosen.outputs])))
    return formulas.load(y)
