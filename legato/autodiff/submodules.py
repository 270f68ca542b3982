"""The result of a module, by its path in the network that PyTorch exported."""

from collections.abc import Iterator, Mapping

from legato.autodiff.weights.exporters import modules_around
from legato.ir import Graph, Node, Tensor, computed_from_inputs, users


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
    yield from filter(None, modules_around(node))
    # The older exporter writes `/layer/layer.0/conv/Conv` for `layer.0.conv`.
    path, outer = "", ""
    for scope in (node.name or "").split("/")[:-1]:
        own = scope.removeprefix(f"{outer}.") if outer else scope
        path, outer = f"{path}.{own}".strip("."), scope
        if path:
            yield path
