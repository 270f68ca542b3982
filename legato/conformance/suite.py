"""The operator tests of the onnx package, on Legato or an engine, and on stock onnxruntime."""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx

from legato.comparing.cutting import Piece
from legato.comparing.difference import Tolerance, as_array, coarsest, difference
from legato.comparing.known import KNOWN
from legato.comparing.oracle import on_onnxruntime
from legato.comparing.randomness import random_nodes
from legato.comparing.runners import Runtime
from legato.engines.process import Engine, EngineError
from legato.errors import LegatoError, LegatoWarning
from legato.frontends import files
from legato.ir import Arrays, Module, dtypes
from legato.ir.feeds import cast_to_input
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.target import Target
from legato.messages import suggestion
from legato.progress import SILENT, Progress

_OUTCOMES = ("passed", "wrong", "known", "refused")  # a known difference is wrong on purpose

Tally = dict[str, list[str]]  # the names of one op's tests on one engine, by their outcome
Tallies = dict[str, dict[str, Tally]]  # by op, and by "legato" or "engine", then "onnxruntime"
Run = Callable[[Module, Arrays], Arrays]


def run_suite(
    only: Collection[str] | None = None,
    progress: Progress = SILENT,
    engine: Engine | None = None,
    target: Target | None = None,
) -> Tallies:
    """Left out are random ops, and the tests of ops' function bodies.

    With a `target`, Legato or the engine gets each test legalized.
    """
    types = [dtypes.FLOAT32, engine.precision if engine else None]
    types.append(target.computes_in if target else None)
    tolerance = Tolerance(precision=coarsest(types))  # some float64 results are stored no finer
    ours = functools.partial(_run, engine, target)
    runs: dict[str, Run] = {"engine" if engine else "legato": ours, "onnxruntime": on_onnxruntime}
    tests = _tests()
    for op in set(only or ()) - tests.keys():
        raise LegatoError(f"ONNX has no tests of '{op}'{suggestion(op, tests)}")
    tallies: Tallies = {}
    excused = {name for entry in KNOWN for name in entry.tests}
    for op in progress.track(sorted(set(only or tests)), "ops"):
        for test in tests[op]:
            for side, outcome in _outcomes(test, runs, tolerance).items():
                is_known = outcome == "wrong" and side != "onnxruntime" and test.name in excused
                tally = tallies.setdefault(op, {}).setdefault(side, {x: [] for x in _OUTCOMES})
                tally["known" if is_known else outcome].append(test.name)
    return tallies


def _run(engine: Engine | None, target: Target | None, module: Module, feeds: Arrays) -> Arrays:
    if engine and not all(isinstance(x, np.ndarray) for x in feeds.values()):
        raise EngineError("only tensors can be handed to it")
    runner = engine or Runtime()
    if target is None:
        return runner.run(module, feeds)
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        legal = carry_out(module, plan(module, target))[0]
        if not target.io_dtypes:
            return runner.run(legal, feeds)
        inputs = (x for x in legal.graph.inputs if x.name in feeds)
        got = runner.run(legal, {str(x.name): cast_to_input(x, feeds[str(x.name)]) for x in inputs})
    types = Piece(module, feeds).dtypes
    return {name: np.asarray(y, types.get(name)) for name, y in got.items()}


def _tests() -> dict[str, list[Any]]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    tests: dict[str, list[Any]] = {}
    for test in every:
        if test.model is not None and "_expanded" not in test.name:
            tests.setdefault(test.model.graph.node[-1].op_type, []).append(test)
    return tests


def _outcomes(test: Any, runs: dict[str, Run], tolerance: Tolerance) -> dict[str, str]:
    graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
    feeds = {x.name: _value(value) for x, value in zip(graph.input, inputs)}
    expected = {y.name: _value(value) for y, value in zip(graph.output, outputs)}
    try:
        module = files.load_module(test.model)
    except LegatoError:
        return {}
    if random_nodes(Piece(module, feeds)):
        return {}
    outcomes = {}
    for engine, run in runs.items():
        try:
            got = run(module, feeds)
        except LegatoError:
            outcomes[engine] = "refused"
        else:
            passes = all(_passes(got[name], y, test, tolerance) for name, y in expected.items())
            outcomes[engine] = "passed" if passes else "wrong"
    return outcomes


def _passes(got: Any, expected: Any, test: Any, tolerance: Tolerance) -> bool:
    """By Legato's tolerance or by the test's own, as some results are stored to four digits."""
    found = difference("", got, expected, tolerance)
    got, expected = as_array(got), as_array(expected)
    if found.agrees or found.mismatch or expected.dtype not in dtypes.FLOATS:
        return found.agrees
    return np.allclose(got.astype(float), expected.astype(float), test.rtol, test.atol, True)


def _value(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)
