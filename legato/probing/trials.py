"""A probe's runs on an engine, and what they teach: of single nodes, and then of whole graphs.

A node is tried with no rewrite but its respelling. A graph is what Legato would write for the
target so far.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import (
    PROBED,
    PROBED_CONVOLUTION,
    PROBED_IN_HALVES,
    Tolerance,
    difference,
)
from legato.comparing.nudging import is_within_nudges, is_within_steps
from legato.comparing.oracle import Oracle
from legato.engines.process import EngineError
from legato.errors import LegatoError
from legato.frontends.reader import qualified
from legato.ir import Arrays, Module, Node, Tensor, dtypes, schemas, traits
from legato.legalize.boundary import fed_as
from legato.legalize.driver import legalized
from legato.legalize.halves import LARGEST
from legato.legalize.placement import placement
from legato.legalize.targets.features import features
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.target import BUILT_IN
from legato.probing import patterns
from legato.probing.blame import (
    Blame,
    blame,
    fused_settings,
    known_causes,
    ops_alike,
    with_float_outputs,
    with_outputs,
)
from legato.probing.evidence import Explanation, Failure, Observation, is_essential
from legato.probing.findings import Findings
from legato.probing.objections import SHORTCUTS
from legato.probing.samples import Sample

PAIR = ("QuantizeLinear", "DequantizeLinear")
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
    tolerance = _tolerance(known, module)
    if known.in_halves:
        got, expected = _saturated(got), _saturated(expected)
    for name, y in expected.items():
        if not hasattr(y, "dtype") or (found := difference(name, got[name], y, tolerance)).agrees:
            continue
        if not _is_rounding(known, module, given, got, name, y):
            return Failure(True, f"wrong: {found}", found)
    return None


def _saturated(arrays: Arrays) -> Arrays:
    """A device may give its largest numbers for the infinities."""
    floats = {name: y for name, y in arrays.items() if getattr(y, "dtype", None) in dtypes.FLOATS}
    return arrays | {name: np.asarray(y.clip(-LARGEST, LARGEST)) for name, y in floats.items()}


def _tolerance(known: Findings, module: Module) -> Tolerance:
    if known.rtol is not None:
        return replace(PROBED, rtol=known.rtol)
    if known.in_halves:
        return PROBED_IN_HALVES
    convolves = any(node.op in traits.CONVOLUTIONS for node in module.graph.nodes)
    return PROBED_CONVOLUTION if convolves else PROBED


def _is_rounding(
    known: Findings, module: Module, feeds: Arrays, got: Arrays, name: str, y: np.ndarray
) -> bool:
    """Whether the sample asks more than float16 can give, as a norm with a large mean does.

    Or more than kernels for codes can, as `--check` judges them.
    """
    is_rough = known.in_halves or known.engine.rescales_roughly
    if not is_rough or got[name].shape != y.shape or got[name].dtype != y.dtype:
        return False
    question = got, {name: y}, Piece(with_names(module), feeds), Oracle()
    if known.in_halves:
        return is_within_nudges(*question, dtypes.FLOAT16)
    return is_within_steps(*question, dtypes.FLOAT32)


def _taken(module: Module, feeds: Arrays) -> Arrays:
    """The feeds that it reads, since a part of a model may need only some."""
    return {x.name: fed_as(x, feeds[x.name]) for x in module.graph.inputs if x.name in feeds}


def _alone(known: Findings, sample: Sample) -> tuple[Module, Node] | None:
    """The sample at its opset, or else at the highest, if its node stays alone there."""
    op, start = qualified(sample.row.domain, sample.row.op), known.start
    unmended = {key: getattr(BUILT_IN["onnx"], key) for key in ("cast_outputs", *SHORTCUTS)}
    target = replace(start, **unmended)
    for opset in dict.fromkeys((min(sample.opset, start.max_opset), start.max_opset)):
        with contextlib.suppress(LegatoError):
            module = legalized(sample.module, target, start.opset or opset)
            nodes = [node for node in module.graph.nodes if node.op != "Constant"]
            own = [node for node in nodes if node.op == op]
            if own and (len(nodes) == 1 or sample.row in patterns.AMID_OTHERS):
                return module, own[0]
    return None


def works(known: Findings, sample: Sample) -> bool:
    sample = known.suited(sample)
    found = _alone(known, sample) if sample.can_be_fed else None
    return found is not None and not _failure(known, found[0], sample.feeds, sample.expected)


def try_node(known: Findings, sample: Sample) -> bool:
    """Record its result, and tell whether it failed."""
    if not sample.can_be_fed or (found := _alone(known, sample)) is None:
        return False
    (module, node), feeds, expected = found, sample.feeds, sample.expected or {}
    is_finite = _are_finite([*feeds.values(), *expected.values()])
    if sample.is_corner and not _are_finite(expected.values()):
        return False
    failure = _failure(known, module, feeds, expected)
    if (
        failure
        and known.start.cast_outputs
        and any(y.dtype == dtypes.INT64 for y in expected.values())
    ):
        with contextlib.suppress(LegatoError):
            failure = _failure(known, with_float_outputs(module), feeds) and failure
    if failure and failure.is_silent and not is_finite and _has_no_better(known, node.op):
        known.caveats[node.op] = f"with infinities or NaN, {failure.text}"
        return False
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    is_corner = bool(failure and failure.is_silent) and (sample.is_corner or not is_finite)
    known.seen[node.op].append(Observation(form_of(node, values), failure, sample.name, is_corner))
    if not failure and (on_cpu := known.engine.on_cpu) is not None:
        # A toolchain reshapes at the border, whatever the node.
        is_left = any(each.op not in traits.RESHAPES for each in on_cpu)
        left = Failure(False, placement(on_cpu)) if is_left else None
        known.placed[node.op].append(Observation(form_of(node), left, sample.name))
    return failure is not None


def working_nodes(known: Findings, sample: Sample) -> list[Node]:
    """Those of a graph that is only respelled, if the engine gets it right."""
    sample = known.suited(sample)
    with contextlib.suppress(LegatoError):
        module = legalized(sample.module, known.start)
        if not _failure(known, module, sample.feeds, sample.expected):
            return module.graph.nodes
    return []


def _has_no_better(known: Findings, op: str) -> bool:
    """Whether its substitutes are no more exact at infinities and NaN than an engine may be.

    A device that computes in float16 may have neither.
    """
    return is_essential(op) or op in ("Less", "LessOrEqual") or known.in_halves


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f")


def _overflows(sample: Sample) -> bool:
    return _are_finite(sample.feeds.values()) and not _are_finite((sample.expected or {}).values())


def is_rewritten(known: Findings, sample: Sample) -> bool:
    """Whether the target so far would not leave the node as it was tried."""
    op = sample.row.op
    form = next((each.form for each in known.seen.get(op, ()) if each.sample == sample.name), None)
    avoided = (*known.learned.get(op, ()), *known.on_cpu.get(op, ()))
    if form is None or any(each.conditions <= form for each in avoided):
        return True
    return op not in known.trusted or not features(op, form) <= known.trusted[op]


def _written(known: Findings, sample: Sample, is_backward: bool) -> tuple[Module, Arrays] | None:
    """What Legato writes for the sample or its gradient, at fixed sizes if it must."""
    if not sample.can_be_fed or (known.in_halves and _overflows(sample)):
        return None
    source, feeds = (_alone(known, sample) or (sample.module,))[0], sample.feeds
    try:
        if is_backward:
            source, feeds = sample.backward(source)
        module = legalized(source, known.target)
    except LegatoError:
        fixed = replace(sample, is_static=True)
        return None if sample.is_static else _written(known, fixed, is_backward)
    is_random = any(node.op.startswith(("Random", "Bern")) for node in module.graph.walk())
    return None if is_random or not module.graph.count_nodes() else (module, feeds)


def try_graph(known: Findings, sample: Sample, is_backward: bool) -> bool:
    """Whether it fails. The nodes of one that works are recorded as working.

    An error on a rare variant does not count: to mend it would ban forms that common models need.
    """
    with contextlib.suppress(LegatoError):
        if written := _written(known, sample, is_backward):
            module, feeds = written
            if failure := _failure(known, module, feeds):
                return failure.is_silent or not sample.is_variant
            _record_passes(known, module.graph.nodes, _integers(module, feeds), sample.name)
    return False


def mend(known: Findings, sample: Sample, is_backward: bool) -> None:
    """Add faults to the target until the engine is right on what is written for the sample.

    If it never is, they were not the cause, and are taken back.
    """
    where = f"{'the gradient' if is_backward else 'the rewrite'} of {sample.name}"
    with contextlib.suppress(LegatoError):
        for _ in range(_ATTEMPTS):
            if not try_graph(known, sample, is_backward):
                return
            if not _learn(known, sample, is_backward, where):
                break
    if try_graph(known, sample, is_backward):
        known.forget(where)
        known.unexplained.append(where)


def _learn(known: Findings, sample: Sample, is_backward: bool, where: str) -> bool:
    """Blame a node for the failure, and tell whether that has changed the target."""
    written = _written(known, sample, is_backward)
    assert written is not None
    module, feeds = written
    values = _integers(module, feeds)
    if any(x.dtype.kind in "iu" and (abs(x.astype(float)) > _EXACT).any() for x in values.values()):
        return False
    found = blame(module, lambda prefix: _failure(known, prefix, feeds))
    if found is None or not known.wants(found.node.op) or _may_be_rounding(found):
        return False
    if known.is_brief and found.node.op in PAIR:  # which the cut has parted from its node
        return False
    fused = fused_settings(found) if sample.row in patterns.CHAINS else ()
    for suspect in (*known_causes(module, found.node), *fused):
        before = known.patterns
        fault = Explanation(suspect.conditions, 1, f"{where}: {found.failure.text}")
        known.patterns = before | {op: [*before.get(op, ()), fault] for op in ops_alike(suspect)}
        if not try_graph(known, sample, is_backward):
            return True
        known.patterns = before
    op, learned = found.node.op, known.learned.get(found.node.op)
    if not _are_finite(feeds.values()) and op in known.caveats and found.failure.is_silent:
        return False
    _record_passes(known, found.cleared, values, sample.name)
    known.seen[op].append(
        Observation(form_of(found.node, values), found.failure, where, is_alone=False)
    )
    known.learn(op)
    return known.learned[op] != learned


def _may_be_rounding(found: Blame) -> bool:
    """Whether the node magnifies the last digits of its operand, or jumps by them."""
    node = found.node
    magnifies = node.op in ("Div", "Mul") and found.failure.is_slight
    is_cut = node.op == "Cast" and not node.output.is_float
    jumps = is_cut or node.op in traits.INEQUALITIES | traits.ROUNDINGS
    return found.failure.is_silent and (magnifies or jumps) and any(map(_is_rounded, node.reads()))


def _is_rounded(x: Tensor) -> bool:
    """Whether it is a float that was computed, and not only moved or cast."""
    if not x.is_float or x.node is None or x.is_stored:
        return False
    return x.node.op not in traits.MOVES | traits.CASTS or any(map(_is_rounded, x.node.reads()))


def _record_passes(
    known: Findings, nodes: list[Node], values: dict[Tensor, np.ndarray], sample: str
) -> None:
    for node in nodes:
        if node.op != "Constant" and schemas.schema(node.op) and known.wants(node.op):
            known.seen[node.op].append(
                Observation(form_of(node, values), None, sample, is_alone=False)
            )


def _integers(module: Module, feeds: Arrays) -> dict[Tensor, np.ndarray]:
    """The values of the inputs and of the integer tensors."""
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    made = (y for node in module.graph.nodes if node.op != "Constant" for y in node.results())
    if integers := [y for y in made if y.known_dtype in (dtypes.INT32, dtypes.INT64)]:
        asked = with_outputs(module, integers)
        values |= zip(integers, Oracle().run(asked, _taken(asked, feeds)).values())
    return values
