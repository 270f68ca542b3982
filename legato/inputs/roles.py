"""What an input's values mean, found by following it to the nodes that use it."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from legato.errors import LegatoError
from legato.ir import Dim, Graph, Node, Tensor, dtypes, traits, users
from legato.ir.graph import needed
from legato.ir.match import ANY, op
from legato.quantized.formats import FORMATS

# The ops whose results hold values of their first input, and those that mix several inputs.
_MOVING = traits.MOVES | traits.CASTS | traits.EXTREMA
_MIXING = frozenset({"Clip", "Concat", "Max", "Min", "Where"})
# By op and position, the inputs that are only valid between 0 and 1, or above 0.
_POSITIVE = {(f, 0) for f in ("Sqrt", "Log", "Log1p", "Reciprocal", "Bernoulli", "ReduceLogSum")}
_POSITIVE |= {("Asin", 0), ("Acos", 0), ("Atanh", 0), ("Div", 1), ("Mod", 1), ("Dropout", 1)}
_POSITIVE |= {("BatchNormalization", 4), *((f, i) for f in FORMATS for i in FORMATS[f].scales)}
# Those that set the size of a result.
_SIZING = {("Resize", 1), ("Resize", 2), ("Resize", 3), ("Upsample", 1), ("ConstantOfShape", 0)}
_SIZING |= {("Expand", 1), ("Tile", 1), ("Pad", 1), ("Range", 0), ("Range", 1), ("Range", 2)}

_INTEGER = ANY.where(lambda x: x.known_dtype in dtypes.INTEGERS)
_ZERO = ANY.where(lambda x: _number(x) == 0)
_ONE = ANY.where(lambda x: _number(x) == 1)
# What is done to a mask. The `x` of `1 - x` must have been an integer: a float is as often a gate.
_MASK_USE = (
    op("Cast").where(lambda y: y.known_dtype == dtypes.BOOL)
    | op("Equal", _INTEGER, _ZERO | _ONE)
    | _ONE - (_INTEGER | op("Cast", ANY.where(lambda x: not x.is_float)))
)


@dataclass
class Role:
    tables: list[int] = field(default_factory=list)  # the sizes of what it indexes
    axes: list[int] = field(default_factory=list)  # the sizes of what it is a length of
    choices: list[int] = field(default_factory=list)  # what it is compared with to pick a branch
    is_mask: bool = False
    is_positive: bool = False
    is_above_one: bool = False
    sets_size: bool = False
    may_count_back: bool = True  # whether it is only an index, and one that may be negative


def find_roles(graph: Graph) -> dict[str, Role]:
    readers = users(graph.walk())
    inner: dict[Tensor, list[Tensor]] = defaultdict(list)  # what a body calls an outer tensor
    for node in graph.walk():
        for body in node.subgraphs():
            for x, formal in zip(node.inputs[::-1], body.inputs[::-1]):
                inner[x].append(formal)
    roles = {}
    for source in graph.inputs:
        role = roles[str(source.name)] = Role(is_mask="mask" in str(source.name).lower())
        offsets, waiting = {source: 0}, [source]
        while waiting:
            x = waiting.pop()
            onward = [(formal, 0) for formal in inner[x]]
            for node, position in _uses(x, readers[x]):
                role.may_count_back = role.may_count_back and _takes_negative(node, position, graph)
                with contextlib.suppress(LegatoError, IndexError):  # a type is not known
                    _learn(role, node, position, offsets[x])
                    role.choices += _choices(node, position, offsets[x], readers)
                    onward += _carried(node, position, source.is_float)
            for y, offset in onward:
                if y not in offsets:
                    offsets[y] = offsets[x] + offset
                    waiting.append(y)
        if not role.axes and re.search(r"len(gth)?s?($|_)", str(source.name).lower()):
            role.axes = _sequence_axes(graph)
    return roles


def _uses(x: Tensor, readers: list[Node]) -> list[tuple[Node, int]]:
    return [(node, i) for node in readers for i, read in enumerate(node.inputs) if read is x]


def _number(x: Tensor | None) -> float | None:
    return x.item() if x is not None and x.value is not None and x.size == 1 else None


def _carried(node: Node, position: int, is_float: bool) -> list[tuple[Tensor, int]]:
    """The results that carry an input's values on, each with what was added to them."""
    if (node.op in _MOVING and position == 0) or node.op in _MIXING:
        return [] if node.op == "Where" and not position else [(y, 0) for y in node.results()]
    if node.op not in ("Add", "Mul"):
        return []
    other = _number(node.inputs[1 - position])
    if is_float:
        return [(node.output, 0)] if node.op == "Add" or (other or 0) > 0 else []
    is_shift = node.op == "Add" and other is not None and node.output.dtype in dtypes.INTEGERS
    return [(node.output, int(other or 0))] if is_shift else []


def _choices(
    node: Node, position: int, offset: int, readers: dict[Tensor, list[Node]]
) -> list[int]:
    """The number with which an integer is compared for an If, such as a sample rate."""
    number = _number(node.inputs[1 - position]) if node.op == "Equal" else None
    if number is None or number in (0, 1) or node.inputs[position].is_float:
        return []
    return [int(number) - offset] if _picks_branch(node, readers) else []


def _picks_branch(test: Node, readers: dict[Tensor, list[Node]]) -> bool:
    """Whether its result reaches an If, by way of booleans only."""
    waiting = [test]
    while waiting:
        after = readers[waiting.pop().output]
        if any(node.op == "If" for node in after):
            return True
        waiting += (node for node in after if node.output.known_dtype == dtypes.BOOL)
    return False


def _learn(role: Role, node: Node, position: int, offset: int) -> None:
    for size in _indexed(node, position):
        if isinstance(size, int) and size > 0:
            role.tables.append(size - offset if 0 < offset < size else size)
    role.axes += [size for size in _measured(node, position) if isinstance(size, int)]
    if node.op == "Pow" and position == 0:
        exponent = _number(node.inputs[1])
        role.is_positive |= exponent is None or exponent < 0 or exponent % 1 != 0
    role.is_positive |= (node.op, position) in _POSITIVE
    role.sets_size |= (node.op, position) in _SIZING
    role.is_above_one |= node.op == "Acosh"
    role.is_mask |= any(_MASK_USE.match(y) is not None for y in node.results())


def _takes_negative(node: Node, position: int, graph: Graph) -> bool:
    """Whether a node reads an index that counts from the end, or hands it on as it is.

    The ids of a table's rows, such as tokens, are never negative.
    """
    if node.op == "Gather" and position == 1 and node.attrs.get("axis", 0) in (0, -2):
        behind = needed(graph.nodes, node.inputs[:1])[1]
        if behind.isdisjoint(x for x in graph.inputs if x.default is None):
            return False
    if node.op in traits.GATHERS | traits.SCATTERS and position == 1:
        return True
    if node.op in traits.CASTS and position == 0:
        return node.output.known_dtype in (dtypes.INT32, dtypes.INT64)
    return node.op in traits.SIZES_ONLY or (node.op in traits.MOVES and position == 0)


def _indexed(node: Node, position: int) -> Iterator[Dim]:
    """The sizes that an input of a node must stay below."""
    match node.op, position:
        case "Gather" | "GatherElements" | "ScatterElements", 1:
            yield node.inputs[0].shape[node.attrs.get("axis", 0)]
        case "GatherND" | "ScatterND", 1:
            indexed = node.inputs[0].shape[node.attrs.get("batch_dims", 0) :]
            yield from indexed[: int(node.inputs[1].shape[-1])]
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 1:
            yield node.inputs[0].shape[1]
        case "OneHot", 0:
            yield int(node.inputs[1].item())
        case "RoiAlign", 2:
            yield node.inputs[0].shape[0]
        case "RotaryEmbedding", 3:
            yield node.inputs[1].shape[0]
        case "TensorScatter", 2:
            axis = node.attrs.get("axis", -2)
            yield node.inputs[0].shape[axis] - node.inputs[1].shape[axis] + 1


def _measured(node: Node, position: int) -> Iterator[Dim]:
    """If an input of a node is a length along some axis, the size of that axis."""
    match node.op, position:
        case _, 4 if node.op in traits.RECURRENT:
            yield node.inputs[0].shape[node.attrs.get("layout", 0)]
        case "ReverseSequence", 1:
            yield node.inputs[0].shape[node.attrs.get("time_axis", 0)]
        case "Attention", 6:
            yield node.inputs[1].shape[-2]
        case "TopK", 1:
            yield node.inputs[0].shape[node.attrs.get("axis", -1)]
        case _ if node.op in traits.INEQUALITIES:
            yield from _counted(node.inputs[1 - position])


def _counted(x: Tensor) -> Iterator[Dim]:
    """The n of a tensor that holds 0, 1, ..., n - 1."""
    if x.value is None:
        x = x.behind(_MOVING - {"Concat", "Gather", "Slice"})
    if x.value is not None:
        values = np.unique(x.value)
        if len(values) > 1 and np.array_equal(values, np.arange(len(values))):
            yield len(values)
    elif x.made_by("Range"):
        yield x.size


def _sequence_axes(graph: Graph) -> list[int]:
    """The second axis of the first input that has one, where the graph does not tell."""
    return [int(x.shape[1]) for x in graph.inputs if x.is_static and x.rank > 1][:1]
