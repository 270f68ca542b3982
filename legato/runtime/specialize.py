"""Lowers a graph for the runtime, given its inputs' shapes, and folds all shape arithmetic.

Where a shape depends on data, only the nodes before it become static. The others are handed back
as a graph of their own, to be specialized in turn when that data is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from legato.errors import ModelError
from legato.ir import Graph, Module, Node, Tensor, dtypes, inference, primitives, traits
from legato.ir.emitter import array_key
from legato.ir.graph import needed
from legato.ir.tensor import UnknownValue
from legato.legalize import registry
from legato.legalize.driver import refusal
from legato.legalize.lowerer import Lowerer
from legato.legalize.signatures import operand_dtypes
from legato.runtime.shortcuts import SHORTCUTS

# Beside the primitives, the runtime has these.
NATIVE = {"Abs", "ConvTranspose", "LessOrEqual", "MaxPool", "Or", "ReduceMin", "Relu"}
ON_HOST = ("NonZero", "Loop")  # run between two plans, since their results' shapes are not known
# For each op, the inputs that a plan needs as numbers.
_PARAMETERS = {op: slice(1, None) for op in (*traits.RESHAPES, "Expand", "Slice", "TopK")}
_PARAMETERS |= {f"Reduce{kind}": slice(1, None) for kind in ("Sum", "Prod", "Max", "Min")}
_PARAMETERS |= {"Pad": slice(1, 2), "Range": slice(None), "If": slice(None)}
_LARGEST_PARAMETER = 64


@dataclass
class Specialized:
    static: list[Node]
    on_host: list[Node]  # their inputs are static
    later: list[Node]
    decisive: list[Tensor]  # static tensors whose values the later nodes need as constants
    results: list[Tensor]


class Specializer(Lowerer):
    fold_weights = True

    def __init__(self, module: Module, shared: Callable[..., Any]) -> None:
        super().__init__(module)
        self.shared = shared
        self.waiting: set[Tensor] = set()

    def refuses(self, node: Node) -> str | None:
        if registry.has_user_lowering(node.op):
            return "it has a user's rule"
        if node.op in NATIVE and _reads_only_weights(node):
            return "its formula is folded once for all plans"
        if node.op in NATIVE or primitives.is_primitive(node):
            return super().refuses(node) or _foreign_kind(node)
        return f"the runtime has no kernel for this {node.op_type}"

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        is_plain = not (node.is_legacy or node.defect or registry.has_user_lowering(node.op))
        if node.op in SHORTCUTS and is_plain:
            return registry.Rule(SHORTCUTS[node.op], 0)(self, node) or ()
        return super().lower(node)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        if node.op in _PARAMETERS and not node.is_legacy:
            inputs, where = list(node.inputs), _PARAMETERS[node.op]
            inputs[where] = [self.const(x.value) if _is_pinned(x) else x for x in inputs[where]]
            node.inputs = tuple(inputs)
        return super().add(node)

    def infer(self, node: Node) -> None:
        if _reads_only_weights(node):
            return self._fold_weights(node, node.reads())
        super().infer(node)
        # Whether these get folded would depend on their size, and so would the kernels to compile.
        if node.op in ("Range", "Expand"):
            node.output.pinned = True

    def _fold_weights(self, node: Node, given: list[Tensor]) -> None:
        def fold() -> tuple[list[Tensor], list[Any]]:
            inference.infer(node, fold_weights=node.op != "Expand")
            known = [Tensor() for _ in node.outputs]
            for twin, y in zip(known, node.outputs):
                twin.learn(y)
            return known, [x.value for x in given]  # the key holds their identities

        key = (node.op, repr(node.attrs), *(array_key(x.numpy()) for x in given))
        for y, known in zip(node.outputs, self.shared(key, fold)[0]):
            y.learn(known)

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old.subgraphs() or self.waiting.isdisjoint(mapping.get(x, x) for x in old.inputs):
            return super().replay_node(old, mapping)
        outputs = tuple(None if y is None else Tensor(name=y.name) for y in old.outputs)
        inputs = tuple(mapping.get(x, x) for x in old.inputs)
        mapping.update(
            (x, y) for x, y in zip(old.outputs, outputs) if x is not None and y is not None
        )
        return self.attach(replace(old, inputs=inputs, outputs=outputs, refusal=None))

    def attach(self, node: Node) -> None:
        super().attach(node)
        if node.op == "SequenceConstruct":  # its readers look through it
            waits = False
        else:
            waits = node.op in ("If", *ON_HOST) or node.refusal is not None
            waits = waits or not all(y.is_static for y in node.results())
        if waits or not self.waiting.isdisjoint(node.inputs):
            self.waiting.update(node.results())

    def specialize(self, graph: Graph, mapping: dict[Tensor, Tensor]) -> Specialized:
        results = self.replay(graph, mapping)
        parts = Specialized([], [], [], [], results)
        late: set[Tensor] = set()
        stuck = []
        for node in needed(self.nodes, results)[0]:
            is_first = late.isdisjoint(node.reads())
            if is_first and self.waiting.isdisjoint(node.outputs) and node.refusal is None:
                parts.static.append(node)
                continue
            late.update(node.results())
            if is_first and node.op in ON_HOST and node.refusal is None:
                parts.on_host.append(node)
                continue
            parts.later.append(node)
            if is_first and (decisive := _decisive(node)):
                parts.decisive += decisive
            elif is_first:
                stuck.append(node)
        if stuck and not parts.on_host and not parts.decisive:
            self._give_up(stuck)
        return parts

    def _give_up(self, stuck: list[Node]) -> None:
        for node in stuck:
            if node.refusal is None:
                raise ModelError(f"{node.label}: the shape of its result cannot be found")
        raise refusal("cannot run the model", self, stuck)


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


def _is_pinned(x: Tensor | None) -> bool:
    return x is not None and x.pinned and x.value is not None


def _decisive(node: Node) -> list[Tensor]:
    """The inputs whose values would let a node be specialized."""
    candidates = node.inputs[_PARAMETERS.get(node.op, slice(None))]
    unknown = [x for x in candidates if x is not None and x.value is None and x.is_static]
    if isinstance(node.refusal, UnknownValue) and node.refusal.tensor in unknown:
        return [node.refusal.tensor]
    return [x for x in unknown if x.size <= _LARGEST_PARAMETER]
