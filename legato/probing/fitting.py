"""`legalize --engine`: legalize, run, blame a node, forbid its form, and again until it agrees."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from legato.comparing.case import Case
from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import Tolerance, coarsest, passing_flags
from legato.comparing.oracle import Oracle
from legato.comparing.randomness import random_outputs
from legato.comparing.runners import Runner
from legato.engines.process import Engine, EngineError
from legato.errors import LegatoError, LegatoWarning, UnsupportedError, warn
from legato.frontends import writer
from legato.ir import Arrays, Module, Node, schemas, traits
from legato.legalize.boundary import declared_symbolic, dim_flags, fed_as, outputs_of_kind
from legato.legalize.driver import legalized
from legato.legalize.placement import CpuNode
from legato.legalize.report import Legalization
from legato.legalize.targets.conditions import Condition, OfAttribute, OfOperand
from legato.legalize.targets.features import is_setting
from legato.legalize.targets.forms import form_of
from legato.legalize.targets.keys import OUTPUT_KINDS
from legato.legalize.targets.target import Target
from legato.messages import some
from legato.probing import objections
from legato.probing.blame import Blame, Suspect, blame, known_causes
from legato.probing.evidence import Failure, Observation, explanations
from legato.progress import Progress

Part = tuple[bool, Module]  # with whether it is the device's. A whole model is one such part
Legalize = Callable[[Target], tuple[list[Part], Legalization]]

_MOST_ROUNDS = 100
_MOST_REPEATS = 2  # of one failure at one node, after which its op goes in every form
_LESSENED = 0.5  # the share of a slight error that a rewrite may leave


@dataclass(frozen=True)
class Judge:
    """Whether an engine gets a whole model right, on one set of inputs."""

    engine: Engine
    tolerance: Tolerance
    feeds: Arrays

    def failure(
        self, module: Module, source: Module | None = None, runner: Runner | None = None
    ) -> Failure | None:
        """How the engine or a `runner` differs from the oracle, which runs any `source`."""
        ours = self.fed(module)
        theirs = ours if source is None else self.fed(source)
        other = None if source is None else "the source"
        runs = runner or self.engine
        case = Case(ours, theirs, runs, Oracle(runs), self.tolerance, other).at_own_precision()
        try:
            got = case.got()
        except EngineError as error:
            return Failure(False, str(error))
        expected = case.expected()
        for name in random_outputs(theirs):
            del got[name]
        for name, y in got.items():  # `io_dtypes` may have changed the type of an output
            is_as_written = runner is not None or y.dtype == ours.tensors[name].known_dtype
            if hasattr(expected[name], "dtype") and is_as_written:
                got[name] = y.astype(expected[name].dtype)
        if not (off := case.unexplained(got, expected)):
            return None
        worst = max(off, key=lambda found: found.relative)
        return Failure(True, f"wrong: {worst}", worst)

    def drawn(self, module: Module) -> list[str]:
        """The outputs that depend on a random node."""
        return random_outputs(self.fed(module))

    def fed(self, module: Module) -> Piece:
        arrays = {}
        for x in (x for x in module.graph.inputs if x.name in self.feeds):
            arrays[str(x.name)] = fed_as(x, self.feeds[str(x.name)])
        return Piece(with_names(module), arrays)


def with_any_sources(target: Target) -> Target:
    """Without its faults on where an operand comes from. One run tells whether those hold."""
    kinds = (OfOperand.FED, OfOperand.COMPUTED, OfOperand.INTRICATE)
    faults = {
        op: tuple(fault for fault in faults if not any(each.kind in kinds for each in fault))
        for op, faults in target.faults.items()
    }
    return replace(target, faults=faults)


class _Failing(NamedTuple):
    module: Module  # a part for the device
    judge: Judge  # with that part's inputs
    failure: Failure


@dataclass
class _ByTurns:
    """Runs parts in their source's place: the device's on the engine, the rest on the oracle."""

    parts: Sequence[Part]
    judge: Judge

    def walk(self, feeds: Arrays) -> Iterator[tuple[Module, Judge]]:
        """The device's parts, each with what it is fed. `feeds` gains the outputs of every part."""
        for is_on_device, part in self.parts:
            judge = replace(self.judge, feeds=dict(feeds))
            if is_on_device:
                yield part, judge
            piece, runner = judge.fed(part), judge.engine if is_on_device else Oracle()
            feeds |= runner.run(piece.module, piece.feeds)

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        values = dict(feeds)
        for _ in self.walk(values):
            pass
        return {str(y.name): values[str(y.name)] for y in module.graph.outputs}


def _device_parts(parts: Sequence[Part], judge: Judge) -> Iterator[tuple[Module, Judge]]:
    is_whole = len(parts) == 1 and parts[0][0]
    yield from [(parts[0][1], judge)] if is_whole else _ByTurns(parts, judge).walk({**judge.feeds})


def _tried(
    parts: Sequence[Part], judges: Sequence[Judge]
) -> tuple[_Failing | None, list[CpuNode] | None]:
    """The first failure, or else the nodes that are left to the CPU, if the engine tells."""
    on_cpu = None
    for judge in judges:
        for module, own in _device_parts(parts, judge):
            if failure := own.failure(module):
                return _Failing(module, own, failure), None
            if judge is judges[0] and judge.engine.on_cpu is not None:
                on_cpu = [*(on_cpu or ()), *judge.engine.on_cpu]
    return None, on_cpu


def fit(
    source: Module, legalize: Legalize, target: Target, judges: Sequence[Judge], progress: Progress
) -> tuple[list[Part], Legalization]:
    """The source, legalized so far that it satisfies each judge. All have the same engine."""
    title, findings = judges[0].engine.title, list[str]()
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        parts = legalize(target)[0]
        for number in range(1, _MOST_ROUNDS + 1):
            failing, on_cpu = _tried(parts, judges)
            if failing is None:
                break
            module, judge, failure = failing
            progress.note(f"try {number} fails on {title}, so its cause is sought: {failure.text}")
            target, parts, finding = _narrowed(module, legalize, target, judge, failure, findings)
            findings.append(finding)
        else:
            raise UnsupportedError(f"{title} still fails after {_MOST_ROUNDS} rewrites")
        if on_cpu:
            target, on_cpu = _with_fewer_on_cpu(parts, legalize, target, judges, on_cpu)
    parts, report = legalize(target)
    for failure in filter(None, (_against_source(parts, source, judge) for judge in judges)):
        raise _refusal(f"{title} runs the rewrite, but not as the model: {failure.text}", failure)
    if drawn := judges[0].drawn(source):
        warn(f"these outputs are random, so they were computed and not compared: {some(drawn)}")
    return parts, replace(report, engine=title, findings=findings, on_cpu=on_cpu)


def _against_source(parts: Sequence[Part], source: Module, judge: Judge) -> Failure | None:
    if len(parts) == 1 and parts[0][0]:
        return judge.failure(parts[0][1], source)
    types = [x.known_dtype for _, part in parts for x in part.graph.tensors()]
    precision = coarsest([*types, judge.engine.precision, judge.tolerance.precision])
    coarser = replace(judge, tolerance=replace(judge.tolerance, precision=precision))
    return coarser.failure(source, source, _ByTurns(parts, judge))


def _device_nodes(parts: Sequence[Part]) -> list[Node]:
    return [node for is_on_device, part in parts if is_on_device for node in part.graph.walk()]


def _with_fewer_on_cpu(
    parts: Sequence[Part],
    legalize: Legalize,
    target: Target,
    judges: Sequence[Judge],
    on_cpu: list[CpuNode],
) -> tuple[Target, list[CpuNode]]:
    """A target that avoids the forms which were left to the CPU, if that helps and stays right."""
    named = _device_nodes([(is_on_device, with_names(part)) for is_on_device, part in parts])
    nodes = [node for node in named if any(_is_reported(node, each) for each in on_cpu)]
    before = Counter(each.op for each in on_cpu)
    while nodes:
        wiser = _avoiding(target, nodes)
        try:
            other = legalize(wiser)[0]
        except LegatoError:
            break
        if [node.op for node in _device_nodes(other)] == [node.op for node in named]:
            break
        failing, left = _tried(other, judges)
        if failing is not None or left is None or len(left) >= len(on_cpu):
            break
        after = Counter(each.op for each in left)
        helped = [node for node in nodes if not 0 < before[node.op] <= after[node.op]]
        if helped == nodes:
            return wiser, left
        nodes = helped  # the others would be rewritten for nothing
    return target, on_cpu


def _is_reported(node: Node, left: CpuNode) -> bool:
    return left.is_named_as(node) or (left.op, left.name) == (node.op, "")


def _avoiding(target: Target, nodes: Sequence[Node]) -> Target:
    forms = dict(target.on_cpu)
    for node in nodes:
        forms[node.op] = (*forms.get(node.op, ()), frozenset(filter(_is_own, form_of(node))))
    return replace(target, on_cpu=forms)


def _is_own(condition: Condition) -> bool:
    """Whether it holds of a node whatever becomes of its neighbours."""
    return _is_of_attribute(condition) or condition.kind == OfOperand.RANK


def _narrowed(
    module: Module,
    legalize: Legalize,
    target: Target,
    judge: Judge,
    failure: Failure,
    findings: Sequence[str],
) -> tuple[Target, list[Part], str]:
    """A target that rules out one cause of a failure, the model for it, and that cause."""
    if cure := _with_other_settings(target, module, judge.engine, failure):
        narrower, finding = cure
        return narrower, legalize(narrower)[0], finding
    title = judge.engine.title
    found = blame(module, judge.failure)
    if found is None:
        raise _refusal(f"{title} fails, and no node is the cause: {failure.text}", failure)
    where = f"{found.node.op} of {found.node.label}"
    finding = f"{where}: {found.failure.text}"
    if older := _with_older_op(target, found, judge):
        with contextlib.suppress(LegatoError):
            return older, legalize(older)[0], f"{finding}; it works in opset {older.max_opset}"
    suspects: Iterable[Suspect] = (*known_causes(module, found.node), *_suspects(found))
    if sum(each.endswith(finding) for each in findings) >= _MOST_REPEATS:
        suspects = [Suspect(found.node.op, frozenset())]
    if found.failure.is_slight:
        suspects = _curing(found, (*suspects, *_computing_forms(found)), target, judge)
    for op, conditions in suspects:
        if conditions not in target.faults.get(op, ()):
            narrower = target.with_fault(op, conditions)
            with contextlib.suppress(UnsupportedError):
                rewritten = legalize(narrower)[0]
                nodes = _device_nodes(rewritten)
                if not any(node.op == op and conditions <= form_of(node) for node in nodes):
                    place = where if op == found.node.op else f"{op}, seen at the {where}"
                    return narrower, rewritten, f"{place}: {found.failure.text}"
    cause = f"{title} fails at the {where}, and no rewrite avoids that: {found.failure.text}"
    raise _refusal(cause, failure, dim_flags(module.graph))


def _with_other_settings(
    target: Target, module: Module, engine: Engine, failure: Failure
) -> tuple[Target, str] | None:
    """A target that avoids what the engine holds against the file as a whole, and that cause."""
    if not failure.is_silent and (older := _with_older_versions(target, module, engine)):
        return older, f"it loads up to opset {older.max_opset} and IR version {older.ir_version}"
    if declared_symbolic(module.graph) and (objection := objections.to_value_info(engine)):
        bare = replace(target, symbolic_value_info=False)
        return bare, f"value_info with symbolic sizes: {objection}"
    for kind in (kind for kind in OUTPUT_KINDS if kind not in target.cast_outputs):
        if outputs_of_kind(module.graph, kind) and (said := objections.to_output(engine, kind)):
            cast = replace(target, cast_outputs=target.cast_outputs | {kind})
            return cast, f"{kind} outputs: {said}"
    return None


def _with_older_op(target: Target, found: Blame, judge: Judge) -> Target | None:
    """A target with the previous version of an op that the engine refuses, if that one works."""
    op, prefix = found.node.op, found.prefix
    schema = schemas.schema(op, prefix.opset)
    opset = 0 if schema is None else schema.since_version - 1
    if found.failure.is_silent or opset < schemas.OLDEST_WRITTEN or not schemas.schema(op, opset):
        return None
    older = replace(target, opset=None, max_opset=opset)
    with contextlib.suppress(LegatoError):
        respelled = legalized(prefix, older)
        if respelled.graph.count_nodes() == prefix.graph.count_nodes():
            return None if judge.failure(respelled) else older
    return None


def _refusal(cause: str, failure: Failure, sizes: str = "") -> UnsupportedError:
    """With the remedies: a tolerance, if the outputs are only a little off, and `--dim` flags."""
    if failure.difference is not None and failure.is_slight:
        flags = passing_flags([failure.difference])
        cause += f"\nOn these inputs the outputs would pass with {flags}"
    if sizes:
        cause += f"\nFixed sizes allow more rewrites: {sizes}"
    return UnsupportedError(cause)


def _with_older_versions(target: Target, module: Module, engine: Engine) -> Target | None:
    written = writer.write_model(module, store=lambda *_: None).ir_version
    if not objections.to_versions(engine, module.opset, written):
        return None
    opset, ir_version = objections.highest_versions(engine)
    newest = min(opset, target.max_opset)
    asked = target.opset and min(target.opset, newest)
    ir_version = min(ir_version, target.ir_version or ir_version)
    older = replace(target, opset=asked, max_opset=newest, ir_version=ir_version)
    return None if older == target else older


def _suspects(found: Blame) -> Iterator[Suspect]:
    """What to forbid, in turn: an unusual setting, the node, what is in it, and what feeds it."""
    node, form = found.node, form_of(found.node)
    seen = [Observation(form_of(other)) for other in found.cleared if other.op == node.op]
    unseen = form.difference(*(each.form for each in seen))
    changed = (each for each in unseen if each.kind in (OfAttribute.SET, OfAttribute.ABOVE))
    for setting in sorted(filter(is_setting, changed), key=str):
        yield Suspect(node.op, frozenset({setting}))
    seen.append(Observation(form, found.failure._replace(is_silent=True)))
    yield from (Suspect(node.op, fault.conditions) for fault in explanations(node.op, seen))
    inner = [each for body in node.subgraphs() for each in body.walk()]
    feeding = [x.node for x in node.reads() if x.node is not None]
    suspects = (node, *inner, *feeding)
    yield from (Suspect(each.op, form_of(each)) for each in suspects if each.op != "Constant")


def _computing_forms(found: Blame) -> Iterator[Suspect]:
    """The forms of the nodes that compute floats before the failure, the nearest first."""
    nodes = list(found.prefix.graph.walk())
    computing = (node for node in reversed(nodes) if node.op not in traits.MOVES)
    floats = (node for node in computing if any(x.is_float for x in node.reads()))
    return (Suspect(node.op, frozenset(filter(_is_of_attribute, form_of(node)))) for node in floats)


def _is_of_attribute(condition: Condition) -> bool:
    return isinstance(condition.kind, OfAttribute) or condition.kind == OfOperand.DTYPE


def _curing(
    found: Blame, suspects: Iterable[Suspect], target: Target, judge: Judge
) -> Iterator[Suspect]:
    """The suspects without which the failing prefix of the model is much nearer to the truth.

    A slight error, as from a Gelu fused into its tanh form, passes the tolerance some way behind
    its cause, at a node that is right. Unchecked, the search would forbid one node after another.
    """
    for suspect in dict.fromkeys(suspects):
        with contextlib.suppress(UnsupportedError):
            left = judge.failure(legalized(found.prefix, target.with_fault(*suspect)), found.prefix)
            if left is None or _error(left) < _LESSENED * _error(found.failure):
                yield suspect


def _error(failure: Failure) -> float:
    return float("inf") if failure.difference is None else failure.difference.error
