"""The method that gives every float tensor a pair, and stores every constant as codes."""

import numpy as np

from legato.ir import Tensor
from legato.ir.graph import computed_from_inputs
from legato.messages import some
from legato.quantizer.integer.equalizing import factors_for
from legato.quantizer.integer.grids import NO_FACTORS, Coding, Grid, coding_of
from legato.quantizer.integer.layers import Readers
from legato.quantizer.integer.placement import Site, Unit
from legato.quantizer.integer.ranges import Range, find_ranges
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.whole.regions import Region, find_regions
from legato.quantizer.whole.units import (
    computes_on_floats,
    connected,
    constants_of,
    every_unit,
    only_selects,
)
from legato.quantizer.whole.writing import WholeWriter, constant_grid, is_scaled_lookup

_WORTH_A_GATE = 4  # the largest factor over the smallest, for which a gate's extra Mul is paid


def every_tensor(job: Rewrite) -> None:
    if job.bits is None or not job.target.scheme.covers_all:
        return
    readers, coding = Readers(job.module.graph), coding_of(job, job.bits)
    units = every_unit(job, readers)
    regions = [x for x in find_regions(job, units, readers) if job.bits == 8 or _is_free(x)]
    axes = {x: region.axis for region in regions for x in region.tensors}
    units = [_with_axes(unit, axes) for unit in units]
    ranges = _ranges(job, units, readers)
    units = [u for u in units if all(ranges[site.tensor].is_usable for site in u.sites)]
    factors: dict[Tensor, np.ndarray] = {}
    for region in regions:
        if all(ranges[x].is_usable for x in region.tensors):
            factors |= dict.fromkeys(region.tensors, _factors(region, ranges, coding))
    grids = _grids(job, units, ranges, factors, coding)
    sites = {site: grids[site.tensor] for unit in units for site in unit.sites}
    writer = WholeWriter(job, sites, coding, _narrow_grids(job, units, ranges))
    for unit in job.progress.track(units, "fitting layers"):
        job.replace(unit.nodes, writer.draft(unit))
    _note_floats(job, units)


def _is_free(region: Region) -> bool:
    """Whether its factors cost no weights their precision, which is all that 16 bits can justify.

    They are of use there, since a chip's depthwise kernel may keep little of the lower byte.
    """
    return bool(region.layers) and all(layer.is_depthwise for layer in region.layers)


def _narrow_grids(
    job: Rewrite, units: list[Unit], ranges: dict[Tensor, Range]
) -> dict[Tensor, Grid]:
    """For the second operands of MatMuls, if the chip would cut them to 8 bits anyway."""
    if job.bits == 8 or job.target.scheme.wide_products:
        return {}
    seconds = (unit.nodes[0].inputs[1] for unit in units if unit.nodes[0].op == "MatMul")
    coding = coding_of(job, 8)
    return {
        x: coding.covering(*ranges[x].in_bits(8).over(NO_FACTORS)) for x in seconds if x in ranges
    }


def _with_axes(unit: Unit, axes: dict[Tensor, int]) -> Unit:
    operands, results = (
        [Site(site.tensor, axes.get(site.tensor)) for site in sites]
        for sites in (unit.operands, unit.results)
    )
    return unit._replace(operands=operands, results=results)


def _ranges(job: Rewrite, units: list[Unit], readers: Readers) -> dict[Tensor, Range]:
    """A selection of another tensor's elements has that one's range, and is not measured."""
    sources = {
        site: unit.operands[0]
        for unit in units
        for site in unit.results
        if only_selects(unit.nodes[0]) and unit.operands
        if (site.axis is None) == (unit.operands[0].axis is None)
    }
    sites = dict.fromkeys(site for unit in units for site in unit.sites if site not in sources)
    ranges = find_ranges(job, list(sites), readers)
    for site, source in sources.items():
        ranges[site] = ranges[source]
    return {site.tensor: found for site, found in ranges.items()}


def _factors(region: Region, ranges: dict[Tensor, Range], coding: Coding) -> np.ndarray:
    found = factors_for(
        [ranges[x] for x in region.tensors], [] if region.has_sum else region.layers
    )
    if not region.has_gate:
        return found
    if found.max() < _WORTH_A_GATE * found.min():
        return NO_FACTORS
    step = coding.covering(0, found.max()).step  # they are stored as codes, which must be exact
    return np.maximum(np.rint(found / step), 1) * step


def _grids(
    job: Rewrite,
    units: list[Unit],
    ranges: dict[Tensor, Range],
    factors: dict[Tensor, np.ndarray],
    coding: Coding,
) -> dict[Tensor, Grid]:
    scheme = job.target.scheme
    given: dict[Tensor, Grid] = {}  # the grids that no calibration decides
    spans = {x: [each.over(factors.get(x, NO_FACTORS))] for x, each in ranges.items()}
    links = [[site.tensor] for unit in units for site in unit.sites]
    for unit in units:
        node, results = unit.nodes[0], [site.tensor for site in unit.results]
        operands = [site.tensor for site in unit.operands]
        if node.op in scheme.fixed_ranges:
            given |= dict.fromkeys(results, coding.fixed(*scheme.fixed_ranges[node.op]))
        elif only_selects(node) and operands and operands[0] in given:
            given |= dict.fromkeys(results, given[operands[0]])
        elif only_selects(node) and not operands and results:
            if not is_scaled_lookup(node, coding):
                given |= dict.fromkeys(results, constant_grid(node.inputs[0], coding))
        elif only_selects(node) or (node.op in scheme.same_scale and results):
            links.append([x for x in (*operands, *results) if x not in given])
            for array in constants_of(node):
                spans[results[0]].append((array.min(initial=0), array.max(initial=0)))
    grids: dict[Tensor, Grid] = {}
    for group in filter(None, connected(links)):
        ends = np.array([span for x in group for span in spans[x]])
        grid = coding.covering(ends.min(), ends.max())
        grids |= {x: grid._replace(factors=factors.get(x, NO_FACTORS)) for x in group}
    return grids | given


def _note_floats(job: Rewrite, units: list[Unit]) -> None:
    graph, done = job.module.graph, {node for unit in units for node in unit.nodes}
    varying = computed_from_inputs(graph)
    left = [n.origin for n in graph.nodes if n not in done and computes_on_floats(n, varying)]
    if left:
        names = some(list(dict.fromkeys(left)))
        job.notes.append(f"in float, which a chip with only integers does not take: {names}")
