"""Subgraphs. Rules see one as a function of tensors; a node that stays holds it as a graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from legato.errors import ModelError
from legato.ir import dims, dtypes, traits
from legato.ir.graph import Graph, Node, Output
from legato.ir.tensor import Tensor

if TYPE_CHECKING:
    from legato.ir.emitter import Emitter

Body = Callable[..., Sequence[Tensor]]
# By Loop, the axes of each carried value that its body changes, or None where it changes the rank.
Changes = dict[Hashable, list[frozenset[int] | None]]


@dataclass
class Subgraph:
    """A graph with the outer tensors that it uses. Calling it emits its nodes."""

    g: Emitter
    graph: Graph
    outer: dict[Tensor, Tensor]
    is_loop_body: bool = False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"its body takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        g, given = self.g, dict(zip(self.graph.inputs, inputs))
        if not self.is_loop_body:
            return g.replay(self.graph, self.outer | given)
        # A Loop's counter and condition are scalars here, though a file may declare them as [1].
        for formal in self.graph.inputs[:2]:
            if formal.known_shape and given[formal].known_shape == ():
                given[formal] = g.op("Unsqueeze", given[formal], g.const(range(formal.rank)))
        results = g.replay(self.graph, self.outer | given)
        return [_scalar(g, going) for going in results[:1]] + results[1:]


def _scalar(g: Emitter, x: Tensor) -> Tensor:
    return g.op("Squeeze", x, g.const(range(x.rank))) if x.known_shape else x


def reads(node: Node) -> list[Tensor]:
    """`Node.reads` for a node whose bodies may still be functions."""
    bodies = [body for body in node.attrs.values() if isinstance(body, Subgraph)]
    return node.reads() + [body.outer.get(x, x) for body in bodies for x in body.graph.captures()]


def maker(value: Tensor) -> Node | None:
    """The node that made a value, behind any that only pass it on."""
    node = value.node
    while node and node.inputs and node.op in ("Identity", "Optional", "OptionalGetElement"):
        node = node.inputs[0].node
    return node


def is_list(x: Tensor) -> bool:
    if x.known_dtype is not None:
        return False
    is_declared = x.declared is not None and x.declared.type.HasField("sequence_type")
    return is_declared or ((node := maker(x)) is not None and node.op in traits.LIST_MAKERS)


def passes_lists(node: Node) -> bool:
    """Whether it is a Loop that carries a sequence, or an If that gives one."""
    if node.op == "Loop":
        return any(x is not None and is_list(x) for x in node.inputs[2:])
    bodies = (body for body in node.attrs.values() if isinstance(body, Subgraph))
    return node.op == "If" and any(
        is_list(body.outer.get(y.tensor, y.tensor)) for body in bodies for y in body.graph.outputs
    )


def trace_subgraphs(g: Emitter, node: Node) -> bool:
    """Turn a node's functions into graphs. Returns whether that also gave its outputs' types."""
    if node.op == "If":
        results = _trace_if(g, node)
    elif node.op == "Loop":
        results = _trace_loop(g, node)
    else:
        for name, body in node.attrs.items():
            if isinstance(body, Subgraph):
                node.attrs[name] = g.trace(body, _body_inputs(node, body.graph))
        return False
    if len(results) < len(node.outputs):
        raise ModelError(f"its body gives {len(results)} results for {len(node.outputs)} outputs")
    for output, result in zip(node.outputs, results):
        if output is not None:
            output.known_dtype, output.known_shape = result.known_dtype, result.known_shape
    return True


def _body_inputs(node: Node, body: Graph) -> list[Tensor]:
    """Their types: for a Scan, its state and one row of each other input; else as declared."""
    if node.op != "Scan" or node.is_legacy or any(x.known_shape is None for x in node.inputs):
        return body.inputs
    count = node.attrs["num_scan_inputs"]
    scanned = zip(node.inputs[-count:], node.attrs.get("scan_input_axes") or [0] * count)
    rows = [Tensor(x.known_dtype, dims.replaced(x.shape, axis)) for x, axis in scanned]
    return [*node.inputs[:-count], *rows]


def _either(a: Tensor, b: Tensor) -> Tensor:
    """The type that covers both."""
    dtype = b.known_dtype if a.known_dtype is None else a.known_dtype
    if a.known_shape is None or b.known_shape is None or a.rank != b.rank:
        return Tensor(dtype)
    return Tensor(dtype, [n if n == m else dims.unknown() for n, m in zip(a.shape, b.shape)])


def _trace_if(g: Emitter, node: Node) -> list[Tensor]:
    branches = []
    for name in ("else_branch", "then_branch"):
        node.attrs[name] = g.trace(node.attrs[name], [])
        branches.append([output.tensor for output in node.attrs[name].outputs])
    if node.inputs[0].value is not None:
        return branches[bool(node.inputs[0].item())]
    return [_either(a, b) for a, b in zip(*branches, strict=True)]


def _trace_loop(g: Emitter, node: Node) -> list[Tensor]:
    """Assume that the carried shapes stay, and give up each size that the body changes.

    An inner Loop is traced again with each attempt at an outer one. It starts from what it had
    given up before, or the work would double with each level.
    """
    outer, initial = g.loop_changes, node.inputs[2:]
    node.inputs = (*(x if x is None else _scalar(g, x) for x in node.inputs[:2]), *initial)
    g.loop_changes = known = {} if outer is None else outer
    key = (node.origin, *(x.known_shape and x.rank for x in initial))
    changes = known.get(key) or [frozenset()] * len(initial)
    try:
        while True:
            carried = list(map(_loosened, initial, changes))
            inputs = [Tensor(dtypes.INT64, ()), Tensor(dtypes.BOOL, ()), *carried]
            graph = g.trace(node.attrs["body"], inputs)
            _, *results = (output.tensor for output in graph.outputs)
            if len(results) < len(carried):
                raise ModelError(f"its body gives back {len(results)} of {len(carried)} values")
            found = list(map(_changed_axes, graph.inputs[2:], results, changes))
            if found == changes:
                break
            changes = known[key] = found
    finally:
        g.loop_changes = outer
    node.attrs["body"] = graph
    steps = _trip_count(node)
    return carried + [_stack_of(y, steps) for y in results[len(carried) :]]


def _trip_count(loop: Node) -> dims.Dim:
    """A new symbol, unless the count is known and no condition can end the loop early."""
    body, count, start = loop.attrs["body"], loop.input(0), loop.input(1)
    going = body.outputs[0].tensor.behind({"Identity"})
    conditions = (x for x in (start, going) if x is not None and x is not body.inputs[1])
    is_counted = all(x.value is not None and x.item() for x in conditions)
    if count is None or not is_counted or (count.value is None and count.content is None):
        return dims.unknown()
    return dims.maximum(count.dims()[0], 0)


def _stack_of(row: Tensor, steps: dims.Dim) -> Tensor:
    return Tensor(row.known_dtype, None if row.known_shape is None else (steps, *row.shape))


def _loosened(x: Tensor, axes: frozenset[int] | None) -> Tensor:
    if axes is None or x.known_shape is None:
        return Tensor(x.known_dtype)
    shape = [dims.unknown() if axis in axes else n for axis, n in enumerate(x.shape)]
    return Tensor(x.known_dtype, shape)


def _changed_axes(old: Tensor, new: Tensor, axes: frozenset[int] | None) -> frozenset[int] | None:
    if axes is None or old.known_shape is None:
        return axes
    if new.known_shape is None or new.rank != old.rank:
        return None
    return axes.union(axis for axis, n in enumerate(old.shape) if n != new.shape[axis])


class LoopHistory:
    """The state that each step of an emitted Loop began with, as new outputs of that Loop."""

    def __init__(self, g: Emitter, loop: Node) -> None:
        self.g, self.loop = g, loop
        counter, _, *state = loop.attrs["body"].inputs
        self.steps = _trip_count(loop)
        if not g.can_compute(self.steps):
            numbers = self._stack(counter)
            self._add_output(counter, numbers)
            self.steps = numbers.shape[0]
        self.stacks = {x: self._stack(x) for x in state}

    def keep(self, used: Container[Tensor]) -> None:
        """Make the Loop write those stacks that turned out to be of use."""
        for x, stack in self.stacks.items():
            if stack in used:
                self._add_output(x, stack)

    def _stack(self, x: Tensor) -> Tensor:
        stack = self.g._own(_stack_of(x, self.steps))
        stack.node = self.loop
        return stack

    def _add_output(self, x: Tensor, stack: Tensor) -> None:
        outputs = self.loop.attrs["body"].outputs
        unnamed = [None] * (len(outputs) - 1 - len(self.loop.outputs))
        self.loop.outputs = (*self.loop.outputs, *unnamed, stack)
        outputs.append(Output(None, x))
