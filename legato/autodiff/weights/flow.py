"""What the tensors of a graph are: activations, scores, terms of a loss. It needs no types."""

from collections.abc import Container, Iterable

from legato.ir import Graph, Node, Tensor, needed, traits
from legato.quantized.formats import FORMATS, ROUNDING

KEEPING = traits.MOVES | traits.CASTS | ROUNDING | {"Dropout"}  # the elements stay what they were
_LAYERS = (
    traits.PRODUCTS
    | traits.RECURRENT
    | {"DeformConv", "Einsum", "PRelu"}
    | {op for op, entry in FORMATS.items() if entry.computes != "Identity"}
)
# The inputs of each that are its labels and its weights.
LOSS_OPS = {
    "NegativeLogLikelihoodLoss": (1, 2),
    "SoftmaxCrossEntropyLoss": (1, 2),
    "org.pytorch.aten::binary_cross_entropy_with_logits": (1, 2, 3),
}
_PENALTIES = frozenset({"Log", "LogSoftmax", "Softplus", *LOSS_OPS})
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Neg", "Sub", "Sum", "Where"})
_SUMMING = KEEPING | {"Add", "Div", "Mul", "Neg", "ReduceMean", "ReduceSum", "Sum", "Where"}
_ROOTS = frozenset({"Pow", "Reciprocal", "Sqrt"})


def is_norm(node: Node) -> bool:
    return node.op_type.endswith(("Normalization", "GroupNorm"))


def is_layer_op(node: Node) -> bool:
    return node.op in _LAYERS or is_norm(node)


def is_distance(node: Node) -> bool:
    """Whether it is the square or the magnitude of a difference."""
    is_even = node.op in ("Abs", "Pow") or _is_square(node)
    maker = node.inputs[0].behind(traits.CASTS).node if is_even else None
    return maker is not None and maker.op == "Sub"


def _is_square(node: Node) -> bool:
    """PyTorch's older exporter computes the difference of `mse_loss` twice."""
    if node.op != "Mul":
        return False
    a, b = (x.node for x in node.inputs)
    is_twice = a is not None and b is not None and a.op == b.op == "Sub" and a.inputs == b.inputs
    return is_twice or len(set(node.inputs)) == 1


class Flow:
    """Each attribute is a set of tensors."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        inputs = {x for each in graph.graphs() for x in each.inputs if x.stored is None}
        first_inputs = (node.inputs[0] for node in nodes if is_layer_op(node) and node.inputs)
        self.features = needed(nodes, first_inputs)[1]  # what leads to a layer
        self.varying = set(inputs)  # what depends on the elements of an input
        self.learned = inputs - {*graph.inputs}  # what has passed a layer
        self.labelled = inputs - self.learned - self.features  # what follows from labels
        self.layered: set[Tensor] = set()  # a layer's result, at most moved, scaled and shifted
        self.penalties: set[Tensor] = set()  # the terms of a loss
        for node in nodes:
            self._describe(node)
        scored = _inputs_of(nodes, traits.SOFTMAXES | {"Exp"})
        self.scores = _leading_to(nodes, scored, KEEPING | _ARITHMETIC)
        self.angles = _leading_to(nodes, _inputs_of(nodes, {"Cos"}), KEEPING | {"Mul"})
        scalars = (y.tensor for y in graph.outputs if y.tensor.known_shape == ())
        linear = [node for node in nodes if not _is_square(node)]
        self.summed = _leading_to(linear, scalars, _SUMMING)  # what adds up to a scalar output

    def _describe(self, node: Node) -> None:
        operands = node.reads()
        if node.op in traits.SIZES_ONLY or self.varying.isdisjoint(operands):
            return
        results, is_layer = node.results(), self._is_layer(node)
        passes = node.op in KEEPING or node.op in _ARITHMETIC
        self.varying.update(results)
        if not self.labelled.isdisjoint(operands):
            self.labelled.update(results)
        if is_layer or not self.learned.isdisjoint(operands):
            self.learned.update(results)
        if is_layer or (passes and not self.layered.isdisjoint(operands)):
            self.layered.update(results)
        is_penalty = node.op in _PENALTIES or is_distance(node)
        if is_penalty or (self._passes_penalty(node, passes) and not is_layer):
            self.penalties.update(results)

    def _is_layer(self, node: Node) -> bool:
        """Whether a node that varies applies a weight, or ends a norm, which may be spelled out."""
        if is_norm(node) or node.subgraphs():
            return True
        if node.op in ("Div", "Mul"):
            makers = (x.behind(KEEPING).node for x in node.inputs)
            roots = sum(maker is not None and maker.op in _ROOTS for maker in makers)
            return roots == 1 and self.varying.issuperset(node.inputs)
        if node.op == "Gather":
            table = node.inputs[0].behind(KEEPING).stored
            return table is not None and table.ndim > 1
        has_weights = node.op in _LAYERS or node.domain
        return bool(has_weights) and not self.varying.issuperset(node.reads())

    def _passes_penalty(self, node: Node, passes: bool) -> bool:
        if node.op in ("ReduceMean", "ReduceSum"):  # of squares, it would be a variance
            maker = node.inputs[0].node
            passes = maker is not None and not is_distance(maker)
        return passes and not self.penalties.isdisjoint(node.inputs)


def _inputs_of(nodes: list[Node], ops: Container[str]) -> list[Tensor]:
    return [x for node in nodes if node.op in ops for x in node.inputs]


def _leading_to(nodes: list[Node], ends: Iterable[Tensor], through: Container[str]) -> set[Tensor]:
    """The tensors that reach one of the `ends` through nothing but some ops."""
    found = set(ends)
    for node in reversed(nodes) if found else ():
        if node.op in through and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found
