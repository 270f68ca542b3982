"""Lowers a graph for the runtime, so that every size is an expression over the run's numbers.

Where a shape depends on data, only the nodes before it can be planned. The others are handed back
as a graph of their own, to be specialized in turn when that data is known.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import (
    Dim,
    Graph,
    Module,
    Node,
    Tensor,
    Window,
    dims,
    dtypes,
    inference,
    needed,
    primitives,
    traits,
)
from legato.ir.dims import Symbol
from legato.ir.signatures import operand_dtypes
from legato.ir.tensor import UnknownValue
from legato.lowerings import registry
from legato.lowerings.lowerer import Lowerer, refusal
from legato.lowerings.rules.control.lists import PACKED, ROWS
from legato.lowerings.rules.windows.transposed_convolution import check_operands, spoils_padding
from legato.runtime import quantized, recipes
from legato.runtime.encodings import WEIGHT, EncodedWeight
from legato.runtime.ops.pooling import WINDOW_SUMS
from legato.runtime.parameters import (
    LARGEST_PARAMETER,
    NUMBERS,
    SIZES,
    exact_shape,
    parameters,
)
from legato.runtime.shortcuts import SHORTCUTS
from legato.runtime.sizes import Guards
from legato.runtime.translating.translator import LISTED
from legato.runtime.weights import Share

# Beside the primitives, the runtime has these.
NATIVE = {"Abs", "ConvTranspose", "LessOrEqual", "MaxPool", "Or", "ReduceMin", "Relu"}
# Their readers look through them, so they need no plan.
_LOOKED_THROUGH = ("Optional", "SequenceConstruct", "SequenceEmpty", ROWS, PACKED)
_EXACT_IN_FLOAT32 = 2**24


@dataclass
class Specialized:
    planned: list[Node]
    loops: list[Node]  # whose inputs are planned, but not all shapes within
    later: list[Node]
    decisive: list[Tensor]  # planned tensors whose values the later nodes need for their shapes
    results: list[Tensor]


class Outdated(Exception):
    """Sizes have proved to be equal, so early in the graph that it pays to begin again at once."""


class Specializer(Lowerer):
    fold_weights = True
    trusts_shapes = False

    def __init__(
        self,
        module: Module,
        shared: Share,
        guards: Guards,
        meanings: Mapping[Symbol, Dim],
        early: Iterable[Node] = (),
    ) -> None:
        """`meanings` are those of the symbols that the graph has from an earlier stage.

        At the `early` nodes, it may raise `Outdated`.
        """
        super().__init__(module)
        self.shared, self.guards, self.meanings = shared, guards, meanings
        self._early, self._learned = set(early), len(guards.learned)
        self.waiting: set[Tensor] = set()
        self.dequantized: dict[Tensor, Sequence[Tensor]] = {}  # the inputs of the node of each

    # Which nodes stay

    def refuses(self, node: Node) -> str | None:
        if registry.has_user_lowering(node.op):
            return "it has a user's rule"
        if node.op in (*quantized.OPS, WINDOW_SUMS) and node.proto is None:
            return None
        if node.op in NATIVE and _reads_only_weights(node):
            return "its formula is folded once for all plans"
        if node.op == "ConvTranspose" and spoils_padding(node.inputs[1]):
            return "its kernel multiplies the weights with a border of zeros"
        if node.op in NATIVE or (primitives.is_primitive(node) and node.op not in SHORTCUTS):
            return super().refuses(node) or _foreign_kind(node)
        return f"the runtime has no kernel for this {node.op_type}"

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        is_plain = _is_plain(node)
        while True:
            try:
                if node.op in SHORTCUTS and is_plain:
                    return registry.Rule(SHORTCUTS[node.op], 0)(self, node) or ()
                return super().lower(node)
            except UnknownValue as error:
                x = error.tensor
                if x in node.inputs and x.made_by(WEIGHT):
                    node.inputs = tuple(self._decoded(x) if y is x else y for y in node.inputs)
                    continue
                if not self._holds_sizes(x):
                    raise
                x.learn(self._as_numbers(x))

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        if node.op == "Range" and (counted := self._in_integers(node)):
            return counted
        for table, prepare in ((SIZES, self._as_sizes), (NUMBERS, self._as_numbers)):
            if node.op in table and not node.is_legacy:
                inputs, where = list(node.inputs), table[node.op]
                inputs[where] = [x if x is None else prepare(x) for x in inputs[where]]
                if node.op in ("Reshape", "Expand", "TopK"):
                    inputs[where] = map(self._as_shape, inputs[where])
                node.inputs = tuple(inputs)
        if not _is_plain(node):
            return super().add(node)
        if (narrower := quantized.rewritten(self, node)) is not None:
            return [narrower]
        if node.op != "Shape" and (node.op in NATIVE or primitives.is_primitive(node)):
            node.inputs = tuple(
                x if quantized.is_read_encoded(node, index) else self._decoded(x)
                for index, x in enumerate(node.inputs)
            )
        results = super().add(node)
        if node.op == "DequantizeLinear" and results[0] is not None and None not in node.inputs:
            self.dequantized[results[0]] = node.inputs
        return results

    def _decoded(self, x: Tensor) -> Tensor:
        if (weight := EncodedWeight.of(x)) is None:
            return x
        y: Any = super().add(self.draft(weight.op, 1, *weight.inputs, **dict(weight.attrs)))[0]
        return y.mT if weight.is_transposed else y

    def replay(self, graph: Graph, mapping: dict[Tensor, Tensor]) -> list[Tensor]:
        return list(map(self._decoded, super().replay(graph, mapping)))

    def _as_sizes(self, x: Tensor) -> Tensor:
        return self.const(x.value) if x.pinned and x.value is not None else x

    def _as_numbers(self, x: Tensor) -> Tensor:
        if not self._holds_sizes(x):
            return self._as_sizes(x)
        return self.listed(map(dims.pinned, x.dims()), x.shape, x.dtype)

    def _as_shape(self, x: Tensor) -> Tensor:
        """In a shape, 1, 0 and -1 mean something of their own."""
        if not self._holds_sizes(x):
            return x
        return self.listed(map(self.guards.settled, x.dims()), x.shape, x.dtype)

    def _in_integers(self, node: Node) -> list[Tensor] | None:
        """Exporters count to a size in floats, where it is only a number."""
        if len(node.inputs) != len(("start", "limit", "delta")) or None in node.inputs:
            return None
        start, limit, delta = node.inputs
        size = limit.behind({"Cast"})
        if limit.known_dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or size.content is None:
            return None
        is_direct = limit.node is not None and limit.node.inputs[0] is size
        is_whole = (x.value is not None and x.item() % 1 == 0 for x in (start, delta))
        if not is_direct or not all(is_whole):
            return None
        bounds = [int(start.item()), size.dims()[0], int(delta.item())]
        is_exact = (-_EXACT_IN_FLOAT32 < n < _EXACT_IN_FLOAT32 for n in bounds)
        if not self._knows(bounds) or not all(is_exact):
            return None
        return [self.op("Range", *map(self.size, bounds)).astype(limit.dtype)]

    # Sizes

    def _knows(self, sizes: Iterable[Dim]) -> bool:
        return all(map(self.guards.knows, sizes))

    def _holds_sizes(self, x: Tensor) -> bool:
        return x.content is not None and self._knows(x.dims())

    def is_sized(self, x: Tensor) -> bool:
        return x.known_dtype is not None and x.known_shape is not None and self._knows(x.shape)

    def listed(self, sizes: Iterable[Dim], shape: Sequence[Dim], dtype: Any) -> Tensor:
        """Sizes as a tensor, which costs nothing unless a kernel reads it."""
        content = np.array(list(sizes), object).reshape(shape)
        if dims.is_static(content.flat):
            return self.const(content.astype(dtype))
        key = (LISTED, dtype, tuple(shape), *content.flat)
        if (y := self.recall(key)) is None:
            y = self.remember(key, Tensor(np.dtype(dtype), shape))
            y.content = content
            self.attach(Node(LISTED, (), {}, (y,), origin=self.origin))
        return y

    def sizes(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(shape)
        if self._knows(shape):
            return self.listed(shape, [len(shape)], dtypes.INT64)
        return super().sizes(shape)

    def can_compute(self, dim: Dim) -> bool:
        return self.guards.knows(dim) or super().can_compute(dim)

    def recall(self, key: Hashable) -> Any:
        """A symbol of the run is read from a tensor that exists only to have it as its size."""
        if isinstance(key, Symbol) and self.guards.knows(size := dims.polynomial({(key,): 1})):
            source = Tensor(dtypes.BOOL, [size])
            source.g = self
            return source, 0
        return super().recall(key)

    def assume(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """What a rule knows of valid models is checked, wherever it can be."""
        if not self.is_sized(x):
            return super().assume(x, shape)
        if x.rank != len(shape) or False in map(dims.equal, x.shape, shape):
            raise ModelError(f"expected the shape {dims.show(shape)}, not {dims.show(x.shape)}")
        return x

    def _shortcut(self, node: Node) -> Sequence[Tensor | None] | None:
        """A gradient sums over what might have been broadcast. Mostly it turns out not to be."""
        x, y = node.input(0), node.output
        is_sum = node.op == "ReduceSum" and x is not None and all(map(self.is_sized, (x, y)))
        if is_sum and x is not None and x.size == y.size != 0:
            return [self.reshape(x.behind(traits.RESHAPES), y.shape)]
        return super()._shortcut(node)

    def _folded(self, node: Node) -> list[Tensor | None] | None:
        y = node.outputs[0] if len(node.outputs) == 1 else None
        if y is not None and self._holds_sizes(y):
            return [self.listed(y.dims(), y.shape, y.dtype)]
        return super()._folded(node)

    # Types

    def infer(self, node: Node) -> None:
        reads_only_weights = _reads_only_weights(node)
        inference.infer(node, fold_weights=not reads_only_weights)
        if reads_only_weights and node.op != "Expand" and node.output.value is None:
            arrays = [None if x is None else x.numpy() for x in node.inputs]
            attrs = tuple(node.attrs.items())
            for index, y in enumerate(node.outputs):
                if (value := self.shared(recipes.fold, node.op, attrs, index, *arrays)) is not None:
                    y.learn(Tensor.holding(value))
        # Whether these get folded would depend on their size, and so would the kernels to compile.
        if node.op in ("Range", "Expand"):
            node.output.pinned = True
        if node.inputs and not all(x.is_static and x.content is None for x in node.reads()):
            if all(map(self.is_sized, node.reads())) and all(x.is_known for x in parameters(node)):
                node.output.known_shape = exact_shape(node)
            self._settle(node)

    def describe(self, node: Node) -> None:
        """The formulas of ops with windows would ask more of the sizes than their kernels do."""
        if node.op in quantized.OPS and node.proto is None:
            return quantized.describe(self, node)
        is_window = node.op in ("MaxPool", "ConvTranspose") and node.refusal is None
        is_window = is_window and not node.inputs[0].is_static
        is_own = node.op == WINDOW_SUMS and node.proto is None
        if not is_own and not (is_window and all(map(self.is_sized, node.reads()))):
            return super().describe(node)
        x = node.inputs[0]
        if node.op != "ConvTranspose":
            sizes = Window.for_pooling(x.shape[2:], **node.attrs).output(x.shape[2:])
            shape = (*x.shape[:2], *sizes)
        else:
            w, group = node.inputs[1], node.attrs.get("group", 1)
            check_operands(x, w, node.input(2), group)
            sizes = Window.for_transposed(x.shape[2:], w.shape[2:], **node.attrs)[1]
            shape = (x.shape[0], w.shape[1] * group, *sizes)
        for y, dtype in zip(node.outputs, (x.dtype, dtypes.INT64)):
            if y is not None:
                y.known_dtype, y.known_shape = dtype, shape

    def _settle(self, node: Node) -> None:
        for y in node.results():
            if y.known_shape and not dims.is_static(y.shape):
                y.known_shape = tuple(map(self.guards.settled, y.shape))
                if any(isinstance(n, int) and n < 0 for n in y.shape):
                    raise ModelError("its result would have a negative size")

    # What has to wait

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old in self._early and len(self.guards.learned) > self._learned:
            raise Outdated
        if old.op == LISTED:
            sizes = [dims.substituted(n, self.meanings) for n in old.output.dims()]
            mapping[old.output] = self.listed(sizes, old.output.shape, old.output.dtype)
        elif old.subgraphs() or self.waiting.isdisjoint(mapping.get(x, x) for x in old.inputs):
            super().replay_node(old, mapping)
        else:
            outputs = tuple(None if y is None else Tensor(name=y.name) for y in old.outputs)
            inputs = tuple(mapping.get(x, x) for x in old.inputs)
            pairs = zip(old.outputs, outputs)
            mapping.update((x, y) for x, y in pairs if x is not None and y is not None)
            self.attach(replace(old, inputs=inputs, outputs=outputs, refusal=None))

    def attach(self, node: Node) -> None:
        self._settle(node)
        super().attach(node)
        if not self.waiting.isdisjoint(node.reads()) or self._must_wait(node):
            self.waiting.update(node.results())

    def _must_wait(self, node: Node) -> bool:
        if node.op in _LOOKED_THROUGH:
            return False
        if node.refusal is not None or not all(map(self.is_sized, node.results())):
            return True
        if node.op in traits.CONTROL_FLOW:
            return not all(map(self._fits_in_table, node.subgraphs()))
        return not all(x.is_known for x in parameters(node))

    def _fits_in_table(self, body: Graph) -> bool:
        tensors = [*body.tensors(), *(output.tensor for output in body.outputs)]
        is_plain = all(self.is_sized(x) and x.dtype in dtypes.ORDINARY for x in tensors)
        return self.guards.is_symbolic and is_plain and self.waiting.isdisjoint(tensors)

    def specialize(self, graph: Graph, mapping: dict[Tensor, Tensor]) -> Specialized:
        results = self.replay(graph, mapping)
        parts = Specialized([], [], [], [], results)
        late: set[Tensor] = set()
        stuck = []
        for node in needed(self.nodes, results)[0]:
            is_first = late.isdisjoint(node.reads())
            if is_first and self.waiting.isdisjoint(node.outputs) and node.refusal is None:
                parts.planned.append(node)
                continue
            late.update(node.results())
            decisive = self._decisive(node) if is_first else []
            if is_first and node.op == "Loop" and node.refusal is None and not decisive:
                parts.loops.append(node)
                continue
            parts.later.append(node)
            parts.decisive += decisive
            if is_first and not decisive:
                stuck.append(node)
        if stuck and not parts.loops and not parts.decisive:
            self._give_up(stuck)
        return parts

    def _decisive(self, node: Node) -> list[Tensor]:
        """The inputs whose values would let a node be planned."""
        candidates = parameters(node) or node.inputs
        if node.op == "Loop" and node.refusal is None:
            candidates = node.inputs[:2] if self._fits_in_table(node.attrs["body"]) else ()
        unknown = [x for x in candidates if x is not None and not x.is_known and self.is_sized(x)]
        if isinstance(node.refusal, UnknownValue) and node.refusal.tensor in unknown:
            return [node.refusal.tensor]
        return [x for x in unknown if x.size <= LARGEST_PARAMETER]

    def _give_up(self, stuck: list[Node]) -> None:
        for node in stuck:
            if node.refusal is None:
                raise ModelError("the shape of its result cannot be found").at(node.origin)
        raise refusal("cannot run the model", self, stuck)


def _is_plain(node: Node) -> bool:
    return not (node.is_legacy or node.defect or registry.has_user_lowering(node.op))


def _foreign_kind(node: Node) -> str | None:
    """A kernel takes any width of the kinds of numbers that its op is defined for, and no other."""
    for formal, dtype in operand_dtypes(node) if node.op != "Erf" else ():  # it once took integers
        if dtype not in formal.allowed and dtype in dtypes.ORDINARY:
            kind = next(k for k in (dtypes.FLOATS, dtypes.INTEGERS, {dtype}) if dtype in k)
            if formal.allowed.isdisjoint(kind):
                return f"{node.op} takes no {dtype} there"
    return None


def _reads_only_weights(node: Node) -> bool:
    given = [x for x in node.inputs if x is not None]
    return all(x.is_constant for x in given) and any(x.size > inference.SMALL for x in given)
