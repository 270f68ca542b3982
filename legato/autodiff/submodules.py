"""The result of a module, by its path in the network that PyTorch exported."""

import re
from collections.abc import Iterator, Mapping

from legato.ir import Graph, Node, Tensor, traits, users

_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around a node, outermost first, then its name


def computed_from_inputs(graph: Graph) -> set[Tensor]:
    """The tensors that depend on the values of the inputs that must be fed."""
    found = {x for x in graph.inputs if x.default is None}
    for node in graph.nodes:
        if node.op not in traits.SIZES_ONLY and not found.isdisjoint(node.reads()):
            found.update(node.results())
    return found


def module_results(graph: Graph, twins: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
    """Of each module, the last float tensor that it computes from the inputs and hands on.

    `twins` has the typed tensors, which are the ones that are returned.
    """
    computed, readers = computed_from_inputs(graph), users(graph.nodes)
    outputs = {y.tensor for y in graph.outputs}
    around = {node: set(_modules(node)) for node in graph.nodes}
    results = {}
    for node in graph.nodes:
        for y in reversed([y for y in node.results() if y in computed and twins[y].is_float]):
            for path in around[node]:
                if y in outputs or any(path not in around[each] for each in readers[y]):
                    results[path] = twins[y]
    return results


def _modules(node: Node) -> Iterator[str]:
    for entry in node.proto.metadata_props if node.proto else ():
        if entry.key == _SCOPES:
            yield from filter(None, re.findall(r"'([^']*)'", entry.value)[:-1])
    # The older exporter writes `/layer/layer.0/conv/Conv` for `layer.0.conv`.
    path, outer = "", ""
    for scope in (node.name or "").split("/")[:-1]:
        own = scope.removeprefix(f"{outer}.") if outer else scope
        path, outer = f"{path}.{own}".strip("."), scope
        if path:
            yield path
