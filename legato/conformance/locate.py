"""Node by node: each is fed the oracle's own values, so that no error can reach it from another."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from legato.comparing.bisection import frontier, shortest_failing
from legato.comparing.case import Case
from legato.comparing.difference import Difference, Tolerance
from legato.conformance.report import FaultyNode, NodeResult
from legato.errors import LegatoError
from legato.inspection.listing import literal
from legato.ir import Arrays, Node, dtypes, schemas

_AT_ONCE = 400  # tensors that one run computes
_GROSS = 100  # times the tolerance: so far off, a tensor may be another one under the same name
_EDITED = 0.01  # of the tolerance, which is left to a node that differs in just one setting


def inner_values(case: Case) -> Arrays:
    """What the oracle gets for the outputs, and for each inner tensor that both models have."""
    ours, theirs = case.ours, case.theirs
    shared = (name for name in ours.makers if name in theirs.makers)
    names = [name for name in shared if theirs.dtypes.get(name) in dtypes.ORDINARY]
    return case.expected(theirs.cut(dict.fromkeys([*names, *theirs.outputs])))


class Search:
    def __init__(self, case: Case, values: Arrays, random: Collection[str]) -> None:
        self.case, self.makers = case, case.ours.makers
        self.values = {name: x for name, x in values.items() if hasattr(x, "dtype")}
        self.names = [name for name in self.makers if name in self.values and name not in random]
        self.random = [name for name in random if name in self.makers]
        self._strict: dict[str, Case] = {}  # the nodes that are held to less than the tolerance
        self.alone = self._alone(self.names, self.values)
        self.status = {name: self._judged(name, self.values, x) for name, x in self.alone.items()}

    def _alone(self, names: Sequence[str], given: Arrays) -> dict[str, Difference]:
        """Each tensor from given operands. A group that is too large or fails is halved."""
        if len(names) <= _AT_ONCE:
            try:
                piece = self.case.cut(names, given)
                got = piece.got() if names else {}
                return {found.name: found for found in piece.differences(got, self.values)}
            except LegatoError as error:
                if len(names) == 1:
                    return {names[0]: Difference.total(names[0], f"it does not run: {error}")}
        half = len(names) // 2
        return self._alone(names[:half], given) | self._alone(names[half:], given)

    def _judged(self, name: str, given: Arrays, found: Difference) -> str:
        if found.agrees:
            return "right"
        if found.mismatch is None and self.case.tolerance.is_default:
            with contextlib.suppress(LegatoError):
                piece = self.case.cut([name], given)
                if piece.is_rounding(piece.got(), {name: self.values[name]}):
                    return "rounding"
        return "wrong"

    def having(self, status: str) -> list[str]:
        return [name for name in self.names if self.status[name] == status]

    def spare_reused_names(self) -> None:
        """Marks as "renamed" each tensor that is far off, if all that follows from it is right.

        A rewrite may give an old name to another tensor.
        """
        gross = {
            name
            for name in self.having("wrong")
            if self.alone[name].error > _GROSS * self.alone[name].allowed
        } - set(self.case.ours.outputs)
        if not gross:
            return
        given = {name: x for name, x in self.values.items() if name not in gross}
        later = self._alone([name for name in self.names if name not in gross], given)
        wrong = [name for name, x in later.items() if self._judged(name, given, x) == "wrong"]
        blamed = set(self.case.ours.segment([*wrong, *self.random], given))
        for name, found in later.items():
            if self.status[name] == "wrong" and name not in wrong:  # it was fed the other tensor
                self.alone[name], self.status[name] = found, "right"
        self.status |= {name: "renamed" for name in gross if self.makers[name] not in blamed}

    def blame_edits(self) -> None:
        """Holds a node that differs from its twin in one attribute or weight to a tighter bound.

        Both sum in the same order, so they round alike.
        """
        for name in self.having("right") + self.having("rounding"):
            rtol = self.case.tolerance.share(self.values[name].dtype) * _EDITED
            if self.case.ours.dtypes.get(name) != self.case.theirs.dtypes.get(name):
                continue
            if rtol and self.alone[name].relative > rtol and len(self._edits(name)) == 1:
                strict = replace(self.case.cut([name], self.values), tolerance=Tolerance(rtol))
                if found := strict.first_difference():
                    self.alone[name], self.status[name], self._strict[name] = found, "wrong", strict

    def _edits(self, name: str) -> list[str]:
        return _edited(self.makers[name], self.case.theirs.makers[name]) if self.case.other else []

    def first_fault(self) -> FaultyNode | None:
        for name in self.having("wrong"):
            piece = self._strict.get(name) or self.case.cut([name], self.values)
            return replace(self._fault(piece, self.alone[name]), remarks=self._edits(name))
        return None

    def joint_fault(self) -> FaultyNode | None:
        """The fewest consecutive nodes that differ together, though each is right alone."""
        nodes = list(dict.fromkeys(self.makers[name] for name in self.names))
        start = shortest_failing(nodes, lambda some: self._together(some, some))
        if start is None:
            return None
        prefix = start[0]
        end = shortest_failing(prefix[::-1], lambda some: self._together(some, prefix))
        if end is None:  # the engine does not always give the same
            return None
        piece, found = end[1]
        needed = piece.cut([found.name])
        return self._fault(needed if needed.first_difference() else piece, found, is_joint=True)

    def _together(
        self, nodes: Collection[Node], prefix: Sequence[Node]
    ) -> tuple[Case, Difference] | None:
        """The last nodes of a prefix as a model, fed the oracle's values, if it differs."""
        within = set(nodes)
        computed = {name for name in self.names if self.makers[name] in within}
        asked = [str(y.name) for y in frontier(self.case.ours.module.graph, prefix)]
        given = {name: x for name, x in self.values.items() if name not in computed}
        piece = self.case.cut([name for name in asked if name in computed], given)
        found = piece.first_difference() if piece.ours.outputs else None
        return None if found is None else (piece, found)

    def _fault(self, piece: Case, found: Difference, is_joint: bool = False) -> FaultyNode:
        node: Node = self.makers[found.name]
        nodes = [each.origin for each in piece.ours.module.graph.nodes if each.op != "Constant"]
        return FaultyNode(node.origin, node.op, found, nodes, is_joint, piece)

    def results(self, drawn: Arrays) -> list[NodeResult]:
        """With the error that each tensor has gathered, when only random nodes are fed."""
        gathered = {}
        with contextlib.suppress(LegatoError):
            got = self.case.got(self.case.ours.cut(self.names, drawn))
            gathered = {x.name: x for x in self.case.rough_differences(got, self.values)}
        return [
            NodeResult(
                node.origin, node.op, self.status[name], self.alone[name], gathered.get(name)
            )
            for name, node in self.makers.items()
            if name in self.status
        ]


def _edited(ours: Node, theirs: Node) -> list[str]:
    """Its attributes and weights that differ. None, if it is not the same op on the same data."""
    is_alike = (ours.op, len(ours.inputs)) == (theirs.op, len(theirs.inputs))
    if not is_alike or not schemas.same_version(ours.op, ours.opset, theirs.opset):
        return []
    found = []
    for x, other in zip(ours.inputs, theirs.inputs):
        a, b = (None if each is None else each.stored for each in (x, other))
        if a is None or b is None:
            if a is not b or getattr(x, "name", None) != getattr(other, "name", None):
                return []
        elif a.dtype != b.dtype:
            return []
        elif not np.array_equal(a, b):
            found.append(f"its stored input '{x.name}' has other values in the other model")
    for name in sorted({*ours.attrs, *theirs.attrs}):
        default = schemas.default(ours.op, name, ours.opset)
        mine, yours = ours.attrs.get(name, default), theirs.attrs.get(name, default)
        if not ours.subgraphs() and not np.array_equal(mine, yours):
            values = f"{literal(mine)}, and {literal(yours)}"
            found.append(f"its '{name}' is {values} in the other model")
    return found
