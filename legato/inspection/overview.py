"""What a model holds and what it costs: its signature, ops, parameters and arithmetic."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx

from legato.errors import LegatoError
from legato.frontends.files import weight_bytes
from legato.frontends.reader import declared_type
from legato.inputs.sizes import axes_of, choose_sizes, symbols
from legato.ir import Dim, Graph, Module, Node, Tensor, dims, dtypes, traits
from legato.lowerings.typed import typed
from legato.quantized.formats import computing
from legato.quantized.operands import stored_encodings, weight_counts

# These are counted by the products that they are made of.
_HOLDING_PRODUCTS = computing(*traits.PRODUCTS) | {
    "Attention", "CausalConvWithState", "DeformConv", "Einsum", "Gemm", "GroupedMatMul",
    "LinearAttention",
}  # fmt: skip


def overview(module: Module, sizes: Mapping[str, int]) -> dict[str, Any]:
    """As `legato inspect --json` prints it."""
    graph = module.graph
    inputs = [(x, type_of(x, x.declared), x.default is not None) for x in graph.inputs]
    outputs = [(y.name, y.declared) for y in graph.outputs if y.declared is not None]
    return {
        "opsets": {domain or "ai.onnx": version for domain, version in module.opsets.items()},
        "ir_version": module.header.ir_version,
        "producer": f"{module.header.producer_name} {module.header.producer_version}".strip(),
        "inputs": [{"name": x.name, "type": kind, "has_default": has} for x, kind, has in inputs],
        "outputs": [{"name": k, "type": type_of(declared_type(y), y)} for k, y in outputs],
        "nodes": graph.count_nodes(),
        "ops": count_ops(graph),
        "parameters": count_parameters(graph),
        "weight_bytes": weight_bytes(graph),
        **_cost(module, sizes),
    }


def count_ops(graph: Graph) -> dict[str, int]:
    return dict(Counter(node.op for node in graph.walk() if node.op != "Constant").most_common())


def count_parameters(graph: Graph) -> int:
    """The stored numbers, packed or not, but for scalars, indices, masks and quantizers' scales."""
    counts = {
        x: value.size
        for each in graph.graphs()
        for x in each.tensors()
        if (value := x.stored) is not None
        if value.ndim and value.dtype not in (dtypes.INT64, dtypes.BOOL)
    }
    counts |= dict.fromkeys(stored_encodings(graph), 0) | weight_counts(graph)
    return sum(counts.values())


def _cost(module: Module, fixed: Mapping[str, int]) -> dict[str, Any]:
    """Twice the multiplications in products and convolutions, by default for a batch of 1."""
    try:
        batches = {name: 1 for name, axes in symbols(axes_of(module.graph)).items() if axes == {0}}
        sized = choose_sizes(module, {**batches, **fixed})
        graph = typed(module, sized.shapes, _HOLDING_PRODUCTS)
    except LegatoError:
        if fixed:
            raise
        return {"flops": None, "flops_at": None, "flops_are_whole": False}
    counts = [_multiplications(node) for node in graph.nodes]
    known = [count for count in counts if isinstance(count, int)]
    is_whole = len(known) == len(counts)  # all shapes, and how often each node runs, are known
    return {"flops": 2 * sum(known), "flops_at": sized.sizes, "flops_are_whole": is_whole}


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


def type_of(x: Tensor, declared: onnx.ValueInfoProto | None = None) -> str:
    """As in `float32(batch, 3, ?)`."""
    if x.known_dtype is None:
        kind = declared.type.WhichOneof("value") if declared else None
        return "?" if kind in (None, "tensor_type") else str(kind).removesuffix("_type")
    name = "string" if x.dtype == object else x.dtype.name
    if x.known_shape is None:
        return name
    sizes = ("?" if "?" in text or len(text) > 40 else text for text in map(str, x.shape))
    return f"{name}({', '.join(sizes)})"
