"""Trials of the graphs that Legato would write for the target so far, and what they teach."""

import contextlib
from dataclasses import replace

import numpy as np

from legato.comparing.oracle import Oracle
from legato.errors import LegatoError
from legato.frontends.arrays import Arrays
from legato.ir import Module, Node, Tensor, dtypes, schemas
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.conditions import Condition, OfNode
from legato.legalize.targets.forms import form_of
from legato.probing.blame import blame, known_causes, with_outputs
from legato.probing.evidence import Explanation
from legato.probing.findings import Findings
from legato.probing.samples import Sample
from legato.probing.single_nodes import are_finite

Written = tuple[Module, Module, Arrays]  # a source, what is written for it, and inputs

_EXACT = 2**24  # beyond which many engines round integers, whatever the op
_ATTEMPTS = 4  # at one graph, each with what the last has taught


def rewritten(known: Findings, sample: Sample, is_backward: bool) -> Written | None:
    """What Legato writes for the sample or its gradient, at fixed sizes if it must."""
    if sample.expected is None or not sample.can_be_fed:
        return None
    try:
        source, feeds = sample.backward() if is_backward else (sample.module, sample.feeds)
        module, _ = carry_out(source, plan(source, known.target))
    except LegatoError:
        fixed = replace(sample, is_static=True)
        return None if sample.is_static else rewritten(known, fixed, is_backward)
    is_random = any(node.op.startswith(("Random", "Bern")) for node in module.graph.walk())
    return None if is_random or not module.graph.count_nodes() else (source, module, feeds)


def passes(known: Findings, written: Written | None) -> bool:
    """Whether the engine is right on it. A graph that cannot be compared passes."""
    with contextlib.suppress(LegatoError):
        if written is not None:
            _, module, feeds = written
            if known.trials.failure(module, feeds):
                return False
            _record_passes(known, module.graph.nodes, _integers(module, feeds))
    return True


def mend(known: Findings, sample: Sample, is_backward: bool) -> None:
    """Add faults to the target until the engine is right on what is written for the sample."""
    where = f"{'the gradient' if is_backward else 'the rewrite'} of {sample.name}"
    failures = {op: dict(found.failures) for op, found in known.evidence.items()}
    learned = dict(known.learned)
    for _ in range(_ATTEMPTS):
        written = rewritten(known, sample, is_backward)
        if written is None or passes(known, written):
            return
        with contextlib.suppress(LegatoError):
            if _learn(known, *written, where):
                continue
        break
    known.unexplained.append(where)
    if not are_finite(sample.feeds.values()):
        # Undo the bans: they have not helped, and a substitute may be wrong at more than NaN.
        known.learned = learned
        for op, found in known.evidence.items():
            found.failures = failures.get(op, {})


def _learn(known: Findings, source: Module, module: Module, feeds: Arrays, where: str) -> bool:
    """Blame a node for the failure, and tell whether that has changed the target."""
    values = _integers(module, feeds)
    if any(x.dtype.kind in "iu" and (abs(x.astype(float)) > _EXACT).any() for x in values.values()):
        return False
    found = blame(module, lambda prefix: known.trials.failure(prefix, feeds))
    if found is None or not known.options.wants(found.node.op):
        return False
    form = form_of(found.node, values)
    is_known = found.node.op in known.caveats and not are_finite(feeds.values())
    if is_known and found.failure.is_silent and Condition(OfNode.REPEATED_INPUT) not in form:
        return False
    for op, conditions in known_causes(module, found.node):
        fault = Explanation(conditions, 1, f"{where}: {found.failure.text}")
        known.patterns.setdefault(op, []).append(fault)
        with contextlib.suppress(LegatoError):
            if not known.trials.failure(carry_out(source, plan(source, known.target))[0], feeds):
                return True
        known.patterns[op].pop()
    _record_passes(known, found.cleared, values)
    known.record(found.node, form, found.failure, where)
    op, before = found.node.op, known.learned.get(found.node.op)
    known.learned[op] = known.evidence[op].faults()
    return known.learned[op] != before


def _record_passes(known: Findings, nodes: list[Node], values: dict[Tensor, np.ndarray]) -> None:
    for node in nodes:
        if node.op != "Constant" and schemas.schema(node.op) and known.options.wants(node.op):
            known.record(node, form_of(node, values), None)


def _integers(module: Module, feeds: Arrays) -> dict[Tensor, np.ndarray]:
    """The values of the inputs and of the integer tensors."""
    values = {x: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
    made = (y for node in module.graph.nodes if node.op != "Constant" for y in node.results())
    if integers := [y for y in made if y.known_dtype in (dtypes.INT32, dtypes.INT64)]:
        asked = with_outputs(module, integers)
        given = {x.name: feeds[x.name] for x in asked.graph.inputs if x.name in feeds}
        values |= zip(integers, Oracle().run(asked, given).values())
    return values
