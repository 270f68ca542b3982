"""A model, ready to run on any inputs."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from legato.errors import LegatoError, UnsupportedError
from legato.ir import Graph, Module, dtypes, primitives, schemas
from legato.ir.feeds import FeedCheck, require_known
from legato.lowerings.lowerer import Lowerer, without_carried_lists
from legato.runtime.execute.threads import default_threads, use_numba_from_now
from legato.runtime.routine import Commons, Resources, Routine
from legato.runtime.source import Source
from legato.runtime.storage import has_rule
from legato.runtime.weights import map_from_disk

Updates = tuple[tuple[int, int], ...]  # an output, and the input that receives it
RoutineKey = tuple[tuple[str, ...], tuple[str, ...], Updates]  # the fed inputs, and the outputs

_MOST_ROUTINES = 256  # one for each choice of inputs and outputs
_programs: weakref.WeakSet[Program] = weakref.WeakSet()


class _Lane:
    """Plans, and the memory to run them in, for one caller at a time."""

    def __init__(self, resources: Resources) -> None:
        self.resources, self.lock = resources, threading.Lock()
        self.routines: dict[RoutineKey, Routine] = {}


class Program:
    """Several threads may call it. As many run at once as the cores allow, and the others wait."""

    def __init__(self, module: Module, threads: int | None = None) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise LegatoError(f"threads must be a positive whole number, not {threads!r}")
        module = without_carried_lists(module)
        self.graph = module.graph
        self.inputs = {str(x.name): x for x in self.graph.inputs}
        self._checked = FeedCheck(self.inputs)
        self.outputs = {str(output.name): output for output in self.graph.outputs}
        self._all_outputs = tuple(str(output.name) for output in self.graph.outputs)
        cores, commons = default_threads(), Commons()
        threads = int(threads or cores)
        count = max(cores // threads, 1)
        self._lanes = [_Lane(Resources(module, threads, commons)) for _ in range(count)]
        self._queues = itertools.cycle(self._lanes)
        self.resources = self._lanes[0].resources  # all that a single caller uses
        _programs.add(self)
        _require_runnable(module)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        into: Mapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """The outputs, all of them by default.

        `into` gives arrays to receive outputs. One that is also fed is updated in place.
        """
        names = tuple(outputs or self._all_outputs)
        if outputs or into:
            require_known("output", [*names, *(into or ())], self.outputs)
        fed = self._checked(feeds)
        arrays = list(fed.values())
        updates = _updates(arrays, [into.get(name) for name in names]) if into else ()
        if updates:  # no other run may see arrays that are half updated
            with contextlib.ExitStack() as others:
                for lane in self._lanes[1:]:
                    others.enter_context(lane.lock)
                results = self._run_in(self._lanes[0], (tuple(fed), names, updates), arrays)
        else:
            results = self._run_in(self._free_lane(), (tuple(fed), names, updates), arrays)
        use_numba_from_now()
        if into:
            return _handed_into(results, [into.get(name) for name in names], arrays)
        return _handed_over(results, arrays)

    def map_weights(self) -> None:
        """For a model that nothing else holds: let go of each weight once it has been packed."""
        map_from_disk(self.graph)

    def _free_lane(self) -> _Lane:
        for lane in self._lanes:
            if not lane.lock.locked():
                return lane
        return next(self._queues)

    def _run_in(self, lane: _Lane, key: RoutineKey, arrays: list[np.ndarray]) -> list[np.ndarray]:
        with lane.lock:
            try:
                return self._routine(lane, key)(arrays)
            except MemoryError:
                raise UnsupportedError("there is not enough memory to run it") from None
            finally:
                lane.resources.memory.end_run()

    def _routine(self, lane: _Lane, key: RoutineKey) -> Routine:
        if key not in lane.routines:
            fed, names, updates = key
            inputs, outputs = [self.inputs[n] for n in fed], [self.outputs[n] for n in names]
            graph = Graph(inputs, outputs, self.graph.nodes, self.graph.initializers).pruned()
            unfed = (x for name, x in self.inputs.items() if name not in fed)
            defaults = {x: x.default for x in unfed if x.default is not None}
            if len(lane.routines) > _MOST_ROUTINES:
                lane.routines.clear()
            source = Source(graph, defaults, (), dict(updates))
            lane.routines[key] = Routine.of(lane.resources, source)
        return lane.routines[key]


def _updates(feeds: list[np.ndarray], targets: list[np.ndarray | None]) -> Updates:
    positions = _overwritable(feeds)
    return tuple((i, positions[id(x)]) for i, x in enumerate(targets) if id(x) in positions)


def _overwritable(arrays: list[np.ndarray]) -> dict[int, int]:
    """By identity, the positions of the writable arrays whose memory no other one shares."""
    spans = sorted((x.ctypes.data, x.nbytes, index) for index, x in enumerate(arrays) if x.size)
    alone: list[int] = []
    reach = 0
    for (start, size, index), (following, *_) in zip(spans, [*spans[1:], (sys.maxsize,)]):
        if reach <= start <= following - size:
            alone.append(index)
        reach = max(reach, start + size)
    return {id(arrays[index]): index for index in alone if arrays[index].flags.writeable}


def _handed_over(results: list[np.ndarray], feeds: list[np.ndarray]) -> list[np.ndarray]:
    """Each result as an array of its own: never a feed, a weight or another result."""
    taken = set(map(id, feeds))
    for index, result in enumerate(results):
        if id(result) in taken or not result.flags.writeable:
            results[index] = result.copy()
        taken.add(id(result))
    return results


def _handed_into(
    results: list[np.ndarray], targets: list[np.ndarray | None], feeds: list[np.ndarray]
) -> list[np.ndarray]:
    """Those that are not in their targets yet are set apart first, since a target may be a feed."""
    apart = [index for index, result in enumerate(results) if result is not targets[index]]
    for index, result in zip(apart, _handed_over([results[i] for i in apart], feeds)):
        results[index] = result
    for index, (result, target) in enumerate(zip(results, targets)):
        if target is not None and result is not target:
            target[...] = result
            results[index] = target
    return results


def _require_runnable(module: Module) -> None:
    """Refuse at once what no shapes could make runnable."""
    graph = module.graph
    for x in graph.inputs:
        kind = x.declared.type.WhichOneof("value") if x.declared else None
        if kind not in ("tensor_type", None) or x.known_dtype not in {*dtypes.ORDINARY, None}:
            what = "strings" if x.known_dtype == np.dtype(object) else x.known_dtype
            what = f"{str(kind).removesuffix('_type')}s" if what is None else what
            raise UnsupportedError(f"input '{x.name}': the runtime cannot compute with {what}")
    for node in graph.pruned().walk():
        known = schemas.schema(node.op) or module.function(node) or has_rule(node.op)
        if not known and not primitives.is_primitive(node):
            raise UnsupportedError(f"{node.label}: {Lowerer.lacks_rule(node)}")


def _release_locks() -> None:
    for program in _programs:  # the thread that held one does not exist in the child
        program.resources.commons.lock = threading.Lock()
        for lane in program._lanes:
            lane.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)
