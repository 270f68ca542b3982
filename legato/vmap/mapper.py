"""Emits a graph for all samples at once. What depends on no mapped tensor is emitted as it is.

A node with no batching rule is lowered for one sample, and that lowering is mapped in turn. Where
a sample's values decide a shape, no rule can serve, so the rest of the graph runs in a Loop.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from legato.errors import ModelError, UnsupportedError
from legato.ir import Dim, Graph, Node, Tensor, dtypes, traits
from legato.ir.control import Body, Subgraph
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import has_user_lowering
from legato.vmap.rules import RULES, BatchedNode, Sampled


def vmap(g: Lowerer, function: Body, batches: Sequence[Tensor]) -> list[Tensor]:
    """`function` of each sample of the `batches`, with its results stacked."""
    graph = g.trace(function, [Tensor(x.dtype, x.shape[1:]) for x in batches])
    given = {formal: Sampled(x, True) for formal, x in zip(graph.inputs, batches)}
    return Mapper(g, batches[0].shape[0]).whole(graph, given)


class Mapper:
    def __init__(self, g: Lowerer, count: Dim) -> None:
        self.g, self.count = g, count
        self._under_way: list[str] = []  # the ops that are being lowered

    def whole(self, graph: Graph, given: dict[Tensor, Sampled]) -> list[Tensor]:
        """The graph's outputs, each with the axis of samples."""
        values = self._with_initializers(graph, given)
        results = [output.tensor for output in graph.outputs]
        for index, node in enumerate(graph.nodes):
            try:
                self._emit(node, values)
            except UnsupportedError:
                self._one_by_one(graph.nodes[index:], results, values)
                break
        return [_found(values, y).for_each(self.count) for y in results]

    def _with_initializers(self, graph: Graph, given: Any) -> dict[Tensor, Sampled]:
        made: dict[Tensor, Tensor] = {}
        missing = [x for x in graph.initializers if x not in given]
        self.g.replay(Graph([], [], [], missing), made)
        return given | {old: Sampled(new, False) for old, new in made.items()}

    def _inner(self, graph: Graph, given: dict[Tensor, Sampled]) -> list[Sampled]:
        values = self._with_initializers(graph, given)
        for node in graph.nodes:
            self._emit(node, values)
        return [_found(values, output.tensor) for output in graph.outputs]

    def _emit(self, node: Node, values: dict[Tensor, Sampled]) -> None:
        read = {x: _found(values, x) for x in node.reads()}
        if not any(x.is_mapped for x in read.values()):
            mapping = {old: new.tensor for old, new in read.items()}
            self.g.replay_node(node, mapping)
            values.update((y, Sampled(mapping[y], False)) for y in node.results())
            return
        with self.g.on_behalf_of(node.origin or self.g.origin):
            results = self._mapped(node, read)
        for y, result in zip(node.outputs, results):
            if y is not None:
                values[y] = result
                if result.is_mapped and y.known_shape is not None:
                    with contextlib.suppress(ModelError):
                        self.g.assume(result.tensor, (self.count, *y.shape))

    def _mapped(self, node: Node, read: dict[Tensor, Sampled]) -> Sequence[Sampled]:
        operands = [None if x is None else read[x] for x in node.inputs]
        if node.op in traits.CONTROL_FLOW:
            return (self._branch if node.op == "If" else self._loop)(node, operands, read)
        if node.is_legacy or node.defect or has_user_lowering(node.op):
            return self._lowered(node, read)
        if node.op == "Shape":
            sizes = read[node.inputs[0]].shape[node.attrs.get("start") : node.attrs.get("end")]
            return [Sampled(self.g.sizes(sizes), False)]
        rule, maps = RULES.get(node.op, (None, ()))
        if rule and all(i in maps for i, x in enumerate(operands) if x and x.is_mapped):
            results = rule(BatchedNode(self.g, node, operands, self.count))
            if results is not None:
                return [Sampled(y, True) for y in results]
        return self._lowered(node, read)

    def _lowered(self, node: Node, read: dict[Tensor, Sampled]) -> list[Sampled]:
        g, mapped = self.g, {old: x for old, x in read.items() if x.is_mapped}
        attempts = self._under_way.count(node.op)
        if attempts > 1:
            raise UnsupportedError(f"no rule rewrites this {node.op_type}")
        wanted = [index for index, y in enumerate(node.outputs) if y is not None]

        def lowering(*samples: Tensor) -> list[Any]:
            given = {old: x.tensor for old, x in read.items()} | dict(zip(mapped, samples))
            bodies = {
                k: Subgraph(g, v, given) for k, v in node.attrs.items() if isinstance(v, Graph)
            }
            outputs = tuple(None if y is None else Tensor() for y in node.outputs)
            inputs: Any = tuple(map(given.get, node.inputs))
            results = g.lower(
                replace(node, inputs=inputs, outputs=outputs, attrs=node.attrs | bodies)
            )
            if wanted[-1] >= len(results) or any(results[index] is None for index in wanted):
                raise UnsupportedError(f"an output of {node.op} is not supported")
            return [results[index] for index in wanted]

        g.unwanted = node.op if attempts else None  # a rule may stop at another form of its op
        try:
            graph = g.trace(lowering, [Tensor(x.tensor.dtype, x.shape) for x in mapped.values()])
        finally:
            g.unwanted = None
        self._under_way.append("" if node.is_legacy else node.op)
        try:
            found = self._inner(graph, dict(zip(graph.inputs, mapped.values())))
        finally:
            self._under_way.pop()
        results = dict(zip(wanted, found))
        return [results.get(index) for index in range(len(node.outputs))]  # type: ignore[misc]

    def _branch(self, node: Node, operands: list[Any], read: Any) -> list[Sampled]:
        """If the samples may differ in their conditions, both branches are computed."""
        (condition,), g = operands, self.g
        bodies = [node.attrs[name] for name in ("then_branch", "else_branch")]
        if not condition.is_mapped:

            def stacked(body: Graph) -> list[Tensor]:
                return [y.for_each(self.count) for y in self._inner(body, read)]

            results = g.cond(
                condition.tensor, len(node.outputs), *(partial(stacked, x) for x in bodies)
            )
            return [Sampled(y, True) for y in results]
        with g.scope():
            first, second = (self._inner(body, read) for body in bodies)
        if any(a.shape != b.shape for a, b in zip(first, second)):
            raise UnsupportedError("its branches may differ in shape")
        holds = condition.tensor.reshape(self.count)
        then = self._guarded(bodies[0], holds, read, first)
        otherwise = self._guarded(bodies[1], g.op("Not", holds), read, first)
        return [
            Sampled(g.where(g.unsqueeze(holds, range(1, a.rank)), a, b), True)
            for a, b in zip(then, otherwise)
        ]

    def _guarded(self, body: Graph, takes: Tensor, read: Any, like: list[Sampled]) -> list[Tensor]:
        """A branch for the whole batch, in which a sample that takes it replaces those that do not.

        On those it may fail, or have no finite slope. If no sample takes it, it gives zeros.
        """
        g, flags = self.g, takes.astype("int32")

        def computed() -> list[Tensor]:
            stand_in = g.op("ArgMax", flags, axis=0)
            picked = g.where(takes, g.arange(self.count), stand_in)
            mapped = (old for old in body.captures() if read[old].is_mapped)
            safe = {old: Sampled(g.gather(read[old].tensor, picked), True) for old in mapped}
            return [y.for_each(self.count) for y in self._inner(body, read | safe)]

        def zeros() -> list[Tensor]:
            return [g.full((self.count, *y.shape), 0, y.tensor.dtype) for y in like]

        return g.cond(g.sum(flags, 0) > 0, len(like), computed, zeros)

    def _loop(self, node: Node, operands: list[Any], read: Any) -> list[Sampled]:
        g, body = self.g, node.attrs["body"]
        (limit, going), initial = [*operands, None, None][:2], operands[2:]
        flags = [x.is_mapped for x in initial]

        def step(counter: Tensor, condition: Tensor, *state: Tensor) -> list[Sampled]:
            scalars = [
                Sampled(x.reshape(*[1] * len(formal.known_shape or ())), False)
                for x, formal in zip((counter, condition), body.inputs)
            ]
            formals = [*scalars, *map(Sampled, state, flags)]
            again, *results = self._inner(body, read | dict(zip(body.inputs, formals)))
            if any(x and x.is_mapped for x in (limit, going, again)):
                raise UnsupportedError("the samples may take different numbers of steps")
            return [Sampled(again.tensor.reshape(), False), *results]

        def spread(values: Sequence[Sampled]) -> list[Tensor]:
            return [x.for_each(self.count) if flag else x.tensor for x, flag in zip(values, flags)]

        found: list[Sampled] = []

        def stepped(*inputs: Tensor) -> list[Tensor]:
            again, *found[:] = step(*inputs)
            return [again.tensor, *spread(found), *(y.tensor for y in found[len(flags) :])]

        while True:  # a state is mapped from the start if any step maps it
            inputs = (limit and limit.tensor, going and going.tensor, *spread(initial))
            with g.scope():
                g.ops("Loop", len(body.outputs) - 1, *inputs, body=stepped)
            if all(flag or not y.is_mapped for flag, y in zip(flags, found)):
                break
            flags = [flag or y.is_mapped for flag, y in zip(flags, found)]
        results = g.ops("Loop", len(body.outputs) - 1, *inputs, body=stepped)
        stacks = [
            Sampled(g.moveaxis(y, 0, 1) if row.is_mapped else y, row.is_mapped)
            for y, row in zip(results[len(flags) :], found[len(flags) :])
        ]
        return [*map(Sampled, results, flags), *stacks]

    def _one_by_one(
        self, nodes: Sequence[Node], results: Sequence[Tensor], values: dict[Tensor, Sampled]
    ) -> None:
        g, inside = self.g, []
        varying = {old for old, x in values.items() if x.is_mapped}
        for node in nodes:
            if varying.isdisjoint(node.reads()):
                self._emit(node, values)
            else:
                inside.append(node)
                varying.update(node.results())
        wanted = [y for y in dict.fromkeys(results) if y in varying and y not in values]
        rest = Graph([], [], inside)

        def step(index: Tensor) -> list[Tensor]:
            outer = {old: _found(values, old) for old in rest.captures()}
            mapping = {
                old: g.gather(x.tensor, index) if x.is_mapped else x.tensor
                for old, x in outer.items()
            }
            g.replay(rest, mapping)
            for y in wanted:
                if mapping[y].known_dtype not in dtypes.ORDINARY:
                    raise UnsupportedError(f"'{y.name}' is no tensor of a known type to stack")
            return [mapping[y] for y in wanted]

        with g.on_behalf_of(f"{nodes[0].origin or nodes[0].op}/vmap"):
            stacks = g.loop(self.count, [], step, len(wanted)) if wanted else []
        values.update((y, Sampled(stack, True)) for y, stack in zip(wanted, stacks))


def _found(values: dict[Tensor, Sampled], x: Tensor) -> Sampled:
    """A tensor that has no entry is the builder's own."""
    return values.get(x) or Sampled(x, False)
