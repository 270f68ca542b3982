"""The parameters that a graph holds, and the arithmetic of its nodes."""

import contextlib
import math
from collections.abc import Mapping

from legato.errors import LegatoError
from legato.inputs.sizes import axes_of, choose_sizes, symbols
from legato.ir import Dim, Graph, Module, Node, Tensor, dims, dtypes, traits
from legato.lowerings.typed import Shapes, typed
from legato.quantized.formats import computing
from legato.quantized.operands import stored_encodings, weight_counts

# These are counted by the products that they are made of.
_HOLDING_PRODUCTS = computing(*traits.PRODUCTS) | {
    "Attention", "CausalConvWithState", "DeformConv", "Einsum", "Gemm", "GroupedMatMul",
    "LinearAttention",
}  # fmt: skip


class Cost:
    """Twice the multiplications in products and convolutions, by default for a batch of 1."""

    def __init__(self, module: Module, fixed: Mapping[str, int]) -> None:
        self.sizes: Mapping[str, int] | None = None  # None if the graph could not be typed
        self.shapes: Shapes = {}
        # For each node of the typed graph, its origin, and None if a shape or a count is open.
        self.flops: list[tuple[str, int | None]] = []
        try:
            named = symbols(axes_of(module.graph))
            batches = {name: 1 for name, axes in named.items() if axes == {0}}
            sized = choose_sizes(module, {**batches, **fixed})
            graph = typed(module, sized.shapes, _HOLDING_PRODUCTS)
        except LegatoError:
            if fixed:
                raise
            return
        self.sizes, self.shapes = sized.sizes, sized.shapes
        for node in graph.nodes:
            count = _multiplications(node)
            self.flops.append((node.origin, 2 * count if isinstance(count, int) else None))


def parameter_counts(graph: Graph) -> dict[Tensor, int]:
    """The stored numbers, packed or not, but for scalars, indices, masks and quantizers' scales."""
    counts = {
        x: value.size
        for each in graph.graphs()
        for x in each.tensors()
        if (value := x.stored) is not None
        if value.ndim and value.dtype not in (dtypes.INT64, dtypes.BOOL)
    }
    return counts | dict.fromkeys(stored_encodings(graph), 0) | weight_counts(graph)


def _multiplications(node: Node) -> Dim | None:
    with contextlib.suppress(LegatoError):
        match node.op:
            case "MatMul":
                return node.output.size * node.inputs[0].shape[-1]
            case "Conv":
                return node.output.size * dims.product(node.inputs[1].shape[1:])
            case "ConvTranspose":
                return node.inputs[0].size * dims.product(node.inputs[1].shape[1:])
            case "RNN" | "GRU" | "LSTM":
                x, w, r = node.inputs[:3]
                return math.prod(x.shape[:2]) * (w.size + r.size)
        inner = (each for body in node.subgraphs() for each in body.walk())
        return None if node.refusal or any(_multiplications(each) != 0 for each in inner) else 0
    return None
