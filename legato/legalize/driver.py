"""The legalizer's driver: rewrite until the target accepts every node, then spell in one opset."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from legato.errors import LegatoError, UnsupportedError, warn
from legato.host.memory import collector_paused
from legato.ir import Graph, Module, Node, dims, schemas
from legato.legalize import boundary, splitting
from legato.legalize.finishing import finished, spell_nodes, spelled
from legato.legalize.legality import Request
from legato.legalize.legalizer import Legalizer
from legato.legalize.quantized import restoring
from legato.legalize.report import Legalization, failure, report_of, warn_of_losses
from legato.legalize.targets.target import Target
from legato.lowerings import functions
from legato.lowerings.lowerer import refusal
from legato.lowerings.spelling import find_ops, known_ops
from legato.messages import some


def plan(
    module: Module,
    target: Target,
    opset: int | None = None,
    only: Iterable[str] | None = None,
    keep: Iterable[str] = (),
) -> Request:
    """The request for these options, once the opset and the names of ops are checked."""
    asked = target.opset if opset is None else opset
    if asked is not None and not schemas.OLDEST_WRITTEN <= asked <= target.max_opset:
        written = f"{schemas.OLDEST_WRITTEN} to {target.max_opset}"
        raise LegatoError(f"cannot write opset {asked} for '{target.name}'; choose from {written}")
    own = max(module.opset, schemas.OLDEST_WRITTEN) if target.common_spelling else module.opset
    request = Request(target, asked or min(own, target.max_opset), asked is not None)
    if not only and not keep:
        return request if only is None else replace(request, only=frozenset())
    present = {node.op for node in module.graph.walk()}
    present = present.union(*map(functions.ops_within, module.functions.values()))
    named, kept = (find_ops(names, known_ops() | present) for names in (only or (), keep))
    if named & kept:
        raise LegatoError(f"{min(named & kept)} cannot be both rewritten and kept")
    if named and not named & present:
        warn(f"the model has no {' or '.join(only or ())}")
    return replace(request, only=None if only is None else named, keep=kept)


@collector_paused()
def carry_out(
    module: Module, request: Request, builder: Callable[[Module, Request], Legalizer] = Legalizer
) -> tuple[Module, Legalization]:
    """The legal module and its report. Raises `UnsupportedError` if anything stays illegal."""
    g, graph, illegal = _rewritten(_prepared(module, request), request, builder)
    if settings := boundary.listed_settings(illegal) & {x.name for x in module.graph.inputs}:
        return carry_out(boundary.with_defaults_stored(module, settings), request, builder)
    misfits = boundary.misfit_ends(graph, request.target) if request.only is None else []
    if request.splits:  # an engine's own fallback is the host
        illegal, misfits = [node for node in illegal if not g.can_write(node)], []
    if illegal or misfits:
        raise failure(g, illegal, misfits)
    graph = spelled(g, graph)
    warn_of_losses(g, graph)
    module = finished(g, graph)
    return module, report_of(g, module.graph)


def legalized(module: Module, target: Target, opset: int | None = None) -> Module:
    return carry_out(module, plan(module, target, opset))[0]


@collector_paused()
def in_parts(module: Module, request: Request) -> tuple[list[tuple[bool, Module]], Legalization]:
    """The parts in order, each with whether it is the device's. The host takes what is illegal."""
    module = _prepared(module, request)
    g, graph, illegal = _rewritten(module, replace(request, splits=True), Legalizer)
    if unsayable := [node for node in illegal if not g.can_write(node)]:
        raise refusal(f"not even the host's part can be written at opset {g.opset}", g, unsayable)
    graph = spelled(g, graph)
    warn_of_losses(g, graph)
    parts = splitting.parts_of(graph, set(illegal))
    on_device = [part.graph for part in parts if part.is_on_device]
    borders = {str(x.name) for each in on_device for x in each.inputs}
    borders |= {str(y.name) for each in on_device for y in each.outputs}
    modules = []
    for is_on_device, part in parts:
        cast = boundary.with_io_dtypes(replace(module, graph=part), g.target, borders).graph
        spell_nodes(g, cast)
        modules.append((is_on_device, finished(g, cast)))
    return modules, report_of(g, graph)


def require_fixed_shapes(module: Module, target: Target) -> None:
    if flags := boundary.dim_flags(module.graph):
        raise UnsupportedError(f"target '{target.name}' needs fixed shapes; give {flags}")


def _prepared(module: Module, request: Request) -> Module:
    """With the inputs and outputs that the target asks for, unless `only` is given."""
    if request.only is not None:
        return module
    if request.target.static_shapes:
        require_fixed_shapes(module, request.target)
        module = replace(module, graph=module.graph.with_weights_apart())
    if not request.target.scalar_inputs and (scalars := boundary.scalar_inputs(module.graph)):
        listed = some([f"'{name}'" for name in scalars])
        warn(f"the target takes no input without an axis, so these have the shape [1]: {listed}")
        module = boundary.with_vector_inputs(module, scalars)
    return boundary.with_io_dtypes(module, request.target)


def _rewritten(
    module: Module, request: Request, builder: Callable[[Module, Request], Legalizer]
) -> tuple[Legalizer, Graph, list[Node]]:
    """The builder, its graph, and the nodes that stay illegal.

    Unless the opset is fixed, it starts again in another that would make those nodes legal.
    """
    tried = set()
    while True:
        g = builder(module, request)
        graph = g.rebuild(module.graph)
        nodes = list(graph.walk())
        for node in nodes:
            _judge_late(g, node)
        illegal = [node for node in nodes if node in g.objections]
        tried.add(g.opset)
        opset = g.nearest_opset(illegal)
        if any(node.opset != g.opset for node in nodes):  # a new node cannot be written in 7 to 10
            opset = max(opset, schemas.OLDEST_WRITTEN)
        if "int64" in g.target.cast_outputs and boundary.needs_cast_like(graph):
            opset = max(opset, min(boundary.CAST_LIKE_OPSET, g.target.max_opset))
        wide = restoring.WIDE_PAIRS_OPSET
        if opset < wide <= g.target.max_opset and restoring.may_need_wide_pairs(g, graph):
            opset = wide
        if request.opset_is_fixed or opset in tried:
            restoring.restore_pairs(g, graph)
            return g, graph, illegal
        request = replace(request, opset=opset)


def _judge_late(g: Legalizer, node: Node) -> None:
    """Constants are emitted unjudged, and If and Loop are judged before they have shapes."""
    if node.op == "Constant" and node.proto is None and (reason := g.unsayable(node)):
        g.objections[node] = reason
        node.refusal = UnsupportedError("nothing else can hold the value")
    if node.subgraphs() and node not in g.objections:
        misfits = filter(None, map(g.target.misfit, node.results()))
        if misfit := next(misfits, None) or _uneven_branches(g, node):
            g.objections[node] = f"the target has no {node.op} with {misfit}"
            node.refusal = UnsupportedError("its body decides that")


def _uneven_branches(g: Legalizer, node: Node) -> str | None:
    if node.op != "If" or g.target.sound_ifs or g.is_spared(node):
        return None
    shapes = ([y.tensor.known_shape for y in body.outputs] for body in node.subgraphs())
    for a, b in zip(*shapes):
        if a is None or b is None:
            continue
        if len(a) != len(b) or any(n != m and dims.is_static((n, m)) for n, m in zip(a, b)):
            return "branches whose results differ in shape"
    return None
