"""Constant folding of weights, where a target lacks an op or wants an operand stored."""

from dataclasses import replace

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Builder, Node, Tensor, dtypes, inference, primitives, traits
from legato.legalize.targets.operands import is_derived

_LARGEST_TABLE = 2**24  # elements, of a stored result that is larger than what it is made from


def _computed(node: Node, arrays: list[np.ndarray | None]) -> list[np.ndarray] | None:
    """The results of a primitive on these operands, or None if they cannot be stored."""
    is_plain = node.op in primitives.PRIMITIVES and primitives.is_primitive(node)
    if not is_plain or node.is_legacy or node.op in traits.RANDOM:
        return None
    given = [array for array in arrays if array is not None]
    if not all(y.is_static and y.dtype in dtypes.ORDINARY for y in node.results()):
        return None
    if int(node.output.size) > max(_LARGEST_TABLE, sum(array.size for array in given)):
        return None
    if node.op in traits.DIVISIONS and not node.output.is_float and not given[1].all():
        return None  # a division by zero is for the run to report
    return inference.compute(node, *arrays)


def fold_table(node: Node) -> None:
    """Give values to a typed primitive of constants, though it is too large for the builder."""
    if node.output.value is None and all(x is None or x.is_constant for x in node.inputs):
        values = _computed(node, [None if x is None else x.value for x in node.inputs])
        for y, value in zip(node.outputs, values or ()):
            y.value = value


def _values(node: Node) -> list[np.ndarray]:
    values = _computed(node, [None if x is None else _value(x) for x in node.inputs])
    if values is None:
        raise UnsupportedError(f"the result of {node.op} cannot be stored")
    return values


def _value(x: Tensor) -> np.ndarray:
    if x.value is not None or x.node is None:
        return x.numpy()
    if x.node.op == "Identity":
        return x.node.inputs[0].numpy()
    return _values(x.node)[x.node.outputs.index(x)]


def _holding(g: Builder, value: np.ndarray) -> Tensor:
    return g.initializer(None, value) if value.size > inference.SMALL else g.const(value)


def stored_results(g: Builder, node: Node) -> list[Tensor] | None:
    """The results of a primitive that reads only weights."""
    if not all(map(is_derived, node.reads())):
        return None
    return [_holding(g, value) for value in _values(node)]


def with_stored_operands(g: Builder, node: Node) -> Node:
    """A twin that reads stored tensors in place of those that are computed from weights."""
    derived = {x for x in node.reads() if not x.is_stored and is_derived(x)}
    stored = {
        x: g.recall(("stored", x)) or g.remember(("stored", x), [_holding(g, _value(x))])
        for x in derived
    }
    inputs = tuple(stored[x][0] if x in stored else x for x in node.inputs)
    outputs = tuple(None if y is None else Tensor() for y in node.outputs)
    return replace(node, inputs=inputs, outputs=outputs, attrs=dict(node.attrs), proto=None)
