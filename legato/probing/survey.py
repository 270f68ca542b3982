"""`probe`: single nodes first, and then the graphs that Legato would write for the engine."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from legato.engines.process import Engine
from legato.errors import LegatoWarning
from legato.frontends.reader import qualified
from legato.ir import dtypes, primitives
from legato.legalize.targets.keys import OUTPUT_KINDS
from legato.legalize.targets.target import BUILT_IN, Target
from legato.probing import objections, patterns
from legato.probing.findings import Findings
from legato.probing.samples import Sample, every_way, in_dtype, one_way
from legato.probing.sweeps import SWEEPS, rows_of
from legato.probing.trials import keep_a_comparison, mend, passes, rewritten, try_node, works
from legato.progress import Progress
from legato.table import ROWS
from legato.table.row import Row, Within

_OPSETS = (21, 19, 18, 17, 16, 13, 11)  # that are weighed against the highest
_DTYPES = tuple(map(np.dtype, ("float16", "float64", "int32", "int64", "bool")))
_MORE = 2  # times as many rows again, of an op that fails in some
_CONFIRMATIONS = 4  # rounds of fresh draws
_FEWEST_FRESH = 30  # draws in a round, of an op that has been wrong


def survey(
    engine: Engine, base: Target | None, only: frozenset[str] | None, progress: Progress
) -> Findings:
    opset, ir_version = objections.highest_versions(engine)
    start = replace(base or BUILT_IN["onnx"], ir_version=ir_version)
    known = Findings(engine, base, only, start, opset)
    _find_objections(known)
    rows = [
        row
        for row in (*ROWS, *patterns.SINGLES, *patterns.CONTROL_FLOW)
        if known.wants(qualified(row.domain, row.op)) and (base or not row.domain)
    ]
    swept = {op: count for op, (count, _) in SWEEPS.items() if known.wants(op)}
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        if base is None:
            _choose_opset(known, progress)
            _find_dtypes(known)
        for sample in progress.track(list(_first_samples(known, rows, swept)), "nodes"):
            try_node(known, sample)
        doubtful = {op: count for op, count in swept.items() if known.failures(op)}
        more = [row for op, n in doubtful.items() for row in rows_of(op, n, (1 + _MORE) * n)]
        for row in progress.track(more, "nodes of the ops that fail"):
            try_node(known, one_way(row))
        keep_a_comparison(known)
        known.learned = {op: found.faults() for op, found in known.evidence.items()}
        # All that works is seen first, or one early failure would ban too much.
        graphs = progress.track(list(_graphs(known, rows, swept)), "graphs")
        failing = [graph for graph in graphs if not passes(known, rewritten(known, *graph))]
        for sample, is_backward in progress.track(failing, "graphs that fail"):
            mend(known, sample, is_backward)
        _confirm(known, swept, progress)
    return known


def _find_objections(known: Findings) -> None:
    """What the engine holds against a whole file, other than its versions."""
    if objection := objections.to_value_info(known.engine):
        known.start = replace(known.start, symbolic_value_info=False)
        known.notes["symbolic_value_info"] = f"A model ran only without it: {objection}"
    said = {kind: objections.to_output(known.engine, kind) for kind in OUTPUT_KINDS}
    if kinds := [kind for kind in said if said[kind]]:
        known.start = replace(known.start, cast_outputs=frozenset(kinds))
        told = (f"A model with an uncast {kind} output: {said[kind]}" for kind in kinds)
        known.notes["cast_outputs"] = " ".join(told)


def _choose_opset(known: Findings, progress: Progress) -> None:
    """Take the highest opset at which most primitives are right. An engine may load more."""
    rows = (row for op in primitives.PRIMITIVES if op in SWEEPS for row in rows_of(op, 0, 2))
    samples, scores = [Sample(row, True, True) for row in (*rows, patterns.DRAW)], {}
    for opset in progress.track([known.opset, *(n for n in _OPSETS if n < known.opset)], "opsets"):
        known.opset = opset
        scores[opset] = sum(works(known, sample) for sample in samples)
        if scores[opset] == len(samples):
            break
    known.opset = max(scores, key=lambda opset: (scores[opset], opset))
    known.notes["opset"] = f"The highest that it loads is {max(scores)}."
    tally = ", ".join(f"{score} at {opset}" for opset, score in scores.items())
    known.notes["opset"] += f" Right of {len(samples)} primitives: {tally}."


def _find_dtypes(known: Findings) -> None:
    """Deny the floats that the engine cannot compute in, and symbolic sizes if none runs."""
    rows = [row for row in ROWS if row.id in ("Add", "Mul", "Transpose", "Concat", "MatMul")]
    denied = set()
    for dtype in (dtypes.FLOAT16, dtypes.FLOAT64):
        twins = filter(None, (in_dtype(row, dtype) for row in rows))
        if sum(works(known, Sample(twin, True, False)) for twin in twins) < len(rows) / 2:
            denied.add(dtype)
    if not any(works(known, Sample(row, False, False)) for row in rows):
        known.start = replace(known.start, static_shapes=True)
        known.notes["static_shapes"] = "No sample with a symbolic size ran."
    known.start = replace(known.start, deny_dtypes=frozenset({*denied, dtypes.BFLOAT16}))
    known.notes["deny_dtypes"] = "Most of Add, Mul and the like fail in these. bfloat16 is untried."


def _first_samples(known: Findings, rows: list[Row], swept: dict[str, int]) -> Iterator[Sample]:
    for row in rows:
        yield from every_way(row)
    first = {row.op: row for row in reversed(rows) if not row.domain}
    first |= {op: next(rows_of(op)) for op in swept}
    for row in (row for row in first.values() if not isinstance(row, Within)):
        is_basic = row.op in primitives.PRIMITIVES
        wanted = (d for d in _DTYPES[: None if is_basic else 2] if d not in known.start.deny_dtypes)
        yield from map(one_way, filter(None, (in_dtype(row, dtype) for dtype in wanted)))
    for op, count in swept.items():
        yield from map(one_way, rows_of(op, 0, count))


def _graphs(
    known: Findings, rows: list[Row], swept: dict[str, int]
) -> Iterator[tuple[Sample, bool]]:
    chains = [s for row in patterns.CHAINS if known.only is None for s in every_way(row)]
    drawn = [row for op, count in swept.items() for row in rows_of(op, 0, (count + 3) // 4)]
    for sample in (*chains, *(replace(one_way(row), is_static=False) for row in drawn)):
        yield from ((sample, False), (sample, True))
    yield from ((Sample(row, False, False), False) for row in rows if not row.domain)


def _confirm(known: Findings, swept: dict[str, int], progress: Progress) -> None:
    """Try the target on draws that it was not fitted to, until no op is wrong in them."""
    ops = list(swept)
    for number in range(_CONFIRMATIONS):
        rows: list[Row] = []
        for op in ops:
            count = max(swept[op], _FEWEST_FRESH if _was_wrong(known, op) else 0)
            start = (1 + _MORE) * swept[op] + number * max(swept[op], _FEWEST_FRESH)
            rows += rows_of(op, start, start + count)
        samples = map(one_way, progress.track(rows, "fresh nodes"))
        failing = [s for s in samples if not passes(known, rewritten(known, s, False))]
        before = known.target
        for sample in failing:
            try_node(known, sample)
            mend(known, sample, False)
        suspects = {sample.row.op for sample in failing} if known.target != before else set()
        ops = [op for op in swept if op in suspects or (not number and _was_wrong(known, op))]
        if not ops:
            break


def _was_wrong(known: Findings, op: str) -> bool:
    return any(failure.is_silent for failure in known.failures(op).values())
