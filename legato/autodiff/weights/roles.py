"""What a graph does with a stored array. It needs no types, so it also reads a file as it is."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from legato.autodiff.weights import values
from legato.ir import Graph, Node, Tensor, dtypes, needed, traits
from legato.quantized.formats import FORMATS, ROUNDING
from legato.quantized.operands import encoding_inputs, stored_encodings


class Role(Enum):
    OPERAND = auto()  # of a product, or of another layer
    TABLE = auto()  # whose rows are gathered
    NORM = auto()  # the scale or the bias of a normalization
    AFFINE = auto()  # a vector that scales or shifts a layer's result
    SCORES = auto()  # on its way to a softmax
    OTHER = auto()  # combined with the activations in any other way
    PREPARATION = auto()  # it scales or shifts an input, before the first layer
    STANDARDIZATION = auto()  # it is subtracted, or divides
    VARIANCE = auto()  # its root is taken
    STATE = auto()  # what a recurrence starts from
    ANGLES = auto()
    MASK_INPUT = auto()  # of a fused attention
    MASK = auto()  # by its elements, too
    LOSS = auto()  # it scales a loss, or is its target
    INNER_NORM = auto()  # the ones and zeros by which InstanceNormalization serves for groups
    STATISTIC = auto()  # of a BatchNormalization
    ENCODING = auto()  # a scale or a zero point
    SETTING = auto()  # a size, a ratio or a threshold, to which no gradient leads


_LONGEST_WAY = 200  # tensors, after which a graph without layers is not followed any further
_REST = range(1, 16)
_INPUTS: dict[Role, dict[str, Iterable[int]]] = {
    Role.STATISTIC: {"BatchNormalization": (3, 4)},
    Role.LOSS: {
        "NegativeLogLikelihoodLoss": (1, 2),
        "SoftmaxCrossEntropyLoss": (1, 2),
        "org.pytorch.aten::binary_cross_entropy_with_logits": (1, 2, 3),
    },
    Role.ANGLES: {
        "RotaryEmbedding": (1, 2),
        "com.microsoft::RotaryEmbedding": (2, 3),
        "com.microsoft::GroupQueryAttention": (7, 8),
        "Cos": (0,),
    },
    Role.MASK_INPUT: {
        "Attention": (3,),
        "com.microsoft::Attention": (5,),
        "com.microsoft::MultiHeadAttention": (5,),
        "com.microsoft::GroupQueryAttention": (10,),
    },
    Role.STATE: dict.fromkeys(traits.RECURRENT, (5, 6)),
    Role.SETTING: {
        **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Resize", "Upsample"), _REST),
        **dict.fromkeys(("Dropout", "CastLike", "OneHot", "RoiAlign", "STFT", "TopK"), _REST),
        **dict.fromkeys(
            traits.SIZES_ONLY | traits.INEQUALITIES | {"Equal", "NonMaxSuppression"}, range(16)
        ),
        "Pad": (1,),
    },
}
_BY_INPUT = {
    (op, index): role
    for role, ops in _INPUTS.items()
    for op, indices in ops.items()
    for index in indices
}
_LAYERS = (
    traits.PRODUCTS
    | traits.RECURRENT
    | {"DeformConv", "Einsum", "PRelu"}
    | {op for op, entry in FORMATS.items() if entry.computes != "Identity"}
)
_KEEPING = traits.MOVES | traits.CASTS | ROUNDING | {"Dropout"}  # the elements stay what they were
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Neg", "Sub", "Sum", "Where"})
_ROOTS = frozenset({"Pow", "Reciprocal", "Sqrt"})
_PENALTIES = frozenset({"Log", "LogSoftmax", "Softplus", *_INPUTS[Role.LOSS]})


def _is_norm(node: Node) -> bool:
    return node.op_type.endswith(("Normalization", "GroupNorm"))


class _Trail(NamedTuple):
    """A tensor that is computed from the stored array, and what has happened on the way."""

    tensor: Tensor
    is_gathered: bool = False
    is_negated: bool = False
    has_met_input: bool = False


class Roles:
    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph.walk() if not node.defect]
        self._reads: dict[Tensor, list[tuple[Node, int]]] = defaultdict(list)
        for node in nodes:
            for index, x in enumerate(node.inputs):
                self._reads[x].append((node, index))
        self._encodings = stored_encodings(graph)
        self._outputs = {y.tensor for each in graph.graphs() for y in each.outputs}
        inputs = {x for each in graph.graphs() for x in each.inputs if x.stored is None}
        self._varying = inputs  # what depends on the elements of an input
        self._learned = {x for x in inputs if x not in graph.inputs}  # what has passed a layer
        self._layered: set[Tensor] = set()  # a layer's result, at most moved, scaled and shifted
        self._penalties: set[Tensor] = set()  # the terms of a loss
        for node in nodes:
            self._describe(node)
        self._scores = _leading_to(nodes, traits.SOFTMAXES | {"Exp"}, _KEEPING | _ARITHMETIC)
        self._angles = _leading_to(nodes, {"Cos"}, _KEEPING | {"Mul"})
        layers = (node for node in nodes if node.op in _LAYERS or _is_norm(node))
        self._features = needed(nodes, (node.inputs[0] for node in layers if node.inputs))[1]

    def _describe(self, node: Node) -> None:
        operands = node.reads()
        if node.op in traits.SIZES_ONLY or self._varying.isdisjoint(operands):
            return
        results, is_layer = node.results(), self._is_layer(node)
        passes = node.op in _KEEPING or node.op in _ARITHMETIC
        self._varying.update(results)
        if is_layer or not self._learned.isdisjoint(operands):
            self._learned.update(results)
        if is_layer or (passes and not self._layered.isdisjoint(operands)):
            self._layered.update(results)
        if _is_penalty(node) or (self._passes_penalty(node, passes) and not is_layer):
            self._penalties.update(results)

    def _is_layer(self, node: Node) -> bool:
        """Whether a node that varies applies a weight, or ends a norm, which may be spelled out."""
        if _is_norm(node) or node.subgraphs():
            return True
        if node.op in ("Div", "Mul"):
            varying = (x.behind(_KEEPING) for x in node.inputs if x in self._varying)
            return sum(x.node is not None and x.node.op in _ROOTS for x in varying) == 1 and all(
                x in self._varying for x in node.inputs
            )
        if node.op == "Gather":
            table = node.inputs[0].behind(_KEEPING).stored
            return table is not None and table.ndim > 1
        has_weights = node.op in _LAYERS or node.domain
        return bool(has_weights) and not self._varying.issuperset(node.reads())

    def _passes_penalty(self, node: Node, passes: bool) -> bool:
        if node.op in ("ReduceMean", "ReduceSum"):  # of squares, it would be a variance
            maker = node.inputs[0].node
            passes = maker is not None and not _is_distance(maker)
        return passes and not self._penalties.isdisjoint(node.inputs)

    def of(self, x: Tensor) -> set[Role]:
        """It follows the array through all that is computed from it, up to the activations."""
        if x in self._encodings:
            return {Role.ENCODING}
        array, roles = np.asarray(x.stored), set[Role]()
        trails, seen = [_Trail(x)], set[_Trail]()
        while trails:
            if len(seen) > _LONGEST_WAY:
                return roles | {Role.OTHER}
            trail = trails.pop()
            if trail.tensor in self._outputs:
                roles.add(Role.OTHER)
            for node, index in self._reads.get(trail.tensor, ()):
                if role := self._role(array, trail, node, index):
                    roles.add(role)
                else:
                    further = set(self._past(trail, node)) - seen
                    seen |= further
                    trails += further
        return roles

    def _past(self, trail: _Trail, node: Node) -> Iterator[_Trail]:
        is_lookup = node.op in traits.GATHERS
        for y in node.results():
            yield _Trail(
                y,
                trail.is_gathered or is_lookup,
                trail.is_negated != (node.op == "Neg"),
                trail.has_met_input or (y in self._varying and not is_lookup),
            )

    def _role(self, array: np.ndarray, trail: _Trail, node: Node, index: int) -> Role | None:
        """None if the node only passes the array on."""
        if role := _role_of_input(node, index):
            is_learned_bias = role is Role.MASK_INPUT and trail.is_gathered
            return Role.OTHER if is_learned_bias else role
        if node.op in _LAYERS or _is_norm(node) or (node.domain and node.op not in ROUNDING):
            return self._role_in_layer(array, trail, node, index)
        others = [x for i, x in enumerate(node.inputs) if i != index and x in self._varying]
        if node.op == "Gather" and others and array.ndim > 1 and not trail.has_met_input:
            return Role.TABLE
        if node.op == "Concat" and others and not trail.has_met_input:  # as a learned token is
            return Role.OTHER
        if node.op not in _KEEPING and (role := self._role_in_formula(array, trail, node, others)):
            return role
        return Role.OTHER if node.subgraphs() or not self._learned.isdisjoint(others) else None

    def _role_in_layer(
        self, array: np.ndarray, trail: _Trail, node: Node, index: int
    ) -> Role | None:
        if _is_norm(node) and index:
            return Role.INNER_NORM if self._is_for_groups(node, array) else Role.NORM
        if trail.has_met_input:
            return Role.PREPARATION
        if _is_norm(node):
            return None
        if node.output in self._angles and self._learned.isdisjoint(node.inputs):
            return Role.ANGLES
        is_data = index == 0 and node.op in traits.PRODUCTS and node.output not in self._varying
        return Role.STATE if is_data else Role.OPERAND

    def _is_for_groups(self, norm: Node, array: np.ndarray) -> bool:
        around = [norm.inputs[0].node, *(node for node, _ in self._reads.get(norm.output, ()))]
        is_regrouped = all(node is not None and node.op == "Reshape" for node in around)
        return norm.op == "InstanceNormalization" and is_regrouped and values.is_uniform(array)

    def _role_in_formula(
        self, array: np.ndarray, trail: _Trail, node: Node, others: list[Tensor]
    ) -> Role | None:
        """`others` are the node's operands that vary."""
        op, is_vector = node.op, values.is_vector(array)
        follows_layer = is_vector and op in ("Add", "Mul") and not self._layered.isdisjoint(others)
        if op == "Mul" and node.output not in self._features and self._penalties & set(others):
            return Role.LOSS
        if values.is_mask(array) and not (follows_layer and op == "Add" and array.min() == 0):
            return Role.MASK
        if not trail.has_met_input and (role := _role_in_standardizing(trail, node, is_vector)):
            return role
        if follows_layer:
            return Role.AFFINE
        is_on_scores = node.output in self._scores and not self._learned.isdisjoint(others)
        return Role.SCORES if is_on_scores and not trail.is_gathered else None


def _role_of_input(node: Node, index: int) -> Role | None:
    if index in encoding_inputs(node):
        return Role.ENCODING
    if node.op == "Cast" and dtypes.from_onnx(node.attrs["to"]) not in dtypes.FLOATS:
        return Role.SETTING
    scanned = len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
    if node.op in ("Loop", "Scan") and index < scanned:
        return Role.STATE
    return _BY_INPUT.get((node.op, index))


def _role_in_standardizing(trail: _Trail, node: Node, is_vector: bool) -> Role | None:
    is_second = node.input(1) is trail.tensor
    power = node.inputs[1].stored if node.op == "Pow" and not is_second else None
    if node.op == "Sqrt" or (power is not None and (abs(power) == 0.5).all()):
        return Role.VARIANCE
    is_subtracted = (node.op == "Sub" and is_second) or (node.op == "Add" and trail.is_negated)
    divides = node.op == "Reciprocal" or (node.op == "Div" and is_second)
    return Role.STANDARDIZATION if divides or (is_subtracted and is_vector) else None


def _is_distance(node: Node) -> bool:
    """Whether it is the square or the magnitude of a difference."""
    is_even = node.op in ("Abs", "Pow") or (node.op == "Mul" and len(set(node.inputs)) == 1)
    maker = node.inputs[0].behind(traits.CASTS).node if is_even else None
    return maker is not None and maker.op == "Sub"


def _is_penalty(node: Node) -> bool:
    return node.op in _PENALTIES or _is_distance(node)


def _leading_to(nodes: list[Node], ends: Container[str], through: frozenset[str]) -> set[Tensor]:
    """The tensors that reach one of the `ends` through nothing but some ops."""
    found: set[Tensor] = set()
    for node in reversed(nodes):
        if node.op in ends or (node.op in through and not found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found
