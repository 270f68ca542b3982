"""The form of a node: every condition that holds of it, as words such as `W.computed` or `rank=5`.

A target's `faults` name the conditions under which an op fails, and `probe` finds them by
comparing the forms that fail with those that work. docs/targets.md lists the words.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from legato.ir import Node, Tensor, dims, dtypes, schemas, traits
from legato.legalize.targets.peculiarities import PECULIARITIES

Form = frozenset[str]
Values = Mapping[Tensor, np.ndarray]

# What a list attribute holds for each axis when it is left out. The schemas say it only in prose.
_IMPLIED = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
# Ops that take another path if their second input, of indices or pads, is negative.
_HEEDING_SIGNS = traits.GATHERS | traits.SCATTERS | {"OneHot", "Pad"}
# Ops with a switch, or with zero points.
_WITH_SWITCHES = ("DequantizeLinear", "Dropout", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
_EXTREME = 30  # beyond which a naive formula overflows or cancels
_THRESHOLDS = (0, 1, 2, 3, 4, 7)
_HIGHEST_RANK = 5  # that `rank<N` speaks of
_DEEPEST_DERIVATION = 12
_OPERAND_WORD = re.compile(
    r"dtype=\w+|float|integer|rank[<=>]\d+|static|symbolic(-channels|-last)?|single|empty|square"
    r"|broadcast|given|absent|constant|computed|from=[\w.:]+|derived|fed|negative|nonzero|extreme"
    r"|intricate"
)
_NODE_WORD = re.compile(r"(in|out)puts>\d+|any-symbolic|all-constant|repeated-input|mixed-floats")
_ATTRIBUTE_WORD = re.compile(r"(\w+)([<=>].+|:(set|absent|uneven|asymmetric|first|inner|last))")


def form_of(node: Node, values: Values | None = None) -> Form:
    """The node is typed and spelled as written. Without the `values` of a run, any may come."""
    words = [*_of_node(node), *_of_attributes(node)]
    prefixes = _prefixes(node.op, node.opset, len(node.inputs))
    for index, prefix in enumerate(prefixes):
        words += (prefix + word for word in _of_operand(node, node.input(index), values))
    if node.outputs and node.outputs[0] is not None:
        words += (f"out.{word}" for word in _of_type(node.output))
    words += (word for word, holds in PECULIARITIES.get(node.op, {}).items() if holds(node))
    return frozenset(words)


def is_condition(op: str, word: str) -> bool:
    """Whether a word can hold of an op at all."""
    if word in PECULIARITIES.get(op, {}) or _NODE_WORD.fullmatch(word):
        return True
    operands, attributes = _names(op)
    operand, _, rest = word.partition(".")
    if operand in operands or re.fullmatch(r"out|in\d+", operand):
        return bool(_OPERAND_WORD.fullmatch(rest))
    match = _ATTRIBUTE_WORD.fullmatch(word)
    return bool(
        _OPERAND_WORD.fullmatch(word)
        or (match and ("::" in op or match[1] in attributes | operands))
    )


@cache
def _names(op: str) -> tuple[set[str], set[str]]:
    """Of its inputs and its attributes, in any opset."""
    versions = [s for opset in range(1, schemas.NEWEST + 1) if (s := schemas.schema(op, opset))]
    inputs = {formal.name for schema in versions for formal in schema.inputs}
    return inputs, {name for schema in versions for name in schema.attributes}


@cache
def _prefixes(op: str, opset: int, count: int) -> list[str]:
    """The first input has none. Another has the schema's name, or else its position."""
    schema: Any = schemas.schema(op, opset)
    names = [f.name for f in schema.inputs if f.option.name != "Variadic"] if schema else []
    names += (f"in{index}" for index in range(len(names), min(count, 3) if schema else count))
    return ["", *(f"{name}." for name in names[1:])] if names else []


def is_derived(x: Tensor, depth: int = _DEEPEST_DERIVATION) -> bool:
    """Whether its value follows from the weights alone."""
    node = x.node
    if x.value is not None or node is None or not depth:
        return x.value is not None
    if node.op in traits.RANDOM or node.subgraphs():
        return False
    return all(is_derived(source, depth - 1) for source in node.reads())


def _of_node(node: Node) -> Iterator[str]:
    given = [x for x in node.inputs if x is not None]
    used = [index for index, y in enumerate(node.outputs) if y is not None]
    yield from (f"outputs>{n}" for n in range(1, min(max(used, default=0), 3) + 1))
    yield from (f"inputs>{n}" for n in range(1, min(len(given), 4)))
    if not all(x.is_static for x in given):
        yield "any-symbolic"
    if all(x.is_stored for x in given):
        yield "all-constant"
    if len(set(given)) < len(given):
        yield "repeated-input"
    if len({x.dtype for x in given if x.is_float}) > 1:
        yield "mixed-floats"


def _of_type(x: Tensor) -> Iterator[str]:
    if x.known_dtype is not None:
        yield f"dtype={x.dtype.name}"
        if x.is_float or x.dtype.kind in "iu":
            yield "float" if x.is_float else "integer"
    if x.known_shape is not None:
        yield f"rank={x.rank}"
        yield from (f"rank>{n}" for n in range(x.rank))
        yield from (f"rank<{n}" for n in range(max(x.rank + 1, 2), _HIGHEST_RANK + 1))
        if x.size in (0, 1):
            yield "single" if x.size == 1 else "empty"


def _is_polynomial(size: dims.Dim) -> bool:
    """In the sizes of the inputs, without a quotient, a maximum or a broadcast."""
    return all(symbol.kind == "name" for monomial in dims.terms(size) for symbol in monomial)


def _may_be_extreme(x: Tensor, values: Values | None) -> bool:
    return values is None or (x in values and not (abs(values[x]) < _EXTREME).all())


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
    if x.value is not None or x.content is not None:
        return all(dims.at_least(n, 0) for n in x.dims())
    where = x.made_by("Where")
    less = where.inputs[0].made_by("Less") if where else None
    if where and less and less.inputs[0] is where.inputs[2]:
        return less.inputs[1].value is not None and not less.inputs[1].value.any()
    return x.node is not None and x.node.op in ("ArgMax", "ArgMin", "NonZero")


def _of_operand(node: Node, x: Tensor | None, values: Values | None) -> Iterator[str]:
    if x is None:
        yield "absent"
        return
    yield from ("given", *_of_type(x), "static" if x.is_static else "symbolic")
    shape = x.known_shape or ()
    if len(shape) > 1 and not isinstance(shape[1], int):
        yield "symbolic-channels"
    if shape and not isinstance(shape[-1], int):
        yield "symbolic-last"
    if x.is_stored:
        yield "constant"
    else:
        yield "computed"
        if is_derived(x):
            yield "derived"
        elif x.known_dtype == dtypes.INT64 and x.content is None:
            yield "fed"
        elif x.content is not None and not all(map(_is_polynomial, x.content.flat)):
            yield "intricate"
        if x.node is not None:
            yield f"from={x.node.op}"
    if len(shape) == 2 and shape[0] == shape[1]:
        yield "square"
    if x.is_float and x is node.inputs[0] and _may_be_extreme(x, values):
        yield "extreme"
    if node.op in _WITH_SWITCHES and (x.value is None or x.value.astype(bool).any()):
        yield "nonzero"
    if _may_be_negative(node, x, values):
        yield "negative"
    if node.op in traits.ELEMENTWISE and x.known_shape != node.output.known_shape:
        yield "broadcast"


def elements(node: Node, name: str, opset: int) -> tuple[Any, ...]:
    """An attribute's values, with the default filled in."""
    default = _IMPLIED.get(name, schemas.default(node.op, name, opset))
    if name == "kernel_shape" and (weights := node.input(1)) is not None:
        default = tuple(weights.known_shape or ())[2:]
    value = node.attrs.get(name, default)
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _of_attributes(node: Node) -> Iterator[str]:
    for name in node.attrs.keys() | schemas.attribute_names(node.op, node.opset):
        values = elements(node, name, node.opset)
        default = _IMPLIED.get(name, schemas.default(node.op, name, node.opset))
        if name not in node.attrs and default is None:
            yield f"{name}:absent"
        if not values or not all(isinstance(value, int | float | str) for value in values):
            continue
        is_set = not all(schemas.same_value(value, default) for value in values)
        if name in node.attrs and is_set and name not in _IMPLIED:
            yield f"{name}:set"
        if name in ("axis", "axes"):
            yield from _of_axes(node, name, values)
        elif isinstance(values[0], int) and name != "perm":
            yield from _of_numbers(name, values)
        elif isinstance(values[0], str) and name != "equation":
            yield from (f"{name}={value}" for value in values)
        if isinstance(values[0], int | float) and min(values) < 0:
            yield f"{name}<0"
    axes = node.input(3 if node.op in ("Slice", "Pad") else 1)
    has_axes = node.op.startswith(("Reduce", "Cum")) or node.op in ("Slice", "Pad")
    if has_axes and axes is not None and axes.value is not None:
        yield from _of_axes(node, "axis" if node.op.startswith("Cum") else "axes", axes.ints())


def _of_axes(node: Node, name: str, axes: tuple[int, ...]) -> Iterator[str]:
    rank = len(node.inputs[0].known_shape or ()) if node.inputs else 0
    for axis in axes if rank else ():
        place = axis % rank
        yield f"{name}:{'last' if place == rank - 1 else 'inner' if place else 'first'}"


def _of_numbers(name: str, values: tuple[int, ...]) -> Iterator[str]:
    yield from (f"{name}>{n}" for n in _THRESHOLDS if max(values) > n)
    if len(set(values)) > 1:
        yield f"{name}:uneven"
    elif values[0] in (0, 1, 2, 3):
        yield f"{name}={values[0]}"
    half = len(values) // 2
    if name == "pads" and half and values[:half] != values[half:]:
        yield "pads:asymmetric"
