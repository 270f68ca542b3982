"""The first node at which an engine goes wrong, found by bisecting over prefixes of a model.

Unlike a node that is cut out, a prefix keeps the symbolic sizes and the neighbours that a fault may
depend on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from legato.comparing.bisection import frontier, shortest_failing
from legato.ir import Module, Node, Output, Tensor, dtypes
from legato.legalize.boundary import with_cast_outputs, with_casts
from legato.legalize.targets.conditions import Condition, Form, OfAttribute, parse_form
from legato.legalize.targets.features import is_setting
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.layouts import PACKING
from legato.legalize.targets.lookalikes import LOOKALIKES
from legato.legalize.targets.operands import is_derived
from legato.probing.evidence import Failure, is_essential

# The forms that read a weight transposed, where that leaves its shape as it is.
_TRANSPOSING = {
    "Gemm": parse_form("transB:set B.constant B.square"),
    "ConvTranspose": parse_form("W.constant equal-channels"),
}
_BY_CHANNEL = (
    "BatchNormalization", "GlobalAveragePool", "GlobalMaxPool", "GridSample",
    "InstanceNormalization", "PRelu", "ReduceMean",
)  # fmt: skip
_SECOND_OPERANDS = {  # their names in a condition
    "Add": "B", "Div": "B", "Max": "in1", "Min": "in1", "Mul": "B", "Pow": "Y", "Sub": "B",
}  # fmt: skip
# The forms that a converter may simplify, as if each symbolic size were 1 or no fixed one were,
# or merge with the node before them.
_SIMPLIFIED = [
    ("Add", parse_form("spread-residual")),
    ("AveragePool", parse_form("count_include_pad:set dequantized pads>0")),
    ("Conv", parse_form("W.symbolic-channels")),
    ("Conv", parse_form("B.given dequantized symbolic")),
    ("Div", parse_form("by-sizes")),
    ("GatherElements", parse_form("from=Slice")),
    ("Gemm", parse_form("C.computed dequantized")),
    ("MatMul", parse_form("B.constant B.rank=1")),
    ("Pow", parse_form("from=Sub no-square")),  # as if it were a norm's
    ("QuantizeLinear", parse_form("after-channel-scale")),
    ("QuantizeLinear", parse_form("after-extreme")),
    ("QuantizeLinear", parse_form("beyond-a-table")),
    ("QuantizeLinear", parse_form("constant single")),
    ("QuantizeLinear", parse_form("from=Sigmoid")),
    ("Reshape", parse_form("inferred-heads")),
    ("Slice", parse_form("strides-reshaped")),
    ("Sub", parse_form("from=ReduceMean")),  # as if it were a norm's
    *((op, parse_form("dequantized")) for op in ("Pad", "ReduceMean", "ReduceSum")),
    *((op, parse_form("vast-scale")) for op in ("DequantizeLinear", "Mul", "QuantizeLinear")),
    *((op, parse_form("around-product")) for op in ("Reshape", "Unsqueeze")),
    *((op, parse_form("from=Pad")) for op in ("AveragePool", "MaxPool")),
    *((op, parse_form("repeated-operand")) for op in ("Conv", "Einsum", "Gemm", "MatMul")),
    *((op, parse_form(name)) for op, names in LOOKALIKES.items() for name in names),
    *((op, parse_form("near-layout")) for op in ("Transpose", *PACKING)),
    *((op, parse_form("convolution-second")) for op in ("Div", "Sub")),
    *((op, parse_form("false-bias")) for op in ("Add", "Sum")),
    ("Add", parse_form("false-bias from=MatMul")),
    *((op, parse_form("strides-normalized")) for op in ("Conv", "Slice")),
    *((op, parse_form("weight-led")) for op in _BY_CHANNEL),
    *((op, parse_form("derived")) for op in ("Conv", "ConvTranspose", "MaxPool")),
    ("If", parse_form("nested reads-symbolic")),
    ("If", parse_form("nested")),
    ("Cast", parse_form("of-truncated out.dtype=bool")),
    ("MatMul", parse_form("B.rank=1 constant")),
    ("Pow", parse_form("Y.single broadcast")),
    ("PRelu", parse_form("slope.rank>2 slope.single")),
    *((op, parse_form("constant float rank>2 single")) for op in (*_SECOND_OPERANDS, "Greater")),
    *(
        (op, parse_form(f"{name}.constant {form} broadcast"))
        for op, name in _SECOND_OPERANDS.items()
        for form in (f"{name}.single", "from=Conv", "from=MatMul")
    ),
]
_ALL_CONSTANT, _SINGLE_FILTER = parse_form("all-constant"), parse_form("single-filter")
_LAYOUTS = parse_form("symbolic rank=3 rank=4 rank=5")


class Suspect(NamedTuple):
    """A fault that a target could be given, to avoid a failure."""

    op: str
    conditions: Form


class Blame(NamedTuple):
    node: Node
    failure: Failure
    cleared: list[Node]  # those before it, which work
    prefix: Module  # the shortest that fails


def with_outputs(module: Module, tensors: list[Tensor]) -> Module:
    """The part of the model that computes these tensors, as its outputs."""
    outputs = [Output(f"probed_{number}", y) for number, y in enumerate(tensors)]
    graph = replace(module.graph, outputs=outputs).pruned()
    used = {x for node in graph.nodes for x in node.reads()}
    return replace(module, graph=replace(graph, inputs=[x for x in graph.inputs if x in used]))


def with_float_outputs(module: Module) -> Module:
    """With int64 outputs cast to float, for an engine that cannot hand out sizes, as tract."""
    casts = {y: dtypes.FLOAT32 for _, y, _ in module.graph.outputs if y.known_dtype == dtypes.INT64}
    return replace(module, graph=with_casts(module.graph, casts, module.opset))


def _weights(x: Tensor) -> set[Tensor]:
    if x.node is None or x.node.op == "Constant":
        return {x} if x.value is not None and x.is_float and x.rank > 1 else set()
    return set().union(*map(_weights, x.node.reads())) if is_derived(x) else set()


def known_causes(module: Module, node: Node) -> Iterator[Suspect]:
    """What may make a node fail though it works alone."""
    yield from _sharers(module, node)
    for earlier in reversed(with_outputs(module, list(node.results())).graph.nodes):
        forms = (form for op, form in _SIMPLIFIED if op == earlier.op)
        yield from (Suspect(earlier.op, form) for form in forms if form <= form_of(earlier))
    for source in (x.node for x in node.reads() if node.op in ("Add", "Sub")):
        if source is not None and (form := form_of(source)) >= _SINGLE_FILTER:
            # The sum may be fused into it, in a layout that one channel leaves in doubt.
            yield Suspect(source.op, _SINGLE_FILTER | (form & _LAYOUTS))


def ops_alike(suspect: Suspect) -> list[str]:
    """The ops that stand in for each other, and that one simplification takes for the same."""
    return [op for op, form in _SIMPLIFIED if form == suspect.conditions] or [suspect.op]


def fused_settings(found: Blame) -> Iterator[Suspect]:
    """The settings of earlier nodes that an engine may overlook when it fuses them."""
    for node in (node for node in found.prefix.graph.nodes if not is_essential(node.op)):
        settings = (each for each in form_of(node) if isinstance(each.kind, OfAttribute))
        for setting in sorted(filter(is_setting, settings), key=_changed_first):
            yield Suspect(node.op, frozenset({setting}))


def _changed_first(setting: Condition) -> tuple[bool, str]:
    return setting.kind != OfAttribute.SET, str(setting)


def _sharers(module: Module, node: Node) -> Iterator[Suspect]:
    """The forms that change one of a node's weights, which an engine may do in its only copy."""
    weights = set().union(*map(_weights, node.reads()))
    for other in (other for other in module.graph.nodes if weights & set(other.inputs)):
        form = form_of(other)
        if form >= _ALL_CONSTANT:
            yield Suspect(other.op, _ALL_CONSTANT)
        elif other.op in _TRANSPOSING and _TRANSPOSING[other.op] <= form:
            yield Suspect(other.op, _TRANSPOSING[other.op])


def _is_visible(y: Tensor) -> bool:
    """Whether it can be an output. Engines fold sizes and constants while they load a model."""
    is_typed = y.known_dtype in dtypes.ORDINARY and y.known_shape is not None
    return is_typed and y.content is None and y.size != 0 and not is_derived(y)


def blame(module: Module, trial: Callable[[Module], Failure | None]) -> Blame | None:
    """The first node that fails. None if the model passes once its own outputs are replaced."""
    graph = module.graph
    nodes = [node for node in graph.nodes if any(map(_is_visible, node.results()))]

    def cut_after(prefix: Sequence[Node]) -> Module:
        visible = list(filter(_is_visible, frontier(graph, prefix)))
        asked = with_float_outputs(with_outputs(module, visible))
        return replace(asked, graph=with_cast_outputs(asked.graph, ["reshaped"], asked.opset))

    found = shortest_failing(nodes, lambda prefix: trial(cut_after(prefix)))
    if found is None:
        return None
    prefix, failure = found
    return Blame(prefix[-1], failure, list(prefix[:-1]), cut_after(prefix))
