"""The builder's core: it types each new node, folds it, shares it, or hands it to a rule.

Every pass is a replay of one graph into a new builder. A subclass decides which nodes may stay
(`refuses`) and what replaces the others (`lower`).
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from legato.errors import ModelError, UnsupportedError, about_node
from legato.host.memory import collector_paused
from legato.ir import dims, dtypes, inference, lineage, primitives, traits
from legato.ir.control import Body, Changes, Subgraph, trace_subgraphs
from legato.ir.dims import Dim, Expr, Symbol
from legato.ir.graph import Graph, Node, Output
from legato.ir.simplify import simplified
from legato.ir.tensor import Tensor

_HEAVIEST_DIM = 64  # a dimension that takes more operations than this gets a symbol of its own
_DEEPEST = 48  # rules and functions within each other


@dataclass
class Scope:
    """One graph under construction. It sees what the enclosing scopes hold."""

    nodes: list[Node] = field(default_factory=list)
    shared: dict[Hashable, Any] = field(default_factory=dict)


class Emitter:
    # Whether replayed nodes that may stay are copied as they are, with no folding or sharing.
    verbatim = False
    # Whether what is computed from weights alone becomes a new weight.
    fold_weights = False
    # Whether floats of any dtype will be computed in float16, whose range formulas must keep to.
    in_halves = False

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.initializers: list[Tensor] = []
        self.origin = ""
        self.loop_changes: Changes | None = None  # while a Loop is traced
        self.objections: dict[Node, str] = {}  # to the nodes that had to stay
        self._constants = Scope()
        self._scopes = [Scope()]
        self._under_way: list[str] = []  # the ops that are being lowered, outermost first

    def refuses(self, node: Node) -> str | None:
        """Why a node may not stay. To judge its outputs, call `give_types` first."""
        return None

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        """Emit something equal to a node, or raise `UnsupportedError`."""
        raise UnsupportedError(f"there is no rule for {node.op}")

    def describe(self, node: Node) -> None:
        """Give types to the outputs of a node that is not a primitive."""

    def infer(self, node: Node) -> None:
        inference.infer(node, self.fold_weights)

    def give_types(self, node: Node) -> None:
        """Once, and emitting nothing. If and Loop get theirs later, as their bodies are traced."""
        if not node.is_typed:
            if _is_plain(node):
                self.infer(node)
            elif node.op not in traits.CONTROL_FLOW:
                self.describe(node)
            node.is_typed = True

    def input(self, name: str | None, dtype: Any, shape: Sequence[Dim] | None) -> Tensor:
        tensor = self._own(Tensor(None if dtype is None else np.dtype(dtype), shape, name))
        self.inputs.append(tensor)
        return tensor

    def initializer(self, name: str | None, value: np.ndarray) -> Tensor:
        tensor = self._own(Tensor.holding(value, name))
        tensor.pinned = value.dtype not in (dtypes.INT64, dtypes.BOOL) and not self.fold_weights
        self.initializers.append(tensor)
        return tensor

    def const(self, value: Any, dtype: Any = None) -> Tensor:
        """A constant. Without a dtype, ints and empty lists are int64 and floats float32."""
        array = np.asarray(value)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            dtype = np.float32 if array.dtype.kind == "f" and array.size else None
            dtype = dtype if array.size else np.int64
        if dtype is not None and array.dtype != dtype:
            if np.dtype(dtype) == object and array.dtype.kind in "biuf":
                raise UnsupportedError("its formula needs numbers, not strings")
            try:
                with np.errstate(over="ignore"):
                    array = array.astype(dtype)
            except OverflowError:
                raise ModelError(f"it needs the number {value}, too large for any tensor") from None
        key = array_key(array), lineage.sources(array)  # equal weights stay apart
        if key not in self._constants.shared:
            tensor = self._constants.shared[key] = self._own(Tensor.holding(array))
            tensor.node = Node("Constant", (), {"value": array}, (tensor,), origin=self.origin)
            self._constants.nodes.append(tensor.node)
        return self._constants.shared[key]

    def op(self, op: str, /, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """Emit a node in the newest opset's spelling. Attributes that are None are left out."""
        return self.ops(op, 1, *inputs, **attrs)[0]

    def ops(self, op: str, outputs: int, /, *inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
        """Emit a node that has several outputs."""
        return list(self.add(self.draft(op, outputs, *inputs, **attrs)))  # type: ignore[arg-type]

    def draft(self, op: str, outputs: int, /, *inputs: Tensor | None, **attrs: Any) -> Node:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        attrs = {
            name: tuple(value) if isinstance(value, list | range) else value
            for name, value in attrs.items()
            if value is not None
        }
        results = tuple(Tensor() for _ in range(outputs))
        return Node(op, inputs, attrs, results, origin=self.origin)  # type: ignore[arg-type]

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        """The node's results: its own outputs if it stays, or tensors that equal them."""
        objection = self.refuses(node)
        verbatim = verbatim and not objection
        key = None if objection else _key(node)
        if not verbatim and (earlier := self.recall(key)):
            return earlier
        if is_plain := _is_plain(node):
            self.give_types(node)
            if not verbatim and (shorter := self._shortcut(node)):
                return self.remember(key, shorter)
        if node.op == "If" and not verbatim and node.inputs[0].is_constant:
            return node.attrs["then_branch" if node.inputs[0].item() else "else_branch"]()
        if objection:
            try:
                return self._lower_within_limit(node)
            except UnsupportedError as error:
                node.refusal, self.objections[node] = error, objection
        if not is_plain:
            self.give_types(node)
            trace_subgraphs(self, node)
            if not verbatim and (constants := self._folded(node)):
                return self.remember(key, constants)
        self.attach(node)
        return self.remember(key, node.outputs)

    def _lower_within_limit(self, node: Node) -> Sequence[Tensor | None]:
        if len(ops := self._under_way) > _DEEPEST:
            circle = ops[len(ops) - 1 - ops[::-1].index(node.op) :] if node.op in ops else ops
            path = " -> ".join([*circle, node.op])
            raise ModelError(f"rules or functions rewrite each other in a circle: {path}")
        self._under_way.append(node.op)
        try:
            return self.lower(node)
        finally:
            self._under_way.pop()

    def attach(self, node: Node) -> None:
        for tensor in node.results():
            self._own(tensor).node = node
        self._scopes[-1].nodes.append(node)

    def _shortcut(self, node: Node) -> Sequence[Tensor | None] | None:
        if constants := self._folded(node):
            return constants
        shorter = simplified(self, node)  # type: ignore[arg-type]
        return None if shorter is None else [shorter]

    def _folded(self, node: Node) -> list[Tensor | None] | None:
        if not all(y.is_constant for y in node.results()):
            return None
        return [None if y is None else self._constant_for(y.value) for y in node.outputs]

    def _constant_for(self, value: np.ndarray) -> Tensor:
        is_weight = self.fold_weights and value.size > inference.SMALL
        return self.initializer(None, value) if is_weight else self.const(value)

    def _own(self, tensor: Tensor) -> Tensor:
        """Bind a tensor to this builder, and note that its sizes can be read from it."""
        tensor.g = self  # type: ignore[assignment]
        if tensor.known_shape and not dims.is_static(tensor.known_shape):
            shape = list(tensor.known_shape)
            for axis, dim in enumerate(shape):
                if isinstance(dim, Expr) and not self.can_compute(dim):
                    symbol = dim.symbol
                    shape[axis] = dim = dim if symbol and symbol.is_atom else dims.unknown()
                    self.remember(dim.symbol, (tensor, axis))
            tensor.known_shape = tuple(shape)
        if tensor.content is not None and not all(map(self.can_compute, tensor.content.flat)):
            tensor.content = None
        return tensor

    def can_compute(self, dim: Dim) -> bool:
        if not isinstance(dim, Expr):
            return True
        return dim.weight <= _HEAVIEST_DIM and all(self.recall(atom) for atom in dim.atoms)

    def source(self, atom: Symbol) -> tuple[Tensor, int]:
        """The tensor and axis whose size a symbol stands for."""
        if found := self.recall(atom):
            return found
        raise UnsupportedError(f"no tensor in scope has the size {atom}")

    def assume(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Record a shape that the caller knows `x` to have, where inference could not prove it."""
        known = x.known_shape or tuple(dims.unknown() for _ in shape)
        if len(known) != len(shape) or not all(
            a == b or not dims.is_static((a, b)) for a, b in zip(known, shape)
        ):
            raise ModelError(f"expected the shape {dims.show(shape)}, not {dims.show(known)}")
        if x.node is not None and x.node in self._scopes[-1].nodes[-16:]:
            better = zip(known, shape)
            x.known_shape = tuple(
                b if isinstance(a, Expr) and self.can_compute(b) else a for a, b in better
            )
            self._own(x)
        return x

    def recall(self, key: Hashable) -> Any:
        for scope in reversed(self._scopes):
            if key in scope.shared:
                return scope.shared[key]
        return None

    def remember(self, key: Hashable, value: Any) -> Any:
        if key is not None:
            self._scopes[-1].shared[key] = value
        return value

    @property
    def nodes(self) -> list[Node]:
        """The nodes of the graph under construction, less its constants."""
        return self._scopes[-1].nodes

    @contextlib.contextmanager
    def scope(self) -> Iterator[Scope]:
        self._scopes.append(Scope())
        try:
            yield self._scopes[-1]
        finally:
            self._scopes.pop()

    @contextlib.contextmanager
    def on_behalf_of(self, origin: str) -> Iterator[None]:
        """Name new nodes after a node of the user's, and say so in errors."""
        outer, self.origin = self.origin, origin
        try:
            with about_node(origin):
                yield
        finally:
            self.origin = outer

    def trace(self, body: Body, inputs: Sequence[Tensor]) -> Graph:
        """The graph of a function of tensors that have the types of `inputs`."""
        source = body.graph if isinstance(body, Subgraph) else None
        with self.scope() as scope:
            formal = [self._own(Tensor(x.known_dtype, x.known_shape)) for x in inputs]
            for new, old in zip(formal, source.inputs if source else ()):
                new.name, new.declared = old.name, old.declared
            outputs = [Output(None, y) for y in body(*formal)]
        if source:
            outputs = [old._replace(tensor=new.tensor) for old, new in zip(source.outputs, outputs)]
        return Graph(formal, outputs, scope.nodes, [], source.header if source else None).pruned()

    def adopt_inputs(self, graph: Graph) -> dict[Tensor, Tensor]:
        """Make a graph's inputs this builder's. Returns the mapping that `replay` takes."""
        mapping = {}
        for old in graph.inputs:
            new = mapping[old] = self.input(old.name, old.known_dtype, old.known_shape)
            new.declared, new.default = old.declared, old.default
            new.value, new.pinned = old.value, old.is_float
        return mapping

    @collector_paused()
    def replay(self, graph: Graph, mapping: dict[Tensor, Tensor]) -> list[Tensor]:
        """Emit a graph again. `mapping` gives its inputs, and gains all its other tensors."""
        for old in graph.initializers:
            if old not in mapping:
                key = ("initializer", old)
                if key not in self._constants.shared:
                    self._constants.shared[key] = self.initializer(old.name, old.numpy())
                    self._constants.shared[key].declared = old.declared
                mapping[old] = self._constants.shared[key]
        for node in graph.nodes:
            self.replay_node(node, mapping)
        return [mapping.get(output.tensor, output.tensor) for output in graph.outputs]

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        """A tensor that `mapping` lacks is this builder's own, as when a body is emitted twice."""
        bodies = {
            name: Subgraph(self, value, mapping, old.op == "Loop")
            for name, value in old.attrs.items()
            if isinstance(value, Graph)
        }
        node = Node(
            old.op,
            tuple(mapping.get(x, x) for x in old.inputs),
            old.attrs | bodies,
            tuple(None if y is None else Tensor(name=y.name) for y in old.outputs),
            old.opset, old.name, old.origin or self.origin, old.proto, old.defect,
        )  # fmt: skip
        for before, twin in zip(old.results(), node.results()):
            twin.declared = before.declared
        with self.on_behalf_of(node.origin):
            try:
                results = self.add(node, self.verbatim)
            except ModelError as error:
                if len(self._scopes) == 1:
                    raise
                # Exporters guard with If what is only valid for some shapes.
                node.refusal, results = error, node.outputs
                trace_subgraphs(self, node)
                self.attach(node)
            results = [*results, *[None] * (len(old.outputs) - len(results))]
            for index, (before, after) in enumerate(zip(old.outputs, results)):
                if before is not None:
                    if after is None:
                        raise UnsupportedError(f"output {index} of {old.op} is not supported")
                    mapping[before] = self._inherit(before, after)

    def _inherit(self, old: Tensor, new: Tensor) -> Tensor:
        """Carry a tensor's name over to its replacement, and the shape that a rule had assumed."""
        if new.name is None and old.name is not None and new.node is not None:
            new.name, new.declared = old.name, old.declared
            if old.node and new.node.op == old.node.op and new.node.name is None:
                new.node.name, new.node.proto = old.node.name, new.node.proto or old.node.notes()
        if old.known_shape is not None and not new.is_static and self.trusts_shapes:
            with contextlib.suppress(ModelError):
                self.assume(new, old.known_shape)
        return new

    # Whether the inputs have the shapes that the replayed graph was typed with.
    trusts_shapes = True

    def finish(self, outputs: Sequence[Output], like: Graph | None = None) -> Graph:
        """The graph that computes `outputs`, without dead nodes."""
        nodes = self._constants.nodes + self._scopes[0].nodes
        header = like.header if like else None
        return Graph(self.inputs, list(outputs), nodes, self.initializers, header).pruned()

    def rebuild(self, graph: Graph, mapping: dict[Tensor, Tensor] | None = None) -> Graph:
        """Replay a whole graph."""
        results = self.replay(graph, self.adopt_inputs(graph) if mapping is None else mapping)
        outputs = [old._replace(tensor=new) for old, new in zip(graph.outputs, results)]
        return self.finish(outputs, graph)


def array_key(array: np.ndarray) -> Hashable:
    """Equal for equal small arrays. A large one is known by its identity, so keep it alive."""
    if array.size > inference.SMALL or array.dtype == object:
        return id(array)
    return array.dtype, array.shape, array.tobytes()


def _is_plain(node: Node) -> bool:
    """Whether it is a primitive that its type rule can read."""
    is_readable = not (node.is_legacy or node.defect or node.op in traits.CONTROL_FLOW)
    return is_readable and primitives.is_primitive(node)


def _key(node: Node) -> Hashable:
    """Equal for nodes that give equal results; None for a node that must not be shared."""
    if node.op in traits.RANDOM or node.op == "Constant" or node.domain:
        return None
    attrs = []
    for name, value in sorted(node.attrs.items()):
        if isinstance(value, np.ndarray):
            value = array_key(value)
        elif not isinstance(value, int | float | str | tuple):
            return None
        attrs.append((name, value))
    wanted = tuple(y is not None for y in node.outputs)
    return node.op, node.is_legacy, node.inputs, tuple(attrs), wanted
