"""The legalizer's driver: rewrite until the target accepts every node, then spell in one opset."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import onnx

from legato.errors import LegatoError, UnsupportedError, warn
from legato.ir import Graph, Module, Node, limits, schemas
from legato.ir.tensor import UnknownType
from legato.legalize import functions
from legato.legalize.legalizer import Job, Legalizer
from legato.legalize.lowerer import Lowerer
from legato.legalize.opsets.differences import Unsayable
from legato.legalize.opsets.downgrade import spell
from legato.legalize.spelling import find_ops, known_ops
from legato.legalize.targets.target import Target


@dataclass(frozen=True)
class Rewrite:
    """What became of one op's nodes."""

    op: str
    nodes_before: int
    nodes_after: int
    reason: str  # why the first of them was refused


@dataclass(frozen=True)
class Report:
    target: str
    opset_before: int
    opset_after: int
    nodes_before: int
    nodes_after: int
    rewritten: list[Rewrite]


def plan(
    module: Module,
    target: Target,
    opset: int | None = None,
    only: Iterable[str] | None = None,
    keep: Iterable[str] = (),
) -> Job:
    """Check what was asked for."""
    asked = target.opset if opset is None else opset
    if asked is not None and not schemas.OLDEST_WRITTEN <= asked <= target.newest_opset:
        written = f"{schemas.OLDEST_WRITTEN} to {target.newest_opset}"
        raise LegatoError(f"cannot write opset {asked} for '{target.name}'; choose from {written}")
    job = Job(target, asked or min(module.opset, target.newest_opset), asked is not None)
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


@limits.collector_paused()
def carry_out(
    module: Module, job: Job, builder: Callable[[Module, Job], Legalizer] = Legalizer
) -> tuple[Module, Report]:
    """Unless the opset is fixed, it moves to the nearest one that can say what is left."""
    tried = set()
    while True:
        g = builder(module, job)
        graph = g.rebuild(module.graph)
        nodes = list(graph.walk())
        g.objections.update(_unsayable_constants(g, nodes))
        left = [node for node in nodes if node in g.objections]
        tried.add(job.opset)
        needed = _nearest_opset(job.opset, [g.opsets_for(node) for node in left])
        if any(node.opset != job.opset for node in nodes):
            needed = max(needed, schemas.OLDEST_WRITTEN)
        if job.opset_is_fixed or needed in tried:
            break
        job = replace(job, opset=needed)
    if left:
        headline = f"cannot legalize for target '{job.target.name}' at opset {job.opset}"
        raise refusal(headline, g, left)
    for wide, narrow in g.dropped.items():
        warn(f"the target has no {wide}, so precision drops: it is computed in {narrow}")
    graph = _spelled(g, graph)
    return _module(module, graph, job.opset), _report(g, graph)


def _nearest_opset(opset: int, choices: list[set[int]]) -> int:
    """One that all the nodes agree on, but for those that no opset helps. Newer ones go first."""
    hopeful = [opsets for opsets in choices if opsets]
    common = set.intersection(*hopeful) if hopeful else set()
    return min(common, key=lambda other: (other < opset, abs(other - opset)), default=opset)


def refusal(headline: str, g: Lowerer, nodes: Iterable[Node]) -> UnsupportedError:
    """Lists the nodes. Those that only failed for want of another's types are left out."""
    nodes = list(nodes)
    causes = [node for node in nodes if not isinstance(node.refusal, UnknownType)] or nodes
    lines = {f"  {node.label}: {g.refuses(node)}, and {node.refusal}": None for node in causes}
    return UnsupportedError("\n".join([f"{headline}:", *lines]))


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


def _spelled(g: Legalizer, graph: Graph) -> Graph:
    for node in graph.walk():
        twin = spell(g, node, g.opset)
        is_changed = twin.attrs.keys() != node.attrs.keys() or any(
            value is not node.attrs[name] for name, value in twin.attrs.items()
        )
        is_too_short = node.op == "Constant" and g.opset < 12 <= node.opset  # as `value_int` is
        if is_changed or is_too_short:
            node.proto = node.proto_without_attributes()
        node.inputs, node.attrs, node.opset = twin.inputs, twin.attrs, g.opset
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


def _report(g: Legalizer, graph: Graph) -> Report:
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
    return Report(
        g.target.name,
        g.module.opset,
        g.opset,
        g.module.graph.count_nodes(),
        after.total(),
        rewritten,
    )
