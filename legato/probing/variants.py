"""Variants of a row that differ in one respect: a dtype, an opset, a source or its values."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from legato.engines.process import PASSABLE
from legato.ir import DType, dtypes, primitives, schemas, traits
from legato.ir.signatures import formal_at, signature
from legato.probing.samples import Sample, one_way, with_inputs
from legato.table.row import Fed, Row, given

Change = Callable[[np.ndarray], np.ndarray]

_LARGE = 150  # a factor, after which an exponential overflows, and in float16 a square
_LARGE_MEAN = 1000


def in_other_dtypes(row: Row, opset: int) -> Iterator[Sample]:
    """The row in each that ONNX allows."""
    for dtype in sorted(PASSABLE, key=str):
        if twin := in_dtype(row, dtype):
            yield replace(one_way(twin), opset=opset)


def in_each_version(row: Row, highest_opset: int) -> Iterator[Sample]:
    opsets = range(schemas.OLDEST_WRITTEN, highest_opset + 1)
    for opset in opsets:
        if opset == opsets[0] or not schemas.same_version(row.op, opset - 1, opset):
            yield replace(one_way(with_inputs(row, row.inputs, f"opset{opset}")), opset=opset)


def with_settings_fed(row: Row) -> Iterator[Sample]:
    """With each of its constants, such as axes or a shape, as an input of the model."""
    for index, x in enumerate(row.inputs):
        if x is not None and not isinstance(x, Fed) and _fits_32_bits(np.asarray(x)):
            inputs = [*row.inputs[:index], given(x, np.asarray(x).dtype), *row.inputs[index + 1 :]]
            yield replace(one_way(with_inputs(row, inputs, f"fed{index}")), stores=False)


def _fits_32_bits(x: np.ndarray) -> bool:
    """Unlike the ends of a Slice that stand for "all the rest"."""
    return x.dtype != np.int64 or np.array_equal(x, x.astype(np.int32))


def corners(row: Row) -> Iterator[Sample]:
    """With ties, with zeros, with a large mean in a norm, and with large values."""
    twins = [changed(row, "ties", lambda x: np.round(2 * x) / 2, len(row.inputs))]
    if row.op not in traits.ELEMENTWISE | traits.MOVES | primitives.NAMES:
        twins.append(changed(row, "zeros", np.zeros_like))
        if row.op not in traits.PRODUCTS | traits.RECURRENT:
            both = filter(None, (row, in_dtype(row, dtypes.FLOAT16)))
            twins += (changed(each, "large", lambda x: x * _LARGE) for each in both)
    if row.op in ("GroupNormalization", "InstanceNormalization", "LayerNormalization"):
        twins.append(changed(row, "mean", lambda x: x + _LARGE_MEAN))
    return (replace(one_way(twin), is_corner=True) for twin in twins if twin)


def changed(row: Row, variant: str, change: Change, count: int = 1, kind: str = "f") -> Row | None:
    """With other values in those of its first inputs that hold data, and not scales or bounds."""
    inputs = list(row.inputs)
    for index, x in enumerate(inputs[:count]):
        if (
            isinstance(x, Fed)
            and x.dtype.kind == kind
            and x.shape
            and (x.differentiable or not index)
        ):
            inputs[index] = _redrawn(x, change)
    is_same = all(new is old for new, old in zip(inputs, row.inputs))
    return None if is_same else with_inputs(row, inputs, variant)


def _redrawn(x: Fed, change: Change) -> Fed:
    return replace(x, draw=lambda random, shape: change(np.asarray(x.draw(random, shape))))


def in_dtype(row: Row, dtype: DType) -> Row | None:
    """With the type variable of its data bound to another dtype, if ONNX allows it."""
    formals = signature(row.op, row.opset)[0]
    data = int(row.op == "Where")
    x = row.fed.get(f"x{data}")
    if x is None or not formals or dtype == x.dtype or dtype not in formals[data].allowed:
        return None

    def converted(values: np.ndarray) -> np.ndarray:
        """Floats become small integers of their sign, so that a divisor is not 0."""
        if dtype.kind in "iu" and x.dtype.kind == "f":
            values = np.copysign(np.ceil(np.minimum(2 * abs(values), 9)), values)
        return abs(values) if dtype.kind == "u" else values

    inputs = list(row.inputs)
    for index, each in enumerate(inputs):
        if each is not None and formal_at(formals, index).variable == formals[data].variable:
            if isinstance(each, Fed):
                inputs[index] = replace(_redrawn(each, converted), dtype=dtype)
            else:
                inputs[index] = np.asarray(converted(np.asarray(each, x.dtype))).astype(dtype)
    return with_inputs(row, inputs, dtype.name)
