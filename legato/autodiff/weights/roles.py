"""What a graph does with a stored array. It needs no types, so it also reads a file as it is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from legato.autodiff.weights import values
from legato.autodiff.weights.flow import KEEPING, LOSS_OPS, Flow, is_distance, is_layer_op, is_norm
from legato.ir import Graph, Node, Tensor, dtypes, traits
from legato.quantized.formats import ROUNDING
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
_INPUTS: dict[Role, Mapping[str, Iterable[int]]] = {
    Role.STATISTIC: {"BatchNormalization": (3, 4)},
    Role.LOSS: LOSS_OPS,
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
        self._flow = Flow(graph, nodes)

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
                trail.has_met_input or (y in self._flow.varying and not is_lookup),
            )

    def _role(self, array: np.ndarray, trail: _Trail, node: Node, index: int) -> Role | None:
        """None if the node only passes the array on."""
        if role := _role_of_input(node, index):
            is_learned_bias = role is Role.MASK_INPUT and trail.is_gathered
            return Role.OTHER if is_learned_bias else role
        if self._is_only_measured(node):
            return Role.SETTING
        if is_layer_op(node) or (node.domain and node.op not in ROUNDING):
            return self._role_in_layer(array, trail, node, index)
        others = [x for i, x in enumerate(node.inputs) if i != index and x in self._flow.varying]
        if node.op == "Gather" and others and array.ndim > 1 and not trail.has_met_input:
            return Role.TABLE
        if node.op == "Concat" and others and not trail.has_met_input:  # as a learned token is
            return Role.OTHER
        if node.op not in KEEPING and (role := self._role_in_formula(array, trail, node, others)):
            return role
        return Role.OTHER if node.subgraphs() or not self._flow.learned.isdisjoint(others) else None

    def _is_only_measured(self, node: Node) -> bool:
        """PyTorch's older exporter adds two tensors to find the shape that they broadcast to."""
        readers = {reader.op for y in node.results() for reader, _ in self._reads.get(y, ())}
        is_output = not self._outputs.isdisjoint(node.outputs)
        return bool(readers) and readers <= traits.SIZES_ONLY and not is_output

    def _role_in_layer(
        self, array: np.ndarray, trail: _Trail, node: Node, index: int
    ) -> Role | None:
        if is_norm(node) and index:
            return Role.INNER_NORM if self._is_for_groups(node, array) else Role.NORM
        if trail.has_met_input:
            return Role.PREPARATION
        if is_norm(node):
            return None
        if node.output in self._flow.angles and self._flow.learned.isdisjoint(node.inputs):
            return Role.ANGLES
        is_data = (
            index == 0 and node.op in traits.PRODUCTS and node.output not in self._flow.varying
        )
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
        follows_layer = (
            is_vector and op in ("Add", "Mul") and not self._flow.layered.isdisjoint(others)
        )
        if node.output not in self._flow.features and self._is_in_loss(array, node, others):
            return Role.LOSS
        if values.is_mask(array) and not (follows_layer and op == "Add" and array.min() == 0):
            return Role.MASK
        if not trail.has_met_input and (role := _role_in_standardizing(trail, node, is_vector)):
            return role
        if follows_layer:
            return Role.AFFINE
        is_on_scores = node.output in self._flow.scores and not self._flow.learned.isdisjoint(
            others
        )
        return Role.SCORES if is_on_scores and not trail.is_gathered else None

    def _is_in_loss(self, array: np.ndarray, node: Node, others: list[Tensor]) -> bool:
        """Whether a node scales the terms of a loss by the array, or takes it for their target."""
        if node.op == "Mul" and not self._flow.penalties.isdisjoint(others):
            return True
        if self._flow.learned.isdisjoint(others):
            return False
        if node.op == "Mul":  # a term has met the labels, which a layer's result has not
            return node.output in self._flow.summed and not self._flow.labelled.isdisjoint(others)
        readers = (reader for reader, _ in self._reads.get(node.output, ()))
        is_target = any(is_distance(each) and each.output in self._flow.summed for each in readers)
        return is_target and not values.is_vector(array)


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
