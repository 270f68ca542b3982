"""A region with a Q/DQ pair on each of its floats, and with its constants as codes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Node, Tensor, traits, users
from legato.legalize.legality import TargetBuilder
from legato.legalize.magnitudes import operands
from legato.legalize.quantized.evaluation import fixed_value
from legato.legalize.quantized.grids import DEQUANTIZE, Grid, source_grid
from legato.legalize.quantized.patches import Patch, like
from legato.legalize.quantized.regions import MONOTONIC, SELECTING, Region

Span = Callable[[Tensor], tuple[float, float]]  # the range that a tensor of the region needs

_NORMS = {"BatchNormalization", "InstanceNormalization", "LayerNormalization"}
_WEIGHTED = traits.PRODUCTS | _NORMS  # their inputs are an operand, a weight and a bias
_COMPARISONS = traits.INEQUALITIES | {"Equal"}
_INT8 = np.dtype(np.int8)
_FILLER = 1e30  # a larger constant only stands for "less than all" or "more than all"


def wanted_grids(region: Region) -> dict[Tensor, Grid]:
    """The tensors that may be rounded as a result is, since they only move there."""
    wanted = {y: grid for y, grid in region.results.items() if grid}
    readers = users(region.nodes)
    for y in (y for node in reversed(region.nodes) for y in node.results() if y.is_float):
        grids = {
            wanted.get(result) if node.op in MONOTONIC and y in operands(node) else None
            for node in readers[y]
            for result in node.results()
        }
        if y not in region.results and len(grids) == 1 and (grid := grids.pop()):
            wanted[y] = grid
    return wanted


def kept_grid(node: Node, grids: dict[Tensor, Any]) -> Grid | None:
    """That of its operands, if its result stays on it."""
    if node.op not in SELECTING:
        return None
    constants = [x for x in operands(node) if x not in grids and x.value is not None]
    found = {grids.get(x) for x in operands(node) if x not in constants}
    if len(found) != 1 or not (grid := found.pop()):
        return None
    return grid if all(_is_on(grid, x.numpy()) for x in constants) else None


def _is_on(grid: Grid, value: np.ndarray) -> bool:
    return grid.holds(value[~(abs(value) > _FILLER)])


def _is_within(grid: Grid, value: np.ndarray) -> bool:
    low, high = grid.ends
    return bool(np.all(((low <= value) & (value <= high)) | (abs(value) > _FILLER)))


class PairedRegion(Patch):
    """The nodes that compute have codes of `dtype`. Those that only move keep their operand's."""

    def __init__(self, g: TargetBuilder, region: Region, dtype: DType, span: Span) -> None:
        super().__init__(g, region.origin)
        self.region, self.dtype, self.span, self.scheme = region, dtype, span, g.target.scheme
        self.is_exact = True  # whether it rounds nothing that the region did not
        self._wanted = wanted_grids(region)
        self._grids = {x: grid for x, grid in region.inputs.items() if grid}
        self._rounded = {(x, grid): x for x, grid in self._grids.items()}
        self._weight_scale: Any = None  # of the node at hand, for its bias
        for node in region.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        if node.op in traits.CASTS and node.inputs[0].is_float and node.output.dtype != bool:
            raise UnsupportedError("its formula casts floats")
        floats = [y for y in node.results() if y.is_float]
        kept = kept_grid(node, self._grids) if floats else None
        grid = kept or (self._result_grid(node, floats) if floats else None)
        is_shared = kept or node.op in traits.MOVES or node.op in self.scheme.same_scale
        common = grid if is_shared else None
        if node.op in _COMPARISONS and node.inputs[0].is_float:
            common = self._compared_on(node)
        inputs = [self._operand(node, index, grid, common) for index in range(len(node.inputs))]
        results = self.region.results
        outputs = [like(y) if y in floats and results.get(y) != grid else y for y in node.outputs]
        self.again(node, inputs, outputs)
        for y, exact in zip(node.outputs, outputs):
            if y in floats and grid:
                self._grids[y] = grid
                is_last = y in results and not any(y in each.inputs for each in self.region.nodes)
                if exact is not y or not is_last:
                    self._rounded[y, grid] = self.pair(exact, grid, None if exact is y else y)

    def _result_grid(self, node: Node, floats: list[Tensor]) -> Grid:
        wanted = {self._wanted.get(y) for y in floats}
        covers_operands = node.op in self.scheme.same_scale and node.op not in MONOTONIC
        if len(wanted) == 1 and (grid := wanted.pop()) and not covers_operands:
            return self._widened(grid)
        self.is_exact = False
        spans = [self.span(y) for y in floats]
        spans += (self._grids[x].ends for x in node.inputs if covers_operands and x in self._grids)
        return self._covering(np.array(spans), self.dtype)

    def _compared_on(self, node: Node) -> Grid:
        """One grid for both operands, or a chip would compare them on the coarser of two."""
        grids = {self._widened(self._grids[x]) for x in node.inputs if x in self._grids}
        values = [fixed_value(self.g.module, x) for x in node.inputs if x not in self._grids]
        if len(grids) == 1 and all(_is_within(grid, value) for grid in grids for value in values):
            return grids.pop()
        self.is_exact = False
        spans = [*(np.array(grid.ends) for grid in grids), *map(np.ravel, values)]
        return self._covering(np.concatenate(spans), self.dtype)

    def _covering(self, value: np.ndarray, dtype: DType) -> Grid:
        usual = value[abs(value) < _FILLER]
        ends = float(usual.min(initial=0)), float(usual.max(initial=0))
        return Grid.covering(*ends, dtype, dtype in self.scheme.symmetric)

    def _widened(self, grid: Grid) -> Grid:
        return grid.within(self.dtype, self.dtype in self.scheme.symmetric)

    def _operand(self, node: Node, index: int, result: Grid | None, shared: Grid | None) -> Any:
        x = node.inputs[index]
        if x is None or not x.is_float:
            return x
        if x in self._grids:
            return self._on_grid(x, shared or self._widened(self._grids[x]))
        if node.op == "Pad" and index == 2 and result:
            return self.g.const(result.rounded(fixed_value(self.g.module, x)))
        if x not in operands(node) or (node.op == "Clip" and index):
            return x  # a setting, which stays a float
        if node.op in _WEIGHTED and index:
            return [self._weight, self._bias][index - 1](node) if index < 3 else x
        value = fixed_value(self.g.module, x)
        if node.op == "Add" and result and value.size == 1 and 0 < value.item() < result.scale:
            value = np.full_like(value, result.scale)  # an epsilon, which keeps a divisor from 0
        own = source_grid(x)
        if own and own.dtype == self.dtype and shared in (None, own):
            return x
        return self._constant(value, shared or self._covering(value, self.dtype))

    def _on_grid(self, x: Tensor, grid: Grid) -> Tensor:
        if (x, grid) not in self._rounded:
            self._rounded[x, grid] = self.pair(self._rounded[x, self._grids[x]], grid)
        return self._rounded[x, grid]

    def _constant(self, value: np.ndarray, grid: Grid) -> Tensor:
        self.is_exact &= _is_on(grid, value)
        return self.stored(value, grid)

    def _weight(self, node: Node) -> Tensor:
        w = node.inputs[1]
        if w.node is None or w.node.op not in DEQUANTIZE or w.node.inputs[0].dtype.itemsize > 2:
            value = fixed_value(self.g.module, w)
            if node.op in _NORMS:
                grid = self._covering(value, next(iter(self.scheme.widths.values())))
            else:
                grid = Grid.covering(float(value.min()), float(value.max()), _INT8, True)
            self._weight_scale = np.float32(grid.scale)
            return self._constant(value, grid)
        self._weight_scale = fixed_value(self.g.module, w.node.inputs[1])
        return w

    def _bias(self, node: Node) -> Tensor:
        x, w, bias = node.inputs[:3]
        if self.scheme.bias == "float":
            return bias
        if x not in self._grids:
            raise UnsupportedError("its bias has no scale")
        of_weight = self._widened(self._grids[w]).scale if w in self._grids else self._weight_scale
        scale = np.squeeze(np.float32(self._widened(self._grids[x]).scale) * np.float32(of_weight))
        value = fixed_value(self.g.module, bias)
        if scale.ndim and value.shape[-1:] != scale.shape:
            raise UnsupportedError("its bias has no scale")
        codes = np.rint(value / scale.astype(np.float64))
        if not (abs(codes) < 2**31).all():
            raise UnsupportedError("its bias is too large for 32 bits")
        self.is_exact &= np.allclose(codes * scale, value, 1e-6, 0)
        axis = value.ndim - 1 if scale.ndim else None
        return self.decoded(codes.astype(np.int32), scale, np.zeros(scale.shape, np.int32), axis)
