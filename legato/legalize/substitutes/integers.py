"""Integers in other dtypes, for a target that lacks theirs.

A narrow integer is held in a wider one, its carrier. It stays in the graph as a cast of that, which
dies once its readers look behind it.
"""

import ml_dtypes
import numpy as np

from legato.ir import Builder, DType, Tensor, dtypes, inference
from legato.ir.dtypes import FLOAT32, INT32, INT64
from legato.legalize.legality import TargetBuilder
from legato.legalize.substitutes.registry import substitute
from legato.legalize.targets.bounds import SELECTING
from legato.legalize.targets.peculiarities import may_wrap
from legato.lowerings.rules.arithmetic import clamp
from legato.quantized.codes import is_integer, limits

_SIGNED = {"uint8": np.dtype(np.int8), "uint4": np.dtype(ml_dtypes.int4)}


def _is_carried(g: TargetBuilder, dtype: DType) -> bool:
    """Without `io_dtypes`, a cast that the target lacks might be left at an input or output."""
    is_lacking = dtype in g.target.deny_dtypes | g.target.quantized_dtypes
    widest = 2 if INT64 in g.target.narrow_dtypes else 4  # bytes
    is_narrow = dtype.itemsize <= widest and dtype not in dtypes.FLOATS | {INT32, dtypes.BOOL}
    return is_lacking and is_narrow and g.target.io_dtypes is not None


def _carrier(g: TargetBuilder, x: Tensor) -> Tensor:
    """That of a weight comes from DequantizeLinear if it can, so that the weight keeps its size."""
    if (known := g.recall(("carrier", x))) is not None:
        return known
    is_weight, one = x.is_stored and int(x.size) > inference.SMALL, g.const(1.0)
    if is_weight and (signed := _SIGNED.get(x.dtype.name)) in g.target.quantized_dtypes:
        middle = -int(limits(signed)[0])
        codes = g.initializer(x.name, (x.numpy().astype(np.int16) - middle).astype(signed))
        return g.remember(("carrier", x), codes.astype(FLOAT32) + middle)
    if (is_weight or not x.is_stored) and g.accepts("DequantizeLinear", x, one):
        return g.op("DequantizeLinear", x, one)
    return g.retyper.forth(x, INT64 if x.dtype.itemsize == 4 else FLOAT32)


@substitute("Cast")
def from_carrier(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    if not _is_carried(g, x.dtype):
        return None
    y = _carrier(g, x).astype(dtypes.from_onnx(to))
    if y.dtype.kind == "i":
        g.remember(("within", y, x.dtype), True)
    return y


@substitute("Cast")
def from_bytes(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """In a cast to floats, QNN takes a uint8 for a bool, and RKNN's compiler crashes."""
    is_bytes = x.dtype.name in ("int8", "uint8") and not _is_carried(g, x.dtype)
    if not is_bytes or x.is_stored or dtypes.from_onnx(to) not in dtypes.FLOATS:
        return None
    if g.accepts("Cast", x, to=dtypes.to_onnx(INT32)):
        return g.op("Cast", x.astype(INT32), to=to)
    one = g.const(1.0)
    for grid in ((one,), (one, g.const(0, x.dtype))):
        if g.accepts("DequantizeLinear", x, *grid):
            return g.op("DequantizeLinear", x, *grid).astype(dtypes.from_onnx(to))
    return None


@substitute("Cast")
def through_int32(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """Nothing is lost on an engine that computes int64 with 32 bits anyway."""
    is_narrow = dtypes.from_onnx(to) == INT64 and INT64 in g.target.narrow_dtypes
    if not is_narrow or x.dtype in (INT32, INT64):
        return None
    is_harmless = g.retyper.may_move(g.source_node, INT64, INT32)
    return g.op("Cast", x.astype(INT32), to=to) if is_harmless else None


@substitute("Cast")
def apart_from_cast(g: Builder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """QNN merges two casts into one that rounds. It drops a sum with 0 between them, but no Max."""
    if x.dtype != INT32 or x.made_by("Cast") is None:
        return None
    return g.op("Cast", g.op("Max", x, g.const(dtypes.lowest(INT32), INT32)), to=to)


@substitute("Cast")
def apart_from_input(g: TargetBuilder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """MNN's converter crashes on a cast of an input to uint8."""
    dtype = dtypes.from_onnx(to)
    if dtype not in g.target.moved_dtypes:
        return None
    wide = x if x.is_float else x.astype(INT32)
    return g.op("Cast", g.op("Max", wide, wide), to=to)


def _wrapped(g: Builder, x: Tensor, dtype: DType) -> Tensor:
    """Floats need no wrapping, as their cast is undefined beyond the range."""
    wide = x.astype(INT64 if dtype.itemsize == 4 else INT32)
    if x.is_float or x.dtype == dtypes.BOOL or g.recall(("within", x.behind(SELECTING), dtype)):
        return wide
    low, high = map(int, limits(dtype))
    return (wide - low) % (high - low + 1) + low


@substitute("Cast")
def to_carrier(
    g: TargetBuilder, x: Tensor, *, to: int, saturate: int = 1, **_: object
) -> Tensor | None:
    dtype = dtypes.from_onnx(to)
    if not _is_carried(g, dtype) or _is_carried(g, x.dtype):
        return None
    wide = _wrapped(g, x, dtype) if is_integer(dtype) else x
    if dtype in g.target.quantized_dtypes and saturate:
        y = g.op("QuantizeLinear", wide.astype(FLOAT32), g.const(1.0), g.const(0, dtype))
    elif is_integer(dtype):  # TensorRT casts only floats to uint8
        y = g.retyper.back(wide.astype(FLOAT32) if dtype.itemsize < 4 else wide, dtype)
    else:
        return None
    if is_integer(dtype):
        g.remember(("carrier", y), wide)
    return y


@substitute("Cast")
def wrapped_first(g: Builder, x: Tensor, *, to: int, **_: object) -> Tensor | None:
    """For an engine that saturates, or that keeps narrow integers in 32 bits."""
    if not may_wrap(x, to):
        return None
    low, high = map(int, limits(dtypes.from_onnx(to)))
    wide, count = x.astype(INT32 if np.can_cast(x.dtype, INT32) else INT64), high - low + 1
    return g.op("Cast", (wide - low) % count + low, to=to)


@substitute("Div")
def quotient_of_magnitudes(g: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    """For a target that rounds negative quotients down.

    The lowest integer has no magnitude. So the magnitudes are negated, and one divisor is taken off
    the dividend before dividing.
    """
    if a.dtype.kind != "i":
        return None
    x, y = a.astype(INT64), b.astype(INT64)
    dividend, divisor = g.minimum(x, -x), g.minimum(y, -y)
    excess, sign = divisor - dividend, clamp(g, x, -1, 1) * clamp(g, y, -1, 1)
    first, further = clamp(g, excess, -1, 0) + 1, g.maximum(excess, 0) / g.maximum(-divisor, 1)
    return (sign * first + sign * further).astype(a.dtype)


@substitute("Pow")
def power_in_one_dtype(g: Builder, x: Tensor, exponent: Tensor) -> Tensor | None:
    if x.dtype == exponent.dtype or not x.is_float:
        return None
    dtype = dtypes.accumulator(x.dtype)
    return g.op("Pow", x.astype(dtype), exponent.astype(dtype)).astype(x.dtype)
