"""`--check` of a mapped model, a tangent, a Jacobian or per-sample gradients.

Each is held to what it was derived from: the model on one sample, or plain reverse mode.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from legato.autodiff.modes import tangent_suffix
from legato.autodiff.step import StepGraph
from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import Tolerance, coarsest, difference
from legato.comparing.randomness import random_nodes
from legato.comparing.runners import Runtime
from legato.conformance.report import Report, Trial
from legato.errors import LegatoWarning
from legato.ir import Arrays, Module, dtypes
from legato.ir.feeds import cast_to_input

_SUFFIX = ".reverse"


def check_slices(
    report: Report, mapped: Module, source: Module, names: Sequence[str], feeds: Arrays
) -> None:
    if _is_random(report, source, feeds):
        return
    got, found = Runtime().run(mapped, feeds), []
    tolerance = _tolerance(mapped)
    inputs = {x.name: x for x in source.graph.inputs}
    for index in range(len(feeds[names[0]])):
        sample = feeds | {name: np.asarray(feeds[name][index]) for name in names}
        sample = {name: cast_to_input(inputs[name], x) for name, x in sample.items()}
        for name, y in Runtime().run(source, sample).items():
            found.append(difference(f"{name}[{index}]", got[name][index], y, tolerance, mixed=True))
    report.trials.append(Trial.of("each slice, against the model on that sample", found))


def check_mode(report: Report, step: StepGraph, written: Module, feeds: Arrays) -> None:
    options = step.options
    if options.training or _is_random(report, written, feeds):
        return
    plain = replace(options, mode="reverse", per_sample=False, wrt=list(step.variables))
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):  # they have been given
        reverse = StepGraph(step.module, replace(plain, suffix=_SUFFIX, recompute=False)).whole()
    got = Runtime().run(written, feeds)
    compare = _per_sample if options.per_sample else _along_seeds
    tolerance = _tolerance(written)
    found = [
        difference(name, np.asarray(ours, np.asarray(theirs).dtype), theirs, tolerance)
        for name, ours, theirs in compare(step, reverse, feeds, got)
    ]
    report.trials.append(Trial.of("against reverse mode", found))


def _run(reverse: Module, feeds: Arrays) -> Arrays:
    names = {x.name for x in reverse.graph.inputs}
    return Runtime().run(reverse, {name: x for name, x in feeds.items() if name in names})


def _along_seeds(step: Any, reverse: Module, feeds: Arrays, got: Arrays) -> Iterator[Any]:
    """Random seeds times the tangents, or times the Jacobian, give what the gradients do."""
    random, suffix = np.random.default_rng(0), tangent_suffix(step.options)
    first, ranks = next(iter(step.variables)), {name: y.rank for name, y in step.results.items()}
    is_forward, seeds = step.options.mode == "forward", {}
    for name, rank in ranks.items():
        like = got[name + suffix] if is_forward else got[f"{name}_wrt_{first}"]
        drawn = random.standard_normal(like.shape[:rank]) if rank else 1
        seeds[name] = np.asarray(drawn, step.results[name].dtype)
    back = _run(reverse, feeds | {name + _SUFFIX: seed for name, seed in seeds.items()})
    if is_forward:
        terms = [back[x + _SUFFIX].astype(float) * feeds[x + suffix] for x in step.variables]
        along = sum(np.sum(seed.astype(float) * got[y + suffix]) for y, seed in seeds.items())
        scale = np.sqrt(sum(np.sum(term**2) for term in terms))  # in case the terms cancel
        expected = np.array([sum(map(np.sum, terms)), scale], np.float32)
        yield "tangents", np.array([along, scale]), expected
        return
    for x in step.variables:
        rows = (np.tensordot(seeds[y].astype(float), got[f"{y}_wrt_{x}"], ranks[y]) for y in seeds)
        yield f"Jacobian by {x}", sum(rows), back[x + _SUFFIX]


def _per_sample(step: Any, reverse: Module, feeds: Arrays, got: Arrays) -> Iterator[Any]:
    suffix, whole = step.options.suffix, _run(reverse, feeds)
    for y in step.outputs:  # these differ if the samples are mixed in a way that was not found
        yield y.name, got[y.name], whole[y.name]
    for index in range(len(got[next(iter(step.variables)) + suffix])):
        axes = {name: axis for name, axis in step.batch_axes.items() if name in feeds}
        sample = {name: feeds[name].take([index], axis) for name, axis in axes.items()}
        back = _run(reverse, feeds | sample)
        for x in step.variables:
            own = got[x + suffix][index]
            yield f"{x}{suffix}[{index}]", own, back[x + _SUFFIX].reshape(own.shape)


def _is_random(report: Report, module: Module, feeds: Arrays) -> bool:
    for node in random_nodes(Piece(with_names(module), feeds)):
        report.notes.append(f"it was not compared with its source, since {node.label} is random")
        return True
    return False


def _tolerance(module: Module) -> Tolerance:
    types = (y.known_dtype for node in module.graph.walk() for y in node.results())
    return Tolerance(precision=coarsest([dtypes.FLOAT32, *types]), roundings=256)
