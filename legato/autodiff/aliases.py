"""Other names that a weight answers to, since exporters call many `onnx::MatMul_7` or `val_7`."""

from collections.abc import Iterator, Mapping

from legato.autodiff.weights.exporters import module_of
from legato.ir import Graph, Node, Tensor, traits, users
from legato.quantized.formats import ROUNDING

# A weight is still itself after these. An Identity gives it a name of its own.
_PASSING = (traits.VIEWS | traits.CASTS | ROUNDING) - {"Identity"}


def find_aliases(graph: Graph, weights: Mapping[str, Tensor]) -> dict[str, set[str]]:
    """Other names for each weight, since exporters call many `onnx::MatMul_7` or `val_7`: the
    dotted paths of the nodes that read it, and what PyTorch would call it."""
    readers = users(graph.walk())

    def of(x: Tensor, is_matrix: bool) -> Iterator[str]:
        for node in readers[x]:
            paths = list(_paths(node))
            yield from paths
            if node.op in _PASSING and node.inputs[0] is x:
                yield from of(node.output, is_matrix)
            elif is_matrix:
                layers = [path.rpartition(".")[0] for path in paths]
                layers += _layers_by_bias([node, *readers[node.output]])
                yield from (f"{layer}.weight" for layer in layers if layer)

    return {name: set(of(x, x.rank > 1)) for name, x in weights.items()}


def _paths(node: Node) -> Iterator[str]:
    if node.name:
        yield node.name.strip("/").replace("/", ".")
    if (path := module_of(node)) is not None:
        yield f"{path}.{node.op_type}"


def _layers_by_bias(nodes: list[Node]) -> list[str]:
    """A bias mostly keeps its name, since it is not transposed."""
    layer, *after = nodes
    adders = [layer, *(node for node in after if node.op == "Add")]
    names = (x.name or "" for node in adders for x in node.inputs if x is not None)
    return [name.removesuffix(".bias") for name in names if name.endswith(".bias")]
