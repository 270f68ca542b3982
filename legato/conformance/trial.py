"""One comparison: the outputs first, and then the nodes, if there is a reason."""

import contextlib
import math
from dataclasses import replace

from legato.comparing import known
from legato.comparing.case import Case
from legato.comparing.difference import SHARES, Difference
from legato.comparing.oracle import OracleError, on_reference
from legato.comparing.randomness import random_nodes
from legato.comparing.runners import Runtime
from legato.conformance.locate import Search, inner_values
from legato.conformance.report import FaultyNode, Trial
from legato.engines.process import EngineError
from legato.errors import LegatoError, UnsupportedError
from legato.frontends.arrays import Arrays
from legato.ir import dtypes
from legato.messages import some

_MOST_FOR_REFERENCE = 10**6  # input elements, beyond which its Python loops take too long


def run_trial(case: Case, title: str, every_node: bool = False) -> Trial:
    case = replace(case, tolerance=replace(case.tolerance, precision=precision(case)))
    random = {node: node.origin for node in random_nodes(case.theirs)}
    values, drawn, whole = None, {}, case
    if random:
        expected = values = inner_values(case)
        drawn = {name: x for name, x in values.items() if case.theirs.makers.get(name) in random}
        whole = _with_draws(case, drawn)
    failure = None
    try:
        got = whole.got() if whole.ours.outputs else {}
    except LegatoError as error:
        if not case.other and not isinstance(error, EngineError):
            raise
        failure, got = error, {}
    expected = whole.expected() if values is None else expected

    trial = Trial(title, case.differences(got, expected), random_nodes=list(random.values()))
    trial.agrees = outputs_agree = not failure and all(found.agrees for found in trial.outputs)
    if outputs_agree and not (every_node or random or case.other):
        return trial
    try:
        search = Search(case, values or inner_values(case), drawn)
    except OracleError as error:
        trial.notes.append(f"the nodes could not be compared: {error}")
    else:
        _search(trial, search, drawn)
        if not trial.agrees and not trial.fault and not failure:
            trial.is_rounding = whole.is_rounding(got, expected)
            trial.agrees = trial.is_rounding and case.tolerance.is_default
            trial.fault = None if trial.is_rounding else search.joint_fault()
        elif isinstance(failure, EngineError) and not trial.fault:
            trial.fault = search.joint_fault()
    if failure and not trial.fault and not isinstance(failure, EngineError):
        raise failure
    if failure:
        name = case.ours.outputs[0]
        trial.outputs = [
            Difference.total(name, f"it is not reached: {str(failure).splitlines()[0]}")
        ]
    if trial.fault and not case.other and not failure:
        trial.fault.remarks += _second_opinion(trial.fault)
    return trial


def precision(case: Case) -> dtypes.DType:
    used = {dtype for side in (case.ours, case.theirs) for dtype in side.dtypes.values()}
    return max(
        (dtype for dtype in SHARES if dtype in used), key=SHARES.__getitem__, default=dtypes.FLOAT64
    )


def _with_draws(case: Case, drawn: Arrays) -> Case:
    """Without the random nodes, whose results become inputs."""
    whole = case.cut([name for name in case.ours.outputs if name not in drawn], drawn)
    for node in random_nodes(whole.ours) + random_nodes(whole.theirs):
        raise UnsupportedError(
            f"{node.label} is random, and has no twin whose values it could take"
        )
    return whole


def _search(trial: Trial, search: Search, drawn: Arrays) -> None:
    if search.case.other:
        search.spare_reused_names()
        if search.case.tolerance.is_default:
            search.blame_edits()
    if not search.names and not trial.outputs and drawn:
        raise UnsupportedError("all that it computes is random, so nothing can be compared")
    trial.nodes, trial.fault = search.results(drawn), search.first_fault()
    trial.agrees = trial.agrees and not trial.fault
    if renamed := search.having("renamed"):
        trial.notes.append(f"these names stand for other tensors in each model: {some(renamed)}")


def _second_opinion(fault: FaultyNode) -> list[str]:
    case = fault.case
    is_ours = isinstance(case.engine, Runtime)
    remarks = known.explanations(case.ours.module.graph.nodes, case.ours.feeds) if is_ours else []
    is_small = sum(math.prod(x.shape) for x in case.ours.feeds.values()) <= _MOST_FOR_REFERENCE
    if is_small and case.oracle.name == "onnxruntime":
        with contextlib.suppress(LegatoError):
            third = on_reference(case.ours.module, case.ours.feeds)
            results = {
                "Legato" if is_ours else "the engine": case.got(),
                "onnxruntime": case.expected(),
            }
            sides = [
                name
                for name, values in results.items()
                if all(found.agrees for found in case.differences(values, third))
            ]
            remarks.append(f"onnx.reference agrees with {' and '.join(sides) or 'neither'}")
    return remarks
