"""The primitives: one record each, with the type rule and the NumPy evaluation.

A primitive is the plain form of its op. Other forms, such as a Conv with `auto_pad`, are lowered.
Constant and Identity are free, and If and Loop are typed by their subgraphs (`control.py`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import dtypes, evaluate, shapes, traits
from legato.ir.dims import Shape
from legato.ir.dtypes import BOOL, INT64, DType
from legato.ir.graph import Node
from legato.ir.tensor import Tensor


def _agreed(*inputs: Tensor | None, **_: Any) -> DType:
    first, *others = (x.dtype for x in inputs if x is not None)
    for other in others:
        if other != first:
            raise ModelError(f"its operands are of different types, {first} and {other}")
    return first


def _first(x: Tensor, *_: Any, **__: Any) -> DType:
    return x.dtype


def _indexed(x: Tensor, indices: Tensor, *updates: Tensor, **_: Any) -> DType:
    if indices.known_dtype not in (dtypes.INT32, INT64, None):
        raise ModelError(f"indices must be int32 or int64, not {indices.dtype}")
    return _agreed(x, *updates)


def _padded(x: Tensor, pads: Tensor, value: Tensor | None = None, *_: None, **__: Any) -> DType:
    return _agreed(x, value)


def _compared(a: Tensor, b: Tensor) -> DType:
    _agreed(a, b)
    return BOOL


def _selected(condition: Tensor, a: Tensor, b: Tensor) -> DType:
    if condition.dtype != BOOL:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return _agreed(a, b)


def _shifted(a: Tensor, b: Tensor, *, direction: str) -> DType:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction '{direction}' is neither LEFT nor RIGHT")
    return _agreed(a, b)


def _to(x: Tensor, *, to: int, **_: Any) -> DType:
    return dtypes.from_onnx(to)


def _int64(*_: Any, **__: Any) -> DType:
    return INT64


def _drawn(x: Tensor, *, dtype: int | None = None, **_: Any) -> DType:
    return x.dtype if dtype is None else dtypes.from_onnx(dtype)


def always(node: Node) -> bool:
    return True


@dataclass(frozen=True)
class Primitive:
    shape: Callable[..., Shape]
    # None where the result follows from the shape alone (`inference.py`), or is random.
    evaluate: Callable[..., Any] | None
    dtype: Callable[..., DType] = _agreed
    is_plain: Callable[[Node], bool] = always

    @property
    def is_elementwise(self) -> bool:
        return self.shape is shapes.elementwise


def _elementwise(function: Callable[..., Any], **fields: Any) -> Primitive:
    return Primitive(shapes.elementwise, function, **fields)


def _two_alike(node: Node) -> bool:
    return len(node.inputs) == 2 and node.inputs[0].known_dtype == node.inputs[1].known_dtype


def _attribute_in(name: str, *plain: Any) -> Callable[[Node], bool]:
    return lambda node: node.attrs.get(name, plain[0]) in plain


def _plain_pad(node: Node) -> bool:
    return node.attrs.get("mode", "constant") == "constant" and node.input(3) is None


PRIMITIVES: dict[str, Primitive] = {
    "Add": _elementwise(np.add),
    "Sub": _elementwise(np.subtract),
    "Mul": _elementwise(np.multiply),
    "Div": _elementwise(evaluate.divide),
    "Neg": _elementwise(np.negative),
    "Floor": _elementwise(np.floor),
    "Round": _elementwise(np.rint),
    "Mod": _elementwise(evaluate.mod, is_plain=_attribute_in("fmod", 0, 1)),
    "Pow": _elementwise(evaluate.power, is_plain=_two_alike),
    "Max": _elementwise(np.maximum, is_plain=_two_alike),
    "Min": _elementwise(np.minimum, is_plain=_two_alike),
    "Sqrt": _elementwise(np.sqrt),
    "Exp": _elementwise(np.exp),
    "Log": _elementwise(np.log),
    "Erf": _elementwise(evaluate.erf),
    "Tanh": _elementwise(np.tanh),
    "Sigmoid": _elementwise(evaluate.sigmoid),
    "Sin": _elementwise(np.sin),
    "Cos": _elementwise(np.cos),
    "Atan": _elementwise(np.arctan),
    "Less": _elementwise(np.less, dtype=_compared),
    "Equal": _elementwise(np.equal, dtype=_compared),
    "And": _elementwise(np.logical_and),
    "Not": _elementwise(np.logical_not),
    "Where": _elementwise(np.where, dtype=_selected),
    "Cast": _elementwise(evaluate.cast, dtype=_to),
    "BitCast": _elementwise(evaluate.bit_cast, dtype=_to),
    "BitwiseAnd": _elementwise(np.bitwise_and),
    "BitwiseXor": _elementwise(np.bitwise_xor),
    "BitShift": _elementwise(evaluate.shift, dtype=_shifted),
    "ReduceSum": Primitive(shapes.reduce, evaluate.reduction(np.add), _first),
    "ReduceMax": Primitive(shapes.reduce, evaluate.reduction(np.maximum), _first),
    "ReduceProd": Primitive(shapes.reduce, evaluate.reduction(np.multiply), _first),
    "ArgMax": Primitive(
        shapes.arg_max, evaluate.arg_max, _int64, _attribute_in("select_last_index", 0)
    ),
    "CumSum": Primitive(shapes.cumsum, evaluate.cumsum, _first),
    "TopK": Primitive(shapes.top_k, evaluate.top_k, _first),
    "Reshape": Primitive(shapes.reshape, None, _first),
    "Squeeze": Primitive(shapes.squeeze, None, _first),
    "Unsqueeze": Primitive(shapes.unsqueeze, None, _first),
    "Transpose": Primitive(shapes.transpose, lambda x, perm=None: x.transpose(perm), _first),
    "Expand": Primitive(shapes.expand, evaluate.expand, _first),
    "Slice": Primitive(shapes.slice_, evaluate.slice_, _first),
    "Pad": Primitive(shapes.pad, evaluate.pad, _padded, _plain_pad),
    "Concat": Primitive(shapes.concat, lambda *parts, axis: np.concatenate(parts, axis)),
    "Gather": Primitive(shapes.gather, evaluate.gather, _indexed),
    "GatherElements": Primitive(shapes.gather_elements, evaluate.gather_elements, _indexed),
    "ScatterElements": Primitive(
        shapes.scatter_elements,
        evaluate.scatter_elements,
        _indexed,
        _attribute_in("reduction", "none", *evaluate.SCATTER_REDUCTIONS),
    ),
    "Shape": Primitive(shapes.shape_of, None, _int64),
    "Range": Primitive(shapes.range_, None),
    "NonZero": Primitive(shapes.non_zero, evaluate.non_zero, _int64),
    "MatMul": Primitive(shapes.matmul, evaluate.matmul),
    "Conv": Primitive(shapes.conv, evaluate.conv, is_plain=_attribute_in("auto_pad", "NOTSET")),
    "RandomUniformLike": Primitive(shapes.like_first, None, _drawn),
}
FREE = ("Constant", "Identity")
NAMES = frozenset({*PRIMITIVES, *traits.CONTROL_FLOW})


def is_primitive(node: Node) -> bool:
    """Whether a node is a primitive in its plain form, in any opset's spelling."""
    record = PRIMITIVES.get(node.op)
    return record.is_plain(node) if record else node.op in traits.CONTROL_FLOW or node.op in FREE
