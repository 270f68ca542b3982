"""Runs a graph on arrays: specialize, plan and execute, as far as the shapes are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from legato.ir import Graph, Node, Output, Tensor, limits
from legato.runtime import host
from legato.runtime.planning.arena import FIRST_SLOT
from legato.runtime.planning.plan import Plan
from legato.runtime.planning.translate import Translator
from legato.runtime.planning.updates import write_in_place
from legato.runtime.planning.views import Buffer, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.resources import Resources, Share
from legato.runtime.specialize import Specializer


class Routine:
    """A graph whose inputs come as arrays. Those in `decisive` are compiled in by value."""

    def __init__(
        self,
        resources: Resources,
        graph: Graph,
        constants: dict[Tensor, np.ndarray],
        decisive: Sequence[Tensor] = (),
        updates: dict[int, int] | None = None,
    ) -> None:
        self.resources, self.graph, self.constants = resources, graph, constants
        self.by_value = list(map(set(decisive).__contains__, graph.inputs))
        self.updates = updates or {}  # the input whose array receives an output, by positions
        # It outlives the cache, which one run of a model with many stages would overflow.
        self._latest: tuple[object, Stage | None] = (None, None)

    @classmethod
    def of_nodes(
        cls,
        resources: Resources,
        graph: Graph,
        decisive: Sequence[Tensor] = (),
    ) -> Routine:
        """The outer tensors that the graph uses become further inputs, unless they are known."""
        outer = graph.captures()
        constants = {x: x.numpy() for x in outer if x.is_constant}
        inputs = graph.inputs + [x for x in outer if x not in constants]
        return cls(resources, Graph(inputs, graph.outputs, graph.nodes), constants, decisive)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A model may have more stages than Python's stack has room for, hence the loops."""
        begun = [self._begin(arrays)]
        while rest := begun[-1][0].rest:
            begun.append(rest._begin([begun[-1][1][x] for x in rest.graph.inputs]))
        results: list[np.ndarray] = []
        for stage, values in reversed(begun):
            if stage.rest:
                values.update(zip((output.tensor for output in stage.rest.graph.outputs), results))
            results = [values[y] for y in stage.results]
        return results

    def _begin(
        self, arrays: Sequence[np.ndarray], exact: bool = False
    ) -> tuple[Stage, host.Values]:
        types = zip(arrays, self.by_value)
        shapes = tuple((a.dtype, a.shape, a.tobytes() if known else None) for a, known in types)
        key, (latest_key, stage) = (self, shapes, exact), self._latest
        if stage is None or key != latest_key:
            stage = self.resources.stage(key, lambda: Stage(self, arrays, exact))
            self._latest = key, stage
        values = stage.run(arrays)
        return self._begin(arrays, exact=True) if values is None else (stage, values)


class Stage:
    """A routine for one set of shapes: a plan, ops on the host, and a routine for the rest."""

    @limits.collector_paused()
    def __init__(self, routine: Routine, arrays: Sequence[np.ndarray], exact: bool) -> None:
        self.resources = resources = routine.resources
        self.shared = Share(resources)
        g = Specializer(resources.module, self.shared)
        self.inputs = [
            g.input(x.name, a.dtype, a.shape) for x, a in zip(routine.graph.inputs, arrays)
        ]
        mapping = {x: g.initializer(x.name, value) for x, value in routine.constants.items()}
        for x, own, array, by_value in zip(
            routine.graph.inputs, self.inputs, arrays, routine.by_value
        ):
            mapping[x] = g.const(array.copy()) if by_value else own
        parts = g.specialize(routine.graph, mapping)
        self.results = parts.results

        bodies = functools.partial(Routine.of_nodes, resources)
        self.on_host = [host.runner(node, bodies) for node in parts.on_host]
        wanted = parts.results + [x for node in parts.on_host for x in node.reads()]
        self.rest = None
        if parts.later:
            late = {y for node in parts.later for y in node.results()}
            outputs = [Output(None, y) for y in dict.fromkeys(parts.results) if y in late]
            self.rest = Routine.of_nodes(resources, Graph([], outputs, parts.later), parts.decisive)
            wanted += self.rest.graph.inputs

        made = {y for node in parts.static for y in node.results()}
        self.updated = self._in_place(routine.updates, made)
        self.outputs = [y for y in dict.fromkeys(wanted) if y in made and y not in self.updated]
        self.plan = self._planned(parts.static, exact)

    def _in_place(self, updates: dict[int, int], made: set[Tensor]) -> dict[Tensor, Tensor]:
        """The results that can overwrite their inputs, because nothing reads those afterwards."""
        if self.on_host or self.rest:
            return {}
        pairs = ((self.results[y], self.inputs[x]) for y, x in updates.items())
        passed_on = set(self.results)
        return {
            y: x
            for y, x in pairs
            if y in made and x not in passed_on and (y.dtype, y.shape) == (x.dtype, x.shape)
        }

    def _planned(self, nodes: list[Node], exact: bool) -> Plan:
        resources = self.resources
        work = Worklist(resources.threads, self.shared, exact)
        views = {
            x: View.dense(Buffer(x.dtype, int(x.size), slot=slot, is_input=True), x.static_shape)
            for slot, x in enumerate(self.inputs, FIRST_SLOT)
        }
        slots = {y: slot for slot, y in enumerate(self.outputs, FIRST_SLOT + len(self.inputs))}
        limits.require_memory(sum(int(y.size) * y.dtype.itemsize for y in self.outputs))
        translator = Translator(work, views, resources.random)
        translator.translate(nodes, slots, list(self.updated))
        write_in_place(work, [(translator[y], views[x]) for y, x in self.updated.items()])
        plan = Plan(work)
        if resources.on_plan:
            resources.on_plan(translator.nodes, plan)
        return plan

    def run(self, arrays: Sequence[np.ndarray]) -> host.Values | None:
        """All but the rest. None if the plan must be replaced by an exact one."""
        resources = self.resources
        outputs = [resources.output(y.static_shape, y.dtype) for y in self.outputs]
        if self.plan.tables:
            arena = resources.arena(self.plan.layout.size)
            bases = [0, arena, *(array.ctypes.data for array in (*arrays, *outputs))]
            if not self.plan.run(bases, resources.timings) and not self.updated:
                return None
        values = host.Values(zip((*self.inputs, *self.outputs), (*arrays, *outputs)))
        values.update({y: values[x] for y, x in self.updated.items()})
        for run in self.on_host:
            run(values)
        return values
