"""Nodes, graphs and whole models, as plain data in topological order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from legato.ir import dtypes, schemas, traits
from legato.ir.tensor import Tensor


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One op. Outside the default domain, `op` is "domain::Name".

    Attributes are ints, floats, strings, arrays, graphs and tuples of those. An optional input
    or output that is left out is None.
    """

    op: str
    inputs: tuple[Tensor, ...]  # None where one is left out: read an optional one by `input`
    attrs: dict[str, Any]
    outputs: tuple[Any, ...]
    opset: int = schemas.NEWEST  # the opset that it is spelled in
    name: str | None = None
    origin: str = ""  # the name of the node in the user's file that it came from
    proto: onnx.NodeProto | None = None  # as it was read, less its tensors and graphs
    defect: str | None = None  # why onnx.checker rejects it
    refusal: Exception | None = None  # why it could not be lowered
    is_typed: bool = field(default=False, init=False)  # whether its outputs have been inferred

    @property
    def domain(self) -> str:
        return self.op.rpartition("::")[0]

    @property
    def op_type(self) -> str:
        return self.op.rpartition("::")[2]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def is_legacy(self) -> bool:
        """Whether it must be respelled before a rule can read it."""
        return self.opset < schemas.last_respelled(self.op)

    @property
    def label(self) -> str:
        return f"node '{self.origin}'"

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def notes(self) -> onnx.NodeProto | None:
        """Its doc string and metadata without its attributes, for a twin that takes its place."""
        if self.proto is None:
            return None
        fields = self.proto.ListFields()
        kept = {f.name: value for f, value in fields if f.name in ("doc_string", "metadata_props")}
        return onnx.NodeProto(**kept)

    def proto_without_attributes(self) -> onnx.NodeProto | None:
        """For a node whose attributes have changed, so that they are written from `attrs`."""
        if self.proto is None:
            return None
        proto = onnx.NodeProto.FromString(self.proto.SerializeToString())
        del proto.attribute[:]
        return proto

    def with_attributes(self, attrs: dict[str, Any]) -> Node:
        return replace(self, attrs=attrs, proto=self.proto_without_attributes())

    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    def reads(self) -> list[Tensor]:
        """Its inputs, and the outer tensors that its subgraphs use."""
        given = [tensor for tensor in self.inputs if tensor is not None]
        return given + [tensor for graph in self.subgraphs() for tensor in graph.captures()]

    def results(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor is not None]

    def __repr__(self) -> str:
        return f"<{self.op} '{self.name or self.origin}'>"


class Output(NamedTuple):
    """A graph's output. The name is its own, since one tensor may leave under several."""

    name: str | None
    tensor: Tensor
    declared: onnx.ValueInfoProto | None = None


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Tensor]
    outputs: list[Output]
    nodes: list[Node]
    initializers: list[Tensor] = field(default_factory=list)
    header: onnx.GraphProto | None = None  # name, doc string and metadata

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs():
                yield from graph.walk()

    def graphs(self) -> list[Graph]:
        """Itself, and all its subgraphs."""
        return [self, *(body for node in self.walk() for body in node.subgraphs())]

    def count_nodes(self) -> int:
        """With those of subgraphs, and without constants."""
        return sum(node.op != "Constant" for node in self.walk())

    def tensors(self) -> list[Tensor]:
        made = (tensor for node in self.nodes for tensor in node.results())
        return list(dict.fromkeys([*self.inputs, *self.initializers, *made]))

    def captures(self) -> list[Tensor]:
        """The tensors of enclosing graphs that it uses."""
        own = set(self.tensors())
        used = [tensor for node in self.nodes for tensor in node.reads()]
        used += [output.tensor for output in self.outputs]
        return [tensor for tensor in dict.fromkeys(used) if tensor not in own]

    def by_name(self) -> dict[str, Tensor]:
        named = {tensor.name: tensor for tensor in self.tensors() if tensor.name}
        return named | {output.name: output.tensor for output in self.outputs if output.name}

    def with_weights_apart(self) -> Graph:
        """Files of IR version 3 had to list their weights among the inputs."""
        weights = [x for x in self.inputs if x.value is not None]
        inputs = [x for x in self.inputs if x.value is None]
        return Graph(inputs, self.outputs, self.nodes, self.initializers + weights, self.header)

    def pruned(self) -> Graph:
        """Without the nodes and initializers that no output needs."""
        nodes, used = needed(self.nodes, (output.tensor for output in self.outputs))
        noted = self._annotating(used)
        initializers = [x for x in self.initializers if x in used or x.name in noted]
        return Graph(self.inputs, self.outputs, nodes, initializers, self.header)

    def _annotating(self, tensors: set[Tensor]) -> set[str]:
        """The names of the scales and zero points that quantization annotations give to tensors."""
        if self.header is None or not self.header.quantization_annotation:
            return set()
        names = {x.name for x in tensors} | {output.name for output in self.outputs}
        live = (note for note in self.header.quantization_annotation if note.tensor_name in names)
        parameters = {entry.value for note in live for entry in note.quant_parameter_tensor_names}
        return parameters - {x.name for x in tensors}

    def substituted(
        self, twins: Mapping[Tensor, Tensor], nodes: Mapping[Node, Sequence[Node]] | None = None
    ) -> Graph:
        """With other tensors in the place of some, wherever they are read or listed.

        `nodes` gives those that take the place of a node, and make its outputs.
        """
        nodes = nodes or {}

        def with_twins(node: Node) -> Node:
            bodies = {
                name: value.substituted(twins, nodes)
                for name, value in node.attrs.items()
                if isinstance(value, Graph)
            }
            inputs = tuple(twins.get(x, x) for x in node.inputs)
            return replace(node, inputs=inputs, attrs=node.attrs | bodies)

        return Graph(
            [twins.get(x, x) for x in self.inputs],
            [y._replace(tensor=twins.get(y.tensor, y.tensor)) for y in self.outputs],
            [with_twins(new) for old in self.nodes for new in nodes.get(old, [old])],
            [twins.get(x, x) for x in self.initializers],
            self.header,
        )

    def inner_weights(self) -> dict[str, Tensor]:
        """The floating-point arrays that subgraphs store. A name that is taken gets a number."""
        taken, found = set(self.by_name()), {}
        for x in (x for body in self.graphs()[1:] for x in body.tensors() if x.is_stored):
            array = x.stored
            if x.name and array is not None and array.ndim and array.dtype in dtypes.FLOATS:
                found[fresh_name(x.name, taken)] = x
        return found


def fresh_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, with a number if it is taken. The name is added to `taken`."""
    numbered = (f"{wanted}_{number}" for number in itertools.count(1))
    name = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
    taken.add(name)
    return name


def needed(nodes: Sequence[Node], results: Iterable[Tensor]) -> tuple[list[Node], set[Tensor]]:
    """The nodes that `results` depend on, in order, and every tensor that they read."""
    used, live = set(results), []
    for node in reversed(nodes):
        if not used.isdisjoint(node.outputs):
            live.append(node)
            used.update(node.reads())
    return live[::-1], used


def computed_from_inputs(graph: Graph) -> set[Tensor]:
    """The tensors, at any depth, that depend on the values of the inputs that must be fed."""
    found = {x for each in graph.graphs() for x in each.inputs if x.default is None}
    for node in graph.walk():
        if node.op not in traits.SIZES_ONLY and not found.isdisjoint(node.reads()):
            found.update(node.results())
    return found


def users(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """The nodes that read each tensor, in order and once each. Any other tensor gives []."""
    found = defaultdict(list)
    for node in nodes:
        for x in dict.fromkeys(node.reads()):
            found[x].append(node)
    return found


@dataclass(eq=False, repr=False)
class Module:
    """A whole ONNX model."""

    graph: Graph
    opsets: dict[str, int]
    functions: dict[tuple[str, str], onnx.FunctionProto]  # by op and overload
    header: onnx.ModelProto  # everything but the graph, the opsets and the functions
    # Each file that its weights were read from, and the model file that named it.
    weight_files: dict[Path, Path] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return self.opsets.get("", schemas.WORKING)

    def function(self, node: Node) -> onnx.FunctionProto | None:
        return self.functions.get((node.op, node.proto.overload if node.proto else ""))
