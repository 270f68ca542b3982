"""`probe`: single nodes first, and then the graphs that Legato would write for the engine."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from legato.comparing.runners import Oracle
from legato.engines.process import Engine
from legato.errors import LegatoError, LegatoWarning
from legato.frontends.arrays import Arrays
from legato.frontends.reader import qualified
from legato.ir import Module, Node, Tensor, dtypes, primitives, schemas, traits
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.forms import Form, form_of
from legato.legalize.targets.target import BUILT_IN, Target
from legato.probing import objections, patterns, sweeps
from legato.probing.blame import blame, known_causes, with_float_outputs, with_outputs
from legato.probing.evidence import Evidence, Explanation, Failure, at_any_shape
from legato.probing.samples import Sample, every_way, in_dtype, one_way
from legato.probing.trials import Trials
from legato.probing.versions import highest_versions
from legato.progress import Progress
from legato.table import ROWS
from legato.table.row import Row, Within

Written = tuple[Module, Module, Arrays]  # a source, what is written for it, and inputs

_OPSETS = (21, 19, 18, 17, 16, 13, 11)  # that are weighed against the highest
_DTYPES = tuple(map(np.dtype, ("float16", "float64", "int32", "int64", "bool")))
# Ops whose wrong results depend on values or on how they broadcast, which few samples show.
_FICKLE = frozenset({
    "Celu", "Elu", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Less",
    "LessOrEqual", "Mish", "Selu", "Softplus", "Softsign", "Swish", "Where",
})  # fmt: skip
_MORE = 2  # times as many rows again, of an op that fails in some
_CONFIRMATIONS = 4  # rounds of fresh draws
_FEWEST_FRESH = 30  # draws in a round, of an op that has been wrong
_REPLACEABLE = ("Conv", "Mod")  # primitives that are not missed much
_CONTRASTED = 60  # failures of an op
_EXACT = 2**24  # beyond which many engines round integers, whatever the op
_ATTEMPTS = 4  # at one graph, each with what the last has taught


class Survey:
    """What is known of an engine so far. With a `base`, only what that target takes is tried."""

    def __init__(self, engine: Engine, base: Target | None, only: frozenset[str] | None) -> None:
        self.engine, self.base, self.only = engine, base, only
        self.evidence: dict[str, Evidence] = defaultdict(Evidence)
        self._learned: dict[str, list[Explanation]] = {}  # from the evidence
        self.patterns: dict[str, list[Explanation]] = defaultdict(list)  # that harm other nodes
        self.caveats: dict[str, str] = {}  # by op, of faults that no condition can say
        self.notes: dict[str, str] = {}  # by key of the file, why it has its value
        self.unexplained: list[str] = []  # the graphs that still fail
        self.trials = Trials(engine)
        self.opset, ir_version = highest_versions(engine)
        self.start = replace(base or BUILT_IN["onnx"], ir_version=ir_version)
        self.notes["opset"] = f"The highest that it loads is {self.opset}."
        if objection := objections.to_value_info(engine):
            self.start = replace(self.start, symbolic_value_info=False)
            self.notes["symbolic_value_info"] = f"A model ran only without it: {objection}"
        if found := objections.to_outputs(engine):
            self.start = replace(self.start, cast_outputs=frozenset(found))
            told = (f"A model with an uncast {kind} output: {text}" for kind, text in found.items())
            self.notes["cast_outputs"] = " ".join(told)

    @property
    def faults(self) -> dict[str, list[Explanation]]:
        ops = [*self._learned, *self.patterns]
        return {op: [*self._learned.get(op, ()), *self.patterns.get(op, ())] for op in ops}

    @property
    def target(self) -> Target:
        faults = {op: tuple(f.conditions for f in found) for op, found in self.faults.items()}
        if self.base is not None:
            return replace(self.start, faults={**self.base.faults, **faults})
        failing = {op for op, found in faults.items() if frozenset() in found}
        if self.only is not None:
            return replace(self.start, opset=self.opset, deny=frozenset(failing), faults=faults)
        allow = frozenset(self.evidence.keys() - failing | {"Constant"})
        return replace(self.start, opset=self.opset, allow=allow, faults=faults)

    def run(self, progress: Progress) -> None:
        with warnings.catch_warnings(action="ignore", category=LegatoWarning):
            rows = [
                row
                for row in (*ROWS, *patterns.SINGLES, *patterns.CONTROL_FLOW)
                if self._is_asked(row)
            ]
            swept = {op: count for op, (count, _) in sweeps.SWEEPS.items() if self._wants(op)}
            if self.base is None:
                self._choose_opset(progress)
                self._find_dtypes()
            for sample in progress.track(list(self._first_samples(rows, swept)), "nodes"):
                self._try_node(sample)
            doubtful = [op for op in swept if self.evidence.get(op, Evidence()).failures]
            more = [r for op in doubtful for r in _swept(op, swept[op], (1 + _MORE) * swept[op])]
            for row in progress.track(more, "nodes of the ops that fail"):
                self._try_node(one_way(row))
            self._keep_a_comparison()
            self._learned = {op: found.faults() for op, found in self.evidence.items()}
            # All that works is seen first, or one early failure would ban too much.
            graphs = progress.track(list(self._graphs(rows, swept)), "graphs")
            failing = [graph for graph in graphs if not self._passes(self._written(*graph))]
            for sample, is_backward in progress.track(failing, "graphs that fail"):
                self._mend(sample, is_backward)
            self._confirm(swept, progress)

    def _confirm(self, swept: dict[str, int], progress: Progress) -> None:
        """Try the target on draws that it was not fitted to, until no op is wrong in them."""
        ops = list(swept)
        for number in range(_CONFIRMATIONS):
            rows: list[Row] = []
            for op in ops:
                count = max(swept[op], _FEWEST_FRESH if self._was_wrong(op) else 0)
                start = (1 + _MORE) * swept[op] + number * max(swept[op], _FEWEST_FRESH)
                rows += _swept(op, start, start + count)
            samples = map(one_way, progress.track(rows, "fresh nodes"))
            failing = [s for s in samples if not self._passes(self._written(s, False))]
            known = self.target
            for sample in failing:
                self._try_node(sample)
                self._mend(sample, False)
            suspects = {sample.row.op for sample in failing} if self.target != known else set()
            ops = [op for op in swept if op in suspects or (not number and self._was_wrong(op))]
            if not ops:
                break

    def _was_wrong(self, op: str) -> bool:
        failures = self.evidence.get(op, Evidence()).failures
        return any(failure.is_silent for failure in failures.values())

    def _keep_a_comparison(self) -> None:
        """If Less is wrong on plain numbers, Greater stays though it is wrong at NaN."""
        less, greater = (self.evidence.get(op, Evidence()).failures for op in ("Less", "Greater"))
        if any(failure.is_silent and "dtype=float32" in form for form, failure in less.items()):
            for form in [form for form in greater if "extreme" in form]:
                self.caveats["Greater"] = f"with infinities or NaN, {greater.pop(form).text}"

    def _wants(self, op: str) -> bool:
        return self.only is None or op in self.only

    def _is_asked(self, row: Row) -> bool:
        op = qualified(row.domain, row.op)
        return self._wants(op) and (not row.domain or self.base is not None)

    def _choose_opset(self, progress: Progress) -> None:
        """An engine may load an opset and not know how it spells the primitives."""
        rows = (
            row for op in primitives.PRIMITIVES if op in sweeps.SWEEPS for row in _swept(op, 0, 2)
        )
        samples, scores = [Sample(row, True, True) for row in (*rows, patterns.DRAW)], {}
        for opset in progress.track(
            [self.opset, *(n for n in _OPSETS if n < self.opset)], "opsets"
        ):
            self.opset = opset
            scores[opset] = sum(self._works(sample) for sample in samples)
            if scores[opset] == len(samples):
                break
        self.opset = max(scores, key=lambda opset: (scores[opset], opset))
        tally = ", ".join(f"{score} at {opset}" for opset, score in scores.items())
        self.notes["opset"] += f" Right of {len(samples)} primitives: {tally}."

    def _find_dtypes(self) -> None:
        """Those that it cannot compute in at all."""
        rows = [row for row in ROWS if row.id in ("Add", "Mul", "Transpose", "Concat", "MatMul")]
        denied = set()
        for dtype in (dtypes.FLOAT16, dtypes.FLOAT64):
            twins = filter(None, (in_dtype(row, dtype) for row in rows))
            if sum(self._works(Sample(twin, True, False)) for twin in twins) < len(rows) / 2:
                denied.add(dtype)
        if not any(self._works(Sample(row, False, False)) for row in rows):
            self.start = replace(self.start, static_shapes=True)
        self.start = replace(self.start, deny_dtypes=frozenset({*denied, dtypes.BFLOAT16}))

    def _first_samples(self, rows: list[Row], swept: dict[str, int]) -> Iterator[Sample]:
        for row in rows:
            yield from every_way(row)
        first = {row.op: row for row in reversed(rows) if not row.domain}
        first |= {op: next(sweeps.rows_of(op)) for op in swept}
        for row in (row for row in first.values() if not isinstance(row, Within)):
            is_basic = row.op in primitives.PRIMITIVES
            wanted = (
                d for d in _DTYPES[: None if is_basic else 2] if d not in self.start.deny_dtypes
            )
            yield from map(one_way, filter(None, (in_dtype(row, dtype) for dtype in wanted)))
        for op, count in swept.items():
            yield from map(one_way, _swept(op, 0, count))

    def _graphs(self, rows: list[Row], swept: dict[str, int]) -> Iterator[tuple[Sample, bool]]:
        chains = [s for row in patterns.CHAINS if self.only is None for s in every_way(row)]
        drawn = [row for op, count in swept.items() for row in _swept(op, 0, (count + 3) // 4)]
        for sample in (*chains, *(replace(one_way(row), is_static=False) for row in drawn)):
            yield from ((sample, False), (sample, True))
        yield from ((Sample(row, False, False), False) for row in rows if not row.domain)

    def _alone(self, sample: Sample) -> tuple[Module, Node] | None:
        """The sample at the engine's opset, if its node is still there and is worth a try."""
        op = qualified(sample.row.domain, sample.row.op)
        if self.start.static_shapes:
            sample.is_static = True
        with contextlib.suppress(LegatoError):
            if self.base is not None:
                job = plan(sample.module, self.start)
            else:
                versions = replace(BUILT_IN["onnx"], ir_version=self.start.ir_version)
                job = plan(sample.module, versions, self.opset)
            module, _ = carry_out(sample.module, job)
            nodes = [node for node in module.graph.nodes if node.op != "Constant"]
            own = [node for node in nodes if node.op == op]
            is_alone = len(nodes) == 1 or sample.row in patterns.CONTROL_FLOW
            if own and is_alone and sample.expected is not None:
                return module, own[0]
        return None

    def _works(self, sample: Sample) -> bool:
        found = self._alone(sample)
        return found is not None and not self.trials.failure_against(
            found[0], sample.feeds, sample.expected
        )

    def _try_node(self, sample: Sample) -> None:
        """One that fails is tried the other ways too, which shows whether they matter."""
        if (
            self._fails(sample)
            and len(self.evidence.get(sample.row.op, Evidence()).failures) < _CONTRASTED
        ):
            self._fails(replace(sample, is_static=not sample.is_static))
            if len(sample.row.fed) > 1 and not isinstance(sample.row, Within):
                self._fails(replace(sample, stores=not sample.stores))

    def _fails(self, sample: Sample) -> bool:
        if (found := self._alone(sample)) is None or not sample.can_be_fed:
            return False
        (module, node), feeds = found, sample.feeds
        failure = self.trials.failure_against(module, feeds, sample.expected)
        if failure and any(y.dtype == dtypes.INT64 for y in (sample.expected or {}).values()):
            with contextlib.suppress(LegatoError):
                failure = self.trials.failure(with_float_outputs(module), feeds) and failure
        is_finite = _are_finite([*feeds.values(), *(sample.expected or {}).values()])
        if failure and failure.is_silent and not is_finite and primitives.is_primitive(node):
            self.caveats[node.op] = f"with infinities or NaN, {failure.text}"
            return False
        values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
        form = form_of(node, values)
        if failure and failure.is_silent and _is_fickle(node, sample):
            form = at_any_shape(form)
        self._record(node, form, failure, sample.name)
        return failure is not None

    def _record(self, node: Node, form: Form, failure: Failure | None, where: str) -> None:
        if failure and failure.is_silent and node.op in traits.DIVISIONS and "negative" in form:
            form = at_any_shape(form)  # how it rounds does not depend on where it stands
        evidence = self.evidence[node.op]
        evidence.is_primitive = node.op in primitives.PRIMITIVES and node.op not in _REPLACEABLE
        told = failure and failure._replace(text=f"{where}: {failure.text}")
        evidence.add(form, told)

    def _written(self, sample: Sample, is_backward: bool) -> Written | None:
        """What Legato writes for the sample or its gradient, at fixed sizes if it must."""
        if sample.expected is None or not sample.can_be_fed:
            return None
        try:
            source, feeds = sample.backward() if is_backward else (sample.module, sample.feeds)
            module, _ = carry_out(source, plan(source, self.target))
        except LegatoError:
            fixed = replace(sample, is_static=True)
            return None if sample.is_static else self._written(fixed, is_backward)
        is_random = any(node.op.startswith(("Random", "Bern")) for node in module.graph.walk())
        return None if is_random or not module.graph.count_nodes() else (source, module, feeds)

    def _passes(self, written: Written | None) -> bool:
        """A graph that the oracle cannot run tells nothing."""
        with contextlib.suppress(LegatoError):
            if written is not None:
                _, module, feeds = written
                if self.trials.failure(module, feeds):
                    return False
                self._clear(module.graph.nodes, _integers(module, feeds))
        return True

    def _mend(self, sample: Sample, is_backward: bool) -> None:
        where = f"{'the gradient' if is_backward else 'the rewrite'} of {sample.name}"
        failures = {op: dict(found.failures) for op, found in self.evidence.items()}
        learned = dict(self._learned)
        for _ in range(_ATTEMPTS):
            written = self._written(sample, is_backward)
            if written is None or self._passes(written):
                return
            with contextlib.suppress(LegatoError):
                if self._learn(*written, where):
                    continue
            break
        self.unexplained.append(where)
        if not _are_finite(sample.feeds.values()):
            # The bans have bought nothing, and what stands in may be wrong at more than NaN.
            self._learned = learned
            for op, found in self.evidence.items():
                found.failures = failures.get(op, {})

    def _learn(self, source: Module, module: Module, feeds: Arrays, where: str) -> bool:
        """Whether a failure has changed the target."""
        values = _integers(module, feeds)
        if any(
            x.dtype.kind in "iu" and (abs(x.astype(float)) > _EXACT).any() for x in values.values()
        ):
            return False
        found = blame(module, lambda start: self.trials.failure(start, feeds))
        if found is None or not self._wants(found.node.op):
            return False
        form = form_of(found.node, values)
        is_known = found.node.op in self.caveats and not _are_finite(feeds.values())
        if is_known and found.failure.is_silent and "repeated-input" not in form:
            return False
        for op, conditions in known_causes(module, found.node):
            fault = Explanation(conditions, 1, f"{where}: {found.failure.text}")
            self.patterns[op].append(fault)
            with contextlib.suppress(LegatoError):
                if not self.trials.failure(carry_out(source, plan(source, self.target))[0], feeds):
                    return True
            self.patterns[op].pop()
        self._clear(found.cleared, values)
        self._record(found.node, form, found.failure, where)
        op, before = found.node.op, self._learned.get(found.node.op)
        self._learned[op] = self.evidence[op].faults()
        return self._learned[op] != before

    def _clear(self, nodes: list[Node], values: dict[Tensor, np.ndarray]) -> None:
        for node in nodes:
            if node.op != "Constant" and schemas.schema(node.op) and self._wants(node.op):
                self._record(node, form_of(node, values), None, "")


def _integers(module: Module, feeds: Arrays) -> dict[Tensor, np.ndarray]:
    """The values of the inputs and of the integer tensors."""
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    made = (y for node in module.graph.nodes if node.op != "Constant" for y in node.results())
    if integers := [y for y in made if y.known_dtype in (dtypes.INT32, dtypes.INT64)]:
        asked = with_outputs(module, integers)
        given = {x.name: feeds[x.name] for x in asked.graph.inputs if x.name in feeds}
        values |= zip(integers, Oracle().run(asked, given).values())
    return values


def _is_fickle(node: Node, sample: Sample) -> bool:
    """Whether a wrong result is likely to be the work of the values, and not of the shapes."""
    if node.op in _FICKLE or sample.row in patterns.FAINT_NORMS:
        return True
    return node.op in traits.ELEMENTWISE and node.inputs[0].known_dtype == dtypes.FLOAT64


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f")


def _swept(op: str, start: int, stop: int) -> Iterator[Row]:
    return itertools.islice(sweeps.rows_of(op), start, stop)
