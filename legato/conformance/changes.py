"""`--check`: the trials that test what a rewrite has changed, beyond the usual small inputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from legato.comparing.case import Case
from legato.comparing.randomness import random_nodes, random_outputs
from legato.comparing.runners import Runtime
from legato.conformance.compare import Comparison
from legato.conformance.coverage import Coverage
from legato.conformance.report import Report, Trial
from legato.convert.precision.rounding import in_real_halves
from legato.errors import InputError, LegatoError
from legato.inputs.generate import describe, generate_inputs
from legato.inputs.sizes import Sizes, axes_of, choose_sizes, length_axes, show_sizes, symbols
from legato.ir import Arrays, dtypes
from legato.messages import some

_LENGTHS = (4096, 2048, 1024, 512)  # the first that the source takes is tried
_LARGEST = 2**26  # elements of a tensor in a trial of a long sequence


def check_rewrite(comparison: Comparison) -> Report:
    """A written model against its source, until a trial differs.

    A tolerance is for a rewrite that changes the results on purpose. Only outputs count then.
    """
    report = comparison.report
    if comparison.tolerance.is_default:
        comparison.run()
    else:
        title, feeds = next(comparison.inputs())
        _add_outputs(comparison, title, feeds)
        if report:
            report.unchecked += comparison.coverage.unchecked(comparison.given is not None)
    further = _trials(comparison)
    while report and (trial := next(further, None)):
        report.trials.append(trial)
    return report


def check_outputs(comparison: Comparison) -> Report:
    """For an engine that cannot run pieces of the model, as a chain of its parts cannot."""
    for title, feeds in comparison.enough_inputs():
        _add_outputs(comparison, title, feeds)
        if not comparison.report:
            break
    return comparison.report


def _add_outputs(comparison: Comparison, title: str, feeds: Mapping[str, Any]) -> None:
    case = comparison.case(feeds)
    comparison.report.trials.append(_outputs_only(case, title, comparison.coverage))
    comparison.describe_runs(case)


def _trials(comparison: Comparison) -> Iterator[Trial]:
    title, feeds = next(comparison.inputs())
    case = comparison.case(feeds)
    if random_nodes(case.theirs):
        return
    is_half = case.ours.precision in dtypes.HALVES and case.theirs.precision not in dtypes.HALVES
    is_half = is_half and comparison.engine is None  # which would have its own arithmetic
    is_half = is_half and _runs(comparison, _in_halves(case), "real half arithmetic")
    if is_half:
        yield _outputs_only(_in_halves(case), f"{title}, in real half arithmetic")
    try:
        old = comparison.fixed_by_other()
    except InputError:  # no inputs can be generated for it
        return
    yield from _freed(comparison, old)
    # Halves that were measured on a user's inputs are not held to noise.
    if not (is_half and comparison.given) and (long := _long(comparison, old)):
        title, case = f"long {describe(long)}", comparison.case(long)
        if is_half:
            title, case = f"{title}, in real half arithmetic", _in_halves(case)
        yield _outputs_only(case, title)


def _runs(comparison: Comparison, case: Case, what: str) -> bool:
    """Whether Legato's runtime takes it. If not, the report says what was left out."""
    try:
        case.got()
    except LegatoError as error:
        comparison.note(f"{what} was not tried: {error}")
        return False
    return True


def _outputs_only(case: Case, title: str, coverage: Coverage | None = None) -> Trial:
    case = case.at_own_precision()
    got, expected = case.got(), case.expected()
    if coverage:
        coverage.see(case.theirs, expected)
    return judged_outputs(case, title, got, expected)


def judged_outputs(case: Case, title: str, got: Arrays, expected: Arrays) -> Trial:
    for name in (drawn := random_outputs(case.theirs)):
        del got[name]
    trial = Trial.of(title, case.differences(got, expected))
    if drawn:
        trial.notes.append(f"not compared, since they are random: {some(drawn)}")
    # In half precision, rounding is the very thing that is being tested.
    is_excusable = case.tolerance.is_default and case.tolerance.precision not in dtypes.HALVES
    if not trial.agrees and is_excusable:
        trial.agrees = trial.is_rounding = case.is_rounding(got, expected)
    return trial


def _in_halves(case: Case) -> Case:
    """On Legato's runtime, since onnxruntime removes casts that only round."""
    ours = replace(case.ours, module=in_real_halves(case.ours.module), whole=case.ours)
    return replace(case, ours=ours, engine=Runtime())


def _freed(comparison: Comparison, old: Sizes) -> Iterator[Trial]:
    """The source takes no other sizes, so onnxruntime is compared with Legato's runtime.

    A size may be out of the model's reach, as one past the end of its table of positions is.
    """
    alone = replace(comparison, against=None)
    larger = {name: 3 * size for name, size in old.items()}
    smaller = {name: size // 2 or 2 for name, size in old.items()}
    for sizes in (larger, smaller) if old else ():
        try:
            feeds = generate_inputs(comparison.model, sizes)
        except LegatoError as error:
            comparison.note(f"{show_sizes(sizes)} was not tried: {error}")
            continue
        if _runs(comparison, case := alone.case(feeds), show_sizes(sizes)):
            yield _outputs_only(case, f"freed {describe(feeds)}")


def _long(comparison: Comparison, fixed: Sizes) -> Arrays | None:
    """Inputs with one long sequence, if the source has such an axis and takes it."""
    model = comparison.model
    axes, lengths = axes_of(model.graph), [name for name in length_axes(model) if name not in fixed]
    batches = {name: 1 for name, positions in symbols(axes).items() if positions == {0}}
    for length in _LENGTHS if lengths else ():
        sizes = batches | fixed | dict.fromkeys(lengths, length)
        try:
            tensors = choose_sizes(model, sizes).graph.tensors()
            made = (x for x in tensors if x.is_static and x.value is None)
            if max((math.prod(x.static_shape) for x in made), default=0) <= _LARGEST:
                comparison.case(feeds := generate_inputs(model, sizes)).expected()
                return feeds
        except LegatoError:
            continue
    return None
