"""Which nodes are legal: the target's verdict, in the written opset, on the ops that were named."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from legato.errors import ModelError
from legato.ir import DType, Module, Node, Tensor, dtypes, schemas, traits
from legato.legalize.respelling import respell
from legato.legalize.retyping import Retyper
from legato.legalize.targets.target import Target
from legato.lowerings import functions
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.opsets.differences import Unsayable
from legato.lowerings.opsets.downgrade import spell

_FIRST_OPSET_WITH_FUNCTIONS = 15  # which came with IR version 8


@dataclass(frozen=True)
class Request:
    target: Target
    opset: int
    opset_is_fixed: bool = False
    only: frozenset[str] | None = None  # if given, other ops are spared
    keep: frozenset[str] = frozenset()
    inlines: bool = False  # whether every call of a local function gives way to its body
    splits: bool = False  # whether a node that cannot be made legal stays whole, for the host


class TargetBuilder(Lowerer):
    """A builder that judges nodes by a request. `Legalizer` adds what replaces the illegal ones."""

    verbatim = True

    def __init__(self, module: Module, request: Request) -> None:
        super().__init__(module)
        self.request, self.target, self.opset = request, request.target, request.opset
        self.opset_is_fixed = request.opset_is_fixed  # which some lowerings ask
        self.in_halves = self.target.computes_in == dtypes.FLOAT16
        self.retyper = Retyper(self)
        self.source_node = Node("", (), {}, ())  # the module's node that is being replayed
        self.tolerated: set[Node] = set()  # doubted, but without a cheap rewrite
        self._module_nodes = set(module.graph.walk())

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        """`only` also selects among the nodes of a function whose call it does not name."""
        outer = self.source_node
        if old in self._module_nodes or (self._is_unselected and self.module.function(outer)):
            self.source_node = old
        try:
            super().replay_node(old, mapping)
        finally:
            self.source_node = outer

    @property
    def _is_unselected(self) -> bool:
        """Whether `only` leaves out the node that is being replayed."""
        return self.request.only is not None and self.source_node.op not in self.request.only

    def is_spared(self, node: Node) -> bool:
        """Whether `only` or `keep` exempt it from the target. It must still fit the opset."""
        is_mark = node.domain == "legato" and node.proto is None
        is_from_rule = is_mark or (node.domain and node.op != self.source_node.op)
        return node.op in self.request.keep or (self._is_unselected and not is_from_rule)

    def refuses(self, node: Node) -> str | None:
        if node in self.objections:
            return self.objections[node]
        is_spared = self.is_spared(node)
        if node.defect and not (is_spared and self.opset == node.opset):
            return node.defect
        if node.domain and (reason := self._must_be_inlined(node)):
            return reason
        if is_spared:
            return self.unsayable(node)
        if self.target.common_spelling and not node.is_legacy and not node.domain:
            respell(self, node)
        return self._target_refuses(node, self.opset) or self._spare_if(node) or self._doubts(node)

    def _spare_if(self, node: Node) -> str | None:
        """For an engine that takes one If in a graph, with branches of the same shapes."""
        if node.op != "If" or self.target.sound_ifs:
            return None
        if node.inputs[0].is_constant:
            return "its condition is known"
        has_one = any(other.op == "If" and other is not node for other in self.nodes)
        return "the target takes only one If in a graph" if has_one else None

    def _doubts(self, node: Node) -> str | None:
        if not self.target.trusted or node in self.tolerated:
            return None
        return self.target.doubts(spell(self, node, self.opset))

    def is_only_doubted(self, node: Node) -> bool:
        """Whether a refused node may stay after all, since only evidence is lacking."""
        is_standard = not node.defect and not node.domain
        return (
            is_standard
            and self.refuses(node) is not None
            and not self._target_refuses(node, self.opset)
            and not self.target.may_misread(node)
        )

    def is_left_to_cpu(self, node: Node) -> bool:
        """Whether a legal node would run on the device's CPU."""
        if node.op not in self.target.on_cpu or self.is_spared(node) or not self.can_write(node):
            return False
        return self.target.leaves_to_cpu(spell(self, node, self.opset))

    def is_legal(self, node: Node) -> bool:
        return not self.refuses(node)

    def unsayable(self, node: Node) -> str | None:
        """Why the written opset has no spelling for a node."""
        try:
            spell(self, node, self.opset)
        except Unsayable as error:
            return str(error)
        return None

    def can_write(self, node: Node) -> bool:
        """Whether a valid file can hold it, whatever the target says."""
        return not node.defect and not self.unsayable(node)

    def _target_refuses(self, node: Node, opset: int) -> str | None:
        try:
            spelled = spell(self, node, opset)
        except Unsayable as error:
            return str(error)
        if (dtype := self.denied_dtype(node)) is not None:
            return f"the target has no {dtype}"
        if reason := self.target.lacks(spelled, opset):  # typing it would lower it twice
            return reason
        with contextlib.suppress(ModelError):  # a draft may be loose; `add` reports a real node
            self.give_types(node)
        spelled.is_typed = node.is_typed
        return self.target.refuses(spelled, opset)

    def denied_dtype(self, node: Node) -> DType | None:
        """Or a narrow one whose bits it needs. The casts around a retyped node are exempt."""
        if self.retyper.is_casting:
            return None
        needed = self.retyper.needed_in_full(node, self.target.narrow_dtypes)
        return self.target.denied_dtype(node) if needed is None else needed

    def _must_be_inlined(self, node: Node) -> str | None:
        called = functions.reachable(self.module, [node]).values()
        if called and self.request.inlines:
            return "its body has to change"
        if called and self.opset != self.module.opset:
            return f"its body is written for opset {self.module.opset}"
        if called and self.opset_is_fixed and self.opset < _FIRST_OPSET_WITH_FUNCTIONS:
            return f"engines of the time of opset {self.opset} have no local functions"
        held = {op for function in called for op in functions.ops_within(function)}
        if node.op not in self.request.keep and (named := held & (self.request.only or set())):
            return f"its body holds {min(named)}"
        return None

    def is_transient(self, node: Node) -> bool:
        """Whether it is a reshape to too many axes, which dies once its readers look behind it."""
        if node.op not in traits.RESHAPES or node.output.known_shape is None:
            return False
        return self.target.max_rank is not None and node.output.rank > self.target.max_rank

    def is_stuck(self, node: Node) -> bool:
        """Whether it was emitted though it is illegal, and no later rewrite can remove it."""
        return node in self.objections and not self.is_transient(node)

    def opsets_for(self, node: Node) -> set[int]:
        """The opsets in which the target would take a node as it is."""
        written = range(schemas.OLDEST_WRITTEN, self.target.max_opset + 1)
        return {opset for opset in written if not self._target_refuses(node, opset)}

    def nearest_opset(self, nodes: Iterable[Node]) -> int:
        """The opset that makes legal all the nodes that any opset does. Newer ones go first."""
        choices = [opsets for opsets in map(self.opsets_for, nodes) if opsets]
        common = set.intersection(*choices) if choices else set()
        return min(common, key=lambda n: (n < self.opset, abs(n - self.opset)), default=self.opset)
