"""An If whose branches differ in rank, as PyTorch exports `squeeze(dim)` on a symbolic axis.

Most rules need ranks. Where only one branch suits the nodes that follow and the declared outputs,
that branch takes the If's place, with a guard that fails if the condition asks for the other.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from legato.errors import LegatoError, ModelError
from legato.frontends.reader import declared_type
from legato.ir import Graph, Module, Node, Tensor, dtypes
from legato.ir.control import Subgraph
from legato.lowerings import validity
from legato.lowerings.lowerer import Lowerer, without_carried_lists
from legato.lowerings.rules.guards import require

Result = TypeVar("Result")
Place = tuple[str | None, ...]  # an If's origin and the names of its outputs
Choices = dict[Place, bool]

_LOOKAHEAD = 2  # how many later Ifs are tried both ways to settle one


def with_ranks_if_needed(module: Module, work: Callable[[Module], Result]) -> Result:
    """If the work fails, it is tried again with the ranks settled.

    What is read from a list that a Loop carries has no rank either, until the list is lowered.
    """
    try:
        return work(module)
    except LegatoError:
        unlisted = without_carried_lists(module)
        if (other := _settled(unlisted) or unlisted) is module:
            raise
    return work(other)


def _settled(module: Module) -> Module | None:
    if not any(node.op == "If" for node in module.graph.walk()):
        return None
    choices: Choices = {}
    trial = first = _Trial(module, choices)
    tried: set[Place] = set()
    while place := next((each for each in trial.undecided if each not in tried), None):
        tried.add(place)
        ways = [way for way in (True, False) if _suits(first, choices | {place: way}, tried)]
        if len(ways) == 1:
            choices[place] = ways[0]
            trial = _Trial(module, choices)
    return replace(module, graph=trial.graph) if choices and trial.graph else None


def _suits(first: "_Trial", choices: Choices, tried: set[Place], depth: int = _LOOKAHEAD) -> bool:
    trial = _Trial(first.module, choices)
    if trial.graph is None or trial.faults - first.faults:
        return False
    place = next((each for each in trial.undecided if each not in tried), None)
    if place is None or not depth:
        return True
    return any(_suits(first, choices | {place: way}, tried, depth - 1) for way in (True, False))


class _Trial(Lowerer):
    """The model with some branches chosen, and what is then wrong with it."""

    verbatim = True

    def __init__(self, module: Module, choices: Choices) -> None:
        super().__init__(module)
        self.choices, self.undecided = choices, list[Place]()
        self.graph: Graph | None = None
        with contextlib.suppress(LegatoError):
            self.graph = self.rebuild(module.graph)
        self.faults = set(_faults(self.graph)) if self.graph else set()

    def refuses(self, node: Node) -> str | None:
        return None

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        place = (old.origin, *(y.name for y in old.results()))
        if old.op != "If" or place not in self.choices:
            super().replay_node(old, mapping)
            node = mapping[old.results()[0]].node if old.op == "If" else None
            if node is not None and node.op == "If" and _differs_in_rank(node):
                self.undecided.append(place)
            return
        way, condition = self.choices[place], mapping.get(old.inputs[0], old.inputs[0])
        with self.on_behalf_of(old.origin):
            results = Subgraph(self, old.attrs["then_branch" if way else "else_branch"], mapping)()
            is_broken = (~condition if way else condition).astype(dtypes.INT32).reshape()
            for before, y in zip(old.outputs, results):
                if before is not None:
                    guarded = require(self, y, is_broken, cause="the If takes its other branch")
                    mapping[before] = self._inherit(before, guarded)


def _differs_in_rank(node: Node) -> bool:
    pairs = zip(*(body.outputs for body in node.subgraphs()))
    shapes = [(a.tensor.known_shape, b.tensor.known_shape) for a, b in pairs]
    is_open = node.inputs[0].value is None
    return is_open and any(a is not None and b is not None and len(a) != len(b) for a, b in shapes)


def _faults(graph: Graph) -> Iterator[str]:
    for node in graph.walk():
        try:
            validity.check_types(node)
        except ModelError:
            yield node.origin
        if isinstance(node.refusal, ModelError):
            yield node.origin
    for name, y, declared in graph.outputs:
        shape = None if declared is None else declared_type(declared).known_shape
        if shape is not None and y.known_shape is not None and len(shape) != y.rank:
            yield f"output {name}"
