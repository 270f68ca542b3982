"""`--retype` with `--codes`: a quantized model takes and gives its integers as they are."""

from collections.abc import Container, Mapping

import numpy as np

from legato.convert.border import Retyping
from legato.errors import warn
from legato.ir import DType, Graph, Module, Node, Tensor, traits, users
from legato.legalize.legality import Request
from legato.legalize.quantized.grids import QUANTIZE, Grid, grid_of, source_grid
from legato.legalize.widening import Results

CODE_DTYPES = frozenset(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
_REARRANGING = traits.RESHAPES | {"Identity", "Transpose"}


def border_grids(graph: Graph, wanted: Mapping[str, DType]) -> dict[str, Grid]:
    """Of the named inputs and outputs that a typed graph rounds to codes as wide as are wanted."""
    readers, ends = users(graph.nodes), {y.tensor for y in graph.outputs}

    def roundings(x: Tensor) -> set[Grid | None]:
        found: set[Grid | None] = {None} if x in ends else set()
        for node in (node for node in readers[x] if node.op not in traits.SIZE_READERS):
            if node.op in _REARRANGING:
                found |= roundings(node.output)
            else:
                found.add(grid_of(node) if node.op in QUANTIZE else None)
        return found

    grids = {str(y.name): {source_grid(y.tensor.behind(_REARRANGING))} for y in graph.outputs}
    grids |= {str(x.name): roundings(x) for x in graph.inputs if x.default is None}
    return {
        name: grid.within(dtype, is_symmetric=False)
        for name, dtype in wanted.items()
        if len(grids.get(name, ())) == 1 and (grid := grids[name].pop())
        if dtype in CODE_DTYPES and dtype.itemsize == grid.dtype.itemsize
    }


def warn_of_casts(graph: Graph, wanted: Mapping[str, DType], spared: Container[str]) -> None:
    """Where a user may expect codes of a quantized model, and gets plain integers."""
    if not any(node.op in QUANTIZE for node in graph.nodes):
        return
    grids, tensors = border_grids(graph, wanted), graph.by_name()
    for name, dtype in wanted.items():
        is_narrowed = name in tensors and tensors[name].is_float and dtype in CODE_DTYPES
        if is_narrowed and name not in grids and name not in spared:
            bits = 8 * dtype.itemsize
            warn(
                f"the model does not round '{name}' to {bits} bits, so it gets a Cast and no scale"
            )


class RetypingToCodes(Retyping):
    """Other inputs and outputs than those that the model rounds get a Cast, as usual."""

    def __init__(self, module: Module, job: Request, wanted: Mapping[str, DType]) -> None:
        super().__init__(module, job, wanted)
        self.grids = border_grids(module.graph, wanted)

    def from_border(self, name: str, x: Tensor, dtype: DType) -> Tensor:
        if name not in self.grids:
            return super().from_border(name, x, dtype)
        return self._half("DequantizeLinear", x, self.grids[name])

    def to_border(self, name: str, y: Tensor, dtype: DType) -> Tensor:
        if name not in self.grids:
            return super().to_border(name, y, dtype)
        return self._half("QuantizeLinear", y, self.grids[name])

    def _half(self, op: str, x: Tensor, grid: Grid) -> Tensor:
        return self.op(op, x, self.const(grid.scale), self.const(grid.zero, grid.dtype))

    def add(self, node: Node, verbatim: bool = False) -> Results:
        """Codes at the border are not decoded only to be encoded again."""
        if node.op in QUANTIZE and (decoder := node.inputs[0].node) is not None:
            self.give_types(node)
            grid = grid_of(node)
            if grid in self.grids.values() and grid == source_grid(node.inputs[0]):
                return decoder.inputs[:1]
        return super().add(node, verbatim)


def coded_ends(graph: Graph) -> dict[str, Grid]:
    """The inputs and outputs that are codes, with what their caller must know of them."""
    readers, found = users(graph.nodes), {}
    for x in graph.inputs:
        nodes = (node for node in readers[x] if node.op not in traits.SIZE_READERS)
        grids = {None if node.op in QUANTIZE else grid_of(node) for node in nodes}
        found[str(x.name)] = grids.pop() if len(grids) == 1 else None
    for name, y, _ in graph.outputs:
        found[str(name)] = grid_of(y.node) if y.node and y.node.op in QUANTIZE else None
    return {name: grid for name, grid in found.items() if grid}
