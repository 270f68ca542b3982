"""Stages on disk, beside the kernels, so that a model is planned once and not in each process.

An entry is a stage's guards and its pickle. It names the model's weights, and says how to make what
is made from them. Its key holds the graph, every weight, and all of Legato's source. One with
narrow products also says whether they are for AMX, which a process may be refused.
"""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from legato.ir import Graph, Module
from legato.lowerings import registry
from legato.runtime import recipes
from legato.runtime.codegen import cache
from legato.runtime.execute.binding import SizeProgram
from legato.runtime.fingerprint import ArrayNames
from legato.runtime.planning import amx_trial
from legato.runtime.stage import Stage
from legato.runtime.weights import Share

FEWEST_NODES = 64  # fewer are planned about as quickly as they are read
_MOST_ENTRIES = 32  # for one routine and one kind of inputs
_LARGEST_ENTRY = 2**24  # bytes
_SMALL_ARRAY = 2**13  # bytes
_WORTH_A_THREAD = 2**17  # bytes


def is_worth_storing(module: Module, graph: Graph) -> bool:
    """A key says nothing of users' rules, or of functions' bodies."""
    return (
        len(graph.nodes) >= FEWEST_NODES and not module.functions and not registry.has_user_rules()
    )


def has_rule(op: str) -> bool:
    """A stored plan needs no rules, so the names of their ops are stored as well."""
    return (not registry.has_user_rules() and op in _built_in_ops()) or bool(registry.rules_for(op))


@functools.cache
def _built_in_ops() -> set[str]:
    key = cache.PLANS.key("ops")
    if (entry := cache.PLANS.read(key)) is None:
        entry = " ".join(registry.lowered_ops()).encode()
        cache.PLANS.write(key, entry)
    return set(entry.decode().split())


class Shelf:
    """The stages of one routine for one kind of inputs."""

    def __init__(self, names: ArrayNames, description: str, threads: int) -> None:
        self._names, self._description, self._threads = names, f"{description}{threads}", threads
        self._free = 0

    def _key(self, index: int) -> str:
        return cache.PLANS.key(f"{self._description}{onnx.__version__}{np.__version__}{index}")

    def find(
        self, numbers: np.ndarray, shared: Share, routine: Callable[..., Any]
    ) -> tuple[SizeProgram, Stage] | None:
        """`routine` makes one that a stage continues with, from what `add` was told of it."""
        weight = self._names.arrays.__getitem__
        makers: dict[str, Any] = {"weight": weight, "made": shared, "routine": routine}
        for self._free in range(_MOST_ENTRIES):
            if (entry := cache.PLANS.read(self._key(self._free))) is None:
                break
            serves, uses_amx, packings, stage = pickle.loads(entry)
            if serves(numbers) and (uses_amx is None or uses_amx == bool(amx_trial.usable_amx())):
                shared.make_all(_Reader(packings, makers).load(), self._threads)
                return serves, _Reader(stage, makers).load()
        return None

    def add(self, serves: SizeProgram, stage: Stage, routines: Mapping[Any, Any]) -> None:
        """In the first place that `find` found empty, or else the last."""
        file, packings = io.BytesIO(), io.BytesIO()
        with contextlib.suppress(pickle.PicklingError):
            writer = _Writer(file, self._names, routines)
            writer.dump(stage)
            _Writer(packings, self._names, {}).dump(list(writer.packings.values()))
            entry = serves, stage.plan.uses_amx, packings.getvalue(), file.getvalue()
            cache.PLANS.write(self._key(self._free), pickle.dumps(entry))


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, names: ArrayNames, routines: Mapping[Any, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._names, self._recipes = names, names.recipes()
        self._routines = {id(routine): place for routine, place in routines.items()}
        self._copied: dict[int, int] = {}
        self._room = _LARGEST_ENTRY
        self.packings: dict[int, tuple[Any, ...]] = {}  # recipes that need only the model's weights

    def persistent_id(self, thing: Any) -> Any:
        if id(thing) in self._routines:
            return "routine", thing.name, thing.decisive, *self._routines[id(thing)]
        if not isinstance(thing, np.ndarray):
            return None
        if name := self._names.known(thing):
            return "weight", name
        is_quick_to_copy = thing.nbytes <= _SMALL_ARRAY and thing.flags.c_contiguous
        recipe = self._recipes.get(id(thing))
        # A copy of a random stream would repeat its draws wherever the plan is loaded.
        if recipe and (not is_quick_to_copy or recipe.function is recipes.random_stream):
            arrays = [x for x in recipe.args if isinstance(x, np.ndarray)]
            if thing.nbytes >= _WORTH_A_THREAD and all(map(self._names.known, arrays)):
                self.packings[id(thing)] = recipe.function, *recipe.args
            return "made", recipe.function, *recipe.args
        if id(thing) not in self._copied:
            self._copied[id(thing)] = thing.nbytes
            self._room -= thing.nbytes
        if self._room < 0 or not thing.flags.c_contiguous:  # the plan counts on its strides
            raise pickle.PicklingError
        return None


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, makers: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(content))
        self._makers = makers

    def persistent_load(self, reference: Any) -> Any:
        kind, *args = reference
        return self._makers[kind](*args)
