"""Finding the products that can run in integers, and seeing each as a matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from legato.ir import Graph, Node, Tensor, Window, dtypes, users

_MOST_WINDOWS = 1024  # of one picture


class Readers:
    """Who reads each tensor of a graph. An output has a reader outside, which is None."""

    def __init__(self, graph: Graph) -> None:
        self._users = users(graph.nodes)
        self._outputs = {y.tensor for y in graph.outputs}

    def of(self, x: Tensor) -> list[Node | None]:
        return [*self._users[x], *[None] * (x in self._outputs)]

    def only(self, x: Tensor, *ops: str) -> Node | None:
        """Its one reader, if that is one of these ops."""
        readers = self.of(x)
        return readers[0] if len(readers) == 1 and readers[0] and readers[0].op in ops else None


class Weight(NamedTuple):
    """An operand that is a stored array of floats, or the transpose of a stored matrix."""

    stored: Tensor
    is_transposed: bool

    @classmethod
    def of(cls, x: Tensor | None) -> "Weight | None":
        if x is None:
            return None
        stored, is_transposed = x.behind({"Identity"}), False
        if (
            stored.node
            and stored.node.op == "Transpose"
            and stored.node.attrs.get("perm") != (0, 1)
        ):
            stored, is_transposed = stored.node.inputs[0], True
        if not stored.is_stored:
            return None
        array = np.asarray(stored.stored)
        fits = array.ndim == 2 if is_transposed else array.ndim >= 2
        is_usable = fits and array.dtype == dtypes.FLOAT32 and array.size
        return cls(stored, is_transposed) if is_usable and np.isfinite(array).all() else None

    @property
    def array(self) -> np.ndarray:
        """As its reader sees it."""
        array = np.asarray(self.stored.stored)
        return array.T if self.is_transposed else array


@dataclass(eq=False)
class Layer:
    """A product of an activation and a weight, with its bias."""

    nodes: list[Node]  # the product, and after a MatMul the Add of its bias
    weight: Weight
    bias: np.ndarray | None  # None if it has no place for one
    is_tied: bool  # whether others read the weight too, so that it cannot be fitted to this one

    @property
    def product(self) -> Node:
        return self.nodes[0]

    @property
    def is_conv(self) -> bool:
        return self.product.op == "Conv"

    @property
    def groups(self) -> int:
        return self.product.attrs.get("group", 1)

    @property
    def axis(self) -> int:
        """Of the weight, along which the outputs lie."""
        return 0 if self.is_conv or self.product.attrs.get("transB") else 1

    @property
    def filters(self) -> np.ndarray:
        """The weight as (outputs, taps..., channels)."""
        return np.moveaxis(np.moveaxis(self.weight.array, self.axis, 0), 1, -1)

    @property
    def is_depthwise(self) -> bool:
        return len(self.filters) == self.groups > 1 and self.filters.shape[-1] == 1

    def matrices(self, factors: np.ndarray) -> np.ndarray:
        """(groups, outputs, depth), times a factor for each channel of the input."""
        outputs, *taps, channels = self.filters.shape
        grouped = self.filters.reshape(self.groups, -1, math.prod(taps), channels)
        factors = np.broadcast_to(factors, self.groups * channels)
        scaled = grouped * factors.reshape(self.groups, 1, 1, channels)
        return scaled.reshape(self.groups, outputs // self.groups, -1)

    def as_weight(self, matrices: np.ndarray) -> np.ndarray:
        """The way back from `matrices`."""
        return np.moveaxis(np.moveaxis(matrices.reshape(self.filters.shape), -1, 1), 0, self.axis)

    def windows(
        self, x: np.ndarray, y: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some windows of a convolution's input and the results there, as (groups, rows, -1).

        Both are given with their channels last.
        """
        kernel, axes = self.filters.shape[1:-1], tuple(range(1, x.ndim - 1))
        window = Window.for_conv(x.shape[1:-1], kernel, **self.product.attrs)
        padded = np.pad(x, np.array([(0, 0), *zip(window.before, window.after), (0, 0)]))
        spans = sliding_window_view(padded, tuple(map(int, window.extents)), axes)
        strides = (slice(None, None, step) for step in (1, *window.strides, 1, *window.dilations))
        taps = np.moveaxis(spans[tuple(strides)], x.ndim - 1, -1)
        total = math.prod(y.shape[:-1])
        chosen = random.choice(total, min(total, _MOST_WINDOWS * len(y)), replace=False)
        places = np.unravel_index(np.sort(chosen), y.shape[:-1])
        rows = taps[places].reshape(len(chosen), math.prod(kernel), self.groups, -1)
        results = y[places].reshape(len(chosen), self.groups, -1)
        return np.moveaxis(rows, 2, 0).reshape(self.groups, len(chosen), -1), results.swapaxes(0, 1)


def find_layers(graph: Graph, readers: Readers, takes_adds: bool = True) -> Iterator[Layer]:
    """Those of the main graph. If it `takes_adds`, a MatMul's layer has the Add of its bias."""
    for node in graph.nodes:
        is_product = node.op in ("Conv", "Gemm", "MatMul") and not node.inputs[0].is_stored
        if not is_product or (weight := Weight.of(node.inputs[1])) is None:
            continue
        is_tied = any(len(readers.of(x)) > 1 for x in (weight.stored, node.inputs[1]))
        layer = Layer([node], weight, None, is_tied)
        if node.op == "MatMul" and weight.array.ndim == 2:
            yield _with_added_bias(layer, readers) if takes_adds else layer
        elif node.op != "MatMul" and _is_plain(node):
            outputs, given = len(layer.filters), node.input(2)
            layer.bias = np.zeros(outputs, np.float32) if given is None else _bias(given, outputs)
            if layer.bias is not None:
                yield layer


def _is_plain(node: Node) -> bool:
    attrs = node.attrs
    return not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1


def _with_added_bias(layer: Layer, readers: Readers) -> Layer:
    y = layer.product.output
    if add := readers.only(y, "Add"):
        other = add.inputs[1] if add.inputs[0] is y else add.inputs[0]
        bias = _bias(other, len(layer.filters))
        if bias is not None and np.asarray(other.stored).ndim == 1:
            layer.nodes, layer.bias = [layer.product, add], bias
    return layer


def _bias(x: Tensor, outputs: int) -> np.ndarray | None:
    array = np.asarray(x.stored)
    if not x.is_stored or array.shape not in ((), (1,), (outputs,), (1, outputs)):
        return None
    return np.broadcast_to(array.ravel(), outputs) if np.isfinite(array).all() else None
