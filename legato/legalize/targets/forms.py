"""The form of a node: every condition that holds of it, such as `W.computed` or `rank=5`.

A target's `faults` name the conditions under which an op fails, and `probe` finds them by
comparing the forms that fail with those that work.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from legato.ir import Node, Tensor, dims, dtypes, schemas, traits
from legato.legalize.targets.conditions import (
    Condition,
    Form,
    OfAttribute,
    OfNode,
    OfOperand,
    literal,
)
from legato.legalize.targets.operands import is_derived
from legato.legalize.targets.peculiarities import PECULIARITIES

Values = Mapping[Tensor, np.ndarray]

# What a list attribute holds for each axis when it is left out. The schemas say it only in prose.
_IMPLIED = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
# Ops that take another path if their second input, of indices or pads, is negative.
_HEEDING_SIGNS = traits.GATHERS | traits.SCATTERS | {"OneHot", "Pad"}
# Ops with a switch, or with zero points.
_WITH_SWITCHES = ("DequantizeLinear", "Dropout", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
_ON_SIZES = traits.RESHAPES | {
    "Add", "Cast", "Concat", "Div", "Gather", "Identity", "Mul", "Neg", "Slice", "Sub",
}  # fmt: skip
EXTREME = 30  # beyond which a naive formula overflows or cancels
_THRESHOLDS = (0, 1, 2, 3, 4, 7)
_HIGHEST_RANK = 5  # that `rank<N` speaks of


def form_of(node: Node, values: Values | None = None) -> Form:
    """The node is typed and spelled as written. Without the `values` of a run, any may come."""
    form = [*_of_node(node), *_of_attributes(node)]
    for index, name in enumerate(_operand_names(node.op, node.opset, len(node.inputs))):
        form += _of_operand(node, name, node.input(index), values)
    if node.outputs and node.outputs[0] is not None:
        form += _of_type("out", node.output.known_dtype, node.output.known_shape)
    return frozenset(form)


def is_condition(op: str, condition: Condition) -> bool:
    """Whether the op has the operand, attribute or peculiarity that the condition is about."""
    kind, subject, value = condition
    if isinstance(kind, OfNode):
        return kind != OfNode.PECULIARITY or value in PECULIARITIES.get(op, {})
    operands = {formal.name for schema in versions(op) for formal in schema.inputs}
    if isinstance(kind, OfOperand):
        return subject in {"", "out", *operands} or bool(re.fullmatch(r"in\d+", subject))
    if "::" in op or (kind, subject) == (OfAttribute.EQUAL, "dtype"):
        return True
    # Some attributes, such as `axes`, are inputs in later opsets.
    return subject in operands or any(subject in schema.attributes for schema in versions(op))


@cache
def versions(op: str) -> list[Any]:
    """Its schemas in every opset."""
    return [s for opset in range(1, schemas.NEWEST + 1) if (s := schemas.schema(op, opset))]


@cache
def _operand_names(op: str, opset: int, count: int) -> list[str]:
    """The first input has none. Another has the schema's name, or else its position."""
    schema: Any = schemas.schema(op, opset)
    names = [f.name for f in schema.inputs if f.option.name != "Variadic"] if schema else []
    names += (f"in{index}" for index in range(len(names), min(count, 3) if schema else count))
    return ["", *names[1:]] if names else []


def _of_node(node: Node) -> Iterator[Condition]:
    given = [x for x in node.inputs if x is not None]
    last_used = max((index for index, y in enumerate(node.outputs) if y is not None), default=0)
    yield from (Condition(OfNode.OUTPUTS_ABOVE, value=n) for n in (1, 2, 3) if last_used >= n)
    yield from (Condition(OfNode.INPUTS_ABOVE, value=n) for n in (1, 2, 3) if len(given) > n)
    if schema := schemas.schema(node.op, node.opset):
        yield Condition(OfNode.SINCE, value=schema.since_version)
    if not all(x.is_static for x in given):
        yield Condition(OfNode.ANY_SYMBOLIC)
    if all(x.is_stored for x in given):
        yield Condition(OfNode.ALL_CONSTANT)
    if len(set(given)) < len(given):
        yield Condition(OfNode.REPEATED_INPUT)
    if len({x.dtype for x in given if x.is_float}) > 1:
        yield Condition(OfNode.MIXED_FLOATS)
    for name, holds in PECULIARITIES.get(node.op, {}).items():
        if holds(node):
            yield Condition(OfNode.PECULIARITY, value=name)


def _of_operand(node: Node, name: str, x: Tensor | None, values: Values | None) -> list[Condition]:
    if x is None:
        return [Condition(OfOperand.ABSENT, name)]
    kinds = OfOperand.GIVEN, *_of_shape(node, x), *_of_source(x), *_of_values(node, x, values)
    conditions = _of_type(name, x.known_dtype, x.known_shape) + [Condition(k, name) for k in kinds]
    if x.node is not None and not x.is_stored:
        conditions.append(Condition(OfOperand.FROM, name, x.node.op))
    return conditions


@lru_cache
def _of_type(name: str, dtype: dtypes.DType | None, shape: dims.Shape | None) -> list[Condition]:
    found = []
    if dtype is not None:
        found.append(Condition(OfOperand.DTYPE, name, dtype.name))
        if dtype in dtypes.FLOATS or dtype.kind in "iu":
            kind = OfOperand.FLOAT if dtype in dtypes.FLOATS else OfOperand.INTEGER
            found.append(Condition(kind, name))
    if shape is not None:
        higher = range(max(len(shape) + 1, 2), _HIGHEST_RANK + 1)
        found.append(Condition(OfOperand.RANK, name, len(shape)))
        found += (Condition(OfOperand.RANK_ABOVE, name, n) for n in range(len(shape)))
        found += (Condition(OfOperand.RANK_BELOW, name, n) for n in higher)
        if (size := dims.product(shape)) in (0, 1):
            found.append(Condition(OfOperand.SINGLE if size == 1 else OfOperand.EMPTY, name))
    return found


def _of_shape(node: Node, x: Tensor) -> Iterator[OfOperand]:
    shape = x.known_shape or ()
    yield OfOperand.STATIC if x.is_static else OfOperand.SYMBOLIC
    if len(shape) > 1 and not isinstance(shape[1], int):
        yield OfOperand.SYMBOLIC_CHANNELS
    if shape and not isinstance(shape[-1], int):
        yield OfOperand.SYMBOLIC_LAST
    if len(shape) == 2 and shape[0] == shape[1]:
        yield OfOperand.SQUARE
    if node.op in traits.ELEMENTWISE and x.known_shape != node.output.known_shape:
        yield OfOperand.BROADCAST


def _of_source(x: Tensor) -> Iterator[OfOperand]:
    if x.is_stored:
        yield OfOperand.CONSTANT
        return
    yield OfOperand.COMPUTED
    if is_derived(x):
        yield OfOperand.DERIVED
    elif x.known_dtype in (dtypes.INT32, dtypes.INT64) and x.content is None:
        yield OfOperand.INTRICATE if _is_size_formula(x) else OfOperand.FED
    elif x.content is not None and not all(map(_is_polynomial, x.content.flat)):
        yield OfOperand.INTRICATE


def _of_values(node: Node, x: Tensor, values: Values | None) -> Iterator[OfOperand]:
    if x.is_float and x is node.inputs[0] and _may_be_extreme(x, values):
        yield OfOperand.EXTREME
    if node.op in _WITH_SWITCHES and (x.value is None or x.value.astype(bool).any()):
        yield OfOperand.NONZERO
    if _may_be_negative(node, x, values):
        yield OfOperand.NEGATIVE


def _is_polynomial(size: dims.Dim) -> bool:
    """In the sizes of the inputs, without a quotient, a maximum or a broadcast."""
    return all(symbol.kind == "name" for monomial in dims.terms(size) for symbol in monomial)


def _is_size_formula(x: Tensor) -> bool:
    """Whether it is integer arithmetic on sizes, though the builder lost track, as of a sign."""
    waiting, seen = [x], set()
    while waiting:
        y = waiting.pop()
        if y.is_known or y in seen:
            continue
        seen.add(y)
        is_vector = y.is_static and y.rank < 2 and not y.is_float
        if y.node is None or y.node.op not in _ON_SIZES or not is_vector:
            return False
        waiting += y.node.reads()
    return True


def _may_be_extreme(x: Tensor, values: Values | None) -> bool:
    if (clip := x.made_by("Clip")) and len(clip.inputs) == 3:
        bounds = [None if y is None else y.value for y in clip.inputs[1:]]
        if all(y is not None and (abs(y) < EXTREME).all() for y in bounds):
            return False
    return values is None or (x in values and not (abs(values[x]) < EXTREME).all())


def _may_be_negative(node: Node, x: Tensor, values: Values | None) -> bool:
    """Of a computed integer, it is only asked where it is an index or a pad, or is divided."""
    if x.known_dtype is None or x.dtype.kind != "i":
        return False
    if x.value is not None:
        return bool((x.value < 0).any())
    if not (node.op in traits.DIVISIONS or (node.op in _HEEDING_SIGNS and x is node.inputs[1])):
        return False
    return bool((values[x] < 0).any()) if values and x in values else not _is_from_front(x)


def _is_from_front(x: Tensor) -> bool:
    """Whether integers are sizes or positions, or have had their negative ones replaced."""
    x = x.behind(traits.VIEWS | {"Cast"})
    if x.known_dtype is not None and x.dtype.kind == "u" and x.dtype.itemsize <= 2:
        return True
    if x.value is not None or x.content is not None:
        return all(dims.at_least(n, 0) for n in x.dims())
    if larger := x.made_by("Max"):
        return any(y.value is not None and (y.value >= 0).all() for y in larger.inputs)
    where = x.made_by("Where")
    test = where.inputs[0].node if where else None
    if where and test and test.op in ("Greater", "Less"):
        low, high = test.inputs if test.op == "Less" else test.inputs[::-1]
        return low is where.inputs[2] and high.value is not None and not high.value.any()
    return x.node is not None and x.node.op in ("ArgMax", "ArgMin", "NonZero")


def elements(node: Node, name: str, opset: int) -> tuple[Any, ...]:
    """An attribute's values, with the default filled in."""
    default = _IMPLIED.get(name, schemas.default(node.op, name, opset))
    if name == "kernel_shape" and (weights := node.input(1)) is not None:
        default = tuple(weights.known_shape or ())[2:]
    value = node.attrs.get(name, default)
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _of_attributes(node: Node) -> Iterator[Condition]:
    for name in node.attrs.keys() | schemas.attribute_names(node.op, node.opset):
        yield from _of_attribute(node, name)
    axes = node.input(3 if node.op in ("Slice", "Pad") else 1)
    has_axes = node.op.startswith(("Reduce", "Cum")) or node.op in ("Slice", "Pad")
    if has_axes and axes is not None and axes.value is not None:
        yield from _of_axes(node, "axis" if node.op.startswith("Cum") else "axes", axes.ints())


def _of_attribute(node: Node, name: str) -> Iterator[Condition]:
    values = elements(node, name, node.opset)
    default = _IMPLIED.get(name, schemas.default(node.op, name, node.opset))
    if name not in node.attrs and default is None:
        yield Condition(OfAttribute.ABSENT, name)
    if not values or not all(isinstance(value, int | float | str) for value in values):
        return
    may_be_set = name in node.attrs and name not in _IMPLIED
    if may_be_set and not all(schemas.same_value(value, default) for value in values):
        yield Condition(OfAttribute.SET, name)
    if name in ("axis", "axes"):
        yield from _of_axes(node, name, values)
    elif isinstance(values[0], int) and name != "perm":
        yield from _of_numbers(name, values)
    elif isinstance(values[0], str) and name != "equation":
        yield from (Condition(OfAttribute.EQUAL, name, literal(value)) for value in values)
    if isinstance(values[0], int | float) and min(values) < 0:
        yield Condition(OfAttribute.BELOW, name, 0)


def _of_axes(node: Node, name: str, axes: tuple[int, ...]) -> Iterator[Condition]:
    rank = len(node.inputs[0].known_shape or ()) if node.inputs else 0
    ends = {0: OfAttribute.FIRST, rank - 1: OfAttribute.LAST}
    for axis in axes if rank else ():
        yield Condition(ends.get(axis % rank, OfAttribute.INNER), name)


@lru_cache
def _of_numbers(name: str, values: tuple[int, ...]) -> list[Condition]:
    highest, half = int(max(values)), len(values) // 2
    conditions = [Condition(OfAttribute.ABOVE, name, n) for n in _THRESHOLDS if highest > n]
    if len(set(values)) > 1:
        conditions.append(Condition(OfAttribute.UNEVEN, name))
    elif highest in (0, 1, 2, 3):
        conditions.append(Condition(OfAttribute.EQUAL, name, highest))
    if name == "pads" and half and values[:half] != values[half:]:
        conditions.append(Condition(OfAttribute.ASYMMETRIC, name))
    return conditions
