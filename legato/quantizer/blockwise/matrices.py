"""Finding the stored matrices that only products and lookups read."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from legato.ir import Graph, Node, Tensor, traits
from legato.quantizer.integer.layers import Weight
from legato.runtime.weights import release

_VIEWS = {"Identity", "Transpose"}
_NARROWEST = 16  # a narrower matrix, such as a router's or a classifier's, saves next to nothing


class Matrix(NamedTuple):
    name: str | None
    rows: np.ndarray  # one for each output of its products, and for each index of its lookups
    products: list[Node]
    lookups: list[Node]

    @property
    def readers(self) -> list[Node]:
        return self.products + self.lookups


def matrices(graph: Graph) -> list[Matrix]:
    """In the order of their first products, but tied tables first, which all layers depend on."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for x in node.inputs if node.op not in _VIEWS else ():
            if x is not None and (stored := x.behind(_VIEWS)).is_stored:
                readers[stored].append(node)
    outputs = {y.tensor.behind(_VIEWS) for each in graph.graphs() for y in each.outputs}
    found = (_matrix(x, nodes) for x, nodes in readers.items() if x not in outputs)
    return sorted(filter(None, found), key=lambda matrix: not matrix.lookups)


def _matrix(stored: Tensor, readers: list[Node]) -> Matrix | None:
    array = np.asarray(stored.stored)
    if array.ndim != 2 or min(array.shape) < _NARROWEST:
        return None
    axes = {_axis_of_rows(node, stored) for node in readers}
    release(array)
    products = [node for node in readers if node.op in traits.MATRIX_PRODUCTS]
    if not products or axes not in ({0}, {1}):
        return None
    lookups = [node for node in readers if node not in products]
    return Matrix(stored.name, array.T if axes == {1} else array, products, lookups)


def _axis_of_rows(node: Node, stored: Tensor) -> int | None:
    """Of the stored matrix, if the node looks up its rows or multiplies activations by them."""
    if node.op == "Gather" and node.attrs.get("axis", 0) in (0, -2):
        operand, axis = node.inputs[0], 0
    elif node.op in traits.MATRIX_PRODUCTS and not node.attrs.get("transA"):
        operand, axis = node.inputs[1], 1 - node.attrs.get("transB", 0)
    else:
        return None
    others = (x.behind(_VIEWS) for x in node.inputs if x is not None)
    weight = Weight.of(operand)
    if weight is None or weight.stored is not stored or list(others).count(stored) > 1:
        return None
    return axis ^ weight.is_transposed
