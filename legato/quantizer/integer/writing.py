"""A unit's draft: pairs for its operands and results around the model's own nodes."""

from typing import Any

import numpy as np

from legato.ir import Tensor
from legato.quantizer.integer.fitting import fitted
from legato.quantizer.integer.grids import NO_FACTORS, Grid
from legato.quantizer.integer.layers import Layer
from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.stored import decoded, dequantized, nearest_codes
from legato.quantizer.rewrite import Draft, Rewrite


class UnitWriter:
    def __init__(self, job: Rewrite, grids: dict[Site, Grid]) -> None:
        self.job, self.grids = job, grids
        self._rounded: dict[Site, Tensor] = {}  # the first pair's result, which all readers share

    def draft(self, unit: Unit) -> Draft:
        draft, last = Draft(unit.nodes[0]), unit.nodes[-1]
        operands = [self._operand(draft, site, unit) for site in unit.operands]
        unrounded = {site.tensor: Tensor() for site in unit.results}
        outputs = tuple(unrounded.get(y, y) for y in last.outputs)
        sums = (Tensor(),) if unit.is_clamped else outputs
        if unit.layer and (outliers := self.grids[unit.operands[0]].outliers).size:
            self._layer(draft, unit, unit.layer, operands[0], most := Tensor())
            draft.op("Add", most, _float_product(draft, unit.layer, outliers), into=sums[0])
        elif unit.layer:
            self._layer(draft, unit, unit.layer, operands[0], sums[0])
        else:
            self.compute(draft, unit, operands, sums)
        if unit.is_clamped:
            draft.again(last, [sums[0], *last.inputs[1:]], outputs=outputs)
        for site in unit.results:
            self._result(draft, site, unrounded[site.tensor], unit)
        return draft

    def compute(
        self, draft: Draft, unit: Unit, operands: list[Tensor], outputs: tuple[Tensor, ...]
    ) -> None:
        """The first node of a unit that is no layer."""
        draft.again(unit.nodes[0], operands, outputs=outputs)

    def _operand(self, draft: Draft, site: Site, unit: Unit) -> Tensor:
        x, grid = site.tensor, self.grids[site]
        if grid.has_factors:
            x = draft.op("Mul", x, along_channels(1 / grid.factors, site, unit))
        rounded = grid.pair(draft, x)
        draft.shortcuts[rounded] = self._rounded.setdefault(site, rounded)
        return rounded

    def _result(self, draft: Draft, site: Site, y: Tensor, unit: Unit) -> None:
        grid = self.grids[site]
        y = self._rounded[site] = grid.pair(draft, y, None if grid.has_factors else site.tensor)
        if grid.has_factors:
            draft.op("Mul", y, along_channels(grid.factors, site, unit), into=site.tensor)

    def _layer(self, draft: Draft, unit: Unit, layer: Layer, x: Tensor, y: Tensor) -> None:
        operand, product = self.grids[unit.operands[0]], layer.product
        if layer.is_tied:
            axis = layer.axis if product.op in self.job.target.scheme.by_channel else None
            steps, bias = nearest_codes(self.job, layer.weight, axis)[1], layer.bias
            weight = decoded(self.job, draft, layer.weight, axis)
        else:
            factors = self.grids[unit.results[0]].factors if unit.results else NO_FACTORS
            codes, steps, bias = fitted(self.job, layer, operand, factors)
            stored = draft.stored(codes, layer.weight.stored.name)
            weight = dequantized(draft, stored, steps, layer.axis)
        if layer.bias is None or bias is None:
            draft.again(product, [x, weight], outputs=(y,))
        elif product.op == "MatMul":
            add, sums = layer.nodes[1], draft.again(product, [x, weight], outputs=(Tensor(),))
            name = next(each.name for each in add.inputs if each.is_stored)
            # To a vector, onnxruntime would add by a float Gemm wherever the sizes are fixed.
            ones = (1,) * (len(product.output.known_shape or [0]) - 1)
            draft.again(add, [sums, draft.stored(bias.reshape(*ones, -1), name)], outputs=(y,))
        else:
            added = self.bias(draft, bias, steps * operand.step, product.input(2))
            draft.again(product, [x, weight, added], outputs=(y,))

    def bias(
        self, draft: Draft, array: np.ndarray, scale: np.ndarray, given: Tensor | None
    ) -> Tensor:
        """In the units of the integer sums to which it is added."""
        name = None if given is None else given.name
        if self.job.target.scheme.bias == "float":
            return draft.stored(array, name)
        levels = np.clip(np.rint(array / scale.astype(np.float64)), -(2**30), 2**30)
        axis: dict[str, Any] = {"axis": 0} if scale.ndim else {}
        stored = draft.stored(levels.astype(np.int32), name)
        return draft.op("DequantizeLinear", stored, scale, **axis)


def _float_product(draft: Draft, layer: Layer, channels: np.ndarray) -> Tensor:
    """What some channels of its input add to a matrix product."""
    x = draft.op("Gather", layer.product.inputs[0], channels, axis=-1)
    return draft.op("MatMul", x, layer.filters[:, channels].T)


def along_channels(vector: np.ndarray, site: Site, unit: Unit) -> np.ndarray:
    if site.axis == -1:
        return vector
    rank = unit.layer.weight.array.ndim if unit.layer else site.tensor.rank
    return vector.reshape(-1, *[1] * (rank - 2))
