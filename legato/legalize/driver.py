"""The legalizer's driver: rewrite until the target accepts every node, then spell in one opset."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import onnx

from legato.errors import LegatoError, UnsupportedError, warn
from legato.host.memory import collector_paused
from legato.ir import Graph, Module, Node, schemas
from legato.legalize import boundary, splitting
from legato.legalize.legalizer import Legalizer, Request
from legato.legalize.output_casts import with_cast_outputs
from legato.legalize.targets.target import Target
from legato.lowerings import functions
from legato.lowerings.lowerer import refusal
from legato.lowerings.opsets.differences import Unsayable
from legato.lowerings.opsets.downgrade import spell
from legato.lowerings.spelling import find_ops, known_ops
from legato.messages import some


@dataclass(frozen=True)
class Rewrite:
    """What became of one op's nodes."""

    op: str
    nodes_before: int
    nodes_after: int
    reason: str  # why the first of them was refused


@dataclass(frozen=True)
class Legalization:
    target: str
    opset_before: int
    opset_after: int
    nodes_before: int
    nodes_after: int
    rewritten: list[Rewrite]
    engine: str | None = None  # on which the result was run
    findings: list[str] = field(default_factory=list)  # what that failed at on the way


def plan(
    module: Module,
    target: Target,
    opset: int | None = None,
    only: Iterable[str] | None = None,
    keep: Iterable[str] = (),
) -> Request:
    """Check what was asked for."""
    asked = target.opset if opset is None else opset
    if asked is not None and not schemas.OLDEST_WRITTEN <= asked <= target.newest_opset:
        written = f"{schemas.OLDEST_WRITTEN} to {target.newest_opset}"
        raise LegatoError(f"cannot write opset {asked} for '{target.name}'; choose from {written}")
    job = Request(target, asked or min(module.opset, target.newest_opset), asked is not None)
    if not only and not keep:
        return job if only is None else replace(job, only=frozenset())
    present = {node.op for node in module.graph.walk()}
    present = present.union(*map(functions.ops_within, module.functions.values()))
    named, kept = (find_ops(names, known_ops() | present) for names in (only or (), keep))
    if named & kept:
        raise LegatoError(f"{min(named & kept)} cannot be both rewritten and kept")
    if named and not named & present:
        warn(f"the model has no {' or '.join(only or ())}")
    return replace(job, only=None if only is None else named, keep=kept)


@collector_paused()
def carry_out(
    module: Module, job: Request, builder: Callable[[Module, Request], Legalizer] = Legalizer
) -> tuple[Module, Legalization]:
    module = _prepared(module, job)
    g, graph, left = _settled(module, job, builder)
    misfits = boundary.misfit_ends(graph, job.target) if job.only is None else []
    if left or misfits:
        raise _refusal_with_remedies(g, left, misfits)
    graph = _spelled(g, graph)
    _warn_of_losses(g, graph)
    module = _finished(g, graph)
    return module, _report(g, module.graph)


@collector_paused()
def in_parts(module: Module, job: Request) -> tuple[list[tuple[bool, Module]], Legalization]:
    """The parts in order, each with whether it is the device's. The host takes what is illegal."""
    module = _prepared(module, job)
    g, graph, left = _settled(module, replace(job, splits=True), Legalizer)
    if unsayable := [node for node in left if not _can_write(g, node)]:
        raise refusal(f"not even the host's part can be written at opset {g.opset}", g, unsayable)
    graph = _spelled(g, graph)
    _warn_of_losses(g, graph)
    illegal = set(left)
    on_host = {n for n in graph.nodes if not illegal.isdisjoint(Graph([], [], [n]).walk())}
    parts = splitting.parts_of(graph, on_host)
    of_device = [part.graph for part in parts if part.is_on_device]
    borders = {str(x.name) for each in of_device for x in each.inputs}
    borders |= {str(y.name) for each in of_device for y in each.outputs}
    modules = []
    for is_on_device, part in parts:
        cast = boundary.with_io_dtypes(replace(module, graph=part), job.target, borders).graph
        if cast is not part:
            _spell_nodes(g, cast)
        modules.append((is_on_device, _finished(g, cast)))
    return modules, _report(g, graph)


def _can_write(g: Legalizer, node: Node) -> bool:
    try:
        spell(g, node, g.opset)
    except Unsayable:
        return False
    return not node.defect


def _prepared(module: Module, job: Request) -> Module:
    if job.only is not None:
        return module
    boundary.require_fixed_inputs(module.graph, job.target)
    if job.target.static_shapes:
        module = replace(module, graph=module.graph.with_weights_apart())
    return boundary.with_io_dtypes(module, job.target)


def _settled(
    module: Module, job: Request, builder: Callable[[Module, Request], Legalizer]
) -> tuple[Legalizer, Graph, list[Node]]:
    """With the nodes that stay illegal. An opset that is not fixed moves to where they are not."""
    tried = set()
    while True:
        g = builder(module, job)
        graph = g.rebuild(module.graph)
        nodes = list(graph.walk())
        g.objections.update(_unsayable_constants(g, nodes) | _misfit_control_flow(g, nodes))
        left = [node for node in nodes if node in g.objections]
        tried.add(job.opset)
        needed = _nearest_opset(job.opset, [g.opsets_for(node) for node in left])
        if any(node.opset != job.opset for node in nodes):
            needed = max(needed, schemas.OLDEST_WRITTEN)
        if job.opset_is_fixed or needed in tried:
            return g, graph, left
        job = replace(job, opset=needed)


def _misfit_control_flow(g: Legalizer, nodes: list[Node]) -> dict[Node, str]:
    """Their results have shapes only once they are built."""
    found = {}
    for node in (n for n in nodes if n.subgraphs() and n not in g.objections):
        if what := next(filter(None, map(g.target.misfit, node.results())), None):
            found[node] = f"the target has no {node.op} with {what}"
            node.refusal = UnsupportedError("its body decides that")
    return found


def _refusal_with_remedies(g: Legalizer, left: list[Node], misfits: list[str]) -> UnsupportedError:
    headline = f"cannot legalize for target '{g.target.name}' at opset {g.opset}"
    causes = [node for node in left if not g.is_passing(node)] or left
    lines = [str(refusal(headline, g, causes)), *(f"  {misfit}" for misfit in misfits)]
    flags = boundary.dim_flags(g.module.graph)
    if flags and any(not x.is_static or x.content is not None for n in causes for x in n.reads()):
        lines.append(f"Fixed sizes allow more rewrites: {flags}")
    opset = _nearest_opset(g.opset, [g.opsets_for(node) for node in causes])
    if opset != g.opset:
        lines.append(f"Opset {opset} can say more of it, if the target has that: --opset {opset}")
    if g.job.only is None and all(_can_write(g, node) for node in left):
        lines.append("`legalize --split` leaves these nodes to the host.")
    return UnsupportedError("\n".join(lines))


def _warn_of_losses(g: Legalizer, graph: Graph) -> None:
    for wide, narrow in g.dropped.items():
        warn(f"the target has no {wide}, so precision drops: it is computed in {narrow}")
    places: dict[str, dict[str, None]] = {}
    for node in graph.walk():
        for notes in (g.chooser.inexact, g.chooser.costly):
            if node in notes:
                places.setdefault(notes[node], {})[node.origin] = None
    for note, origins in places.items():
        warn(f"{note} (in {some(list(origins))})")


def _finished(g: Legalizer, graph: Graph) -> Module:
    if g.target.cast_outputs and g.job.only is None:
        graph = with_cast_outputs(graph, g.target.cast_outputs, g.opset)
    if g.target.static_shapes:
        boundary.declare_shapes(graph)
    if not g.target.symbolic_value_info:
        for y in boundary.declared_symbolic(graph):
            y.declared = None
    module = _module(g.module, graph, g.opset)
    if g.target.ir_version is not None:
        boundary.fit_ir_version(module, g.target.ir_version)
    return module


def _nearest_opset(opset: int, choices: list[set[int]]) -> int:
    """One that all the nodes agree on, but for those that no opset helps. Newer ones go first."""
    hopeful = [opsets for opsets in choices if opsets]
    common = set.intersection(*hopeful) if hopeful else set()
    return min(common, key=lambda other: (other < opset, abs(other - opset)), default=opset)


def _unsayable_constants(g: Legalizer, nodes: list[Node]) -> dict[Node, str]:
    """The builder makes constants without asking, and old opsets lack some of their dtypes."""
    found = {}
    for node in nodes:
        if node.op == "Constant" and node.proto is None:
            try:
                spell(g, node, g.opset)
            except Unsayable as error:
                found[node] = str(error)
                node.refusal = UnsupportedError("nothing else can hold the value")
    return found


def _spell_nodes(g: Legalizer, graph: Graph) -> None:
    for node in graph.walk():
        twin = spell(g, node, g.opset)
        is_changed = twin.attrs.keys() != node.attrs.keys() or any(
            value is not node.attrs[name] for name, value in twin.attrs.items()
        )
        is_too_short = node.op == "Constant" and g.opset < 12 <= node.opset  # as `value_int` is
        if is_changed or is_too_short:
            node.proto = node.proto_without_attributes()
        node.inputs, node.attrs, node.opset = twin.inputs, twin.attrs, g.opset


def _spelled(g: Legalizer, graph: Graph) -> Graph:
    _spell_nodes(g, graph)
    graph = g.finish(graph.outputs, graph)
    g.retyper.pass_names_on(graph)
    if not g.target.has("Constant"):
        _store_constants(graph, graph)
    return graph


def _store_constants(graph: Graph, main: Graph) -> None:
    """Turn Constant nodes into initializers."""
    for node in graph.nodes:
        if node.op == "Constant":
            node.output.node = None
            main.initializers.append(node.output)
        for subgraph in node.subgraphs():
            _store_constants(subgraph, main)
    graph.nodes = [node for node in graph.nodes if node.op != "Constant"]


def _module(source: Module, graph: Graph, opset: int) -> Module:
    """With the functions and domains that are still in use."""
    called = functions.reachable(source, graph.walk())
    domains = {node.domain for node in graph.walk()}
    domains |= {entry.domain for function in called.values() for entry in function.opset_import}
    domains |= {function.domain for function in called.values()}
    opsets = {"": opset} | {name: source.opsets.get(name, 1) for name in sorted(domains) if name}
    header = onnx.ModelProto()
    header.CopyFrom(source.header)
    header.ClearField("ir_version")
    if header.training_info:
        warn("its training_info describes the graph as it was, and is left out")
        header.ClearField("training_info")
    return replace(source, graph=graph, opsets=opsets, functions=called, header=header)


def _report(g: Legalizer, graph: Graph) -> Legalization:
    """Constants are not counted."""
    after = Counter(node.origin for node in graph.walk() if node.op != "Constant")
    by_op: dict[str, list[Node]] = {}
    for node in g.rewritten:
        by_op.setdefault(node.op, []).append(node)
    rewritten = [
        Rewrite(
            op, len(nodes), sum(after[o] for o in {n.origin for n in nodes}), g.rewritten[nodes[0]]
        )
        for op, nodes in sorted(by_op.items())
    ]
    return Legalization(
        g.target.name,
        g.module.opset,
        g.opset,
        g.module.graph.count_nodes(),
        after.total(),
        rewritten,
    )
