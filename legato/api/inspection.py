"""`inspect`."""

from collections.abc import Mapping

from legato.api.model import Location, Model, load
from legato.errors import about
from legato.frontends.files import Source
from legato.inspection.costs import Cost
from legato.inspection.layers import layer_costs
from legato.inspection.listing import listing
from legato.inspection.overview import overview
from legato.inspection.refusals import refusals
from legato.inspection.summary import Inspection


def inspect(
    model: Model | Source,
    target: Location | None = None,
    dims: Mapping[str, int] | None = None,
    graph: bool = False,
    layers: bool = False,
) -> Inspection:
    """A model's signature, ops, parameters and FLOPs, and what a `target` would refuse."""
    model = load(model)
    with about(model.source):
        cost = Cost(model.module, dims or {})
        found = Inspection(model=model.source, **overview(model.module, cost))
    refused = None
    if target is not None:
        found.update(refusals(model.module, model.source, str(target)))
        refused = {origin for entry in found["refused"] for origin in entry["nodes"]}
    if layers:
        found["layers"] = layer_costs(model.module, cost, refused)
    if graph:
        found["graph"] = listing(model.module)
    return found
