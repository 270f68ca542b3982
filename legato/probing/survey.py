"""`probe`: single nodes first, and then the graphs that Legato would write for the engine."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.engines.process import Engine
from legato.errors import LegatoWarning
from legato.frontends.reader import qualified
from legato.ir import dtypes, primitives
from legato.legalize.targets.keys import OUTPUT_KINDS
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET
from legato.legalize.targets.target import BUILT_IN, Target
from legato.legalize.targets.target_file import find_target, target_names
from legato.probing import devices, objections, patterns, storage
from legato.probing.findings import Findings
from legato.probing.samples import Sample, every_way, one_way
from legato.probing.sweeps import SWEEPS, rows_of
from legato.probing.trials import is_rewritten, mend, try_graph, try_node, works
from legato.probing.variants import (
    corners,
    in_dtype,
    in_each_version,
    in_other_dtypes,
    with_settings_fed,
)
from legato.progress import Progress
from legato.table import ROWS
from legato.table.row import Row, Within

_OPSETS = (21, 19, 18, 17, 16, 13, 11)  # that are weighed against the highest
_GIVEN_UP = 12  # refusals without one success, after which a brief probe leaves an op
_MOST_REWRITES = 10  # of one op, that a brief probe tries


class _Effort(NamedTuple):
    varied: int  # rows of each op that are tried in every dtype and version
    at_corners: int  # likewise, with hard values
    more: int  # times as many rows again, of an op that fails in some
    fresh: float  # times as many, that are tried as Legato would write them


_FULL, _BRIEF = _Effort(2, 4, 2, 1 / 2), _Effort(1, 2, 1, 1 / 4)


def survey(
    engine: Engine,
    base: Target | None,
    only: frozenset[str] | None,
    progress: Progress,
    rtol: float | None = None,
) -> Findings:
    opset, ir_version = objections.highest_versions(engine)
    start = base or replace(BUILT_IN["onnx"], max_opset=opset, common_spelling=True)
    if base is None and engine.is_built_in and engine.name in target_names():
        # How a device wants its integers is the vendor's advice, which no sample shows.
        start = replace(start, quantization=find_target(engine.name).quantization)
    known = Findings(engine, base, only, replace(start, ir_version=ir_version), rtol)
    _find_objections(known)
    rows = [
        row
        for row in (*ROWS, *patterns.SINGLES, *patterns.AMID_OTHERS)
        if known.wants(qualified(row.domain, row.op)) and (base or not row.domain)
    ]
    swept = {op: count for op, (count, _) in SWEEPS.items() if known.wants(op)}
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        if base is None:
            _find_fixed_shapes(known)
            _choose_opset(known, progress)
            _find_dtypes(known)
            if known.is_brief:
                devices.find_limits(known)
            else:
                _find_stored_dtypes(known)
        samples = _try_nodes(known, rows, swept, progress)
        # All that works is seen first, or one early failure would ban too much.
        graphs = [
            (known.suited(sample), is_backward)
            for sample, is_backward in _graphs(known, samples, swept)
            if not (is_backward and known.is_brief)
        ]
        failing = [graph for graph in progress.track(graphs, "graphs") if try_graph(known, *graph)]
        for graph in progress.track(failing, "graphs that fail"):
            mend(known, *graph)
    return known


def _try_nodes(
    known: Findings, rows: list[Row], swept: dict[str, int], progress: Progress
) -> list[Sample]:
    """Returns the samples, once the conclusions are drawn."""
    samples = _distinct(known, _first_samples(known, rows, swept))
    failing = [each for each in progress.track(samples, "nodes") if _fails(known, each)]
    failing = [each for each in failing if not each.is_variant]
    doubtful = {each.row.op for each in failing} & swept.keys()
    times = 1 + _effort(known).more
    drawn = (rows_of(op, swept[op], times * swept[op]) for op in sorted(doubtful))
    more = [one_way(row) for row in itertools.chain(*drawn)]
    # The same node with other sizes fixed, or other operands stored, shows whether those matter.
    if not known.start.static_shapes:
        more += (replace(each, is_static=not each.is_static) for each in failing[::2])
    more += (
        replace(each, stores=not each.stores) for each in failing[1::2] if len(each.row.fed) > 1
    )
    for sample in progress.track(_distinct(known, more), "nodes of the ops that fail"):
        _fails(known, sample)
    if known.is_brief:
        devices.try_quantized_layers(known, progress)
    for op in known.seen:
        known.learn(op)
    return samples


def _effort(known: Findings) -> _Effort:
    return _BRIEF if known.is_brief else _FULL


def _distinct(known: Findings, samples: Iterable[Sample]) -> list[Sample]:
    """Suited to the engine. At fixed sizes, some ways to try a row are the same."""
    suited = list(map(known.suited, samples))
    if not known.start.static_shapes:
        return suited
    return list({(x.row, x.stores and len(x.row.fed) > 1): x for x in suited}.values())


def _fails(known: Findings, sample: Sample) -> bool:
    """A brief probe leaves out denied dtypes, and the ops that have only ever been refused."""
    if known.is_brief:
        op = qualified(sample.row.domain, sample.row.op)
        seen = known.seen.get(op, ())
        is_lacking = all(each.failure and not each.failure.is_silent for each in seen)
        if is_lacking and len(seen) >= _GIVEN_UP and op not in primitives.NAMES:
            return False
        ends = (*sample.row.fed.values(), *(sample.expected or {}).values())
        if any(getattr(x, "dtype", None) in known.start.deny_dtypes for x in ends):
            return False
    return try_node(known, sample)


def _find_objections(known: Findings) -> None:
    """What the engine holds against a whole file, other than its versions."""
    if objections.computes_in_halves(known.engine):
        known.start = replace(known.start, computes_in=dtypes.FLOAT16)
    if objection := objections.to_value_info(known.engine):
        known.start = replace(known.start, symbolic_value_info=False)
        known.notes["symbolic_value_info"] = f"A model ran only without it: {objection}"
    for key, (_, value) in objections.SHORTCUTS.items():
        if not known.in_halves and (objection := objections.to_shortcut(known.engine, key)):
            known.start = replace(known.start, **{key: value})
            known.notes[key] = f"A model was right only with this: {objection}"
    said = {kind: objections.to_output(known.engine, kind) for kind in OUTPUT_KINDS}
    if kinds := [kind for kind in said if said[kind]]:
        known.start = replace(known.start, cast_outputs=frozenset(kinds))
        told = (f"A model with an uncast {kind} output: {said[kind]}" for kind in kinds)
        known.notes["cast_outputs"] = " ".join(told)


def _choose_opset(known: Findings, progress: Progress) -> None:
    """Take the highest opset at which most primitives are right. An engine may load more.

    A brief probe tries only that opset, so the target asks for it.
    """
    rows = (row for op in primitives.PRIMITIVES if op in SWEEPS for row in rows_of(op, 0, 2))
    samples, scores = [Sample(row, True, True) for row in (*rows, patterns.DRAW)], {}
    highest = known.start.max_opset
    weighed = [highest, *(n for n in _OPSETS if n < highest)]
    if known.is_brief:
        weighed = [n for n in weighed if n <= _OPSETS[0]][:2]
    for opset in progress.track(weighed, "opsets"):
        known.start = replace(known.start, max_opset=opset)
        scores[opset] = sum(works(known, sample) for sample in samples)
        if scores[opset] == len(samples):
            break
    known.start = replace(known.start, max_opset=max(scores, key=lambda n: (scores[n], n)))
    if known.is_brief:
        known.start = replace(known.start, opset=known.start.max_opset)
        known.notes["opset"] = "That of all the samples."
    tally = ", ".join(f"{score} at {opset}" for opset, score in scores.items())
    known.notes["max_opset"] = f"It loads {highest}. Right of {len(samples)} primitives: {tally}."


def _plainest_rows() -> list[Row]:
    return [row for row in ROWS if row.id in ("Add", "Mul", "Transpose", "Concat", "MatMul")]


def _find_fixed_shapes(known: Findings) -> None:
    """At a low opset too, since an engine may load one in which it has few ops."""
    samples = (Sample(row, False, False, n) for n in (NEWEST_OPSET, 13) for row in _plainest_rows())
    if not any(works(known, sample) for sample in samples):
        known.start = replace(known.start, static_shapes=True)
        known.notes["static_shapes"] = "No sample with a symbolic size ran."


def _find_dtypes(known: Findings) -> None:
    """Deny the floats that the engine cannot compute in."""
    rows, denied = _plainest_rows(), set[np.dtype]()
    for dtype in (dtypes.FLOAT16, dtypes.FLOAT64):
        twins = filter(None, (in_dtype(row, dtype) for row in rows))
        if sum(works(known, Sample(twin, True, False)) for twin in twins) < len(rows) / 2:
            denied.add(dtype)
    narrow = {
        dtype
        for dtype, row in patterns.BEYOND_32_BITS.items()
        if not works(known, Sample(row, True, False))
    }
    # Such a float64 gains nothing, and takes the engine's least tested paths. Shapes need int64.
    denied |= narrow - {dtypes.INT64} | {dtypes.BFLOAT16}
    known.start = replace(
        known.start, deny_dtypes=frozenset(denied), narrow_dtypes=frozenset(narrow - denied)
    )
    known.notes["deny_dtypes"] = "Add, Mul and the like fail or lose digits. bfloat16 is untried."
    known.notes["narrow_dtypes"] = "It takes these, but computes with 32 bits."


def _find_stored_dtypes(known: Findings) -> None:
    start = known.start
    lacking, only_quantized = storage.undecoded(known.engine, start.max_opset)
    known.start = replace(
        start, deny_dtypes=start.deny_dtypes | lacking, quantized_dtypes=frozenset(only_quantized)
    )
    known.notes["deny_dtypes"] += " Codes of the others are not decoded."


def _first_samples(known: Findings, rows: list[Row], swept: dict[str, int]) -> Iterator[Sample]:
    by_op = {op: list(rows_of(op, 0, count)) for op, count in swept.items()}
    yield from (one_way(row) for drawn in by_op.values() for row in drawn)
    for row in rows:
        yield from every_way(row)
        if not row.domain and not isinstance(row, Within):
            by_op.setdefault(row.op, []).append(row)
    for drawn in by_op.values():
        for row in drawn[: _effort(known).varied]:
            yield from in_other_dtypes(row, known.start.max_opset)
            if not (known.is_brief and known.start.opset):
                yield from in_each_version(row, known.start.max_opset)
        for row in drawn[: _effort(known).at_corners]:
            yield from (*with_settings_fed(row), *corners(row))
            if known.in_halves:
                yield from devices.wide_integers(row)
    rare = (row for row in devices.RARE_FORMS if known.is_brief and known.wants(row.op))
    yield from (Sample(row, True, False) for row in rare)
    hard = (*patterns.CORNERS, *(devices.HALF_CORNERS if known.in_halves else ()))
    yield from (replace(one_way(row), is_corner=True) for row in hard if known.wants(row.op))


def _graphs(
    known: Findings, samples: list[Sample], swept: dict[str, int]
) -> Iterator[tuple[Sample, bool]]:
    """Each with whether it is the gradient: chains, fresh draws, and rewritten samples."""
    chains = [s for row in patterns.CHAINS if known.only is None for s in every_way(row)]
    for sample in _distinct(known, chains):
        yield from ((sample, False), (sample, True))
    for op, count in swept.items():
        start, fresh = (1 + _effort(known).more) * count, int(_effort(known).fresh * count)
        for number, row in enumerate(rows_of(op, start, start + fresh)):
            sample = one_way(row)
            yield sample, False
            if number % 3 == 0:
                yield replace(sample, is_static=False), True
    plain = {each.name: each for each in samples if not each.row.domain and "/fed" not in each.name}
    counts = Counter[str]()
    for sample in (sample for sample in plain.values() if is_rewritten(known, sample)):
        if known.is_brief:
            counts[sample.row.op] += 1
            if sample.is_variant or counts[sample.row.op] > _MOST_REWRITES:
                continue
        yield sample, False
