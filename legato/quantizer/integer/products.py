"""The method that has products run in integers, and leaves most other nodes in float."""

from legato.quantizer.integer.equalizing import find_factors
from legato.quantizer.integer.grids import coding_of
from legato.quantizer.integer.layers import Readers
from legato.quantizer.integer.placement import find_units
from legato.quantizer.integer.ranges import find_ranges
from legato.quantizer.integer.writing import UnitWriter
from legato.quantizer.rewrite import Rewrite


def integer_products(job: Rewrite) -> None:
    if job.bits is None or job.target.scheme.covers_all:
        return
    readers, coding = Readers(job.module.graph), coding_of(job, job.bits)
    units = find_units(job, readers)
    sites = list(dict.fromkeys(site for unit in units for site in unit.sites))
    ranges = find_ranges(job, sites, readers)
    # A tensor that was empty, or held an infinity, has no grid. Its layers compute in float.
    units = [unit for unit in units if all(ranges[site].is_usable for site in unit.sites)]
    grids = {
        site: coding.covering(*ranges[site].over(factors))._replace(factors=factors)
        for site, factors in find_factors(job, units, ranges, readers).items()
    }
    for unit in units:
        if unit.nodes[0].op == "MaxPool":  # which engines run on the codes
            grids[unit.results[0]] = grids[unit.operands[0]]
    writer = UnitWriter(job, grids)
    for unit in job.progress.track(units, "fitting layers"):
        job.replace(unit.nodes, writer.draft(unit))
