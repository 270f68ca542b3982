"""The quantized tensors that a node reads and that a graph stores, by the table of formats."""

import math
from typing import Any, NamedTuple

from legato.ir import Builder, Graph, Node, Tensor, dtypes, traits
from legato.ir.match import op, var
from legato.quantized.codes import Code
from legato.quantized.formats import FORMATS, INTEGER_PRODUCTS, LINEAR, Scheme, Slot

_RESCALED = op("Cast", op(INTEGER_PRODUCTS)) * var("scales")


class QuantizedTensor(NamedTuple):
    """The scale is None for GGUF, whose blocks hold theirs, and in an integer product."""

    codes: Tensor
    scale: Tensor | None
    zero: Tensor | None
    layout: dict[str, Any]
    scheme: Scheme = LINEAR

    @property
    def is_packed(self) -> bool:
        """Whether it takes more than a DequantizeLinear to decode it."""
        return self.scheme is not LINEAR

    def decoded(self, g: Builder) -> Tensor:
        parameters = [p for p in (self.scale, self.zero) if p is not None]
        return self.scheme.decode(g, self.codes, *parameters, **self.layout)

    def code(self, g: Builder) -> Code | None:
        """What encodes other floats in the place of stored codes, if the scheme has a way."""
        code = self.scheme.code
        return code and code(g, self.codes, self.scale, self.zero, **self.layout)


def _slots(node: Node) -> list[Slot]:
    if (entry := FORMATS.get(node.op)) is None:
        return []
    starts = range(entry.operands[-1].codes + 3, len(node.inputs), 3) if entry.repeats else ()
    return [*entry.operands, *(Slot(i, i + 1, i + 2) for i in starts)]


def quantized_operands(node: Node) -> list[QuantizedTensor]:
    """In the order of the op's inputs. An op that is not quantized has none."""

    def given(index: int | None) -> Tensor | None:
        return None if index is None else node.input(index)

    return [
        QuantizedTensor(codes, given(slot.scale), given(slot.zero), slot.layout(node), slot.scheme)
        for slot in _slots(node)
        if (codes := node.input(slot.codes)) is not None
    ]


def integer_bias(node: Node) -> Tensor | None:
    index = FORMATS[node.op].bias if node.op in FORMATS else None
    return None if index is None else node.input(index)


def result_encoding(node: Node) -> tuple[Tensor, ...]:
    """The scale and the zero point of a quantized op's result, or nothing if it has no scale."""
    given = [node.input(index) for index in FORMATS[node.op].result]
    return tuple(x for x in given if x is not None and given[0] is not None)


def encoding_inputs(node: Node) -> list[int]:
    """The inputs that are scales or zero points, the factor of an integer product among them."""
    if node.op == "Mul" and (found := _RESCALED.match(node)):
        return [node.inputs.index(found["scales"])]
    if node.op not in FORMATS:
        return []
    of_operands = [i for slot in _slots(node) for i in (slot.scale, slot.zero) if i is not None]
    return [*of_operands, *FORMATS[node.op].result]


def stored_encodings(graph: Graph) -> set[Tensor]:
    """The stored tensors that scales and zero points are made of."""

    def factors(x: Tensor) -> list[Tensor]:
        x = x.behind(traits.VIEWS | traits.CASTS)
        product = x.made_by("Mul")
        return [y.behind(traits.VIEWS) for y in product.inputs] if product else [x]

    read = (node.input(index) for node in graph.walk() for index in encoding_inputs(node))
    return {y for x in read if x is not None for y in factors(x) if y.stored is not None}


def weight_counts(graph: Graph) -> dict[Tensor, int]:
    """The stored arrays of codes, each with the number of weights that it stands for."""
    counts = {}
    for node in graph.walk():
        tensors = quantized_operands(node)
        if (bias := integer_bias(node)) is not None:
            tensors.append(QuantizedTensor(bias, None, None, {}))
        for q in tensors:
            source = q.codes.behind(traits.MOVES)
            stored = source.stored
            if stored is not None and stored.ndim and stored.dtype not in dtypes.FLOATS:
                counts[source] = math.prod(q.scheme.shape(stored, **q.layout))
    return counts
