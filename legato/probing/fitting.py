"""`legalize --engine`: legalize, run, blame a node, forbid its form, and again until it agrees."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from legato.conformance.case import Case
from legato.conformance.cutting import Piece, with_names
from legato.conformance.difference import Tolerance
from legato.conformance.engines import Oracle
from legato.conformance.randomness import random_nodes
from legato.conformance.trial import precision
from legato.engines.process import Engine, EngineError
from legato.errors import LegatoWarning, UnsupportedError, warn
from legato.frontends.arrays import Arrays
from legato.ir import Module, Node
from legato.legalize.boundary import declared_symbolic, dim_flags
from legato.legalize.driver import Report
from legato.legalize.retyping import saturated
from legato.legalize.targets.forms import Form, form_of
from legato.legalize.targets.target import Target
from legato.messages import some
from legato.probing import declarations, versions
from legato.probing.blame import Blame, blame, known_causes
from legato.probing.evidence import UNUSUAL, Evidence, Failure

Legalize = Callable[[Target], tuple[Module, Report]]

_MOST_ROUNDS = 100


def fit(
    source: Module, legalize: Legalize, target: Target, engine: Engine, inputs: Sequence[Arrays]
) -> tuple[Module, Report]:
    """The source, legalized so far that the engine gets it right on each set of inputs."""
    findings: list[str] = []
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        module = legalize(target)[0]
        for _ in range(_MOST_ROUNDS):
            trials = ((feeds, _trial(module, module, engine, feeds)) for feeds in inputs)
            feeds, failure = next((trial for trial in trials if trial[1]), ({}, None))
            if failure is None:
                break
            target, module, finding = _narrowed(module, legalize, target, engine, feeds, failure)
            findings.append(finding)
        else:
            raise UnsupportedError(f"{engine.title} still fails after {_MOST_ROUNDS} rewrites")
    module, report = legalize(target)
    for failure in filter(None, (_trial(module, source, engine, feeds) for feeds in inputs)):
        raise UnsupportedError(
            f"{engine.title} runs the rewrite, but not as the model: {failure.text}"
        )
    if drawn := _drawn(Piece(with_names(source), inputs[0])):
        warn(f"these outputs are random, so they were computed and not compared: {some(drawn)}")
    return module, replace(report, engine=engine.title, findings=findings)


def _narrowed(
    module: Module,
    legalize: Legalize,
    target: Target,
    engine: Engine,
    feeds: Arrays,
    failure: Failure,
) -> tuple[Target, Module, str]:
    """A target that rules out one cause of a failure, the model for it, and that cause."""
    if not failure.is_silent and (older := _with_older_versions(target, module, engine)):
        finding = f"it loads up to opset {older.newest_opset} and IR version {older.ir_version}"
        return older, legalize(older)[0], finding
    if declared_symbolic(module.graph) and (objection := declarations.objection(engine)):
        bare = replace(target, symbolic_value_info=False)
        return bare, legalize(bare)[0], f"value_info with symbolic sizes: {objection}"
    found = blame(module, lambda start: _trial(start, start, engine, feeds))
    if found is None:
        raise UnsupportedError(f"{engine.title} fails, and no node is the cause: {failure.text}")
    where = f"{found.node.op} of {found.node.label}"
    for op, conditions in (*known_causes(module, found.node), *_suspects(found)):
        if conditions not in target.faults.get(op, ()):
            faults = {**target.faults, op: (*target.faults.get(op, ()), conditions)}
            narrower = replace(target, faults=faults)
            with contextlib.suppress(UnsupportedError):
                rewritten = legalize(narrower)[0]
                if not any(n.op == op and conditions <= form_of(n) for n in rewritten.graph.walk()):
                    return narrower, rewritten, f"{where}: {found.failure.text}"
    lines = [
        f"{engine.title} fails at the {where}, and no rewrite avoids that: {found.failure.text}"
    ]
    if flags := dim_flags(module.graph):
        lines.append(f"Fixed sizes allow more rewrites: {flags}")
    raise UnsupportedError("\n".join(lines))


def _with_older_versions(target: Target, module: Module, engine: Engine) -> Target | None:
    if not versions.refusal(engine, module.opset, versions.ir_version(module)):
        return None
    opset, ir_version = versions.highest_versions(engine)
    newest = min(opset, target.newest_opset)
    asked = target.opset and min(target.opset, newest)
    ir_version = min(ir_version, target.ir_version or ir_version)
    older = replace(target, opset=asked, newest_opset=newest, ir_version=ir_version)
    return None if older == target else older


def _suspects(found: Blame) -> Iterator[tuple[str, Form]]:
    """What to forbid, in turn: an unusual setting, the node, what is in it, and what feeds it."""
    node, evidence = found.node, Evidence()
    for earlier in (other for other in found.cleared if other.op == node.op):
        evidence.add(form_of(earlier), None)
    unusual = set(filter(UNUSUAL.fullmatch, form_of(node))).difference(*evidence.passes)
    yield from ((node.op, frozenset({word})) for word in sorted(unusual))
    evidence.add(form_of(node), found.failure._replace(is_silent=True))
    yield from ((node.op, fault.conditions) for fault in evidence.faults())
    inner = [each for body in node.subgraphs() for each in body.walk()]
    feeding = [x.node for x in node.reads() if x.node is not None]
    suspects: list[Node] = [node, *inner, *feeding]
    yield from ((each.op, form_of(each)) for each in suspects if each.op != "Constant")


def _drawn(piece: Piece) -> list[str]:
    """The outputs that depend on a random node."""
    tainted = set(random_nodes(piece))
    for node in piece.module.graph.nodes if tainted else ():
        if any(x.node in tainted for x in node.reads()):
            tainted.add(node)
    return [str(y.name) for y in piece.module.graph.outputs if y.tensor.node in tainted]


def _fed(module: Module, feeds: Arrays) -> Piece:
    given = (x for x in module.graph.inputs if x.name in feeds)
    arrays = {str(x.name): feeds[str(x.name)] for x in given}
    for x in module.graph.inputs:
        if x.name in arrays and arrays[x.name].dtype != x.known_dtype:  # for `io_dtypes`
            arrays[x.name] = saturated(arrays[x.name], x.dtype)
    return Piece(with_names(module), arrays)


def _trial(module: Module, truth: Module, engine: Engine, feeds: Arrays) -> Failure | None:
    """How the engine, on one model, differs from the oracle on another."""
    ours = _fed(module, feeds)
    theirs = ours if truth is module else _fed(truth, feeds)
    case = Case(
        ours, theirs, engine, Oracle(), Tolerance(), None if truth is module else "the source"
    )
    case = replace(case, tolerance=Tolerance(precision=precision(case)))
    try:
        got = case.got()
    except EngineError as error:
        return Failure(False, str(error))
    expected, drawn = case.expected(), _drawn(theirs)
    for name in drawn:
        del got[name]
    for name, y in got.items():
        if hasattr(expected[name], "dtype") and y.dtype == ours.tensors[name].known_dtype:
            got[name] = y.astype(expected[name].dtype)
    off = [found for found in case.differences(got, expected) if not found.agrees]
    return (
        Failure(True, f"wrong: {off[0]}") if off and not case.is_rounding(got, expected) else None
    )
