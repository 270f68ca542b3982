"""A model with its inputs, and pieces of it that are fed what its inner tensors held."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from legato.comparing.difference import coarsest
from legato.errors import InputError
from legato.frontends import reader, writer
from legato.frontends.weights import Weights
from legato.ir import Arrays, DType, Graph, Module, Node, Output, Tensor, dtypes
from legato.lowerings.typed import typed_tensors

_LONGEST_SHAPE = 16  # a vector of int64 up to this long stays a constant, as shapes and axes must


def with_names(module: Module) -> Module:
    """As if it was written and read again, which gives each tensor a name of its own."""
    graph = module.graph
    names = [x.name for x in graph.tensors()]
    is_named = None not in names and len(set(names)) == len(names)
    if is_named and all(y.name == y.tensor.name for y in graph.outputs):
        return module
    return reader.read_model(writer.write_model(module), Weights())


@dataclass(eq=False)
class Piece:
    module: Module
    feeds: Arrays
    whole: Piece | None = field(default=None, repr=False)  # what it was cut from

    @property
    def outputs(self) -> list[str]:
        return [str(y.name) for y in self.module.graph.outputs]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.module.graph.by_name()

    @cached_property
    def makers(self) -> dict[str, Node]:
        """The node that computes each tensor, in the order of the graph."""
        nodes = (node for node in self.module.graph.pruned().nodes if node.op != "Constant")
        return {str(y.name): node for node in nodes for y in node.results()}

    @cached_property
    def dtypes(self) -> dict[str, DType | None]:
        if self.whole is not None:
            return self.whole.dtypes
        shapes = {name: np.shape(x) for name, x in self.feeds.items()}
        return {name: x.known_dtype for name, x in typed_tensors(self.module, shapes).items()}

    @property
    def precision(self) -> DType:
        return coarsest(self.dtypes.values())

    def segment(self, outputs: Iterable[str], given: Collection[str]) -> list[Node]:
        """The nodes that compute some tensors from those that are given."""
        found: set[Node] = set()
        waiting = [self.tensors[name] for name in outputs]
        while waiting:
            node = waiting.pop().node
            if node is not None and node not in found:
                found.add(node)
                waiting += (x for x in node.reads() if x.name not in given)
        return [node for node in self.module.graph.nodes if node in found]

    def cut(self, outputs: Collection[str], given: Arrays | None = None) -> Piece:
        """Its nodes read the `given` values in place of the tensors of those names."""
        given = self.feeds | (given or {})
        piece = Piece(replace(self.module, graph=Graph([], [], [])), {}, self)
        graph, made, read = piece.module.graph, dict[Tensor, Tensor](), dict[Tensor, Tensor]()
        for node in self.segment(outputs, given):
            for x in node.reads():
                if x not in read:
                    is_inner = x in made and x.name not in given
                    read[x] = made[x] if is_inner else self._source(x, given, piece, x in made)
            graph.nodes.append(_copied(node, read, made))
        for name in outputs:
            x = self.tensors[name]
            y = made.get(x, read.get(x))
            graph.outputs.append(Output(name, self._source(x, given, piece) if y is None else y))
        return piece

    def _source(self, x: Tensor, given: Arrays, piece: Piece, is_made: bool = False) -> Tensor:
        """A new input or initializer of a piece."""
        name, graph = str(x.name), piece.module.graph
        value = given.get(name, x.stored)
        if value is None:
            raise InputError(f"input '{name}' is missing")
        if value.dtype in dtypes.FLOATS and self.dtypes.get(name) in dtypes.FLOATS:
            with np.errstate(over="ignore"):
                value = value.astype(self.dtypes[name], copy=False)
        is_shape = value.dtype == dtypes.INT64 and value.ndim < 2 and value.size <= _LONGEST_SHAPE
        label = f"{name} (given)" if is_made else name
        if name not in given or (is_shape and name not in self.feeds):
            graph.initializers.append(Tensor.holding(value, label))
            return graph.initializers[-1]
        graph.inputs.append(Tensor(value.dtype, value.shape, label))
        piece.feeds[label] = value
        return graph.inputs[-1]


def _copied(node: Node, read: dict[Tensor, Tensor], made: dict[Tensor, Tensor]) -> Node:
    """Without what was inferred of it, since a piece may have other shapes than the whole."""
    attrs = {k: _copied_body(v, read) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
    inputs = tuple(None if x is None else read[x] for x in node.inputs)
    outputs = tuple(None if y is None else Tensor(name=y.name) for y in node.outputs)
    twin = replace(node, inputs=inputs, outputs=outputs, attrs=attrs, refusal=None)
    for old, new in zip(node.results(), twin.results()):
        new.node, made[old] = twin, new
    return twin


def _copied_body(graph: Graph, outer: dict[Tensor, Tensor]) -> Graph:
    own = outer | {x: x for x in (*graph.inputs, *graph.initializers)}
    nodes = [_copied(node, own, own) for node in graph.nodes]
    outputs = [y._replace(tensor=own[y.tensor]) for y in graph.outputs]
    return replace(graph, nodes=nodes, outputs=outputs)
