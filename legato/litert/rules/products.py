"""Matrix products, and the softmax between those of attention."""

import numpy as np

from legato.ir import Tensor, dims, shapes, traits
from legato.ir.dtypes import BOOL, FLOAT32, INT32
from legato.legalize.targets.operands import is_derived
from legato.litert.table import translates
from legato.litert.translator import HIGHEST_RANK, Translator, made_by
from legato.quantized.linear import along

_EXACT_DEPTH = 2**24 // 2**16  # products of two bytes, whose sum float32 holds


@translates("MatMul")
def matmul(g: Translator, a: Tensor, b: Tensor) -> Tensor:
    shape = shapes.matmul(a, b)
    if a.rank == 1 or b.rank == 1:
        matrices = g.unsqueeze(a, [0] * (a.rank == 1)), g.unsqueeze(b, [1] * (b.rank == 1))
        return g.op("MatMul", *matrices).reshape(*shape)
    if not a.is_float:
        return _integer_product(g, a, b)
    if b.rank == 2 and b.is_static and b.size != 0 and is_derived(b):
        return g.builtin("FULLY_CONNECTED", a, b.T, None, shape=shape, keepNumDims=a.rank > 2)
    swap = made_by(b, "TRANSPOSE")
    if swap and swap.inputs[1].ints() == (*range(b.rank - 2), b.rank - 1, b.rank - 2):
        return g.builtin("BATCH_MATMUL", a, swap.inputs[0], shape=shape, adjY=True)
    return g.builtin("BATCH_MATMUL", a, b, shape=shape)


@translates("Gemm", transposes=True)
def gemm(g: Translator, a: Tensor, b: Tensor, c: Tensor | None = None, **attrs: float) -> Tensor:
    """The target has it so that a quantizer puts no rounding before its bias."""
    y = a @ (b.T if attrs.get("transB") else b)
    return y if c is None else y + c


@translates("MatMulInteger")
def matmul_integer(
    g: Translator, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """Its own formula needs float64 to be exact."""
    left = a.astype(INT32) - along(g, a_zero, INT32, 1)
    return left @ (b.astype(INT32) - along(g, b_zero, INT32, 0))


def _integer_product(g: Translator, a: Tensor, b: Tensor) -> Tensor:
    """LiteRT has none. Bytes are multiplied as floats, in pieces that are short enough."""
    depth = dims.same(a.shape[-1], b.shape[-2], "the inner sizes")
    if not (isinstance(depth, int) and depth and _is_bytes(a) and _is_bytes(b)):
        return g.sum(g.unsqueeze(a, -1) * g.unsqueeze(b, -3), -2)
    left, right, total = a.astype(FLOAT32), b.astype(FLOAT32), g.const(0, a.dtype)
    for start in range(0, depth, _EXACT_DEPTH):
        count = min(_EXACT_DEPTH, depth - start)
        piece = g.narrow(left, -1, start, count) @ g.narrow(right, -2, start, count)
        total += piece.astype(a.dtype)
    return total


def _is_bytes(x: Tensor) -> bool:
    """Whether no magnitude passes 256, as in 8-bit codes less their zero point."""
    low, high = _bounds(x)
    return -256 <= low <= high <= 256


def _bounds(x: Tensor) -> tuple[float, float]:
    """The least and the greatest value that an integer tensor may hold."""
    if x.value is not None:
        return int(x.value.min(initial=0)), int(x.value.max(initial=0))
    if x.dtype.kind in "iu" and x.dtype.itemsize == 1:
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    if x.dtype == BOOL:
        return 0, 1
    if difference := made_by(x, "SUB"):
        (low, high), (least, most) = map(_bounds, difference.inputs)
        return low - most, high - least
    source = made_by(x, "CAST", "EXPAND_DIMS", "RESHAPE")
    return _bounds(source.inputs[0]) if source else (-np.inf, np.inf)


@translates(*traits.SOFTMAXES, transposes=True)
def softmax(g: Translator, x: Tensor, *, op_type: str, axis: int = -1) -> Tensor:
    rows = g.moveaxis(x, axis, -1)
    if op_type == "LogSoftmax":
        y = g.builtin("LOG_SOFTMAX", rows)
    elif x.rank <= HIGHEST_RANK:
        y = g.builtin("SOFTMAX", rows, beta=1.0)
    else:
        matrix = rows.reshape(dims.product(rows.shape[:-1]), rows.shape[-1])
        y = g.builtin("SOFTMAX", matrix, beta=1.0).reshape(*rows.shape)
    return g.moveaxis(y, -1, axis)
