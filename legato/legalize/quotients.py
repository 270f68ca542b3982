"""Exact quotients, for an engine that divides by multiplying with a reciprocal.

There 41 / 41 is 0.99999994. That is mere rounding until the quotient is made a whole number, so
only such quotients are corrected. Those of a product's result are not: each engine sums in an order
of its own, so their last digit is in doubt anyway.
"""

import numpy as np

from legato.ir import Builder, Graph, Node, Tensor, dtypes, traits
from legato.legalize.legality import TargetBuilder
from legato.quantized.formats import FORMATS, QUANTIZERS

# What may stand between a quotient and its rounding, as in Floor((size - kernel) / stride + 1).
_BETWEEN = traits.RESHAPES | {"Add", "Clip", "Max", "Min", "Mul", "Neg", "Sub"}
_MOST_BETWEEN = 3


class Quotients:
    def __init__(self, g: TargetBuilder, source: Graph) -> None:
        self.g = g
        self._exact: set[Tensor] = set()
        self._is_correcting = False
        self._handed_out = {y.tensor.behind(traits.MOVES | traits.CASTS) for y in source.outputs}

    def shows_ties(self, node: Node) -> bool:
        """Whether it is a Div or a QuantizeLinear of a quantizer whose codes are an output."""
        source = self.g.source_node
        if source.op not in QUANTIZERS or source.outputs[0] not in self._handed_out:
            return False
        if node.op == "QuantizeLinear":
            return not _has_exact_reciprocal(node.inputs[1]) and not _follows_product(node)
        return _is_rough(node) and not self._is_correcting and not _follows_product(node)

    def correct_operand(self, node: Node) -> bool:
        """Of a node that makes whole numbers, in place. Tells whether there was a need."""
        is_cut = node.op == "Cast" and dtypes.from_onnx(node.attrs["to"]) in dtypes.INTEGERS
        if not (is_cut or node.op in traits.ROUNDINGS) or self.g.source_node.op in FORMATS:
            return False
        (x,) = node.inputs
        node.inputs = (self._corrected(x, _MOST_BETWEEN),)
        return node.inputs[0] is not x

    def quotient(self, a: Tensor, b: Tensor) -> Tensor:
        self._is_correcting = True
        try:
            y = _exact_quotient(self.g, a, b)
        finally:
            self._is_correcting = False
        self._exact.add(y)
        return y

    def _corrected(self, x: Tensor, depth: int) -> Tensor:
        node = x.node
        if node is None or node.is_legacy or not x.is_float or x in self._exact:
            return x
        if _is_rough(node) and not _follows_product(node):
            return self.quotient(*node.inputs)
        if node.op not in _BETWEEN or not depth:
            return x
        operands = tuple(y if y is None else self._corrected(y, depth - 1) for y in node.inputs)
        return x if operands == node.inputs else self.g.op(node.op, *operands, **node.attrs)


def _is_rough(node: Node) -> bool:
    """Whether it is a division that a reciprocal would change. Halves are divided in float32."""
    if node.op != "Div" or node.inputs[0].known_dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return False
    return not _has_exact_reciprocal(node.inputs[1])


def _has_exact_reciprocal(x: Tensor) -> bool:
    return x.value is not None and bool((abs(np.frexp(x.value.astype(float))[0]) == 0.5).all())


def _follows_product(node: Node) -> bool:
    """Whether it reads a float that comes from one, other than by way of indices or sizes."""
    waiting, seen = [node], {node}
    while waiting:
        for source in {x.node for x in waiting.pop().reads() if x.is_float} - seen:
            if source is None:
                continue
            if source.op in traits.PRODUCTS | traits.RECURRENT:
                return True
            seen.add(source)
            waiting.append(source)
    return False


def _splitter(x: Tensor) -> float:
    return 2.0 ** (np.finfo(x.dtype).nmant // 2 + 1) + 1


def _in_two(x: Tensor) -> tuple[Tensor, Tensor]:
    """Veltkamp's split into two terms of half the digits, whose products are exact."""
    spread = x * _splitter(x)
    high = spread - (spread - x)
    return high, x - high


def remainder(a: Tensor, b: Tensor, quotient: Tensor) -> Tensor:
    """`a - quotient * b`, without the rounding of that product."""
    for part in _in_two(quotient):
        for other in _in_two(b):
            a = a - part * other
    return a


def _exact_quotient(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """The rough one, plus its remainder over the divisor, unless that would overflow."""
    rough = a / b
    is_safe = abs(a) + abs(b) + abs(rough) < float(np.finfo(a.dtype).max) / (2 * _splitter(a))
    return g.where(is_safe, rough + remainder(a, b, rough) / b, rough)
