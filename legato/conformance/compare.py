"""A whole comparison: which inputs to try, and what to hold the results to."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from legato.comparing.case import Case
from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import Tolerance
from legato.comparing.oracle import Oracle, has_loop
from legato.comparing.runners import Runner, Runtime
from legato.conformance.corners import at_thresholds, corners
from legato.conformance.coverage import Coverage, holds_nan
from legato.conformance.report import Report
from legato.conformance.trial import run_trial
from legato.engines.process import TIME_LIMIT, Engine
from legato.errors import InputError, LegatoError, ModelError, about, warn
from legato.inputs.feeding import required_inputs
from legato.inputs.generate import Draw, describe, generate_inputs
from legato.inputs.sizes import axes_of, symbols
from legato.ir import Arrays, Module, dtypes
from legato.ir.feeds import FeedCheck
from legato.messages import some

VARIANTS = 3  # sets of generated inputs, for a model with symbolic dimensions


def generated_inputs(
    module: Module, sizes: Mapping[str, int], stand_in: Module | None = None
) -> Iterator[Arrays]:
    """At several sizes of each free dimension. `stand_in` serves if the model is broken."""
    is_free = symbols(axes_of(module.graph)).keys() - sizes.keys()
    seen = set()
    for variant in range(VARIANTS if is_free else 1):
        try:
            feeds = generate_inputs(module, sizes, variant, Draw())
        except ModelError:
            if stand_in is None:
                raise
            feeds = generate_inputs(stand_in, {}, variant, Draw())
        if (shapes := describe(feeds)) not in seen:
            seen.add(shapes)
            yield feeds


@dataclass
class Comparison:
    model: Module
    report: Report
    against: Module | None = None  # which the report names
    engine: Runner | None = None  # in place of Legato's runtime
    given: Mapping[str, Any] | None = None  # the inputs, unless they are to be generated
    dims: Mapping[str, int] | None = None  # for those that are generated
    tolerance: Tolerance = field(default_factory=Tolerance)
    every_node: bool = False  # whether to compare the nodes even if the outputs agree
    time_limit: float = TIME_LIMIT  # for onnxruntime, on a model with a Loop
    coverage: Coverage = field(default_factory=Coverage, init=False)

    def __post_init__(self) -> None:
        self.model = with_names(self.model)
        if self.against:
            self.against = with_names(self.against)

    def fixed_by_other(self) -> dict[str, int]:
        """The sizes that the other model has where this one has symbolic dimensions."""
        others = required_inputs(self.against.graph) if self.against else {}
        return {
            dim: size
            for name, shape in axes_of(self.model.graph).items()
            if name in others
            for dim, size in zip(shape, others[name].known_shape or ())
            if isinstance(dim, str) and isinstance(size, int)
        }

    def case(self, feeds: Mapping[str, Any]) -> Case:
        limit = self.time_limit
        oracle = Oracle(self.engine, limit)
        if self.against is None:
            piece = _fed(self.model, feeds)
            return Case(piece, piece, self.engine or Runtime(limit), oracle, self.tolerance)
        other, name = self.against, self.report.against
        own = {x.name for x in self.model.graph.inputs}
        foreign = {x.name for x in other.graph.inputs} - own
        ours = _fed(self.model, {key: x for key, x in feeds.items() if key not in foreign})
        shared = [key for key in ours.outputs if key in other.graph.by_name()]
        if not shared:
            raise LegatoError(f"{name} has no tensor named as any output: {some(ours.outputs)}")
        if lacking := [key for key in ours.outputs if key not in shared]:
            self.leave_unchecked(f"{some(lacking)}, of which {name} has no tensor")
            ours = ours.cut(shared)
        if lost := [str(y.name) for y in other.graph.outputs if y.name not in ours.outputs]:
            self.leave_unchecked(f"{some(lost)}, which only {name} gives")
        with about(name):
            theirs = _twin(other, {**feeds, **ours.feeds}, shared)
        return Case(ours, theirs, self.engine or Oracle(None, limit), oracle, self.tolerance, name)

    def add(self, title: str, feeds: Mapping[str, Any]) -> None:
        case = self.case(feeds)
        self.report.trials.append(run_trial(case, title, self.coverage, self.every_node))
        self.describe_runs(case)

    def describe_runs(self, case: Case) -> None:
        """Tells the report how each side of a case was run."""
        report = self.report
        if not report.oracle:
            report.oracle, report.onnxruntime_title = case.oracle.name, case.oracle_title
            if case.other:
                ours = case.engine.place if isinstance(case.engine, Oracle) else report.engine
                report.places = (ours, case.oracle.place)
        # An engine that is handed the model as it is does not use the rules.
        is_independent = isinstance(self.engine, Engine) and not self.against
        for op in () if is_independent else case.oracle.users_rules:
            self.leave_unchecked(f"your rule for {op}, which the oracle uses too")
        for note in case.oracle.notes:
            self.note(f"{case.other}: {note}" if case.other else note)
        if isinstance(case.engine, Oracle):
            for note in case.engine.notes:
                self.note(f"{self.report.model}: {note}")

    def leave_unchecked(self, what: str) -> None:
        if what not in self.report.unchecked:
            self.report.unchecked.append(what)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def inputs(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """The title and the arrays of each trial."""
        if (given := self.given) is None:
            for feeds in generated_inputs(self.model, self._sizes(), self.against):
                yield f"generated {describe(feeds)}" if feeds else "no inputs", feeds
        elif isinstance(given, Mapping):
            yield f"given {describe(self.case(given).ours.feeds)}", given
        else:
            raise InputError(f"the inputs are arrays by name, not a {type(given).__name__}")

    def _sizes(self) -> dict[str, int]:
        return {**self.fixed_by_other(), **(self.dims or {})}

    def enough_inputs(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """The usual ones, and more while `coverage` has seen too little of an output."""
        yield from self.inputs()
        if self.given is None:
            yield from self._further_inputs()
        self.report.unchecked += self.coverage.unchecked(self.given is not None)

    def _further_inputs(self) -> Iterator[tuple[str, Arrays]]:
        if has_loop(self.model):
            return  # on other values it may never end
        graph, coverage = self.model.graph, self.coverage
        usual = next(generated_inputs(self.model, self._sizes(), self.against))
        for kind, feeds in corners(graph, usual):
            if (expected := self._expected(feeds)) and not any(map(holds_nan, expected.values())):
                yield f"generated {kind}: {describe(feeds)}", feeds
        is_half = not dtypes.HALVES.isdisjoint(x.known_dtype for x in graph.tensors())
        for draw in coverage.draws(is_half):
            with contextlib.suppress(LegatoError):  # the model does not take these values
                feeds = generate_inputs(self.model, self._sizes(), draw=draw)
                expected = self.case(feeds).expected()
                if draw.span is None:
                    yield f"generated anew {describe(feeds)}", feeds
                elif coverage.gains_by(expected):
                    yield "generated from {} to {}: {}".format(*draw.span, describe(feeds)), feeds
        if is_half or not coverage.dull():
            return
        for feeds in at_thresholds(graph, (self.against or self.model).graph, usual):
            if coverage.gains_by(self._expected(feeds)):
                yield f"generated at the model's thresholds: {describe(feeds)}", feeds

    def _expected(self, feeds: Arrays) -> Arrays:
        """Nothing, if the model does not take these values."""
        with contextlib.suppress(LegatoError):
            return self.case(feeds).expected()
        return {}

    def run(self) -> Report:
        """It stops at the first inputs that show a difference."""
        for title, arrays in self.enough_inputs():
            self.add(title, arrays)
            if not self.report:
                break
        return self.report


def telling_inputs(
    module: Module, given: Mapping[str, Any] | None, time_limit: float
) -> list[Arrays]:
    """Inputs on which to judge a rewrite of a model. It warns of what they leave unchecked."""
    comparison = Comparison(module, Report("the model"), given=given, time_limit=time_limit)
    found = []
    for _, feeds in comparison.enough_inputs():
        case = comparison.case(feeds)
        comparison.coverage.see(case.theirs, case.expected())
        comparison.describe_runs(case)
        found.append(case.ours.feeds)
    if unchecked := comparison.report.unchecked:
        warn(f"not checked: {some(unchecked)}")
    return found


def _fed(module: Module, feeds: Mapping[str, Any]) -> Piece:
    return Piece(module, FeedCheck({str(x.name): x for x in module.graph.inputs})(feeds))


def _twin(other: Module, feeds: Mapping[str, Any], outputs: list[str]) -> Piece:
    """The other model, with the same outputs and with the inputs in its own precision."""
    arrays = {}
    for x in other.graph.inputs:
        if (name := str(x.name)) in feeds:
            array = np.asarray(feeds[name])
            is_float = x.is_float and array.dtype in dtypes.FLOATS
            arrays[name] = array.astype(x.dtype) if is_float else array
    if [y.name for y in other.graph.outputs] == outputs:
        return _fed(other, arrays)
    return Piece(other, arrays).cut(outputs)
