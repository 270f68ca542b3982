"""From a graph of legal nodes to a module: the opset's spelling, and the file's header."""

import copy
from dataclasses import replace

from legato.errors import warn
from legato.ir import Graph, Module, Node, Tensor, dtypes
from legato.legalize import boundary, halves
from legato.legalize.ir_version import fit_ir_version, fit_opsets_time
from legato.legalize.legality import TargetBuilder
from legato.lowerings import functions
from legato.lowerings.opsets.downgrade import spell


def spell_nodes(g: TargetBuilder, graph: Graph) -> None:
    """Respell each node in place for the written opset."""
    for node in graph.walk():
        twin = spell(g, node, g.opset)
        is_changed = twin.attrs.keys() != node.attrs.keys() or any(
            value is not node.attrs[name] for name, value in twin.attrs.items()
        )
        may_be_shorthand = node.op == "Constant" and g.opset < 12 <= node.opset  # as `value_int`
        if is_changed or may_be_shorthand:
            node.proto = node.proto_without_attributes()
        node.inputs, node.attrs, node.opset = twin.inputs, twin.attrs, g.opset


def spelled(g: TargetBuilder, graph: Graph) -> Graph:
    """In the written opset, with the constants that this needs and no others."""
    spell_nodes(g, graph)
    graph = g.finish(graph.outputs, graph)
    g.retyper.pass_names_on(graph)
    if not g.target.has("Constant"):
        _store_constants(graph)
    return graph


def _store_constants(graph: Graph) -> None:
    """Turn Constant nodes into initializers of the main graph."""
    for node in graph.walk():
        if node.op == "Constant":
            node.output.node = None
            graph.initializers.append(node.output)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node.op != "Constant"]


def _copy_if_results(graph: Graph, opset: int) -> None:
    """Expand each result of symbolic size that a node reads to its own shape.

    OpenVINO lets later tensors share the memory of such a result, and may enlarge that memory,
    which loses its contents, before the result is read. With an Expand between, it does not.
    """
    read = {x for node in graph.walk() for x in node.reads()}
    for each in list(graph.graphs()):
        nodes = []
        for node in each.nodes:
            nodes.append(node)
            for y in list(node.results()) if node.op == "If" else ():
                if y in read and not y.is_static and y.known_dtype in dtypes.ORDINARY:
                    nodes += _made_by_expand(y, node, opset)
        each.nodes = nodes


def _made_by_expand(y: Tensor, maker: Node, opset: int) -> list[Node]:
    """The nodes that now make `y`, of a new result that takes its place in `maker`."""
    result = Tensor(y.dtype, y.known_shape)
    shape = Tensor(dtypes.INT64, None if y.known_shape is None else (y.rank,))
    maker.outputs = tuple(result if other is y else other for other in maker.outputs)
    measure = Node("Shape", (result,), {}, (shape,), opset, origin=maker.origin)
    expand = Node("Expand", (result, shape), {}, (y,), opset, origin=maker.origin)
    result.node, shape.node, y.node = maker, measure, expand
    return [measure, expand]


def finished(g: TargetBuilder, graph: Graph) -> Module:
    """The module of a spelled graph, with what the target asks of a whole file."""
    if g.in_halves and g.request.only is None:
        graph = halves.within_range(g, graph)
    if g.target.cast_outputs and g.request.only is None:
        graph = boundary.with_cast_outputs(graph, g.target.cast_outputs, g.opset)
    if not g.target.keeps_if_results and g.request.only is None:
        _copy_if_results(graph, g.opset)
    if g.target.common_spelling and not g.target.static_shapes and g.request.only is None:
        graph = boundary.with_a_node(graph, g.opset)
    if g.target.static_shapes:
        boundary.declare_shapes(graph)
    if not g.target.symbolic_value_info:
        for y in boundary.declared_symbolic(graph):
            y.declared = None
    module = _module(g.module, graph, g.opset)
    if _is_for_an_old_engine(g):
        fit_opsets_time(module)
    if g.target.ir_version is not None:
        fit_ir_version(module, g.target.ir_version)
    return module


def _is_for_an_old_engine(g: TargetBuilder) -> bool:
    """Whether an opset was asked for or lowered, other than by a target that has an IR version."""
    if g.target.ir_version is not None and g.opset in (g.target.opset, g.target.max_opset):
        return False
    return g.opset_is_fixed or g.opset < g.module.opset


def _module(source: Module, graph: Graph, opset: int) -> Module:
    """With the functions and domains that are still in use."""
    called = functions.reachable(source, graph.walk())
    domains = {node.domain for node in graph.walk()}
    domains |= {entry.domain for function in called.values() for entry in function.opset_import}
    domains |= {function.domain for function in called.values()}
    opsets = {"": opset} | {name: source.opsets.get(name, 1) for name in sorted(domains) if name}
    header = copy.deepcopy(source.header)
    header.ClearField("ir_version")
    if header.training_info:
        warn("its training_info describes the graph as it was, and is left out")
        header.ClearField("training_info")
    return replace(source, graph=graph, opsets=opsets, functions=called, header=header)
