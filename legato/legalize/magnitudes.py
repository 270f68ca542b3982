"""How large a model's values get, as far as its constants tell."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from legato.ir import DType, Graph, Node, Tensor, dtypes, inference, traits

_SUMS = {"Add", "Sub", "Sum"}
_PRODUCTS = traits.MATRIX_PRODUCTS | {"Einsum", "Mul"}
# Their results are elements of their operands.
COPYING = traits.MOVES | traits.SCATTERS | traits.CASTS | {"ConstantOfShape", "Where"}
_KEEPING = COPYING | traits.ROUNDINGS | traits.EXTREMA | {
    "Abs", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Clip", "CumSum", "Max", "Min", "Neg", "Range",
    "ReduceMean", "ReduceSum", "Relu",
}  # fmt: skip
# The ops whose results follow their operands in size. Any other gives small numbers.
FOLLOWED = _SUMS | _PRODUCTS | _KEEPING | traits.DIVISIONS | {"BitShift", "BitwiseAnd", "Pow"}
_READING_ONE = traits.MOVES | traits.CASTS | traits.RESIZES | {"CumSum", "TopK"}
_LOOP_ROUNDS = 4  # enough for a state that is multiplied in each step to show it


class Magnitude(NamedTuple):
    most: float = 1  # infinite for the ends of an integer type, which stand for "no bound"
    is_fed: bool = False  # whether it rests on the size that a fed integer is taken to have
    cause: Tensor | None = None  # the largest constant that went into it
    of_cause: float = 0


def operands(node: Node) -> list[Tensor]:
    """The inputs whose elements count as numbers, and not as indices, axes or sizes."""
    if node.op in traits.SIZES_ONLY | traits.CONTROL_FLOW:
        return []
    places = {"Concat": slice(None), "Pad": slice(0, 3, 2), "Where": slice(1, 3)}
    reads_one = node.op in _READING_ONE or node.op.startswith("Reduce")
    chosen = slice(1) if reads_one else slice(None)
    chosen = slice(0, 3, 2) if node.op in traits.SCATTERS else places.get(node.op, chosen)
    return [x for x in node.inputs[chosen] if x is not None]


def passed_on(graph: Graph) -> dict[Tensor, list[Tensor]]:
    """For each result of an If or a Loop and each input of a body, the tensors that it may be."""
    sources = defaultdict(list)
    for node in graph.walk():
        for body in node.subgraphs():
            results = [y.tensor for y in body.outputs[node.op == "Loop" :]]
            for y, result in zip(node.outputs, results):
                sources[y].append(result)
            for x, first, later in zip(body.inputs[2:], node.inputs[2:], results):
                sources[x] += [first, later]
    return sources


class Magnitudes:
    """A fed float is taken to be about 1, and a fed integer to reach `fed`.

    Sizes and positions are taken to be small. Of weights, only those of `dtype` are read.
    """

    def __init__(self, graph: Graph, dtype: DType, fed: float, limit: float) -> None:
        self.sources = passed_on(graph)
        self._dtype, self._fed, self._limit = dtype, fed, limit
        self._known: dict[Tensor, Magnitude] = {
            x: Magnitude(min(fed, dtypes.highest(x.dtype)), True)
            for x in graph.inputs
            if x.known_dtype in dtypes.INTEGERS
        }
        for _ in range(_LOOP_ROUNDS if any(node.op == "Loop" for node in graph.walk()) else 1):
            self._follow(graph)

    def __getitem__(self, x: Tensor) -> Magnitude:
        if x not in self._known and x.value is not None:
            self._known[x] = self._of_constant(x, x.value)
        return self._known.get(x, Magnitude())

    def _of_constant(self, x: Tensor, value: np.ndarray) -> Magnitude:
        is_number = value.dtype in dtypes.ORDINARY and value.dtype != dtypes.BOOL
        if not is_number or (value.dtype != self._dtype and value.size > inference.SMALL):
            return Magnitude()
        if value.dtype in dtypes.FLOATS:
            counts = np.isfinite(value)
        else:  # which leaves out the ends of int32 and int64, and their neighbours
            end = dtypes.highest(value.dtype) - 2 if value.itemsize > 2 else math.inf
            counts = np.abs(value.astype(float)) < end
        ends = (extreme(value, initial=0, where=counts) for extreme in (np.min, np.max))
        most = max(abs(float(end)) for end in ends)
        most -= most == self._limit + 1 and value.max() < most  # the lowest integer fits
        if value.dtype in dtypes.INTEGERS and most <= self._limit and not counts.all():
            most = math.inf if dtypes.highest(value.dtype) > self._limit else self._limit
        return Magnitude(most, False, x, most)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.subgraphs():
                self._join(body.inputs)
                self._follow(body)
            if node.subgraphs():
                self._join(node.results())
            elif node.op in FOLLOWED and node.output is not None and node.output.value is None:
                self._known[node.output] = self._of_result(node)

    def _join(self, tensors: list[Tensor]) -> None:
        for y in tensors:
            given = (self[x] for x in self.sources[y] if x is not None)
            self._known[y] = max(given, key=lambda each: each.most, default=Magnitude())

    def of_operands(self, node: Node) -> list[Magnitude]:
        """Without the bounds that cannot bind: the ends of a type, or far ones beside sizes."""
        given = [self[x] for x in operands(node)]
        if node.op not in traits.ORDERING and node.op != "Equal":
            return given
        bounds_sizes = node.op in ("Min", "Clip") and not any(each.is_fed for each in given)
        bounds_sizes &= min(each.most for each in given) <= self._limit
        far = self._limit if bounds_sizes and not node.inputs[0].is_float else np.finfo(float).max
        return [each for each in given if each.most <= far]

    def _of_result(self, node: Node) -> Magnitude:
        if node.op == "ConstantOfShape":
            return self._of_constant(node.output, node.attrs.get("value", np.zeros(1)))
        if not (given := self.of_operands(node)):
            return Magnitude()
        most, is_fed = self._most(node, given), any(each.is_fed for each in given)
        if node.output.known_dtype in dtypes.INTEGERS and most < math.inf:
            most = min(max(most, _of_constants(node, given)), dtypes.highest(node.output.dtype))
        blamed = max(given, key=lambda each: each.of_cause)
        if node.output.is_float and self._dtype in dtypes.INTEGERS:  # or layers would pile up
            most = min(most, max(blamed.of_cause, 1) * (self._fed if is_fed else 1))
        return Magnitude(most, is_fed, blamed.cause, min(blamed.of_cause, most))

    def _most(self, node: Node, given: list[Magnitude]) -> float:
        sizes, op = [each.most for each in given], node.op
        if op in _SUMS:
            return sum(sizes)
        if op in _PRODUCTS:  # of two fed factors, one is usually a mask
            spare = self._fed ** max(sum(each.is_fed for each in given) - 1, 0)
            return math.prod(sizes[:2]) / spare if all(sizes[:2]) else 0
        if op in ("Mod", "BitwiseAnd"):
            return sizes[1] if op == "Mod" else min(sizes)
        if op not in ("BitShift", "Div", "Pow") or node.inputs[1].value is None:
            return max(sizes)
        if op == "Div":
            return sizes[0] / (float(np.abs(node.inputs[1].value).min(initial=1 + sizes[1])) or 1)
        if op == "BitShift" and node.attrs["direction"] == "LEFT":
            return sizes[0] * 2 ** min(sizes[1], 64)
        return sizes[0]


def _of_constants(node: Node, given: list[Magnitude]) -> float:
    """What an integer power, product or long sum comes to by its constants, if 1 or 2 is fed."""
    x, y, first = node.inputs[0], node.output, given[0].of_cause
    if node.op == "Mul":
        return first * given[1].of_cause
    if node.op == "Pow" and node.inputs[1].value is not None:
        return 2 ** min(math.log2(max(first, 2)) * given[1].most, 64)
    if node.op == "ReduceSum" and x.is_static and y.is_static:
        return first * int(x.size) / max(int(y.size), 1)
    if node.op == "CumSum" and x.is_static and node.inputs[1].value is not None:
        return first * x.static_shape[node.inputs[1].item()]
    return 0
