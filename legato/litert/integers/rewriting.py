"""The pass that has builtins compute on codes, wherever that changes no result by over a step.

Each tensor of the graph is still made: a float by DEQUANTIZE, and plain integers by CAST. Those
nodes die unless a builtin without a kernel for codes reads them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import Graph, Node, Output, Tensor, inference, users
from legato.legalize.quantized.grids import Grid
from legato.litert.integers import kernels, layers
from legato.litert.integers.codes import INT8, Codes, grid_named_by, in_sign
from legato.litert.integers.rounding import of_results, roundings
from legato.litert.translator import DOMAIN

_PAIR = ("QUANTIZE", "DEQUANTIZE")


def in_integers(graph: Graph) -> Graph:
    """It edits the tensors, which are the translator's own."""
    if not any(node.op_type in _PAIR for node in graph.walk()):
        return graph
    return _Rewriter(graph, is_main=True).result()


class _Rewriter:
    def __init__(self, graph: Graph, is_main: bool = False) -> None:
        self.graph, self.is_main = graph, is_main
        self.nodes: list[Node] = []
        self.origin = ""
        self.roundings = roundings(graph)
        self.exact: dict[Tensor, Codes] = {}  # the codes that hold all of a float
        self.labelled: dict[Tensor, Codes] = {}  # plain integers as codes, in either sign
        self._ends = {y.tensor for y in graph.outputs}
        self._encoded: dict[tuple[Tensor, Grid], Codes] = {}
        self._floats: dict[Tensor, Tensor] = {}  # small constants, decoded

    def result(self) -> Graph:
        graph = self.graph
        inputs = self._inputs() if self.is_main else graph.inputs
        for node in graph.nodes:
            self.origin = node.origin
            if node.op_type == "QUANTIZE":
                self._quantize(node)
            elif node.op_type == "DEQUANTIZE":
                self._dequantize(node)
            elif not self._on_codes(node):
                self._as_it_is(node)
        outputs = self._outputs() if self.is_main else graph.outputs
        return Graph(inputs, outputs, self.nodes, graph.initializers).pruned()

    # The border

    def _inputs(self) -> list[Tensor]:
        """One that is only dequantized, and in one way, tells its caller the scale."""
        readers = users(self.graph.nodes)
        for x in self.graph.inputs:
            nodes = (node for node in readers[x] if node.op_type != "SHAPE")
            grids = {grid_named_by(n) if n.op_type == "DEQUANTIZE" else None for n in nodes}
            if len(grids) == 1 and (grid := grids.pop()):
                self.labelled[x] = Codes.on(grid, x)
        return [self.labelled.get(x, x) for x in self.graph.inputs]

    def _outputs(self) -> list[Output]:
        outputs: list[Output] = []
        for y in self.graph.outputs:
            if (codes := self.labelled.get(y.tensor)) is not None:
                is_taken = codes.node is None or any(codes is each.tensor for each in outputs)
                if is_taken or codes.dtype != y.tensor.dtype:
                    grid = in_sign(_grid(codes), y.tensor.dtype)
                    codes = self._emit("QUANTIZE", [codes], Codes.on(grid, y.tensor))
                y = y._replace(tensor=codes)
            outputs.append(y)
        return outputs

    # Between floats, codes and plain integers

    def _emit(self, builtin: str, inputs: Sequence[Any], *outputs: Any, **options: Any) -> Any:
        node = Node(f"{DOMAIN}::{builtin}", tuple(inputs), options, outputs, origin=self.origin)
        for y in outputs:
            y.node = node
        self.nodes.append(node)
        return outputs[0]

    def _on(self, x: Tensor, grid: Grid) -> Codes:
        """A float, rounded to a grid."""
        source = self.exact.get(x)
        if source is not None and source.grid == grid:
            return source
        if (x, grid) not in self._encoded:
            if (value := self._value(x)) is not None:
                codes = Codes.encoding(value, grid)
            else:
                is_near = source is not None and _are_near(_grid(source), grid)
                codes = self._emit("QUANTIZE", [source if is_near else x], Codes.on(grid, x))
            self._encoded[x, grid] = codes
        return self._encoded[x, grid]

    def _value(self, x: Tensor) -> np.ndarray | None:
        codes = self.exact.get(x)
        return x.value if codes is None or codes.value is None else codes.decoded()

    def _holds(self, y: Tensor, codes: Codes) -> None:
        self.exact[y] = codes
        if codes.value is not None and y in self._ends:  # XNNPACK cannot hand out what it decodes
            self._emit("RESHAPE", [Tensor.holding(codes.decoded())], y, newShape=y.shape)
        else:
            self._emit("DEQUANTIZE", [codes], y)
        if codes.value is not None and codes.value.size <= inference.SMALL:
            self._floats[y] = Tensor.holding(codes.decoded(), codes.name)

    def _quantize(self, node: Node) -> None:
        x, y, grid = node.inputs[0], node.output, grid_named_by(node)
        is_there = x in self.exact and self.exact[x].grid == grid
        self.labelled[y] = self._on(x, grid if is_there else in_sign(grid))
        self._emit("CAST", [self._on(x, grid)], y)

    def _dequantize(self, node: Node) -> None:
        (x, scale, zero), y = node.inputs, node.output
        if x.value is not None:
            codes = Codes(x.dtype, x.shape, scale.numpy(), zero.numpy(), node.attrs["axis"], x.name)
            codes.value = x.value
            return self._holds(y, codes.stored_as(INT8))
        grid, known = grid_named_by(node), self.labelled.get(x)
        if known is None or in_sign(_grid(known)) != in_sign(grid):
            known = self._emit("CAST", [x], Codes.on(grid, x))
        self._holds(y, known)

    def _as_it_is(self, node: Node) -> None:
        for name, body in node.attrs.items():
            if isinstance(body, Graph):
                node.attrs[name] = _Rewriter(body).result()
        node.inputs = tuple(self._floats.get(x, x) for x in node.inputs)
        self.nodes.append(node)

    # Builtins

    def _on_codes(self, node: Node) -> bool:
        """Whether it has emitted the node for codes."""
        name = node.op_type
        if name in kernels.INSPECTING:
            return self._inspect(node)
        if node.domain != DOMAIN or node.subgraphs() or not node.output.is_float:
            return False
        if name in ("RESHAPE", "TRANSPOSE") and self._move_stored(node):
            return True
        if not kernels.takes_rank(node):
            return False
        if name in kernels.LAYERS:
            return self._layer(node)
        return self._select(node) if name in kernels.SELECTING else self._compute(node)

    def _again(self, node: Node, operands: dict[Tensor, Codes], grid: Grid) -> bool:
        results = [Codes.on(grid, y) for y in node.outputs]
        self._emit(node.op_type, [operands.get(x, x) for x in node.inputs], *results, **node.attrs)
        for y, codes in zip(node.outputs, results):
            self._holds(y, codes)
        return True

    def _grid_of(self, x: Tensor) -> Grid | None:
        """One in int8 that holds a float exactly."""
        if x in self.exact:
            return (grid := self.exact[x].grid) and in_sign(grid)
        if x.value is not None and x.size == 1 and 1e-20 < abs(x.item()) < 1e20:
            return Grid(1 / 127, 0, INT8).times(abs(x.item()))
        return None

    def _inspect(self, node: Node) -> bool:
        x, *others = node.inputs
        codes = self.exact.get(x, self.labelled.get(x))
        if codes is None or codes.grid is None:
            return False
        self._emit(node.op_type, [codes, *others], node.output, **node.attrs)
        return True

    def _move_stored(self, node: Node) -> bool:
        codes, operand, y = self.exact.get(node.inputs[0]), node.inputs[-1].value, node.output
        if codes is None or codes.value is None or operand is None or not y.is_static:
            return False
        if (moved := layers.moved(codes, node.op_type, operand, y.static_shape)) is not None:
            self._holds(y, moved)
        return moved is not None

    def _select(self, node: Node) -> bool:
        """On its operands' grid if they have one, or else on that of its result."""
        operands = [x for x in node.reads() if x.is_float]
        grids = {self._grid_of(x) for x in operands if x.value is None}
        grid = grids.pop() if len(grids) == 1 else None
        constants = [x.value for x in operands if x.value is not None]
        is_clamped = "fusedActivationFunction" in node.attrs
        if not grid or is_clamped or not all(map(grid.holds, constants)):
            grid = of_results(node, self.roundings)
        is_table = all(
            self.exact[x].grid is None if x in self.exact else x.value is not None for x in operands
        )
        if not grid or is_table:  # which is not rounded ahead of its lookups
            return False
        return self._again(node, {x: self._on(x, grid) for x in operands}, grid)

    def _compute(self, node: Node) -> bool:
        name, operands = node.op_type, [x for x in node.reads() if x.is_float]
        grids = [grid for x in operands if (grid := self._grid_of(x))]
        if len(grids) < len(operands) or self.exact.keys().isdisjoint(operands):
            return False
        result = self.roundings.get(node.output)
        if not result and (scaling := kernels.scaling(node)):
            result = grids[operands.index(scaling[0])].times(scaling[1])
        if not result:
            return False
        pairs = zip(operands, grids)
        if name in kernels.FIXED_RESULTS:
            fits = result == kernels.FIXED_RESULTS[name]
        elif name in kernels.AVERAGING:
            fits = grids == [result]
        else:
            fits = name in kernels.RESCALING and kernels.takes_scales(node, grids, result)
        return fits and self._again(node, {x: self._on(x, grid) for x, grid in pairs}, result)

    def _layer(self, node: Node) -> bool:
        x, w, bias = map(node.input, kernels.LAYERS[node.op_type][:3])
        assert x is not None and w is not None
        grid, result = self._grid_of(x), self.roundings.get(node.output)
        weight = layers.as_weight(self.exact[w], node.op_type) if w in self.exact else None
        offsets = np.zeros(1) if bias is None else self._value(bias)
        if not grid or not result or weight is None or offsets is None or w is x:
            return False
        weight = layers.within_range(weight, offsets, grid, result)
        if weight is None or not kernels.takes_gains(grid.scale * weight.scales / result.scale):
            return False
        operands = {x: self._on(x, in_sign(grid, weight.dtype)), w: weight}
        if bias is not None:
            operands[bias] = layers.as_bias(offsets, grid, weight, bias.name)
        return self._again(node, operands, in_sign(result, weight.dtype))


def _grid(codes: Codes) -> Grid:
    """Of codes that are computed, and so have one scale."""
    assert codes.grid is not None
    return codes.grid


def _are_near(source: Grid, grid: Grid) -> bool:
    """Whether LiteRT goes from one to the other in integers."""
    return 1 / 128 <= source.scale / grid.scale <= 128
