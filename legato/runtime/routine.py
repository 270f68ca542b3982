"""Runs a graph on arrays, by whichever of its stages serves their sizes."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from legato.errors import LegatoError, UnsupportedError
from legato.host.memory import collector_paused
from legato.ir import DType, Module
from legato.runtime.execute.binding import SizeProgram
from legato.runtime.fingerprint import ArrayNames
from legato.runtime.memory import Memory
from legato.runtime.planning.plan import Timing
from legato.runtime.planning.views import NoView
from legato.runtime.repeating import Repeater, can_repeat
from legato.runtime.sizes import Guards
from legato.runtime.source import Kind, Signature, Source
from legato.runtime.stage import Arrays, Progress, Stage
from legato.runtime.storage import Shelf, is_worth_storing
from legato.runtime.weights import Share, Workshop

if TYPE_CHECKING:
    from legato.runtime.staging import Staging, Watcher

MOST_STAGES = 64
_BEYOND_SYMBOLS = (LegatoError, NoView, OverflowError)


class Commons:
    """What all lanes of one program share: whatever is made from its weights."""

    def __init__(self) -> None:
        self.workshop = Workshop()
        self.names = ArrayNames(self.workshop)
        self.lock = threading.Lock()  # for both, and so for planning


class Resources:
    """What the routines of one lane share. It serves one run at a time."""

    def __init__(self, module: Module, threads: int, commons: Commons) -> None:
        self.module, self.threads, self.commons = module, threads, commons
        self.workshop, self.names = commons.workshop, commons.names
        self.memory = Memory()
        self.timings: list[Timing] | None = None  # collects them while it is a list
        self.on_plan: Watcher | None = None
        # By name. Stages for different sizes mostly leave the same rest, and then share it.
        self.routines: weakref.WeakValueDictionary[str, Routine] = weakref.WeakValueDictionary()
        self.recent: OrderedDict[Stage, list[_Choice]] = OrderedDict()  # each with its list

    def used(self, choice: _Choice, choices: list[_Choice]) -> None:
        if choice.stage not in self.recent:
            choices.append(choice)
        self.recent[choice.stage] = choices
        self.recent.move_to_end(choice.stage)
        if len(self.recent) > MOST_STAGES:
            stage, others = self.recent.popitem(last=False)
            others[:] = (other for other in others if other.stage is not stage)


class _Choice(NamedTuple):
    serves: SizeProgram
    stage: Stage
    kinds: tuple[Kind, ...]
    hold: Share


_Key = tuple[list[tuple[int, ...]], list[DType], list[bytes]]  # shapes, dtypes, decisive values


def _same_ranks_and_dtypes(a: _Key, b: _Key) -> bool:
    return a[1] == b[1] and list(map(len, a[0])) == list(map(len, b[0]))


class Routine:
    """It is made from its source only when no stage that it has, or finds on disk, will do."""

    def __init__(
        self,
        resources: Resources,
        source: Callable[[], Source],
        decisive: Sequence[int] = (),
        name: str | None = None,
    ) -> None:
        """Without a `name`, its stages are not stored."""
        self.resources, self.decisive, self.name = resources, decisive, name
        self._source = functools.cache(source)
        self._choices: list[_Choice] = []
        # It outlives the cache, which one run of a model with many stages would overflow.
        self._latest: tuple[_Key | None, Any] = (None, None)
        self._repeaters: weakref.WeakKeyDictionary[Stage, Repeater | None]
        self._repeaters = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, resources: Resources, source: Source) -> Routine:
        is_stored = resources.on_plan is None and is_worth_storing(resources.module, source.graph)
        with resources.commons.lock:
            name = resources.names.of(source) if is_stored else None
        return cls(resources, lambda: source, name=name)

    def __call__(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """A model may have more stages than Python's stack has room for, hence the loops."""
        stage, values = self._begin(arrays)
        begun = []
        while stage.rest:
            begun.append((stage, values))
            rest: Any = stage.rest.routine
            stage, values = rest._begin([values[i] for i in stage.rest.inputs])
        results = [values[i] for i in stage.results]
        for stage, values in reversed(begun):
            values += results
            results = [values[i] for i in stage.results]
        return results

    def repeat(self, arrays: Arrays, state_count: int, most: float) -> Progress | None:
        if self.resources.timings is not None:
            return None
        serves, stage, kinds, _ = self._choice(arrays)
        numbers = Signature.of(arrays, self.decisive).numbers
        if stage not in self._repeaters:
            self._repeaters[stage] = None
            if can_repeat(stage, kinds, state_count):
                self._repeaters[stage] = Repeater(stage, serves, kinds, numbers, state_count)
        if (repeater := self._repeaters[stage]) is None:
            return None
        return repeater.run(arrays, numbers, most, self.resources.memory)

    def _begin(self, arrays: Sequence[np.ndarray]) -> tuple[Stage, Arrays]:
        stage = self._choice(arrays).stage
        return stage, stage.run(arrays, self.resources.memory, self.resources.timings)

    def _choice(self, arrays: Sequence[np.ndarray]) -> _Choice:
        """Bound to the arrays' sizes."""
        values = [arrays[index].tobytes() for index in self.decisive]
        shapes = [array.shape for array in arrays]
        key = shapes, [array.dtype for array in arrays], values
        latest_key, choice = self._latest
        if key != latest_key:
            if latest_key and not values and _same_ranks_and_dtypes(key, latest_key):
                signature = Signature.resized(choice.kinds, shapes)
            else:
                signature = Signature.of(arrays, self.decisive)
            self._latest = None, choice
            with self.resources.commons.lock:
                choice = self._bound(signature, choice)
            self._latest = key, choice
        return choice

    def _bound(self, signature: Signature, latest: _Choice | None) -> _Choice:
        kinds, numbers = signature.kinds, signature.numbers
        for choice in self._candidates(signature, latest):
            if choice.kinds == kinds and choice.serves(numbers) and choice.stage.bind(numbers):
                self.resources.used(choice, self._choices)
                return choice
        raise UnsupportedError("a tensor would have an impossible shape")

    def _candidates(self, signature: Signature, latest: _Choice | None) -> Iterator[_Choice]:
        yield from filter(None, (latest, *self._choices))
        kinds, resources = signature.kinds, self.resources
        shelf = Shelf(resources.names, f"{self.name}{kinds}", resources.threads)
        if is_stored := self.name is not None and resources.on_plan is None:
            shared = Share(resources.workshop)
            child = functools.partial(self._stored_child, signature)
            if found := shelf.find(signature.numbers, shared, child):
                yield _Choice(*found, kinds, shared)
        # What symbolic sizes cannot do is tried with plain ones, which also make better messages.
        for is_symbolic in (True, False):
            with contextlib.suppress(*_BEYOND_SYMBOLS if is_symbolic else ()):
                with self._staging(signature, is_symbolic) as staging:
                    children = [self._child(source) for source, _ in staging.children]
                    stage = staging.stage(children, resources.threads, resources.on_plan)
                serves = SizeProgram.checking(staging.guards)
                if is_stored:
                    shelf.add(serves, stage, {x: (i, is_symbolic) for i, x in enumerate(children)})
                yield _Choice(serves, stage, kinds, staging.shared)

    @contextlib.contextmanager
    def _staging(self, signature: Signature, is_symbolic: bool) -> Iterator[Staging]:
        from legato.runtime.staging import Staging  # a stored plan needs no planner

        resources, source = self.resources, self._source()
        guards = Guards(signature.numbers.tolist(), is_symbolic)
        with collector_paused(), guards.recording():
            yield Staging(resources.module, source, signature, guards, Share(resources.workshop))

    def _child(self, source: Source) -> Routine:
        return self._known(self.resources.names.of(source), source.decisive, lambda: source)

    def _stored_child(
        self, signature: Signature, name: str, decisive: Sequence[int], index: int, symbolic: bool
    ) -> Routine:
        def source() -> Source:
            with self._staging(signature, symbolic) as staging:
                return staging.children[index][0]

        return self._known(name, decisive, source)

    def _known(self, name: str, decisive: Sequence[int], source: Callable[[], Source]) -> Routine:
        routine = Routine(self.resources, source, decisive, self.name and name)
        return self.resources.routines.setdefault(name + str(self.name is None), routine)
