"""The builder that rewrites what a target refuses, for one opset."""

import contextlib

from legato.errors import UnsupportedError
from legato.ir import DType, Module, Node, schemas
from legato.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from legato.ir.signatures import named_dtype
from legato.legalize import loops, storing
from legato.legalize.candidates import by_formula
from legato.legalize.choosing import Chooser
from legato.legalize.interleaving import interleaved
from legato.legalize.legality import Request, TargetBuilder
from legato.legalize.quantized.rewrites import PAIR, QuantizedRewrites
from legato.legalize.quantized.weights import holds_codes
from legato.legalize.quick_gradients import quicker
from legato.legalize.quotients import Quotients
from legato.legalize.substitutes.registry import substitutes_for
from legato.legalize.targets import onnxruntime_kernels
from legato.legalize.waiting import after_its_sizes
from legato.legalize.widening import Results, widened
from legato.lowerings import registry
from legato.lowerings.opsets.upgrade import upgrade
from legato.quantized.formats import DEQUANTIZERS, FORMATS, QUANTIZERS

# What may take the place of a dtype that a target denies, best first.
_STAND_INS: dict[DType, tuple[DType, ...]] = {
    FLOAT64: (FLOAT32, FLOAT16),
    FLOAT32: (FLOAT64, FLOAT16),
    FLOAT16: (FLOAT32,),
    BFLOAT16: (FLOAT32,),
    INT64: (INT32,),
    BOOL: (FLOAT32,),
}
_ROUGH = "the target divides by multiplying with a reciprocal"
_HASTY = "the target does not wait for a size that data decide"


class Legalizer(TargetBuilder):
    def __init__(self, module: Module, request: Request) -> None:
        super().__init__(module, request)
        self.chooser = Chooser(self)
        self.quantized = QuantizedRewrites(self, module)
        self.quotients = Quotients(self, module.graph)
        self.rewritten: dict[Node, str] = {}  # the module's nodes that were refused, and why
        self.narrowed: dict[DType, DType] = {}  # the dtypes that gave way to less precise ones
        self.rounds_formulas = self.target.scheme.covers_all  # whether their nodes get new pairs
        self.unpaired: dict[str, str] = {}  # by origin, why a quantized node is left in floats
        self._is_avoiding_cpu = False
        self._guarded_states = 0  # at most, of all Loops so far
        self._onnxruntime_opset = min(self.opset, onnxruntime_kernels.NEWEST_OPSET)
        if self.target.static_shapes and request.only is None:  # a device gets constants folded
            self.verbatim, self.fold_weights = False, True

    @property
    def rewritten_origins(self) -> set[str]:
        return {node.origin for node in self.rewritten}

    def infer(self, node: Node) -> None:
        super().infer(node)
        if self.fold_weights:
            storing.fold_table(node)

    def give_types(self, node: Node) -> None:
        """Weights stay quantized: nothing is folded that would store them in more bits."""
        folds = self.fold_weights
        self.fold_weights = folds and not self._may_decode(node)
        try:
            super().give_types(node)
        finally:
            self.fold_weights = folds
        if node.op in DEQUANTIZERS and node.output.value is not None:
            node.output.pinned = True

    def _may_decode(self, node: Node) -> bool:
        op = self.source_node.op
        return (op in FORMATS and op not in QUANTIZERS) or any(map(holds_codes, node.reads()))

    def add(self, node: Node, verbatim: bool = False) -> Results:
        """What a rule emits is also made to run on onnxruntime, whatever the target."""
        if self._is_upgraded_first(node):
            return upgrade(self, node)
        if (results := self._against_shortcuts(node)) is not None:
            return results
        if node.op == "Mul" and (product := self.quantized.rescaled(node)) is not None:
            return [product]
        if node.op == "DequantizeLinear" and node.op in self.target.faults:
            self.quantized.write_zero_point(node)
        is_new = node.proto is None or bool(self._under_way)
        if is_new and self._lacks_onnxruntime_kernel(node):
            for through_floats in (False, True):
                if results := widened(self, node, self._is_legal_with_kernel, through_floats):
                    return results
        if is_new and self.target.onnxruntime_only and (y := interleaved(self, node)) is not None:
            return [y]
        may_be_quicker = is_new and self.target.onnxruntime_only and not self._under_way
        if may_be_quicker and (y := quicker(self, node)) is not None:
            return [y]
        may_change = is_new or (self.target.onnxruntime_only and not self.is_spared(node))
        if may_change and onnxruntime_kernels.crashes_optimizer(node):
            rank = max(x.rank for x in node.inputs)
            node.inputs = tuple(self.unsqueeze(x, range(rank - x.rank)) for x in node.inputs)
        if (results := self._off_the_cpu(node)) is not None:
            return results
        emitted = super().add(node, verbatim)
        if self.chooser.is_trying and self.is_stuck(node):
            raise UnsupportedError(self.objections[node])
        return emitted

    def attach(self, node: Node) -> None:
        if node.op == "Loop" and not self.target.sound_loops and not self.is_spared(node):
            loops.guard(self, node, self._guarded_states)
            self._guarded_states += len(node.inputs)
        super().attach(node)

    def _against_shortcuts(self, node: Node) -> Results | None:
        """What a node needs, though it is legal, as the engine skips a division or a dependency."""
        target = self.target
        if target.exact_division and target.waits_for_sizes:
            return None
        if node.is_legacy or node.defect or self.is_spared(node):
            return None
        if not target.exact_division:
            if self.quotients.correct_operand(node):
                self.rewritten.setdefault(self.source_node, _ROUGH)
            elif self.quotients.shows_ties(node):
                self.rewritten.setdefault(self.source_node, _ROUGH)
                if node.op == "Div":
                    return [self.quotients.quotient(*node.inputs)]
                return by_formula(self, node)
        if not target.waits_for_sizes and (results := after_its_sizes(self, node)) is not None:
            self.rewritten.setdefault(self.source_node, _HASTY)
            return results
        return None

    def _off_the_cpu(self, node: Node) -> Results | None:
        """A rewrite of a legal node that the device would leave to its CPU, if one pays."""
        if node.op not in self.target.on_cpu or self.chooser.is_trying or self._is_avoiding_cpu:
            return None
        if node.is_legacy or self.refuses(node) or not self.is_left_to_cpu(node):
            return None
        if all(x.value is not None for x in node.reads()):
            return None
        start, self._is_avoiding_cpu = len(self.nodes), True
        try:
            results = self.chooser.rewritten(node)
        except UnsupportedError:
            return None
        finally:
            self._is_avoiding_cpu = False
        if not self.chooser.beats_cpu(node, results, start):
            return None
        if node.op == self.source_node.op:
            self.rewritten.setdefault(self.source_node, "the target leaves it to the CPU")
        return results

    def _is_upgraded_first(self, node: Node) -> bool:
        """Respellings, like rules, read only the newest opset."""
        is_old = node.is_legacy and not node.defect and not self.is_spared(node)
        return is_old and self.target.common_spelling

    def _lacks_onnxruntime_kernel(self, node: Node) -> bool:
        """Whether a legal node needs a wider dtype for onnxruntime's sake alone."""
        opset, source = self._onnxruntime_opset, self.source_node
        if not onnxruntime_kernels.lacks_dtype(node, opset) or self.refuses(node):
            return False
        if source.proto is not None and source.op == node.op and source.is_legacy:
            return False  # it is the user's own, respelled
        # It has so few kernels in bfloat16 that such a model is seldom meant for it.
        is_bfloat16 = any(x is not None and x.known_dtype == BFLOAT16 for x in node.inputs)
        return not is_bfloat16 or onnxruntime_kernels.has_bfloat16(source.op, opset)

    def _is_legal_with_kernel(self, node: Node) -> bool:
        opset = self._onnxruntime_opset
        return self.is_legal(node) and not onnxruntime_kernels.lacks_dtype(node, opset)

    def lower(self, node: Node) -> Results:
        is_first = node.op == self.source_node.op and self.source_node not in self.rewritten
        if is_first:
            self.rewritten[self.source_node] = self.refuses(node) or ""
        if self.chooser.is_trying or not self.is_only_doubted(node):
            return self._replacement_for_device(node)
        is_needed = node.op in PAIR and self.target.scheme.covers_all
        if not is_needed and (results := self._cheap_replacement(node)) is not None:
            return results
        if is_first:
            del self.rewritten[self.source_node]
        self.tolerated.add(node)
        return self.add(node, self.verbatim)

    def _cheap_replacement(self, node: Node) -> Results | None:
        """One that is legal and exact, needs no Loop and takes little more work."""
        start = len(self.nodes)
        with contextlib.suppress(UnsupportedError):
            results = self._replacement(node)
            if self.chooser.is_cheap(node, results, start):
                return results
        return None

    def _replacement_for_device(self, node: Node) -> Results:
        may_go_to_host, start = self._may_go_to_host(node), len(self.nodes)
        results = self._replacement(node)
        if may_go_to_host and self.chooser.price(results, start) is None:
            raise UnsupportedError("it is left to the host")
        return results

    def _may_go_to_host(self, node: Node) -> bool:
        """The host gets a standard node of the model whole, and no pieces of its formula."""
        if not self.request.splits or len(self._under_way) > 1:
            return False
        return schemas.schema(node.op) is not None and self.can_write(node)

    def _replacement(self, node: Node) -> Results:
        """A quantized op stays quantized if it can, unless a user's rule says otherwise."""
        is_kept = node.op in self.request.keep
        if node.is_legacy or node.defect or is_kept or registry.has_user_lowering(node.op):
            return self._plain_replacement(node)
        if self.quantized.awaits_opset(node):
            raise UnsupportedError("a later opset has it")
        return self.quantized.replacement(node, self._plain_replacement)

    def _plain_replacement(self, node: Node) -> Results:
        """The first that serves: a user's rule, another dtype, or the cheapest rewrite."""
        if node.is_legacy or node.defect or (node.domain and not substitutes_for(node.op)):
            return super().lower(node)
        if registry.has_user_lowering(node.op):
            with contextlib.suppress(UnsupportedError):
                return super().lower(node)
        if (dtype := self.denied_dtype(node)) is not None and not self.is_spared(node):
            with contextlib.suppress(UnsupportedError):
                return self._in_stand_in(node, dtype)
        if results := widened(self, node, self.is_legal):
            return results
        if node.op in self.request.keep and node.op == self.source_node.op:
            raise UnsupportedError("it is to be kept")
        if self.is_transient(node):
            raise UnsupportedError("what reads or makes it cannot do with fewer axes")
        return self.chooser.rewritten(node)

    def _in_stand_in(self, node: Node, dtype: DType) -> Results:
        """The node in the best dtype that can replace a denied one."""
        is_logic = named_dtype(node) == BOOL or node.attrs.get("reduction", "none") != "none"
        if dtype == BOOL and (is_logic or node.op == "Loop"):
            raise UnsupportedError("numbers would not stay 0 or 1")
        for other in _STAND_INS.get(dtype, ()):
            if other not in self.target.deny_dtypes:
                results = self.retyper.retyped(node, {dtype: other}, like=self.source_node)
                if other.itemsize < dtype.itemsize:
                    self.narrowed[dtype] = other
                return results
        raise UnsupportedError(f"no other dtype stands in for {dtype}")
