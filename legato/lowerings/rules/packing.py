"""Pack and Unpack. Both write numbers as digits, regroup the digits and read them as numbers."""

import math

import numpy as np
import onnx

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import lowering

_UINT8 = np.dtype(np.uint8)


def _powers(g: Builder, radix: int, count: int) -> Tensor:
    return g.const([radix**place for place in range(count)], dtypes.INT64)


def digits(g: Builder, x: Tensor, radix: int, count: int) -> Tensor:
    """Each int64 of the last axis becomes `count` digits there, the least significant first."""
    if count == 1:
        return x
    split = g.unsqueeze(x, -1) / _powers(g, radix, count) % radix
    return split.reshape(*x.shape[:-1], x.shape[-1] * count)


def numbers(g: Builder, x: Tensor, radix: int, count: int, length: Dim) -> Tensor:
    """The inverse of `digits`, to `length` numbers. It adds zeros or drops digits to fit."""
    x = g.pad(x, [0], [length * count - x.shape[-1]])
    if count == 1:
        return x
    # Not ReduceSum, which onnxruntime takes through float64.
    rows = x.reshape(dims.product(x.shape[:-1]) * length, count)
    return (rows @ g.unsqueeze(_powers(g, radix, count), 1)).reshape(*x.shape[:-1], length)


def _regrouped(g: Builder, x: Tensor, bits: int, new_bits: int, length: Dim) -> Tensor:
    """The same stream of bits, cut into numbers of another width."""
    unit = math.gcd(bits, new_bits)
    return numbers(g, digits(g, x, 2**unit, bits // unit), 2**unit, new_bits // unit, length)


def _code(
    bits: int | None = None, radix: int | None = None, group_size: int | None = None
) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        radix, group_size = 2**bits, 1
    elif bits is not None or radix is None or group_size is None:
        raise ModelError("it takes either bits, or radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise ModelError(f"groups of {group_size} codes of radix {radix} are out of range")
    return radix, group_size, (radix**group_size - 1).bit_length()


@lowering("Pack")
def pack(
    g: Builder, x: Tensor, *, axis: int = -1, output_type: int = onnx.TensorProto.UINT8, **code: int
) -> Tensor:
    (radix, group_size, width), word = _code(**code), dtypes.from_onnx(output_type)
    count = dims.ceil_div(x.shape[axis], group_size)
    groups = numbers(g, g.moveaxis(x, axis, -1).astype(dtypes.INT64), radix, group_size, count)
    word_bits = 8 * word.itemsize
    words = _regrouped(g, groups, width, word_bits, dims.ceil_div(count * width, word_bits))
    return g.moveaxis(words.astype(word), -1, axis)


@lowering("Unpack")
def unpack(g: Builder, x: Tensor, count: Tensor, *, axis: int = -1, **code: int) -> Tensor:
    radix, group_size, width = _code(**code)
    (length,), word_bits = count.reshape().dims(), 8 * x.dtype.itemsize
    group_count = dims.ceil_div(length, group_size)
    needed = dims.ceil_div(group_count * width, word_bits)
    axis = dims.axis_index(axis, x.rank)
    dims.same(x.shape[axis], needed, "the numbers of words given and needed")
    words = g.moveaxis(x, axis, -1).astype(dtypes.INT64)
    codes = digits(g, _regrouped(g, words, word_bits, width, group_count), radix, group_size)
    return g.moveaxis(g.narrow(codes, -1, 0, length).astype(_UINT8), -1, axis)
