"""A graph as text, one node to a line, with the types that can be inferred."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from legato.inspection.overview import type_of
from legato.ir import Graph, Module, Node, Tensor
from legato.lowerings.typed import typed_tensors

_SHORT = 8  # a constant with no more elements is written where it is used
_LONGEST_LIST = 16


def listing(module: Module) -> list[str]:
    return list(graph_lines(module.graph, typed_tensors(module)))


def graph_lines(graph: Graph, types: Mapping[str, Tensor]) -> Iterator[str]:
    def declared(x: Tensor | None) -> str:
        kind = "?" if x is None else type_of(types.get(str(x.name), x), x.declared)
        return "_" if x is None else f"{x.name}: {kind}".removesuffix(": ?")

    yield from (f"input {declared(x)}" for x in graph.inputs)
    yield from (f"weight {declared(x)}" for x in graph.initializers if _short(x) is None)
    for node in graph.nodes:
        if node.op != "Constant" or _short(node.output) is None:
            has_own_name = all(node.name not in (None, y.name) for y in node.results())
            name = f"  # {node.name}" if has_own_name else ""
            yield f"{', '.join(map(declared, node.outputs))} = {_call(node)}{name}"
        for key, body in node.attrs.items():
            if isinstance(body, Graph):
                yield f"  {key}:"
                yield from (f"    {line}" for line in graph_lines(body, {}))
    yield f"return {', '.join(_operand(y.tensor) for y in graph.outputs)}"


def _call(node: Node) -> str:
    attrs = (f"{k}={literal(v)}" for k, v in node.attrs.items() if not isinstance(v, Graph))
    return f"{node.op}({', '.join([*map(_operand, node.inputs), *attrs])})"


def _short(x: Tensor) -> np.ndarray | None:
    """A small constant's value. Weights keep their names, unless they are scalars or integers."""
    value = x.stored if x.is_stored else None
    if value is None or value.size > _SHORT or value.ndim > 1:
        return None
    return value if x.node or not value.ndim or not x.is_float else None


def _operand(x: Tensor | None) -> str:
    if x is None:
        return "_"
    value = _short(x)
    return str(x.name) if value is None else literal(value)


def literal(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return literal(value.tolist()) if value.size <= _SHORT else f"<{value.size} elements>"
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > _LONGEST_LIST else ""
        return f"[{', '.join(map(literal, value[:_LONGEST_LIST]))}{more}]"
    return repr(float(f"{value:.7g}") if isinstance(value, float) else value)
