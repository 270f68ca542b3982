"""A probe's runs on an engine, and what they teach: of single nodes, and then of whole graphs.

A node is tried at the engine's opset, with no other rewrite. A graph is what Legato would write for
the target so far.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from legato.comparing.difference import PROBED, PROBED_CONVOLUTION, difference
from legato.comparing.oracle import Oracle
from legato.engines.process import EngineError
from legato.errors import LegatoError
from legato.frontends.reader import qualified
from legato.ir import Arrays, Module, Node, Tensor, dtypes, primitives, schemas, traits
from legato.legalize.driver import legalized
from legato.legalize.targets.conditions import Condition, OfNode, OfOperand
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.target import BUILT_IN
from legato.probing import patterns
from legato.probing.blame import blame, known_causes, with_float_outputs, with_outputs
from legato.probing.evidence import Explanation, Failure
from legato.probing.findings import Findings
from legato.probing.priors import at_any_shape
from legato.probing.samples import Sample
from legato.table.row import Within

Written = tuple[Module, Module, Arrays]  # a source, what is written for it, and inputs

# Ops whose wrong results depend on values or on how they broadcast, which few samples show.
_FICKLE = frozenset({
    "Celu", "Elu", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Less",
    "LessOrEqual", "Mish", "Selu", "Softplus", "Softsign", "Swish", "Where",
})  # fmt: skip
_CONTRASTED = 60  # failures of an op, after which its samples are no longer varied
_EXACT = 2**24  # beyond which many engines round integers, whatever the op
_ATTEMPTS = 4  # at one graph, each with what the last has taught


def _failure(
    known: Findings, module: Module, feeds: Arrays, expected: Arrays | None = None
) -> Failure | None:
    """How the engine differs from what is expected, or else from the oracle."""
    given = _taken(module, feeds)
    expected = expected or Oracle().run(module, given)
    known.runs += 1
    try:
        got = known.engine.run(module, given)
    except EngineError as error:
        return Failure(False, str(error))
    convolves = any(node.op in traits.CONVOLUTIONS for node in module.graph.nodes)
    tolerance = PROBED_CONVOLUTION if convolves else PROBED
    for name, y in expected.items():
        if hasattr(y, "dtype") and not (found := difference(name, got[name], y, tolerance)).agrees:
            return Failure(True, f"wrong: {found}")
    return None


def _taken(module: Module, feeds: Arrays) -> Arrays:
    """The feeds that it reads, since a part of a model may need only some."""
    return {x.name: feeds[x.name] for x in module.graph.inputs if x.name in feeds}


def works(known: Findings, sample: Sample) -> bool:
    found = _alone(known, sample)
    return found is not None and not _failure(known, found[0], sample.feeds, sample.expected)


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
        if known.base is not None:
            module = legalized(sample.module, known.start)
        else:
            versions = replace(BUILT_IN["onnx"], ir_version=known.start.ir_version)
            module = legalized(sample.module, versions, known.opset)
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
    failure = _failure(known, module, feeds, sample.expected)
    if failure and any(y.dtype == dtypes.INT64 for y in (sample.expected or {}).values()):
        with contextlib.suppress(LegatoError):
            failure = _failure(known, with_float_outputs(module), feeds) and failure
    is_finite = _are_finite([*feeds.values(), *(sample.expected or {}).values()])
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


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f")


def rewritten(known: Findings, sample: Sample, is_backward: bool) -> Written | None:
    """What Legato writes for the sample or its gradient, at fixed sizes if it must."""
    if sample.expected is None or not sample.can_be_fed:
        return None
    try:
        source, feeds = sample.backward() if is_backward else (sample.module, sample.feeds)
        module = legalized(source, known.target)
    except LegatoError:
        fixed = replace(sample, is_static=True)
        return None if sample.is_static else rewritten(known, fixed, is_backward)
    is_random = any(node.op.startswith(("Random", "Bern")) for node in module.graph.walk())
    return None if is_random or not module.graph.count_nodes() else (source, module, feeds)


def passes(known: Findings, written: Written | None) -> bool:
    """Whether the engine is right on it. A graph that cannot be compared passes."""
    with contextlib.suppress(LegatoError):
        if written is not None:
            _, module, feeds = written
            if _failure(known, module, feeds):
                return False
            _record_passes(known, module.graph.nodes, _integers(module, feeds))
    return True


def mend(known: Findings, sample: Sample, is_backward: bool) -> None:
    """Add faults to the target until the engine is right on what is written for the sample."""
    where = f"{'the gradient' if is_backward else 'the rewrite'} of {sample.name}"
    failures = {op: dict(found.failures) for op, found in known.evidence.items()}
    learned = dict(known.learned)
    for _ in range(_ATTEMPTS):
        written = rewritten(known, sample, is_backward)
        if written is None or passes(known, written):
            return
        with contextlib.suppress(LegatoError):
            if _learn(known, *written, where):
                continue
        break
    known.unexplained.append(where)
    if not _are_finite(sample.feeds.values()):
        # Undo the bans: they have not helped, and a substitute may be wrong at more than NaN.
        known.learned = learned
        for op, found in known.evidence.items():
            found.failures = failures.get(op, {})


def _learn(known: Findings, source: Module, module: Module, feeds: Arrays, where: str) -> bool:
    """Blame a node for the failure, and tell whether that has changed the target."""
    values = _integers(module, feeds)
    if any(x.dtype.kind in "iu" and (abs(x.astype(float)) > _EXACT).any() for x in values.values()):
        return False
    found = blame(module, lambda prefix: _failure(known, prefix, feeds))
    if found is None or not known.wants(found.node.op):
        return False
    form = form_of(found.node, values)
    is_known = found.node.op in known.caveats and not _are_finite(feeds.values())
    if is_known and found.failure.is_silent and Condition(OfNode.REPEATED_INPUT) not in form:
        return False
    for op, conditions in known_causes(module, found.node):
        fault = Explanation(conditions, 1, f"{where}: {found.failure.text}")
        known.patterns.setdefault(op, []).append(fault)
        with contextlib.suppress(LegatoError):
            if not _failure(known, legalized(source, known.target), feeds):
                return True
        known.patterns[op].pop()
    _record_passes(known, found.cleared, values)
    known.record(found.node, form, found.failure, where)
    op, before = found.node.op, known.learned.get(found.node.op)
    known.learned[op] = known.evidence[op].faults()
    return known.learned[op] != before


def _record_passes(known: Findings, nodes: list[Node], values: dict[Tensor, np.ndarray]) -> None:
    for node in nodes:
        if node.op != "Constant" and schemas.schema(node.op) and known.wants(node.op):
            known.record(node, form_of(node, values), None)


def _integers(module: Module, feeds: Arrays) -> dict[Tensor, np.ndarray]:
    """The values of the inputs and of the integer tensors."""
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    made = (y for node in module.graph.nodes if node.op != "Constant" for y in node.results())
    if integers := [y for y in made if y.known_dtype in (dtypes.INT32, dtypes.INT64)]:
        asked = with_outputs(module, integers)
        values |= zip(integers, Oracle().run(asked, _taken(asked, feeds)).values())
    return values
