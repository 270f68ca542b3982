"""Makes a stage from a source: specialize, divide, translate and plan."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from legato.ir import Graph, Module, Node, Output, Tensor, dims, dtypes, needed, traits
from legato.lowerings.registry import import_all
from legato.runtime.encodings import WEIGHT
from legato.runtime.parameters import parameters
from legato.runtime.planning.arena import FIRST_SLOT
from legato.runtime.planning.plan import Draft, Plan
from legato.runtime.planning.updates import write_in_place
from legato.runtime.planning.views import Buffer, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Guards
from legato.runtime.source import Signature, Source
from legato.runtime.specialize import Outdated, Specializer
from legato.runtime.stage import Callee, Continuation, Stage, SteppedLoop
from legato.runtime.translating.translator import LISTED, Translator
from legato.runtime.weights import Share

Watcher = Callable[[Sequence[Node], Draft], None]

import_all("legato.runtime.translating")  # which registers their translations


class Staging:
    """A source, specialized for all sizes that pass its guards. Use it while those are recorded."""

    def __init__(
        self, module: Module, source: Source, signature: Signature, guards: Guards, shared: Share
    ) -> None:
        self.source, self.signature, self.guards, self.shared = source, signature, guards, shared
        learned, early = -1, len(source.graph.nodes) // 2
        while learned < len(guards.learned):  # sizes that prove to be equal should be spelled alike
            learned = len(guards.learned)
            early //= 2  # so that all abandoned passes together take half a pass at most
            with contextlib.suppress(Outdated):
                self._specialize(module, source.graph.nodes[:early])
        parts = self.parts
        late = {y for node in parts.later for y in node.results()}
        self.late = [y for y in dict.fromkeys(parts.results) if y in late]
        bodies = [node.attrs["body"] for node in parts.loops]
        self._decisive = {*parts.decisive, *(x.inputs[0] for x in bodies if _cuts_by_counter(x))}
        if parts.later:
            bodies.append(Graph([], [Output(None, y) for y in self.late], parts.later))
        # The loops' bodies and then the rest, each with the tensors that it must be given.
        self.children = list(map(self._child, bodies))

    def _specialize(self, module: Module, early: Sequence[Node]) -> None:
        graph, signature = self.source.graph, self.signature
        described, meanings = self.guards.describe(signature.declared(graph.inputs))
        self.g = g = Specializer(module, self.shared, self.guards, meanings, early)
        mapping = {x: g.initializer(x.name, value) for x, value in self.source.constants.items()}
        self.inputs = []
        split = signature.split(described)
        for x, kind, (shape, sizes) in zip(graph.inputs, signature.kinds, split):
            self.inputs.append(g.input(x.name, kind.dtype, shape))
            if kind.value is not None:
                mapping[x] = g.const(np.frombuffer(kind.value, kind.dtype).reshape(shape))
            else:
                is_data = kind.sizes is None
                mapping[x] = self.inputs[-1] if is_data else g.listed(sizes, shape, kind.dtype)
        self.parts = g.specialize(graph, mapping)

    def _child(self, graph: Graph) -> tuple[Source, list[Tensor]]:
        """It keeps this stage's symbols, whose values it is given as further inputs."""
        free = [x.node for x in graph.captures() if x.node and x.node.op in (LISTED, WEIGHT)]
        graph = Graph(list(graph.inputs), graph.outputs, free + graph.nodes)
        outer = graph.captures()
        constants = {x: x.numpy() for x in outer if x.is_constant}
        given = [x for x in outer if x not in constants]
        graph.inputs += given
        sizes = [n for node in graph.walk() if node.op == LISTED for n in node.output.dims()]
        sizes += (n for x in graph.inputs for n in x.known_shape or ())
        used = set().union(*(n.atoms for n in sizes if isinstance(n, dims.Expr)))
        symbols = [dims.polynomial({(atom,): 1}) for atom in self.guards.atoms if atom in used]
        decisive = [i for i, x in enumerate(graph.inputs) if x in self._decisive]
        for symbol in symbols:
            decisive.append(len(graph.inputs))
            given.append(self.g.listed([symbol], (), dtypes.INT64))
            graph.inputs.append(Tensor(dtypes.INT64, ()))
            graph.inputs[-1].content = given[-1].content
        return Source(graph, constants, tuple(decisive), hold=self.shared), given

    def stage(self, routines: Sequence[Callee], threads: int, watch: Watcher | None) -> Stage:
        """`routines` are those of the children."""
        parts = self.parts
        row_shapes = {y: self._row_shape(y) for node in parts.loops for y in _rows(node)}
        wanted = [*parts.results, *row_shapes.values()]
        wanted += (x for node in parts.loops for x in node.inputs if x is not None)
        wanted += (x for _, given in self.children for x in given)
        listed = [x.node for x in wanted if x.node and x.node.op == LISTED]
        nodes = needed(list(dict.fromkeys(listed + parts.planned)), wanted)[0]
        made = {y for node in nodes for y in node.results()}
        updated = self._in_place(made)
        outputs = [y for y in dict.fromkeys(wanted) if y in made and y not in updated]
        constants = [x for x in dict.fromkeys(wanted) if x not in made and x.value is not None]

        stepped = [y for node in parts.loops for y in _loop_results(node)]
        arrays = [*self.inputs, *outputs, *constants, *stepped, *self.late]
        places: dict[Tensor | None, Any] = {x: i for i, x in reversed(list(enumerate(arrays)))}
        places |= {y: places[x] for y, x in updated.items()} | {None: None}
        calls = [
            Continuation(routine, [places[x] for x in given])
            for routine, (_, given) in zip(routines, self.children)
        ]
        loops = [
            SteppedLoop(
                node.origin, body, places[node.input(0)], places[node.input(1)],
                carried=[places[x] for x in node.inputs[2:]],
                row_types=[(_dtype(y), places[row_shapes[y]]) for y in _rows(node)],
            )
            for node, body in zip(parts.loops, calls)
        ]  # fmt: skip
        return Stage(
            plan=self._plan(nodes, outputs, updated, threads, watch),
            constants=[x.numpy() for x in constants],
            loops=loops,
            rest=calls[-1] if parts.later else None,
            results=[places[y] for y in parts.results],
        )

    def _row_shape(self, row: Tensor) -> Tensor:
        """For a stack without any: 0 where only a round could tell."""
        return self.g.sizes(n if self.guards.knows(n) else 0 for n in row.known_shape or ())

    def _in_place(self, made: set[Tensor]) -> dict[Tensor, Tensor]:
        """The results that can overwrite their inputs, because nothing reads those afterwards."""
        if self.children:
            return {}
        pairs = ((self.parts.results[y], self.inputs[x]) for y, x in self.source.updates.items())
        passed_on = set(self.parts.results)
        return {
            y: x
            for y, x in pairs
            if y in made and x not in passed_on and (y.dtype, y.shape) == (x.dtype, x.shape)
        }

    def _plan(
        self,
        nodes: list[Node],
        outputs: list[Tensor],
        updated: dict[Tensor, Tensor],
        threads: int,
        watch: Watcher | None,
    ) -> Plan:
        work = Worklist(threads, self.shared)
        views = {
            x: View.dense(Buffer(x.dtype, x.size, slot=slot, is_input=True), x.shape)
            for slot, x in enumerate(self.inputs, FIRST_SLOT)
        }
        slots = {y: slot for slot, y in enumerate(outputs, FIRST_SLOT + len(self.inputs))}
        translator = Translator(work, views)
        translator.translate(nodes, slots, list(updated))
        write_in_place(work, [(translator[y], views[x]) for y, x in updated.items()])
        draft = Draft(work)
        plan = Plan(draft, self.guards, outputs)
        if watch:
            watch(translator.nodes, draft)
        return plan


def _cuts_by_counter(body: Graph) -> bool:
    """Then the counter is better taken for a size, so that one stage can be all of the body."""
    settings = [x for node in body.nodes for x in parameters(node)]
    by_value = [node for node in body.nodes if node.op not in traits.SIZES_ONLY]
    return body.inputs[0] in needed(by_value, settings)[1]


def _rows(loop: Node) -> list[Tensor]:
    """The body's outputs that are stacked."""
    return [output.tensor for output in loop.attrs["body"].outputs[1 + len(loop.inputs[2:]) :]]


def _loop_results(loop: Node) -> list[Tensor | None]:
    count = len(loop.attrs["body"].outputs) - 1
    return [*loop.outputs, *[None] * (count - len(loop.outputs))]


def _dtype(y: Tensor) -> dtypes.DType:
    return dtypes.FLOAT32 if y.known_dtype is None else y.dtype
