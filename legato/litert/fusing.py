"""What a builtin takes over from its neighbours: a bias, an activation or a reshape."""

from collections import Counter

import numpy as np

from legato.ir import Graph, Node, Tensor
from legato.litert.translator import HIGHEST_RANK, made_by

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_ACTIVATION = "fusedActivationFunction"
_WITH_ACTIVATION = (
    "ADD", "AVERAGE_POOL_2D", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "DIV", "FULLY_CONNECTED",
    "MAX_POOL_2D", "MUL", "SUB", "TRANSPOSE_CONV",
)  # fmt: skip


def fused(graph: Graph) -> Graph:
    """It edits the nodes, which are the translator's own."""
    readers = Counter(x for node in graph.walk() for x in node.inputs)
    readers.update(y.tensor for each in graph.graphs() for y in each.outputs)
    return _fused(graph, readers)


def _fused(graph: Graph, readers: Counter[Tensor]) -> Graph:
    own = set(graph.nodes)

    def lone(x: Tensor, *builtins: str) -> Node | None:
        """The builtin that makes a tensor, if no other node needs it and it can take more."""
        node = made_by(x, *builtins)
        is_free = node in own and readers[x] == 1
        return node if node and is_free and _ACTIVATION not in node.attrs else None

    for node in graph.nodes:
        for name, body in node.attrs.items():
            if isinstance(body, Graph):
                node.attrs[name] = _fused(body, readers)
        if node.op_type in _ACTIVATIONS and (maker := lone(node.inputs[0], *_WITH_ACTIVATION)):
            _take_over(node, maker, maker.inputs, **{_ACTIVATION: node.op_type})
        elif node.op_type == "ADD":
            for x, bias in (node.inputs, node.inputs[::-1]):
                layer = lone(x, "FULLY_CONNECTED")
                if layer and layer.inputs[2] is None and (row := _as_row(bias, x)) is not None:
                    _take_over(node, layer, (*layer.inputs[:2], row))
                    break
        elif node.op_type == "FULLY_CONNECTED" and not node.attrs["keepNumDims"]:
            flat = made_by(node.inputs[0], "RESHAPE")  # it flattens its input by itself
            if flat and _keeps_rows(flat):
                node.inputs = (flat.inputs[0], *node.inputs[1:])
    return graph.pruned()


def _keeps_rows(reshape: Node) -> bool:
    """Whether its operand has the same rows, at a rank that XNNPACK takes."""
    x = reshape.inputs[0]
    return x.shape[-1:] == reshape.output.shape[-1:] and x.rank <= HIGHEST_RANK


def _take_over(node: Node, maker: Node, inputs: tuple[Tensor, ...], **options: str) -> None:
    node.op, node.inputs, node.attrs = maker.op, inputs, maker.attrs | options
    node.origin = maker.origin


def _as_row(bias: Tensor, x: Tensor) -> Tensor | None:
    """A vector that adds to each row of `x` what `bias` does."""
    if bias.value is not None and bias.shape == x.shape[-1:]:
        return bias
    if bias.value is None or bias.rank > x.rank or bias.size not in bias.shape[-1:]:
        return None
    if bias.size not in (1, x.shape[-1]):  # it widens a single column
        return None
    return Tensor.holding(np.broadcast_to(bias.value.ravel(), int(x.shape[-1])), bias.name)
