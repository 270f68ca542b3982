"""The drafts of units that are no layers: their constants as codes, their gates and lookups."""

import numpy as np

from legato.ir import Node, Tensor, traits
from legato.quantizer.integer.grids import Coding, Grid, coding_of
from legato.quantizer.integer.layers import Weight
from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.ranges import sloped_range
from legato.quantizer.integer.stored import decoded, nearest_codes, table_of, weight_axes
from legato.quantizer.integer.writing import UnitWriter, along_channels
from legato.quantizer.rewrite import Draft, Rewrite
from legato.quantizer.whole.regions import GATES
from legato.quantizer.whole.units import data_inputs, only_selects

_NORMS = {"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"}


def constant_grid(x: Tensor, coding: Coding) -> Grid:
    return coding.holding(np.asarray(x.stored))


def is_scaled_lookup(node: Node, coding: Coding) -> bool:
    """With wider activations, a table stays in bytes, and each of its rows gets a scale."""
    return coding.dtype.itemsize > 1 and node.op == "Gather" and table_of(node) is not None


class WholeWriter(UnitWriter):
    def __init__(
        self, job: Rewrite, grids: dict[Site, Grid], coding: Coding, narrow: dict[Tensor, Grid]
    ) -> None:
        """A MatMul rounds its second operand again, if that has a `narrow` grid."""
        super().__init__(job, grids)
        self._coding, self._narrow = coding, narrow

    def compute(
        self, draft: Draft, unit: Unit, operands: list[Tensor], outputs: tuple[Tensor, ...]
    ) -> None:
        node = unit.nodes[0]
        if is_scaled_lookup(node, self._coding):
            self._look_up(draft, node, outputs[0])
        elif node.op in ("HardSwish", *GATES) and self.grids[unit.operands[0]].has_factors:
            self._gate(draft, unit, operands[0], outputs[0])
        else:
            draft.again(node, self._inputs(draft, unit, operands), outputs=outputs)

    def _inputs(self, draft: Draft, unit: Unit, operands: list[Tensor]) -> list[Tensor]:
        node, inputs = unit.nodes[0], list(unit.nodes[0].inputs)
        rounded = {site.tensor: (x, self.grids[site]) for site, x in zip(unit.operands, operands)}
        keeps_scale = node.op in self.job.target.scheme.same_scale and not only_selects(node)
        common = self.grids[unit.results[0]] if keeps_scale and unit.results else None
        steps: dict[int, np.ndarray] = {}
        for index in data_inputs(node):
            x = node.inputs[index]
            if x in rounded:
                inputs[index], grid = rounded[x]
                steps[index] = np.asarray(grid.step)
                if common and common[:2] != grid[:2]:
                    inputs[index] = common.pair(draft, inputs[index])
                elif (node.op, index) == ("MatMul", 1) and x in self._narrow:
                    inputs[index] = self._narrow[x].pair(draft, inputs[index])
            elif common:
                inputs[index] = self._encoded(draft, x, common)
            else:
                inputs[index] = self._constant(draft, unit, index, steps)
        return inputs

    def _constant(
        self, draft: Draft, unit: Unit, index: int, steps: dict[int, np.ndarray]
    ) -> Tensor:
        """`steps` has those of the inputs before it, and gets its own."""
        node, x = unit.nodes[0], unit.nodes[0].inputs[index]
        is_norm, axes = node.op in _NORMS, weight_axes(self.job, node)
        if is_norm and index in (1, 2) and (grid := self.grids[unit.results[0]]).has_factors:
            x = Tensor.holding(x.stored / grid.factors, x.name)
        if index == 2 and (is_norm or node.op in traits.PRODUCTS):
            array, scale = np.asarray(x.stored), steps[0] * steps[1]
            if scale.shape in ((), array.shape):
                return self.bias(draft, array, scale, x)
        if index == 1 and index in axes and (weight := Weight.of(x)):
            steps[index] = nearest_codes(self.job, weight, axes[index])[1]
            return decoded(self.job, draft, weight, axes[index])
        is_gain = is_norm and index == 1
        grid = constant_grid(x, coding_of(self.job, 8) if is_gain else self._coding)
        steps[index] = np.asarray(grid.step)
        return self._encoded(draft, x, grid)

    def _encoded(self, draft: Draft, x: Tensor, grid: Grid) -> Tensor:
        key = (x, grid.step, grid.zero, grid.zero.dtype)
        if key not in self.job.shared:
            self.job.shared[key] = draft.stored(grid.encoded(np.asarray(x.stored)), x.name)
        return grid.decoded(draft, self.job.shared[key])

    def _gate(self, draft: Draft, unit: Unit, x: Tensor, y: Tensor) -> None:
        """HardSwish is `x * Clip(x / 6 + 0.5, 0, 1)`, in which the last pair does the clipping."""
        node, site, coding = unit.nodes[0], unit.operands[0], self._coding
        factors = along_channels(self.grids[site].factors, site, unit)
        if node.op != "HardSwish":
            true = draft.op("Mul", x, self._number(draft, factors))
            true = coding.covering(*sloped_range(node, site.tensor)).pair(draft, true)
            draft.again(node, [true], outputs=(y,))
            return
        sixth = draft.op("Mul", x, self._number(draft, factors / 6))
        sixth = coding.covering(-0.51, 0.51).pair(draft, sixth)
        opening = draft.op("Add", sixth, self._number(draft, np.float32(0.5)))
        if coding.is_symmetric:  # whose pair does not stop at 0
            opening = draft.op("Relu", opening)
        draft.op("Mul", x, coding.covering(0, 1).pair(draft, opening), into=y)

    def _number(self, draft: Draft, array: np.ndarray | np.generic) -> Tensor:
        x = draft.stored(array)
        return self._encoded(draft, x, constant_grid(x, self._coding))

    def _look_up(self, draft: Draft, node: Node, y: Tensor) -> None:
        table, indices = table_of(node), node.inputs[1]
        assert table is not None
        codes, steps = nearest_codes(self.job, table, 0, is_multiplied=False)
        narrow, wide = Grid(np.float32(1 / 128), np.int8(0)), self._coding.fixed(-1, 1)
        rows = draft.again(node, [narrow.decoded(draft, codes), indices], outputs=(Tensor(),))
        column = Tensor.holding(steps[:, None] * 128)
        grid = constant_grid(column, self._coding)
        scales = draft.op("Gather", self._encoded(draft, column, grid), indices)
        draft.op(
            "Mul", wide.pair(draft, narrow.pair(draft, rows)), grid.pair(draft, scales), into=y
        )
