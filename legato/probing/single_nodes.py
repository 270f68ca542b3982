"""Trials of single nodes, at the engine's opset and with no other rewrite."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from legato.errors import LegatoError
from legato.frontends.reader import qualified
from legato.ir import Module, Node, dtypes, primitives, traits
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.conditions import Condition, OfOperand
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.target import BUILT_IN
from legato.probing import patterns
from legato.probing.blame import with_float_outputs
from legato.probing.findings import Findings
from legato.probing.priors import at_any_shape
from legato.probing.samples import Sample
from legato.table.row import Within

# Ops whose wrong results depend on values or on how they broadcast, which few samples show.
_FICKLE = frozenset({
    "Celu", "Elu", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Less",
    "LessOrEqual", "Mish", "Selu", "Softplus", "Softsign", "Swish", "Where",
})  # fmt: skip
_CONTRASTED = 60  # failures of an op, after which its samples are no longer varied


def works(known: Findings, sample: Sample) -> bool:
    found = _alone(known, sample)
    return found is not None and not known.trials.failure_against(
        found[0], sample.feeds, sample.expected
    )


def try_node(known: Findings, sample: Sample) -> None:
    """Record its result. If it fails, vary which sizes are fixed and which inputs are stored."""
    if _fails(known, sample) and len(known.failures(sample.row.op)) < _CONTRASTED:
        _fails(known, replace(sample, is_static=not sample.is_static))
        if len(sample.row.fed) > 1 and not isinstance(sample.row, Within):
            _fails(known, replace(sample, stores=not sample.stores))


def keep_a_comparison(known: Findings) -> None:
    """If Less is wrong on plain numbers, Greater stays though it is wrong at NaN."""
    less, greater = (known.failures(op) for op in ("Less", "Greater"))
    float32 = Condition(OfOperand.DTYPE, value="float32")
    if any(failure.is_silent and float32 in form for form, failure in less.items()):
        for form in [form for form in greater if Condition(OfOperand.EXTREME) in form]:
            known.caveats["Greater"] = f"with infinities or NaN, {greater.pop(form).text}"


def _alone(known: Findings, sample: Sample) -> tuple[Module, Node] | None:
    """The sample at the engine's opset, if its node is still there and is worth a try."""
    op = qualified(sample.row.domain, sample.row.op)
    if known.start.static_shapes:
        sample.is_static = True
    with contextlib.suppress(LegatoError):
        if known.options.base is not None:
            job = plan(sample.module, known.start)
        else:
            versions = replace(BUILT_IN["onnx"], ir_version=known.start.ir_version)
            job = plan(sample.module, versions, known.opset)
        module, _ = carry_out(sample.module, job)
        nodes = [node for node in module.graph.nodes if node.op != "Constant"]
        own = [node for node in nodes if node.op == op]
        is_alone = len(nodes) == 1 or sample.row in patterns.CONTROL_FLOW
        if own and is_alone and sample.expected is not None:
            return module, own[0]
    return None


def _fails(known: Findings, sample: Sample) -> bool:
    """Whether a failure was recorded. A primitive that is wrong only at NaN gets a caveat."""
    if (found := _alone(known, sample)) is None or not sample.can_be_fed:
        return False
    (module, node), feeds = found, sample.feeds
    failure = known.trials.failure_against(module, feeds, sample.expected)
    if failure and any(y.dtype == dtypes.INT64 for y in (sample.expected or {}).values()):
        with contextlib.suppress(LegatoError):
            failure = known.trials.failure(with_float_outputs(module), feeds) and failure
    is_finite = are_finite([*feeds.values(), *(sample.expected or {}).values()])
    if failure and failure.is_silent and not is_finite and primitives.is_primitive(node):
        known.caveats[node.op] = f"with infinities or NaN, {failure.text}"
        return False
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    form = form_of(node, values)
    if failure and failure.is_silent and _is_fickle(node, sample):
        form = at_any_shape(form)
    known.record(node, form, failure, sample.name)
    return failure is not None


def _is_fickle(node: Node, sample: Sample) -> bool:
    """Whether a wrong result is likely to be the work of the values, and not of the shapes."""
    if node.op in _FICKLE or sample.row in patterns.FAINT_NORMS:
        return True
    return node.op in traits.ELEMENTWISE and node.inputs[0].known_dtype == dtypes.FLOAT64


def are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f")
