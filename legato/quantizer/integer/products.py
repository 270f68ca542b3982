"""The method that has products run in integers, as Q/DQ pairs around the model's own nodes."""

import numpy as np

from legato.ir import Tensor
from legato.quantizer.integer.equalizing import find_factors
from legato.quantizer.integer.fitting import fitted
from legato.quantizer.integer.grids import Grid
from legato.quantizer.integer.layers import Layer, Readers
from legato.quantizer.integer.placement import Site, Unit, find_units
from legato.quantizer.integer.ranges import find_ranges
from legato.quantizer.integer.stored import decoded, dequantized, nearest_codes
from legato.quantizer.rewrite import Draft, Rewrite


def integer_products(job: Rewrite) -> None:
    if job.samples is None or job.options.activations == "float":
        return
    readers = Readers(job.module.graph)
    units = find_units(job, readers)
    sites = list(dict.fromkeys(site for unit in units for site in unit.sites))
    ranges = find_ranges(job, sites, readers)
    # A tensor that was empty, or held an infinity, has no grid. Its layers compute in float.
    units = [unit for unit in units if all(ranges[site].is_usable for site in unit.sites)]
    factors = find_factors(units, ranges)
    grids = {site: Grid.covering(ranges[site], each) for site, each in factors.items()}
    writer = _Writer(job, grids)
    for unit in job.progress.track(units, "fitting layers"):
        job.replace(unit.nodes, writer.draft(unit))


class _Writer:
    def __init__(self, job: Rewrite, grids: dict[Site, Grid]) -> None:
        self.job, self.grids = job, grids
        self._rounded: dict[Site, Tensor] = {}  # the first pair's result, which all readers share

    def draft(self, unit: Unit) -> Draft:
        first, last = unit.nodes[0], unit.nodes[-1]
        draft = Draft(first)
        operands = [self._operand(draft, site, unit) for site in unit.operands]
        if first.op == "MaxPool" and unit.result:  # which engines run on the codes
            self.grids[unit.result] = self.grids[unit.operands[0]]
        y = Tensor() if unit.result else last.output
        if unit.layer:
            self._layer(draft, unit, unit.layer, operands[0], y)
        else:
            draft.again(first, operands, outputs=(y,))
        if unit.result:
            if last is not first:
                y = draft.again(last, [y, *last.inputs[1:]], outputs=(Tensor(),))
            self._result(draft, unit.result, y, unit)
        return draft

    def _operand(self, draft: Draft, site: Site, unit: Unit) -> Tensor:
        x, grid = site.tensor, self.grids[site]
        if grid.has_factors:
            x = draft.op("Mul", x, _along_channels(1 / grid.factors, site, unit))
        rounded = grid.pair(draft, x)
        draft.shortcuts[rounded] = self._rounded.setdefault(site, rounded)
        return rounded

    def _result(self, draft: Draft, site: Site, y: Tensor, unit: Unit) -> None:
        grid = self.grids[site]
        y = self._rounded[site] = grid.pair(draft, y, None if grid.has_factors else site.tensor)
        if grid.has_factors:
            draft.op("Mul", y, _along_channels(grid.factors, site, unit), into=site.tensor)

    def _layer(self, draft: Draft, unit: Unit, layer: Layer, x: Tensor, y: Tensor) -> None:
        operand, product = self.grids[unit.operands[0]], layer.product
        if layer.is_tied:
            steps, bias = nearest_codes(self.job, layer.weight, layer.axis)[1], layer.bias
            weight = decoded(self.job, draft, layer.weight, layer.axis)
        else:
            factors = self.grids[unit.result].factors if unit.result else np.ones(1, np.float32)
            codes, steps, bias = fitted(self.job, layer, operand, factors)
            stored = draft.stored(codes, layer.weight.stored.name)
            weight = dequantized(draft, stored, steps, layer.axis)
        if layer.bias is None or bias is None:
            draft.again(product, [x, weight], outputs=(y,))
        elif product.op == "MatMul":
            add, sums = layer.nodes[1], draft.again(product, [x, weight], outputs=(Tensor(),))
            name = next(each.name for each in add.inputs if each.is_stored)
            draft.again(add, [sums, draft.stored(bias, name)], outputs=(y,))
        else:
            scale, given = steps * operand.step, product.input(2)
            levels = np.clip(np.rint(bias / scale.astype(np.float64)), -(2**30), 2**30)
            stored = draft.stored(levels.astype(np.int32), None if given is None else given.name)
            integers = draft.op("DequantizeLinear", stored, scale, axis=0)
            draft.again(product, [x, weight, integers], outputs=(y,))


def _along_channels(vector: np.ndarray, site: Site, unit: Unit) -> np.ndarray:
    if site.axis == -1:
        return vector
    rank = unit.layer.weight.array.ndim if unit.layer else site.tensor.rank
    return vector.reshape(-1, *[1] * (rank - 2))
