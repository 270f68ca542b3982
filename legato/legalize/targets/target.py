"""Targets: which nodes are legal."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from operator import add, or_
from typing import Any

import numpy as np

from legato.ir import DType, Node, Tensor, dims, dtypes, primitives, schemas, traits
from legato.ir.signatures import operand_dtypes, signature
from legato.legalize.targets import forms, keys, onnxruntime_kernels
from legato.legalize.targets.conditions import Condition, Form, OfOperand, spelled
from legato.legalize.targets.features import features
from legato.legalize.targets.integer_scheme import IntegerScheme, read_settings
from legato.legalize.targets.keys import FileKey, Operands, Span, key
from legato.quantized.formats import FORMATS

# In the dtype of their operands, at least: quantized ops widen their codes themselves.
_NO_ARITHMETIC = traits.MOVES | traits.CASTS | traits.SIZES_ONLY | traits.CONTROL_FLOW | {*FORMATS}
_MOST_CONDITIONS = 5  # of a fault, in the reason for a refusal


@dataclass(frozen=True)
class Target:
    """A field that is declared with `key` is read from, inherited by and written to target files.

    Its arguments are the default, the type in TOML, how it is read, and how it is joined with the
    value of the target that the file extends. Files are written in this order, so tables are last.
    """

    name: str
    primitives_only: bool = False
    onnxruntime_only: bool = False
    also: frozenset[str] = frozenset()  # legal, though the built-in target lacks them

    source: str = key("", str)  # where the constraints come from
    ir_version: int | None = key(None, int, least=4)
    opset: int | None = key(None, int)  # the one that it asks for
    max_opset: int = key(schemas.NEWEST, int, join=min, least=schemas.OLDEST_WRITTEN)
    deny_dtypes: frozenset[DType] = key(frozenset(), list, keys.read_dtypes, or_)
    quantized_dtypes: frozenset[DType] = key(frozenset(), list, keys.read_dtypes, or_)
    moved_dtypes: frozenset[DType] = key(frozenset(), list, keys.read_dtypes, or_)
    io_dtypes: frozenset[DType] | None = key(None, list, keys.read_some_dtypes)
    narrow_dtypes: frozenset[DType] = key(frozenset(), list, keys.read_dtypes, or_)
    computes_in: DType | None = key(None, str, keys.read_float_type)  # noqa: RUF009
    common_spelling: bool = key(False, bool)
    static_shapes: bool = key(False, bool)
    scalar_inputs: bool = key(True, bool)
    symbolic_value_info: bool = key(True, bool)
    exact_division: bool = key(True, bool)
    waits_for_sizes: bool = key(True, bool)
    sound_loops: bool = key(True, bool)
    sound_ifs: bool = key(True, bool)
    keeps_if_results: bool = key(True, bool)
    max_rank: int | None = key(None, int, least=1)
    max_dim: int | None = key(None, int, least=1)
    cast_outputs: frozenset[str] = key(frozenset(), list, keys.read_output_kinds)
    allow: frozenset[str] | None = key(  # if given, no other op is legal
        None, list, keys.read_allowed, lambda inherited, own: own.union(inherited or ())
    )
    deny: frozenset[str] = key(frozenset(), list, keys.read_denied, or_)
    quantization: Mapping[str, Any] = key({}, dict, read_settings, or_, by_op=False)
    limits: Mapping[str, Mapping[str, tuple[Any, ...]]] = key({}, dict, keys.read_limits, or_)
    operands: Mapping[str, Operands] = key({}, dict, keys.read_operands, or_)
    faults: Mapping[str, tuple[Form, ...]] = key(  # the forms that fail
        {}, dict, keys.read_faults, add, write=lambda faults: list(map(spelled, faults))
    )
    on_cpu: Mapping[str, tuple[Form, ...]] = key(  # legal forms that the device leaves to its CPU
        {}, dict, keys.read_faults, add, write=lambda forms: list(map(spelled, forms))
    )
    trusted: Mapping[str, Form] = key(  # the features that work, if any were recorded
        {}, dict, keys.read_features, or_, write=lambda form: frozenset(map(str, form))
    )

    @property
    def scheme(self) -> IntegerScheme:
        return IntegerScheme(**self.quantization)

    def with_fault(self, op: str, *faults: Form) -> "Target":
        return replace(self, faults={**self.faults, op: (*self.faults.get(op, ()), *faults)})

    def has(self, op: str) -> bool:
        return op not in self.deny and (self.allow is None or op in self.allow)

    def lacks(self, node: Node, opset: int) -> str | None:
        """Why a node, spelled in `opset`, is not legal whatever its outputs are."""
        if node.op == "Constant":  # the driver stores it as an initializer if it must
            return None
        is_known = schemas.schema(node.op) or (self.onnxruntime_only and node.domain)
        if not self.has(node.op) or not (is_known or node.op in self.also):
            return f"the target has no {node.op}"
        if self.primitives_only and node.op not in self.also and not primitives.is_primitive(node):
            return f"this {node.op} is not a primitive"
        asks_onnxruntime = self.onnxruntime_only and node.op not in self.also
        return onnxruntime_kernels.refuses(node, opset) if asks_onnxruntime else None

    def refuses(self, node: Node, opset: int) -> str | None:
        """Why a node that it does not lack is not legal. The node is typed and spelled in `opset`.

        Denied dtypes are a separate question.
        """
        if node.op == "Constant":
            return None
        what = self._beyond_limits(node, opset) or self._odd_operand(node) or self._fault(node)
        what = what or self._computed_dtype(node)
        if self.computes_in == dtypes.FLOAT16 and _seeks_infinity(node):
            what = "an infinity"
        if what is None and (self.static_shapes or self.max_rank or self.max_dim):
            is_typed = node.is_typed and node.op not in traits.CONTROL_FLOW
            tensors = (*node.inputs, *(node.outputs if is_typed else ()))
            what = next(filter(None, (self.misfit(x) for x in tensors if x is not None)), None)
        return None if what is None else f"the target has no {node.op} with {what}"

    def doubts(self, node: Node) -> str | None:
        """What there is no evidence for. A primitive is exempt: nothing simpler replaces it."""
        if not self.trusted or primitives.is_primitive(node):
            return None
        if node.op not in self.trusted:
            return f"there is too little evidence that the target's {node.op} is right"
        if unseen := features(node.op, self._form(node)) - self.trusted[node.op]:
            return f"there is no evidence for the target's {node.op} with {min(map(str, unseen))}"
        return None

    def leaves_to_cpu(self, node: Node) -> bool:
        left = self.on_cpu.get(node.op)
        return bool(left) and any(map(self._form(node).issuperset, left or ()))

    def may_misread(self, node: Node) -> bool:
        """Whether it names activations without evidence. Engines put their own in their place."""
        unseen = features(node.op, forms.form_of(node)) - self.trusted.get(node.op, frozenset())
        return "activations" in node.attrs and any(c.subject == "activations" for c in unseen)

    def _form(self, node: Node) -> Form:
        """A chip that takes a node with its pairs as one does not compute a dequantized weight."""
        form = forms.form_of(node)
        if not (self.static_shapes and self.quantization.get("nodes") == "all"):
            return form
        derived = (each.subject for each in form if each.kind == OfOperand.DERIVED)
        weights = (x for x in derived if Condition(OfOperand.FROM, x, "DequantizeLinear") in form)
        return form - {Condition(OfOperand.COMPUTED, x) for x in weights}

    def _beyond_limits(self, node: Node, opset: int) -> str | None:
        for name, legal in self.limits.get(node.op, {}).items():
            for value in forms.elements(node, name, opset):
                if isinstance(legal, Span):
                    fits = isinstance(value, int | float) and legal.min <= value <= legal.max
                else:
                    fits = any(schemas.same_value(value, other) for other in legal)
                if not fits:
                    return f"{value!r} in '{name}'"
        return None

    def _odd_operand(self, node: Node) -> str | None:
        legal, first = self.operands.get(node.op), node.input(0)
        if legal is None or first is None:
            return None
        if "rank" in legal and first.known_shape is None:
            return "an input of unknown rank"
        if "rank" in legal and first.rank not in legal["rank"]:
            return f"an input of rank {first.rank}"
        if "dtypes" in legal and first.known_dtype not in legal["dtypes"]:
            return f"an input of {first.known_dtype}"
        for index in legal.get("constant", ()):
            if (x := node.input(index)) is not None and not x.is_stored:
                return f"a computed input {index}"
        return None

    def _computed_dtype(self, node: Node) -> str | None:
        """One of the `moved_dtypes`, in which the node would compute."""
        if not self.moved_dtypes or node.op in _NO_ARITHMETIC:
            return None
        given = (x.known_dtype for x in node.inputs if x is not None)
        return next((f"an input of {dtype}" for dtype in given if dtype in self.moved_dtypes), None)

    def _fault(self, node: Node) -> str | None:
        if node.op not in self.faults:
            return None
        form = self._form(node)
        found = next((fault for fault in self.faults[node.op] if fault <= form), None)
        if found is None:
            return None
        shown = frozenset(sorted(found, key=str)[:_MOST_CONDITIONS])
        more = f" and {len(found - shown)} more conditions" if found - shown else ""
        return (spelled(shown) or "any operands") + more

    def misfit(self, x: Tensor) -> str | None:
        """What is wrong with a tensor's shape."""
        if x.known_shape is None:
            is_limited = self.static_shapes or self.max_rank or self.max_dim
            return "a tensor of unknown rank" if is_limited else None
        if self.max_rank and x.rank > self.max_rank:
            return f"a tensor of rank {x.rank}"
        if self.static_shapes and not dims.is_static(x.shape):
            return "a shape that is not fixed"
        if self.max_dim and any(isinstance(n, int) and n > self.max_dim for n in x.shape):
            return f"an axis longer than {self.max_dim}"
        return None

    def denied_dtype(self, node: Node) -> DType | None:
        """Operands that ONNX allows in only one dtype, such as shapes, are exempt unless bool."""
        denied = self.deny_dtypes
        if node.op not in ("DequantizeLinear", "QuantizeLinear"):
            denied |= self.quantized_dtypes
        if not denied:
            return None
        used = [
            dtype
            for formal, dtype in operand_dtypes(node)
            if len(formal.allowed) > 1 or dtype == dtypes.BOOL
        ]
        results = signature(node.op)[1][: len(node.outputs)]
        used += (dtypes.BOOL for formal in results if formal.allowed == {dtypes.BOOL})
        return next((dtype for dtype in used if dtype in denied), None)


def _seeks_infinity(node: Node) -> bool:
    """A device may have none, and give its largest number in its place."""
    values = (x.value for x in node.inputs if node.op == "Equal" and x.is_float)
    return any(x is not None and x.size and np.isinf(x).all() for x in values)


KEYS: dict[str, FileKey] = {f.name: f.metadata[FileKey] for f in fields(Target) if f.metadata}
BUILT_IN = {
    "primitives": Target("primitives", primitives_only=True, source="built in: the primitives"),
    "minimal": Target(
        "minimal",
        primitives_only=True,
        deny=frozenset({"Conv"}),
        source="built in: the primitives but Conv",
    ),
    "onnx": Target("onnx", source="built in: the default domain"),
    "onnxruntime-kernels": Target(
        "onnxruntime-kernels",
        max_opset=onnxruntime_kernels.NEWEST_OPSET,
        onnxruntime_only=True,
        source="read from the kernel registry of onnxruntime 1.32",
    ),
}
