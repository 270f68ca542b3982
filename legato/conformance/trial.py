"""One comparison: the outputs first, and then the nodes, if there is a reason."""

import contextlib

from legato.comparing import known
from legato.comparing.case import Case
from legato.comparing.difference import Difference
from legato.comparing.oracle import OracleError, on_reference
from legato.comparing.randomness import random_nodes
from legato.comparing.runners import Runtime
from legato.conformance.coverage import Coverage
from legato.conformance.locate import Search, inner_values
from legato.conformance.pairing import with_twins_named_alike
from legato.conformance.report import FaultyNode, Trial
from legato.engines.process import Engine, EngineError
from legato.errors import LegatoError, UnsupportedError
from legato.ir import Arrays
from legato.messages import some

_MOST_FOR_REFERENCE = 10**6  # input elements, beyond which its Python loops take too long


def run_trial(case: Case, title: str, coverage: Coverage, every_node: bool = False) -> Trial:
    case = case.at_own_precision()
    random = random_nodes(case.theirs)
    trial = Trial(title, [], random_nodes=[node.origin for node in random])
    values = inner_values(case) if random else {}
    drawn = {name: x for name, x in values.items() if case.theirs.makers.get(name) in random}
    whole = _with_draws(case, drawn) if random else case
    try:
        got = whole.got() if whole.ours.outputs else {}
    except LegatoError as error:
        if not case.other and not isinstance(error, EngineError):
            raise
        _explain_failure(trial, error, case, values, drawn)
        return trial
    if isinstance(case.engine, Engine) and whole.ours.outputs:
        trial.on_cpu = case.engine.on_cpu
    expected = values or whole.expected()
    coverage.see(case.theirs, expected)
    trial.outputs = whole.differences(got, expected)
    trial.agrees = all(found.agrees for found in trial.outputs)
    if trial.agrees and not (every_node or random or case.is_of_two_files):
        return trial
    search = _compare_nodes(trial, case, values, drawn)
    if search and not trial.agrees and not trial.fault:
        trial.is_rounding = whole.is_rounding(got, expected)
        trial.agrees = trial.is_rounding and case.tolerance.is_default
        trial.fault = None if trial.is_rounding else search.joint_fault()
    if trial.fault and not case.other:
        trial.fault.remarks += _second_opinion(trial.fault)
    return trial


def _explain_failure(
    trial: Trial, failure: LegatoError, case: Case, values: Arrays, drawn: Arrays
) -> None:
    """For an engine, or the first of two models, that does not run to its end."""
    if not values:
        case.expected()  # if the oracle fails too, there is nothing to compare
    cause = f"it is not reached: {str(failure).splitlines()[0]}"
    trial.outputs, trial.agrees = [Difference.total(case.ours.outputs[0], cause)], False
    search = _compare_nodes(trial, case, values, drawn)
    if not trial.fault and not isinstance(failure, EngineError):
        raise failure
    if search and not trial.fault:
        trial.fault = search.joint_fault()


def _with_draws(case: Case, drawn: Arrays) -> Case:
    """Without the random nodes, whose results become inputs."""
    whole = case.cut([name for name in case.ours.outputs if name not in drawn], drawn)
    for node in random_nodes(whole.ours) + random_nodes(whole.theirs):
        raise UnsupportedError(
            f"{node.label} is random, and has no twin whose values it could take"
        )
    return whole


def _compare_nodes(trial: Trial, case: Case, values: Arrays, drawn: Arrays) -> Search | None:
    """Adds each node's result to the trial. None if the oracle cannot give the inner tensors."""
    try:
        search = _search(case, values, drawn)
        may_be_misnamed = case.is_of_two_files and search.having("wrong") and not drawn
        if may_be_misnamed and (renamed_case := with_twins_named_alike(case)):
            search = _search(renamed_case, {}, drawn)
    except OracleError as error:
        trial.notes.append(f"the nodes could not be compared: {error}")
        return None
    if not search.names and not trial.outputs and drawn:
        raise UnsupportedError("all that it computes is random, so nothing can be compared")
    trial.nodes, trial.fault = search.results(drawn), search.first_fault()
    trial.agrees = trial.agrees and not trial.fault
    if renamed := search.having("renamed"):
        trial.notes.append(f"these names stand for other tensors in each model: {some(renamed)}")
    return search


def _search(case: Case, values: Arrays, drawn: Arrays) -> Search:
    search = Search(case, values or inner_values(case), drawn)
    if case.other:
        search.spare_reused_names()
    if case.is_of_two_files and case.tolerance.is_default:
        search.blame_edits()
    return search


def _second_opinion(fault: FaultyNode) -> list[str]:
    """The known differences that apply, and the side that onnx.reference takes."""
    case = fault.case
    is_ours = isinstance(case.engine, Runtime)
    remarks = known.explanations(case.ours.module.graph.nodes, case.ours.feeds) if is_ours else []
    is_small = sum(x.size for x in case.ours.feeds.values()) <= _MOST_FOR_REFERENCE
    if is_small and case.oracle.name == "onnxruntime":
        with contextlib.suppress(LegatoError):
            third = on_reference(case.ours.module, case.ours.feeds)
            engine = "Legato" if is_ours else "the engine"
            results = {engine: case.got(), case.oracle_title: case.expected()}
            sides = [
                name
                for name, values in results.items()
                if all(found.agrees for found in case.rough_differences(values, third))
            ]
            remarks.append(f"onnx.reference agrees with {' and '.join(sides) or 'neither'}")
    return remarks
