"""What a model holds and what it costs: its signature, ops, parameters and arithmetic."""

from collections import Counter
from typing import Any

import onnx

from legato.frontends.files import weight_bytes
from legato.frontends.reader import declared_type
from legato.inspection.costs import Cost, parameter_counts
from legato.ir import Graph, Module, Tensor


def overview(module: Module, cost: Cost) -> dict[str, Any]:
    """As `legato inspect --json` prints it."""
    graph = module.graph
    inputs = [(x, type_of(x, x.declared), x.default is not None) for x in graph.inputs]
    outputs = [(y.name, y.declared) for y in graph.outputs if y.declared is not None]
    flops, is_typed = [count for _, count in cost.flops], cost.sizes is not None
    return {
        "opsets": {domain or "ai.onnx": version for domain, version in module.opsets.items()},
        "ir_version": module.header.ir_version,
        "producer": f"{module.header.producer_name} {module.header.producer_version}".strip(),
        "description": module.header.doc_string,
        "metadata": {entry.key: entry.value for entry in module.header.metadata_props},
        "inputs": [{"name": x.name, "type": kind, "has_default": has} for x, kind, has in inputs],
        "outputs": [{"name": k, "type": type_of(declared_type(y), y)} for k, y in outputs],
        "nodes": graph.count_nodes(),
        "ops": count_ops(graph),
        "parameters": count_parameters(graph),
        "weight_bytes": weight_bytes(graph),
        "flops": sum(filter(None, flops)) if is_typed else None,
        "flops_at": cost.sizes,
        "flops_are_whole": is_typed and None not in flops,
    }


def count_ops(graph: Graph) -> dict[str, int]:
    return dict(Counter(node.op for node in graph.walk() if node.op != "Constant").most_common())


def count_parameters(graph: Graph) -> int:
    return sum(parameter_counts(graph).values())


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
