"""Nodes that may take the place of others in a legal graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Node, Tensor
from legato.ir.dtypes import FLOAT32
from legato.legalize.legality import TargetBuilder
from legato.legalize.quantized.grids import Grid


class Patch:
    """It leaves the graph as it is. Adding a node that the target refuses is an error."""

    def __init__(self, g: TargetBuilder, origin: str) -> None:
        self.g, self.origin = g, origin
        self.nodes: list[Node] = []

    def op(self, op: str, y: Tensor, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """`y` is typed already. It may be a tensor of the graph, which the node is to make."""
        node = self.g.draft(op, 1, *inputs, **attrs)
        node.outputs, node.origin, node.is_typed = (y,), self.origin, True
        if not self.g.is_legal(node) and not self.g.is_only_doubted(node):
            raise UnsupportedError(str(self.g.refuses(node)))
        if y.node is None:
            y.node, y.g = node, self.g
        self.nodes.append(node)
        return y

    def again(self, node: Node, inputs: list[Any], outputs: list[Any]) -> None:
        self.nodes.append(replace(node, inputs=tuple(inputs), outputs=tuple(outputs)))
        self.nodes[-1].is_typed = True

    def pair(self, x: Tensor, grid: Grid, into: Tensor | None = None) -> Tensor:
        parameters = self.g.const(grid.scale, FLOAT32), self.g.const(grid.zero, grid.dtype)
        codes = self.op("QuantizeLinear", like(x, grid.dtype), x, *parameters)
        return self.op("DequantizeLinear", like(x) if into is None else into, codes, *parameters)

    def stored(self, value: np.ndarray, grid: Grid) -> Tensor:
        """Floats that the file holds as codes."""
        return self.decoded(grid.encoded(value), np.float32(grid.scale), grid.dtype.type(grid.zero))

    def decoded(
        self, codes: np.ndarray, scale: Any, zero: Any, axis: int | None = None, name: str = ""
    ) -> Tensor:
        stored = self.g.initializer(name or None, np.asarray(codes, order="C"))
        parameters = (None if p is None else self.g.const(p) for p in (scale, zero))
        y = Tensor(FLOAT32, codes.shape)
        return self.op("DequantizeLinear", y, stored, *parameters, axis=axis)

    def linked(self) -> list[Node]:
        """Its nodes, now as the makers of their results."""
        for node in self.nodes:
            for y in node.results():
                y.node, y.g = node, self.g
        return self.nodes


def like(x: Tensor, dtype: DType | None = None) -> Tensor:
    return Tensor(x.known_dtype if dtype is None else dtype, x.known_shape)
