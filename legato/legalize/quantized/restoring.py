"""Q/DQ pairs for the nodes that a rewrite has put between those of the model.

A product gets the pairs that change no result, whatever the target. For a target that has pairs on
all nodes, so does every node that stands for a quantized one.
"""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Graph, Node, Tensor, dtypes, needed, traits
from legato.legalize.legality import TargetBuilder
from legato.legalize.legalizer import Legalizer
from legato.legalize.quantized import weights
from legato.legalize.quantized.evaluation import fixed_tensors
from legato.legalize.quantized.grids import DEQUANTIZE
from legato.legalize.quantized.pairs import PairedRegion, kept_grid, wanted_grids
from legato.legalize.quantized.patches import Patch, like
from legato.legalize.quantized.regions import Region, find_regions
from legato.legalize.quantized.trials import Trials
from legato.quantized.codes import limits

WIDE_PAIRS_OPSET = 21  # which brought codes of 16 bits
_LONGEST_FORMULA = 8  # nodes; a longer function of one tensor is looked up in a table


def may_need_wide_pairs(g: Legalizer, graph: Graph) -> bool:
    scheme, origins = g.target.scheme, g.rewritten_origins
    if not (scheme.covers_all and 16 in scheme.widths and _is_quantized(graph)):
        return False
    fixed = fixed_tensors(graph)
    regions = (region for each in graph.graphs() for region in find_regions(each, fixed, origins))
    return any(each.is_unit and each.computing and len(each.nodes) > 1 for each in regions)


def restore_pairs(g: Legalizer, graph: Graph) -> None:
    """Edit the graph that the builder has made. What stays in floats goes into `g.unpaired`."""
    if not _is_quantized(graph):
        return
    origins = g.rewritten_origins
    for each in graph.graphs() if origins else ():
        _replace(g, graph, each, weights.moves_into_codes(g, each, fixed_tensors(graph), origins))
        changes: dict[Node, list[Node]] = {}
        for region in list(find_regions(each, fixed_tensors(graph), origins)):
            if any(node in g.objections for node in region.nodes):
                continue
            if g.rounds_formulas and region.is_unit:
                try:
                    nodes = _in_integers(g, region).linked()
                    changes |= _scheduled(each, region, nodes)
                    continue
                except UnsupportedError as error:
                    g.unpaired[region.origin] = str(error)
            changes |= _around_products(g, region, origins)
        _replace(g, graph, each, changes)
    if g.fold_weights or g.target.scheme.covers_all:
        weights.keep_apart(g, graph)


def _is_quantized(graph: Graph) -> bool:
    return any(node.op in DEQUANTIZE for node in graph.walk())


def _replace(g: TargetBuilder, main: Graph, graph: Graph, changes: dict[Node, list[Node]]) -> None:
    def changed(nodes: list[Node]) -> list[Node]:
        return [new for old in nodes for new in changes.get(old, [old])]

    if graph is main:
        g.nodes[:] = changed(g.nodes)
    else:
        graph.nodes = needed(changed(graph.nodes), (y.tensor for y in graph.outputs))[0]
    whole = g.finish(main.outputs, main)
    main.nodes, main.initializers = whole.nodes, whole.initializers


def _scheduled(graph: Graph, region: Region, nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each old node, the new ones that must be there by its place."""
    changes, placed = {}, set[Node]()
    read_outside = {x for node in set(graph.nodes) - set(region.nodes) for x in node.reads()}
    read_outside |= {y.tensor for y in graph.outputs}
    for old in region.nodes:
        due = needed(nodes, read_outside.intersection(old.results()))[0]
        changes[old] = [node for node in due if node not in placed]
        placed.update(due)
    return changes


def _in_integers(g: TargetBuilder, region: Region) -> Patch:
    """The first patch that gives the region's results: in its own width, wider, or by a table."""
    trials = Trials(g.module, region)
    ways = [partial(_paired, g, region, trials, dtype) for dtype in _widths(g, region)]
    if region.is_function:
        place = 0 if len(region.nodes) > _LONGEST_FORMULA else len(ways)
        ways.insert(place, partial(_looked_up, g, region, trials))
    for way in ways[:-1]:
        with contextlib.suppress(UnsupportedError):
            return way()
    return ways[-1]()


def _widths(g: TargetBuilder, region: Region) -> Iterator[DType]:
    own = max((grid.dtype for grid in region.grids), key=lambda dtype: dtype.itemsize)
    yield own
    yield from (dtype for dtype in g.target.scheme.activations if dtype.itemsize > own.itemsize)


def _paired(g: TargetBuilder, region: Region, trials: Trials, dtype: DType) -> Patch:
    patch = PairedRegion(g, region, dtype, trials.span)
    # Noise tells too little of real activations to spend only 8 bits on their ranges.
    is_guess = not region.is_function and dtype.itemsize == 1
    if not patch.is_exact and (is_guess or not trials.passes(patch.nodes)):
        raise UnsupportedError(f"its formula is too coarse in {8 * dtype.itemsize} bits")
    return patch


def _looked_up(g: TargetBuilder, region: Region, trials: Trials) -> Patch:
    """A function of one tensor, as a table with an entry for each of its codes."""
    ((x, source),), patch = region.inputs.items(), Patch(g, region.origin)
    assert x.node is not None and source is not None
    to, lowest = dtypes.to_onnx(dtypes.INT32), int(limits(source.dtype)[0])
    places = patch.op("Cast", like(x, dtypes.INT32), x.node.inputs[0], to=to)
    if lowest:
        places = patch.op("Sub", like(places), places, g.const(lowest, dtypes.INT32))
        if not g.accepts("Gather", g.const([0.0, 0.0]), places):  # it may take no negative index
            places = patch.op("Max", like(places), places, g.const(0, dtypes.INT32))
    for y, grid in region.results.items():
        assert grid is not None
        table = np.nan_to_num(trials.expected[0][y]).ravel()
        patch.op("Gather", y, patch.stored(table, grid), places, axis=0)
    return patch


def _around_products(
    g: TargetBuilder, region: Region, origins: Collection[str]
) -> dict[Node, list[Node]]:
    """A pair on each operand and result that new nodes only move from or to one of the model."""
    grids, wanted = {x: grid for x, grid in region.inputs.items() if grid}, wanted_grids(region)
    changes = {}
    for node in region.nodes:
        if grid := kept_grid(node, grids):
            grids |= dict.fromkeys(node.results(), grid)
        if node.op not in traits.PRODUCTS or node.origin not in origins:
            continue
        patch, y = Patch(g, node.origin), node.output
        is_moved = y in wanted and y not in region.results and node.inputs[0] in grids
        with contextlib.suppress(UnsupportedError):
            moved = (x for x in node.inputs if x in grids and x not in region.inputs)
            rounded: dict[Tensor, Tensor] = {x: patch.pair(x, grids[x]) for x in moved}
            exact = like(y) if is_moved else y
            patch.again(node, [rounded.get(x, x) for x in node.inputs], [exact])
            if is_moved:
                patch.pair(exact, wanted[y], y)
            if len(patch.nodes) > 1:
                changes[node] = patch.linked()
    return changes
