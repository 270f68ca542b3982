"""What can be known of a primitive's results before it runs: type, shape and perhaps value."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import dims, dtypes, limits, lineage, traits
from legato.ir.dims import Dim, Expr
from legato.ir.graph import Node
from legato.ir.primitives import PRIMITIVES
from legato.ir.tensor import Tensor, UnknownType

SMALL = 1024  # the most elements that a value made from nothing but shapes may have
_SMALL_CONTENT = 64
_ANY_DTYPE = traits.VIEWS | {
    "Concat",
    "Gather",
}  # NumPy evaluates them on strings and dimensions too


def infer(node: Node, fold_weights: bool = False) -> None:
    """Fill in the outputs of a plain primitive."""
    y = node.output
    if node.op == "Constant":
        return y.learn(Tensor.holding(node.attrs["value"]))
    if node.op == "Identity":
        return y.learn(node.inputs[0])
    record = PRIMITIVES[node.op]
    with contextlib.suppress(UnknownType):
        y.known_dtype = record.dtype(*node.inputs, **node.attrs)
        y.known_shape = record.shape(*node.inputs, **node.attrs)
    if node.op == "TopK":
        node.outputs[1].known_dtype, node.outputs[1].known_shape = dtypes.INT64, y.known_shape
    sizes = [n for n in y.known_shape or () if isinstance(n, int) and n]
    if sizes and (min(sizes) < 0 or math.prod(sizes) > limits.LARGEST_TENSOR):
        raise ModelError(f"its result would have the impossible shape {dims.show(y.shape)}")
    if y.is_static or (node.op == "NonZero" and y.known_shape):
        given = [x for x in node.inputs if x is not None]
        if node.op != "Shape" and all(x.value is not None for x in given):
            _fold(node, given, fold_weights)
        elif y.is_static and y.size <= _SMALL_CONTENT:
            _track(node, given)


def compute(node: Node, *arrays: np.ndarray | None) -> list[np.ndarray]:
    """A primitive's results from its inputs' values, in NumPy."""
    x: Any = arrays[0]
    with np.errstate(all="ignore"):
        if node.op in traits.RESHAPES:
            results = x.reshape(node.output.shape)
        elif node.op == "Range":
            steps = np.arange(int(node.output.size), dtype=dtypes.accumulator(x.dtype))
            results = x.astype(steps.dtype) + steps * np.asarray(arrays[2], steps.dtype)
        else:
            results = PRIMITIVES[node.op].evaluate(*arrays, **node.attrs)  # type: ignore[misc]
        results = results if isinstance(results, tuple) else (results,)
        return [
            lineage.derived(np.asarray(result, object if x.dtype == object else y.dtype), *arrays)
            for result, y in zip(results, node.outputs)
        ]


def _fold(node: Node, given: list[Tensor], fold_weights: bool) -> None:
    y = node.output
    if node.op == "RandomUniformLike":
        return
    if node.op in traits.DIVISIONS and not y.is_float and not given[1].numpy().all():
        return  # a division by zero is for the run to report
    # Rounding to the rare types has rules (saturation, direction) that NumPy does not follow.
    if node.op not in _ANY_DTYPE and (y.dtype not in dtypes.ORDINARY or given[0].dtype == object):
        return
    sizes = sum(int(x.size) for x in given)
    size = y.size if y.is_static else sizes
    if size > (min(SMALL + sizes, limits.LARGEST_FOLDED) if fold_weights else SMALL):
        return
    pinned = any(x.pinned for x in given)
    for output, value in zip(node.outputs, compute(node, *(_value(x) for x in node.inputs))):
        output.learn(Tensor.holding(value))
        output.pinned = pinned


def _value(x: Tensor | None) -> np.ndarray | None:
    return None if x is None else x.value


def _objects(x: Tensor) -> np.ndarray | None:
    if x.value is not None and x.value.size <= _SMALL_CONTENT and x.value.dtype.kind in "ib":
        return x.value.astype(object)
    return x.content


def _quotient(a: Dim, b: Dim) -> Dim | None:
    return a // b if dims.at_least(a, 0) and dims.at_least(b, 0) and b != 0 else None


def _less(a: Dim, b: Dim) -> bool | None:
    return True if dims.at_least(b, a + 1) else False if dims.at_least(a, b) else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _quotient,
    "Mod": lambda a, b: None if _quotient(a, b) is None else a % b,
    "Neg": lambda a: -a,
    "Max": dims.maximum,
    "Min": dims.minimum,
    "Less": _less,
    "Equal": dims.equal,
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": lambda a: a,
}


def _track(node: Node, given: list[Tensor]) -> None:
    """Follow dimensions through the small integer tensors that shapes are made of."""
    y, content = node.output, _content(node, given)
    if content is None or any(element is None for element in content.flat):
        return
    if not any(isinstance(element, Expr) for element in content.flat):
        y.value = content.astype(y.dtype)
    elif y.dtype in (dtypes.INT32, dtypes.INT64):
        y.content = content


def _as_extreme(where: Node) -> str | None:
    """Max or Min, if that is what a Where spells. The builder writes those of sizes so."""
    less = where.inputs[0].made_by("Less")
    choices = tuple(where.inputs[1:])
    if less is None or set(less.inputs) != set(choices):
        return None
    return "Min" if tuple(less.inputs) == choices else "Max"


def _content(node: Node, given: list[Tensor]) -> np.ndarray | None:
    if node.op == "Shape":
        return np.array(given[0].shape[node.attrs.get("start") : node.attrs.get("end")], object)
    if node.op in traits.RESHAPES:
        given = given[:1]
    op = node.op
    if op == "Where" and (extreme := _as_extreme(node)):
        op, given = extreme, given[1:]
    if all(x.content is None for x in given):
        return None
    arrays = [_objects(x) for x in given]
    if any(array is None for array in arrays):
        return None
    if op in _ARITHMETIC:
        return np.asarray(np.frompyfunc(_ARITHMETIC[op], len(given), 1)(*arrays), object)
    if node.op == "ReduceProd" and node.output.size == 1:
        total = functools.reduce(lambda a, b: a * b, given[0].dims())
        return np.full(node.output.shape, total, object)
    if node.op == "Concat" or node.op in traits.RESHAPES:
        return compute(node, *arrays)[0]
    if node.op in _ANY_DTYPE and all(x.value is not None for x in given[1:]):
        return compute(node, arrays[0], *(_value(x) for x in node.inputs[1:]))[0]
    return None
