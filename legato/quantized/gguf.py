"""The block types of GGUF, which DequantizePacked takes, decoded with integer arithmetic.

A decoder reads the fields of a block in the order in which they are stored. Every tensor has one
row for each block.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.ir.dtypes import FLOAT32, INT32

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _look_up(table: Sequence[float] | np.ndarray, codes: Tensor) -> Tensor:
    return codes.g.gather(codes.g.const(table, FLOAT32), codes)


class Fields:
    """A cursor over the bytes of all blocks."""

    def __init__(self, g: Builder, blocks: Tensor) -> None:
        self.g, self.blocks, self.offset = g, blocks, 0

    def unsigned(self, count: int) -> Tensor:
        self.offset += count
        return self.g.narrow(self.blocks, 1, self.offset - count, count).astype(INT32)

    def signed(self, count: int) -> Tensor:
        return (self.unsigned(count) + 128) % 256 - 128

    def _planes(self, count: int, run: int, factors: Sequence[int]) -> tuple[Tensor, Tensor]:
        runs = self.unsigned(count).reshape(self.blocks.shape[0], count // run, 1, run)
        return runs, self.g.const(np.array(factors, INT32)[:, None])

    def _flat(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], dims.product(x.shape[1:]))

    def codes(self, count: int, bits: int, run: int) -> Tensor:
        """`count` codes. Each `run` of bytes gives its lowest `bits`, then its next, and so on."""
        runs, units = self._planes(count * bits // 8, run, [2**i for i in range(0, 8, bits)])
        return self._flat(runs / units % 2**bits)

    def trits(self, run: int, places: int) -> Tensor:
        """The first digits in base 3 of `run` bytes, each read as a fraction of 256."""
        runs, shifts = self._planes(run, run, [3**i for i in range(places)])
        return self._flat(runs * shifts % 256 * 3 / 256)

    def real(self, dtype: dtypes.DType = dtypes.FLOAT16) -> Tensor:
        """An IEEE float, put together by arithmetic, as BitCast would need opset 26."""
        g, info = self.g, np.finfo(dtype)
        word = self.unsigned(1).astype(dtypes.INT64)
        for place in range(1, dtype.itemsize):
            word += self.unsigned(1).astype(dtypes.INT64) * 256**place
        one, top = 2**info.nmant, 2**info.nexp - 1
        head, fraction = word / one, word % one
        units = 2.0 ** (np.maximum(np.arange(top), 1) + info.minexp - 1 - info.nmant)
        exponent = head % (top + 1)
        significand = g.where(exponent < 1, fraction, fraction + one).astype(FLOAT32)
        value = significand * _look_up([*units, np.inf, *-units, -np.inf], head)
        return g.where(g.equal(exponent, top) & (fraction > 0), np.nan, value)


class Codes(NamedTuple):
    """What a block holds. The codes are whole numbers that fit a signed byte."""

    scales: Tensor
    codes: Tensor
    offsets: Tensor | None = None


def _scaled(scales: Tensor, codes: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal share of the codes."""
    g, (blocks, shares) = codes.g, scales.shape
    y = codes.astype(FLOAT32).reshape(blocks, shares, codes.shape[1] // shares)
    y = g.unsqueeze(scales, 2) * y
    return (y if offsets is None else y + g.unsqueeze(offsets, 2)).reshape(*codes.shape)


def _q4_or_q5(f: Fields, bits: int, has_offset: bool) -> Codes:
    scale, offset = f.real(), f.real() if has_offset else None
    codes = f.codes(32, 1, 1) * 16 + f.codes(32, 4, 16) if bits == 5 else f.codes(32, 4, 16)
    return Codes(scale, codes if has_offset else codes - 2 ** (bits - 1), offset)


def _q8_1(f: Fields) -> Codes:
    scale, _sum = f.real(), f.unsigned(2)
    return Codes(scale, f.signed(32))


def _q2_k(f: Fields) -> Codes:
    pairs, codes, scale, depth = f.unsigned(16), f.codes(256, 2, 32), f.real(), f.real()
    return Codes(_scaled(scale, pairs % 16), codes, -_scaled(depth, pairs / 16))


def _q3_k(f: Fields) -> Codes:
    codes = f.codes(256, 1, 32) * 4 + f.codes(256, 2, 32) - 4
    scales = f.codes(16, 4, 8) + f.codes(16, 2, 4) * 16 - 32
    return Codes(_scaled(f.real(), scales), codes)


def _q4_or_q5_k(f: Fields, bits: int) -> Codes:
    """Of eight 6-bit scales, four have a byte each, whose spare bits top up the other four."""
    scale, depth, scales, depths, rest = f.real(), f.real(), *map(f.unsigned, (4, 4, 4))
    scales = f.g.concat([scales % 64, scales / 64 * 16 + rest % 16], 1)
    depths = f.g.concat([depths % 64, depths / 64 * 16 + rest / 16], 1)
    codes = f.codes(256, 1, 32) * 16 + f.codes(256, 4, 32) if bits == 5 else f.codes(256, 4, 32)
    return Codes(_scaled(scale, scales), codes, -_scaled(depth, depths))


def _q6_k(f: Fields) -> Codes:
    codes, scales = f.codes(256, 4, 64) + f.codes(256, 2, 32) * 16 - 32, f.signed(16)
    return Codes(_scaled(f.real(), scales), codes)


def _iq4_xs(f: Fields) -> Codes:
    scales = _scaled(f.real(), f.codes(8, 2, 1) * 16 + f.codes(8, 4, 1) - 32)
    return Codes(scales, _look_up(_NONLINEAR, f.codes(256, 4, 16)))


def _tq1_0(f: Fields) -> Codes:
    codes = f.g.concat([f.trits(32, 5), f.trits(16, 5), f.trits(4, 4)], 1)
    return Codes(f.real(), codes - 1)


def _tq2_0(f: Fields) -> Codes:
    codes = f.codes(256, 2, 32)
    return Codes(f.real(), codes - 1)


def _mxfp4(f: Fields) -> Codes:
    """Half the scale times twice the code, as float32 cannot hold the largest scale."""
    halves = _look_up(2.0 ** (np.arange(256) - 128), f.unsigned(1))
    return Codes(halves, _look_up(np.multiply(_E2M1, 2), f.codes(32, 4, 16)))


def _nvfp4(f: Fields) -> Codes:
    """A scale is E4M3 without its sign bit, and the code for NaN means 0."""
    exponent, fraction = np.divmod(np.arange(256) % 128, 8)
    table = (fraction + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
    table[127] = 0
    halves = _look_up(table / 2, f.unsigned(4))
    return Codes(halves, _look_up(np.multiply(_E2M1, 2), f.codes(64, 4, 8)))


# The elements and the bytes of a block, and its decoder.
BLOCK_TYPES: dict[str, tuple[int, int, Callable[[Fields], Codes]]] = {
    "gguf:q1_0": (128, 18, lambda f: Codes(f.real(), f.codes(128, 1, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda f: Codes(f.real(), f.codes(64, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, partial(_q4_or_q5, bits=4, has_offset=False)),
    "gguf:q4_1": (32, 20, partial(_q4_or_q5, bits=4, has_offset=True)),
    "gguf:q5_0": (32, 22, partial(_q4_or_q5, bits=5, has_offset=False)),
    "gguf:q5_1": (32, 24, partial(_q4_or_q5, bits=5, has_offset=True)),
    "gguf:q8_0": (32, 34, lambda f: Codes(f.real(), f.signed(32))),
    "gguf:q8_1": (32, 36, _q8_1),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda f: Codes(f.real(FLOAT32), f.signed(256))),
    "gguf:iq4_nl": (32, 18, lambda f: Codes(f.real(), _look_up(_NONLINEAR, f.codes(32, 4, 16)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, _tq2_0),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


def decode(
    g: Builder,
    x: Tensor,
    *,
    format: str,
    shape: Sequence[int],
    output_dtype: int = onnx.TensorProto.FLOAT,
) -> Tensor:
    if format not in BLOCK_TYPES:
        raise UnsupportedError(f"format '{format}' is not one of {', '.join(BLOCK_TYPES)}")
    elements, size, read = BLOCK_TYPES[format]
    if not shape or shape[-1] % elements:
        raise ModelError(f"the shape {dims.show(shape)} does not end in whole blocks of {elements}")
    blocks = dims.product(shape) // elements
    dims.same(x.size, blocks * size, "the numbers of bytes given and needed")
    y = _scaled(*read(Fields(g, x.reshape(blocks, size))))
    return y.reshape(*shape).astype(dtypes.from_onnx(output_dtype))
