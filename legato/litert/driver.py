"""From any model to a graph of builtins: fuse, legalize, choose the layouts, and translate."""

from collections.abc import Container
from dataclasses import replace

from legato.convert.fuse.fuser import fused
from legato.errors import UnsupportedError
from legato.host.memory import collector_paused
from legato.ir import Arrays, Graph, Module, Node, Tensor, schemas
from legato.layout.driver import with_fewest_transposes
from legato.legalize.driver import carry_out, plan
from legato.legalize.legality import Request
from legato.legalize.legalizer import Legalizer
from legato.legalize.targets.target import BUILT_IN, Target
from legato.legalize.widening import Results, widened
from legato.litert import fusing
from legato.litert.branches import defer_branches
from legato.litert.halves import has_halves, with_halves
from legato.litert.integers.rewriting import in_integers
from legato.litert.overwriting import guarded
from legato.litert.rules.quantized import with_scale
from legato.litert.table import entries
from legato.litert.translator import Translator
from legato.lowerings.lowerer import refusal
from legato.lowerings.ranks import with_ranks_if_needed

_SELECTING_FLOATS = ("DepthToSpace", "MaxPool", "SpaceToDepth")


class _Fitter(Legalizer):
    """It also refuses the forms for which the table has no builtin."""

    verbatim = False

    def __init__(self, module: Module, request: Request) -> None:
        super().__init__(module, request)
        self.rounds_formulas = False  # LiteRT can compute them in floats, which is exact

    def refuses(self, node: Node) -> str | None:
        if reason := super().refuses(node):
            return reason
        return None if _fits(node) else f"LiteRT has no such {node.op}"

    def add(self, node: Node, verbatim: bool = False) -> Results:
        """MatMulInteger stays only where no scale follows, since its weight becomes floats."""
        results = super().add(node, verbatim)
        return self.quantized.noted(node, results) if node.op == "MatMulInteger" else results

    def lower(self, node: Node) -> Results:
        """Bytes are selected as floats, which `integers/` turns into the kernel for codes."""
        if node.op in _SELECTING_FLOATS and (results := widened(self, node, self.is_legal, True)):
            return results
        return super().lower(node)

    def is_only_doubted(self, node: Node) -> bool:
        return super().is_only_doubted(node) and _fits(node)


def _fits(node: Node) -> bool:
    entry = entries().get(node.op)
    return entry is None or bool(entry.fits(node))


def state_of(graph: Graph) -> Arrays:
    """The defaults of a training step: of what it gives back for the next, and of its rate."""
    outputs = {y.name for y in graph.outputs}
    defaults = {str(x.name): x.default for x in graph.inputs if x.default is not None}
    returned = {name for name in defaults if f"{name}_next" in outputs}
    fed = returned | {"lr"} if returned else returned
    return {name: x for name, x in defaults.items() if name in fed}


def without_defaults(module: Module, fed: Container[str | None]) -> Module:
    """LiteRT has none. So such an input is a weight, unless it is among those that are `fed`."""
    graph, twins = module.graph.with_weights_apart(), {}
    for x in graph.inputs:
        if x.default is not None and x.name in fed:
            twins[x] = Tensor(x.known_dtype, x.known_shape, x.name)
        elif x.default is not None:
            twins[x] = Tensor.holding(x.default, x.name)
    graph = graph.substituted(twins)
    return replace(module, graph=graph.with_weights_apart())


@collector_paused()
def translated(module: Module, target: Target) -> Graph:
    """Of a module without defaults. `target` is `litert`, or another that it extends."""
    keeps_halves = has_halves(module.graph)
    module = with_ranks_if_needed(module, lambda each: _legal(each, target))
    first = Translator(module, {op for op, entry in entries().items() if entry.transposes})
    graph = with_fewest_transposes(first.rebuild(module.graph))
    g = Translator(module)
    results = g.distinct([with_scale(g, y) for y in g.replay(graph, g.adopt_inputs(graph))])
    graph = g.finish([y._replace(tensor=x) for y, x in zip(graph.outputs, results)])
    if failed := [node for node in graph.walk() if node in g.objections]:
        raise refusal("cannot write it for LiteRT", g, failed)
    graph = in_integers(fusing.fused(graph))
    graph = with_halves(graph) if keeps_halves else graph
    defer_branches(graph)
    return guarded(graph)


def _legal(module: Module, target: Target) -> Module:
    if module.functions:
        inlining = replace(plan(module, BUILT_IN["onnx"], only=()), inlines=True)
        module = carry_out(module, inlining)[0]
    request = plan(module, target, schemas.NEWEST)
    try:
        return carry_out(fused(module, schemas.NEWEST), request, _Fitter)[0]
    except UnsupportedError as error:  # the opset and the parts are no choice of the user's here
        lines = str(error).splitlines()
        lines[0] = lines[0].replace(f" at opset {schemas.NEWEST}", "")
        kept = (line for line in lines if not line.startswith(("Opset ", "`legalize --split")))
        raise UnsupportedError("\n".join(kept)) from None
