"""`--check`: the trials that test what a rewrite has changed, beyond the usual small inputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from legato.conformance.case import Case
from legato.conformance.compare import Comparison
from legato.conformance.engines import Runtime
from legato.conformance.randomness import random_nodes
from legato.conformance.report import Trial
from legato.conformance.trial import precision
from legato.convert.rounding import in_real_halves
from legato.errors import LegatoError
from legato.frontends.arrays import Arrays
from legato.inputs.generate import describe, generate_inputs
from legato.inputs.sizes import axes_of, choose_sizes, length_axes, symbols
from legato.ir import dtypes

_LENGTHS = (4096, 2048, 1024, 512)  # the first that the source takes is tried
_LARGEST = 2**26  # elements of a tensor in a trial of a long sequence


def check_changes(comparison: Comparison, given: Mapping[str, Any] | None) -> None:
    """Adds trials to the report of a written model against its source, until one differs."""
    for trial in _trials(comparison, given):
        comparison.report.trials.append(trial)
        if not trial.agrees:
            break


def _trials(comparison: Comparison, given: Mapping[str, Any] | None) -> Iterator[Trial]:
    title, feeds = next(comparison.trials(given, {}))
    case = comparison.case(feeds)
    if random_nodes(case.theirs):
        return
    is_half = (
        precision(case) in dtypes.HALVES
        and precision(replace(case, ours=case.theirs)) not in dtypes.HALVES
    )
    if is_half:
        yield outputs_only(_in_halves(case), f"{title}, in real half arithmetic")
    yield from _freed(comparison)
    # Halves that were measured on a user's inputs are not held to noise.
    if not (is_half and given) and (long := _long(comparison)):
        title, case = f"long {describe(long)}", comparison.case(long)
        if is_half:
            title, case = f"{title}, in real half arithmetic", _in_halves(case)
        yield outputs_only(case, title)


def outputs_only(case: Case, title: str) -> Trial:
    case = replace(case, tolerance=replace(case.tolerance, precision=precision(case)))
    got, expected = case.got(), case.expected()
    trial = Trial(title, case.differences(got, expected))
    trial.agrees = all(found.agrees for found in trial.outputs)
    # In half precision, rounding is the very thing that is being tested.
    is_excusable = case.tolerance.is_default and case.tolerance.precision not in dtypes.HALVES
    if not trial.agrees and is_excusable:
        trial.agrees = trial.is_rounding = case.is_rounding(got, expected)
    return trial


def _in_halves(case: Case) -> Case:
    """On Legato's runtime, since onnxruntime removes casts that only round."""
    ours = replace(case.ours, module=in_real_halves(case.ours.module), whole=case.ours)
    return replace(case, ours=ours, engine=Runtime())


def _freed(comparison: Comparison) -> Iterator[Trial]:
    """The source takes no other sizes, so onnxruntime is compared with Legato's runtime."""
    if not (old := comparison.fixed_by_other()):
        return
    alone = Comparison(comparison.model, comparison.report, tolerance=comparison.tolerance)
    for variant, grown in enumerate((True, False)):
        sizes = {name: 3 * size if grown else size // 2 or 2 for name, size in old.items()}
        try:
            feeds = generate_inputs(comparison.model, sizes, variant)
        except LegatoError as error:
            if not grown:
                raise
            comparison.note(f"a freed axis cannot grow: {error}")
        else:
            yield outputs_only(alone.case(feeds), f"freed {describe(feeds)}")


def _long(comparison: Comparison) -> Arrays | None:
    """Inputs with one long sequence, if the source has such an axis and takes it."""
    assert comparison.against is not None
    model, fixed = comparison.model, comparison.fixed_by_other()
    try:
        axes = axes_of(model.graph)
        lengths = [name for name in length_axes(model) if name not in fixed]
    except LegatoError:
        return None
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
