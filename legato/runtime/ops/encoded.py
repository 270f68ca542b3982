"""Products with weights that stay encoded: halves, and the codes of quantized matrices."""

from dataclasses import replace

import numpy as np

from legato.ir import Tensor
from legato.ir.dtypes import FLOAT32
from legato.runtime import encodings
from legato.runtime.codegen import Call
from legato.runtime.kernels import encoded
from legato.runtime.kernels.microkernel import panel_width
from legato.runtime.ops import products, tiling
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Access, Finisher, Sharing, Task, Tiles
from legato.runtime.planning.views import Buffer, Place, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, ceil_div, round_up, typical

_WORTH_HALVING = 2**18  # elements: fewer stay in the cache as they are
_LEAST_SHARED, _LONGEST_STREAM = 2**17, 2**21  # elements, for a few rows: in all, and in a tile


def packed(work: Worklist, b: Tensor) -> tuple[np.ndarray, bool] | None:
    """An encoded form of a right operand, if it has one, and whether that is transposed."""
    if weight := encodings.EncodedWeight.of(b):
        depth_axis = weight.depth_axis
        array = work.shared(encodings.pack, weight.op, weight.attrs, depth_axis, *weight.arrays)
        return array, depth_axis != int(weight.is_transposed)
    if not b.is_constant or b.rank != 2 or b.size < _WORTH_HALVING:
        return None
    array = work.shared(encodings.pack_halves, b.numpy())
    return None if array is None else (array, False)


def matmul(work: Worklist, a: View, array: np.ndarray, is_transposed: bool) -> Formula:
    header, b = encoded.Header.of(array), View.of(array)
    n = header.depth if is_transposed else header.columns
    c = View.new(FLOAT32, (*a.shape[:-1], n))
    a = _as_matrix(a)
    views.require_within(a.place, (*a.axes[2], *a.axes[3]), FLOAT32)
    m, depth = a.shape[2:]
    scratch = Buffer(np.dtype(np.uint8), encoded.SCRATCH_BYTES)
    origin, tiles = work.origin, _tiles(work, m, depth, n)

    def task(matrix: View, table: View | None = None) -> Task:
        target = _as_matrix(matrix)
        into = products.result(target, target.place)._replace(finish=table.place if table else 0)

        def calls(bands: Size) -> list[Call]:
            left, place, scale = products.matrix(a), Place(scratch), m // bands
            return [encoded.call(left, b.place, header, is_transposed, into, place, scale)]

        return Task(
            kind=f"product with {header.format.element}", origin=origin, calls=calls,
            reads=[products.dense(a, 2), Access(b.buffer)], write=products.dense(target, 2),
            bands=m, work=products.work_of(m, depth, n), flops=2 * m * depth * n, scratch=scratch,
            tiles=tiles, sharing=Sharing(follows=False),
        )  # fmt: skip

    work.add(replace(task(c), finisher=Finisher(n, task)))
    return formulas.load(c)


def _as_matrix(x: View) -> View:
    """With the axes (batch, plane, row, column)."""
    return replace(x, axes=((), (), views.joined(*x.axes[:-1]), x.axes[-1]))


def _tiles(work: Worklist, m: Size, depth: Size, n: int) -> Tiles:
    """A few rows only stream the weight. Their tiles are long, since each starts with a wait."""
    size = typical(depth * n)
    if typical(m) <= encoded.FEW_ROWS and size >= _LEAST_SHARED:
        count = round_up(ceil_div(size, _LONGEST_STREAM), work.threads)
        return Tiles(m, min(round_up(ceil_div(n, count), panel_width(FLOAT32)), n), n)
    tiles = tiling.tiles(work, (1, 1, m, depth), n, False, FLOAT32)
    return tiling.by_own_rows(work, tiles, m, depth, FLOAT32)
