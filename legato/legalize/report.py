"""What the user is told of a legalization: its report, its warnings, or why it failed."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from legato.errors import UnsupportedError, warn
from legato.ir import Graph, Node
from legato.legalize.boundary import dim_flags
from legato.legalize.legalizer import Legalizer
from legato.legalize.placement import CpuNode
from legato.legalize.quantized.weights import has_quantized_weights, stored_bytes
from legato.lowerings.lowerer import refusal
from legato.messages import some

# Of quantized weights, as a factor and in bytes. Less comes of new scales and constants.
_NOTABLE_GROWTH, _NOTABLE_BYTES = 1.1, 4096


@dataclass(frozen=True)
class Rewrite:
    """What became of one op's nodes."""

    op: str
    nodes_before: int
    nodes_after: int
    reason: str  # why the first of them was refused


@dataclass(frozen=True)
class Legalization:
    """Its counts of nodes leave out constants."""

    target: str
    opset_before: int
    opset_after: int
    nodes_before: int
    nodes_after: int
    rewritten: list[Rewrite]
    computes_in: str | None = None  # the dtype of all the target's floats, if it has just one
    engine: str | None = None  # on which the result was run
    findings: list[str] = field(default_factory=list)  # what that failed at on the way
    on_cpu: list[CpuNode] | None = None  # what its toolchain leaves there, if it tells
    # The bytes of a quantized model's stored arrays before and after, if they grow notably.
    growth: tuple[int, int] | None = None


def refused_by_op(g: Legalizer) -> dict[str, list[Node]]:
    """The model's nodes that the target refused, in the order of the graph."""
    by_op = defaultdict(list)
    for node in g.rewritten:
        by_op[node.op].append(node)
    return by_op


def report_of(g: Legalizer, graph: Graph) -> Legalization:
    written = Counter(node.origin for node in graph.walk() if node.op != "Constant")
    rewrites = []
    for op, nodes in sorted(refused_by_op(g).items()):
        became = sum(written[origin] for origin in {node.origin for node in nodes})
        rewrites.append(Rewrite(op, len(nodes), became, g.rewritten[nodes[0]]))
    before = g.module.graph.count_nodes()
    floats = None if g.target.computes_in is None else g.target.computes_in.name
    counts = g.module.opset, g.opset, before, written.total()
    growth = _growth(g.module.graph, graph)
    return Legalization(g.target.name, *counts, rewrites, floats, growth=growth)


def _growth(source: Graph, graph: Graph) -> tuple[int, int] | None:
    if not has_quantized_weights(source):
        return None
    before, after = stored_bytes(source), stored_bytes(graph)
    is_notable = after > max(_NOTABLE_GROWTH * before, before + _NOTABLE_BYTES)
    return (before, after) if is_notable else None


def warn_of_losses(g: Legalizer, graph: Graph) -> None:
    """Of narrowed dtypes, and of the inexact or costly rewrites that are in the final graph."""
    for wide, narrow in g.narrowed.items():
        warn(f"the target has no {wide}, so precision drops: it is computed in {narrow}")
    origins = defaultdict(list)
    for origin, reason in g.unpaired.items():
        origins[f"a quantized node now computes in floats, since {reason}"].append(origin)
    for node in graph.walk():
        for warnings in (g.chooser.inexact, g.chooser.costly):
            if node in warnings:
                origins[warnings[node]].append(node.origin)
    for warning, names in origins.items():
        warn(f"{warning} (in {some(list(dict.fromkeys(names)))})")


def failure(g: Legalizer, illegal: list[Node], misfits: list[str]) -> UnsupportedError:
    """Lists the nodes, inputs and outputs that stay illegal, and the flags that may cure them."""
    headline = f"cannot legalize for target '{g.target.name}' at opset {g.opset}"
    causes = [node for node in illegal if not g.is_transient(node)] or illegal
    lines = [str(refusal(headline, g, causes)), *(f"  {misfit}" for misfit in misfits)]
    operands = (x for node in causes for x in node.reads())
    depends_on_sizes = any(not x.is_static or x.content is not None for x in operands)
    if depends_on_sizes and (flags := dim_flags(g.module.graph)):
        lines.append(f"Fixed sizes allow more rewrites: {flags}")
    if (opset := g.nearest_opset(causes)) != g.opset:
        lines.append(f"Opset {opset} can say more of it, if the target has that: --opset {opset}")
    if g.request.only is None and all(map(g.can_write, illegal)):
        lines.append("`legalize --split` leaves these nodes to the host.")
    return UnsupportedError("\n".join(lines))
