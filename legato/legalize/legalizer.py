"""The builder that rewrites what a target refuses, for one opset."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from legato.errors import ModelError, UnsupportedError
from legato.ir import Module, Node, Tensor, schemas, traits
from legato.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from legato.ir.signatures import named_dtype
from legato.legalize import storing
from legato.legalize.choosing import Chooser
from legato.legalize.retyping import Retyper
from legato.legalize.targets import onnxruntime_kernels
from legato.legalize.targets.target import Target
from legato.legalize.widening import widened
from legato.lowerings import functions, registry
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.opsets.differences import Unsayable
from legato.lowerings.opsets.downgrade import spell

Results = Sequence[Tensor | None]

# What may take the place of a dtype that a target denies, best first.
_STAND_INS: dict[DType, tuple[DType, ...]] = {
    FLOAT64: (FLOAT32, FLOAT16),
    FLOAT32: (FLOAT64, FLOAT16),
    FLOAT16: (FLOAT32,),
    BFLOAT16: (FLOAT32,),
    INT64: (INT32,),
    BOOL: (FLOAT32,),
}


@dataclass(frozen=True)
class Request:
    target: Target
    opset: int
    opset_is_fixed: bool = False
    only: frozenset[str] | None = None  # if given, other ops are spared
    keep: frozenset[str] = frozenset()
    inlines: bool = False  # whether every call of a local function gives way to its body
    splits: bool = False  # whether a node that cannot be made legal stays whole, for the host


class Legalizer(Lowerer):
    verbatim = True

    def __init__(self, module: Module, job: Request) -> None:
        super().__init__(module)
        self.job, self.target = job, job.target
        self.opset, self.opset_is_fixed = job.opset, job.opset_is_fixed
        self.retyper = Retyper(self)
        self.rewritten: dict[Node, str] = {}  # the module's nodes that were refused, and why
        self.dropped: dict[DType, DType] = {}  # the dtypes that gave way to less precise ones
        self.source_node = Node("", (), {}, ())  # the module's node that is being replayed
        self._own_nodes = set(module.graph.walk())
        self.chooser = Chooser(self)
        if self.target.static_shapes and job.only is None:  # a device gets no work on constants
            self.verbatim, self.fold_weights = False, True

    def infer(self, node: Node) -> None:
        super().infer(node)
        if self.fold_weights:
            storing.fold_table(node)

    def describe(self, node: Node) -> None:
        super().describe(node)
        if self.fold_weights and node.op.startswith("Dequantize"):  # weights stay quantized
            node.output.value = None

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        outer = self.source_node
        if old in self._own_nodes or (self._is_unnamed and self.module.function(outer)):
            self.source_node = old
        try:
            super().replay_node(old, mapping)
        finally:
            self.source_node = outer

    @property
    def _is_unnamed(self) -> bool:
        """Whether `only` leaves out the node that is being replayed."""
        return self.job.only is not None and self.source_node.op not in self.job.only

    def _is_spared(self, node: Node) -> bool:
        is_mark = node.domain == "legato" and node.proto is None
        if is_mark or (node.domain and node.op != self.source_node.op):  # a rule's own doing
            return node.op in self.job.keep
        return node.op in self.job.keep or self._is_unnamed

    def refuses(self, node: Node) -> str | None:
        if node in self.objections:
            return self.objections[node]
        if node.defect and not (self._is_spared(node) and self.opset == node.opset):
            return node.defect
        if node.domain and (reason := self._must_be_inlined(node)):
            return reason
        return self._refuses_at(node, self.opset, self._is_spared(node))

    def _refuses_at(self, node: Node, opset: int, spare: bool) -> str | None:
        try:
            spelled = spell(self, node, opset)
        except Unsayable as error:
            return str(error)
        if spare:
            return None
        if (dtype := self._denied_dtype(node)) is not None:
            return f"the target has no {dtype}"
        if reason := self.target.lacks(spelled, opset):  # typing it would lower it twice
            return reason
        with contextlib.suppress(ModelError):  # a draft may be loose; `add` reports a real node
            self.give_types(node)
        spelled.is_typed = node.is_typed
        return self.target.refuses(spelled, opset)

    def _denied_dtype(self, node: Node) -> DType | None:
        return None if self.retyper.is_casting else self.target.denied_dtype(node)

    def _must_be_inlined(self, node: Node) -> str | None:
        called = functions.reachable(self.module, [node]).values()
        if called and self.job.inlines:
            return "its body has to change"
        if called and self.opset != self.module.opset:
            return f"its body is written for opset {self.module.opset}"
        held = {op for function in called for op in functions.ops_within(function)}
        named = held & (self.job.only or set()) if node.op not in self.job.keep else None
        return f"its body holds {min(named)}" if named else None

    def opsets_for(self, node: Node) -> set[int]:
        """Those at which the target would take a node."""
        written = range(schemas.OLDEST_WRITTEN, self.target.newest_opset + 1)
        return {opset for opset in written if not self._refuses_at(node, opset, spare=False)}

    def add(self, node: Node, verbatim: bool = False) -> Results:
        """A node that a rule made is widened if onnxruntime needs it, whatever the target."""
        is_new = node.proto is None or bool(self._under_way)
        if is_new and self._should_run_on_onnxruntime(node):
            for through_floats in (False, True):
                if results := widened(self, node, self._runs_on_both, through_floats):
                    return results
        may_change = is_new or (self.target.onnxruntime_only and not self._is_spared(node))
        if may_change and onnxruntime_kernels.crashes_optimizer(node):
            rank = max(x.rank for x in node.inputs)
            node.inputs = tuple(self.unsqueeze(x, range(rank - x.rank)) for x in node.inputs)
        emitted = super().add(node, verbatim)
        if self.chooser.is_trying and node in self.objections and not self.is_passing(node):
            raise UnsupportedError(self.objections[node])
        return emitted

    def _should_run_on_onnxruntime(self, node: Node) -> bool:
        opset, source = min(self.opset, onnxruntime_kernels.NEWEST_OPSET), self.source_node
        if not onnxruntime_kernels.lacks_dtype(node, opset) or self.refuses(node):
            return False
        if source.proto is not None and source.op == node.op and source.is_legacy:
            return False  # it is the user's own, respelled
        # It has so few kernels in bfloat16 that such a model is seldom meant for it.
        is_bfloat16 = any(x is not None and x.known_dtype == BFLOAT16 for x in node.inputs)
        return not is_bfloat16 or onnxruntime_kernels.has_bfloat16(source.op, opset)

    def _runs_on_both(self, node: Node) -> bool:
        opset = min(self.opset, onnxruntime_kernels.NEWEST_OPSET)
        return not self.refuses(node) and not onnxruntime_kernels.lacks_dtype(node, opset)

    def lower(self, node: Node) -> Results:
        if node.op == self.source_node.op and self.source_node not in self.rewritten:
            self.rewritten[self.source_node] = self.refuses(node) or ""
        if not self.job.splits or len(self._under_way) > 1 or not self._is_sayable(node):
            return self._rewritten(node)
        start = len(self.nodes)
        results = self._rewritten(node)
        if self.chooser.outcome(results, start) is None:
            raise UnsupportedError("it is left to the host")
        return results

    def _is_sayable(self, node: Node) -> bool:
        is_standard = not node.defect and schemas.schema(node.op) is not None
        return is_standard and self._refuses_at(node, self.opset, spare=True) is None

    def _rewritten(self, node: Node) -> Results:
        if node.is_legacy or node.defect or node.domain:
            return super().lower(node)
        if registry.has_user_lowering(node.op):
            with contextlib.suppress(UnsupportedError):
                return super().lower(node)
        if (dtype := self._denied_dtype(node)) is not None and not self._is_spared(node):
            with contextlib.suppress(UnsupportedError):
                return self._in_stand_in(node, dtype)
        if results := widened(self, node, self._is_legal):
            return results
        if node.op in self.job.keep and node.op == self.source_node.op:
            raise UnsupportedError("it is to be kept")
        if self.is_passing(node):
            raise UnsupportedError("what reads or makes it cannot do with fewer axes")
        return self.chooser.rewritten(node)

    def by_formula(self, node: Node) -> Results:
        """The op's own lowering."""
        try:
            return super().lower(node)
        except UnsupportedError:
            if results := widened(self, node, self._is_legal, through_floats=True):
                return results
            raise

    def is_passing(self, node: Node) -> bool:
        """Whether it only gives a tensor too many axes. It dies once its readers merge them."""
        if node.op not in traits.RESHAPES or node.output.known_shape is None:
            return False
        return self.target.max_rank is not None and node.output.rank > self.target.max_rank

    def waits_for_opset(self, node: Node) -> bool:
        """Whether the driver can move to an opset in which the node is legal as it is."""
        return not self.opset_is_fixed and bool(self.opsets_for(node))

    def _is_legal(self, node: Node) -> bool:
        return not self.refuses(node)

    def _in_stand_in(self, node: Node, dtype: DType) -> Results:
        is_logic = named_dtype(node) == BOOL or node.attrs.get("reduction", "none") != "none"
        if dtype == BOOL and (is_logic or node.op == "Loop"):
            raise UnsupportedError("numbers would not stay 0 or 1")
        for other in _STAND_INS.get(dtype, ()):
            if other not in self.target.deny_dtypes:
                results = self.retyper.retyped(node, {dtype: other}, like=self.source_node)
                if other.itemsize < dtype.itemsize:
                    self.dropped[dtype] = other
                return results
        raise UnsupportedError(f"no other dtype stands in for {dtype}")
