"""The first node at which an engine goes wrong, found by running ever shorter starts of a model.

Unlike a node that is cut out, a start keeps the symbolic sizes and the neighbours that a fault may
depend on.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from legato.ir import Module, Node, Output, Tensor, dtypes
from legato.legalize.output_casts import with_cast_outputs
from legato.legalize.targets.forms import Form, form_of, is_derived
from legato.probing.evidence import Failure

# The forms that read a weight transposed, where that leaves its shape as it is.
_TRANSPOSING = {
    "Gemm": frozenset({"transB:set", "B.constant", "B.square"}),
    "ConvTranspose": frozenset({"W.constant", "equal-channels"}),
}
# The forms that a converter may simplify, as if each symbolic size were 1 or no fixed one were.
_SIMPLIFIED = {
    "Conv": frozenset({"W.symbolic-channels"}),
    "Div": frozenset({"by-sizes"}),
    "MatMul": frozenset({"B.constant", "B.rank=1"}),
}


class Blame(NamedTuple):
    node: Node
    failure: Failure
    cleared: list[Node]  # those before it, which work
    start: Module  # the shortest that fails


def with_outputs(module: Module, tensors: list[Tensor]) -> Module:
    """And without what these do not need."""
    outputs = [Output(f"probed_{number}", y) for number, y in enumerate(tensors)]
    graph = replace(module.graph, outputs=outputs).pruned()
    used = {x for node in graph.nodes for x in node.reads()}
    return replace(module, graph=replace(graph, inputs=[x for x in graph.inputs if x in used]))


def with_float_outputs(module: Module) -> Module:
    """An engine may compute integers that it cannot hand out, as tract does with sizes."""
    nodes, outputs = list(module.graph.nodes), []
    for output in module.graph.outputs:
        if output.tensor.known_dtype == dtypes.INT64:
            y = Tensor(dtypes.FLOAT32, output.tensor.known_shape)
            attrs = {"to": dtypes.to_onnx(y.dtype)}
            y.node = Node("Cast", (output.tensor,), attrs, (y,), module.opset)
            nodes.append(y.node)
            output = Output(f"{output.name}_as_float", y)
        outputs.append(output)
    return replace(module, graph=replace(module.graph, nodes=nodes, outputs=outputs))


def _weights(x: Tensor) -> set[Tensor]:
    if x.node is None or x.node.op == "Constant":
        return {x} if x.value is not None and x.is_float and x.rank > 1 else set()
    return set().union(*map(_weights, x.node.reads())) if is_derived(x) else set()


def known_causes(module: Module, node: Node) -> Iterator[tuple[str, Form]]:
    """What may make a node fail though it works alone, each as an op and its conditions."""
    yield from _sharers(module, node)
    if node.op in _SIMPLIFIED and _SIMPLIFIED[node.op] <= form_of(node):
        yield node.op, _SIMPLIFIED[node.op]
    for source in (x.node for x in node.reads() if node.op in ("Add", "Sub")):
        if source is not None and "single-filter" in (form := form_of(source)):
            # The sum may be fused into it, in a layout that one channel leaves in doubt.
            yield source.op, form & {"single-filter", "symbolic", "rank=3", "rank=4", "rank=5"}


def _sharers(module: Module, node: Node) -> Iterator[tuple[str, Form]]:
    """The forms that change one of a node's weights, which an engine may do in its only copy."""
    weights = set().union(*map(_weights, node.reads()))
    for other in (other for other in module.graph.nodes if weights & set(other.inputs)):
        form = form_of(other)
        if "all-constant" in form:
            yield other.op, frozenset({"all-constant"})
        elif other.op in _TRANSPOSING and _TRANSPOSING[other.op] <= form:
            yield other.op, _TRANSPOSING[other.op]


def _is_visible(y: Tensor) -> bool:
    """Engines compute sizes and constants while they load a model, and may not hand them out."""
    is_typed = y.known_dtype in dtypes.ORDINARY and y.known_shape is not None
    return is_typed and y.content is None and y.size != 0 and not is_derived(y)


def blame(module: Module, trial: Callable[[Module], Failure | None]) -> Blame | None:
    """For a model that fails as a whole. None if it does not without its declarations."""
    graph = module.graph
    nodes = [node for node in graph.nodes if any(map(_is_visible, node.results()))]

    def start(count: int) -> Module:
        within = set(nodes[:count])
        later = {x for node in graph.nodes if node not in within for x in node.reads()}
        later.update(y.tensor for y in graph.outputs)
        made = (y for node in nodes[:count] for y in node.results())
        frontier = [y for y in made if y in later and _is_visible(y)]
        asked = with_float_outputs(with_outputs(module, frontier))
        return replace(asked, graph=with_cast_outputs(asked.graph, ["reshaped"], asked.opset))

    good, bad = 0, len(nodes)
    failure = trial(start(bad)) if nodes else None
    if failure is None:
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        if found := trial(start(middle)):
            bad, failure = middle, found
        else:
            good = middle
    return Blame(nodes[good], failure, nodes[:good], start(bad))
