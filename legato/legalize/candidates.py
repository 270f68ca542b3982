"""The rewrites that may replace a refused node."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from legato.errors import UnsupportedError
from legato.ir import DType, Node, Tensor, primitives, traits
from legato.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from legato.legalize import storing
from legato.legalize.infinities import readers_of_infinities
from legato.legalize.legality import TargetBuilder
from legato.legalize.quantized.weights import decodes
from legato.legalize.substitutes.registry import Substitute, substitutes_for
from legato.legalize.widening import Results, recast, widened
from legato.lowerings.lowerer import Lowerer
from legato.quantized.formats import DEQUANTIZERS

# A dtype in which a target refuses an op, another to compute it in, and where that is inexact.
_DETOURS = (
    (INT32, INT64, ""),
    (INT64, INT32, "for integers beyond 2^31"),
    (INT32, FLOAT32, "for integers beyond 2^24"),
    (INT64, FLOAT32, "for integers beyond 2^24"),
    (FLOAT64, FLOAT32, "beyond the precision of float32"),
)
_NO_DETOUR = traits.CONTROL_FLOW | {"BitCast", "Cast"}
# On whole numbers, these give the same in floats as in integers.
_ALIKE_IN_FLOATS = traits.MOVES | traits.SCATTERS | {
    "Abs", "Add", "ArgMax", "CumSum", "Equal", "Greater", "Less", "MatMul", "Max", "Min", "Mul",
    "Neg", "NonZero", "Range", "ReduceMax", "ReduceProd", "ReduceSum", "Sub", "TopK", "Where",
}  # fmt: skip


class Candidate(NamedTuple):
    emit: Callable[[], Results | None]  # it gives None if it does not apply
    inexact: str = ""  # where its result is not the node's
    widens: bool = False  # whether it stores quantized weights in more bits


def by_formula(g: TargetBuilder, node: Node) -> Results:
    """The op's own lowering. If it has none, the node in floats, where they hold its integers."""
    try:
        return Lowerer.lower(g, node)
    except UnsupportedError:
        if results := widened(g, node, g.is_legal, through_floats=True):
            return results
        spread = (_spreading(g, node, rule) for rule in substitutes_for(node.op))
        if cause := g.retyper.obstacles.get(node.origin) or next(filter(None, spread), None):
            raise UnsupportedError(cause) from None
        raise


def alternatives(g: TargetBuilder, node: Node) -> Iterator[Candidate]:
    """The rewrites other than the formula. Of two that cost the same, the earlier wins."""
    operands_matter = node.op in g.target.operands or node.op in g.target.faults
    widens = node.op not in DEQUANTIZERS and decodes(node)
    is_quantized = node.op == "Cast" and node.inputs[0].dtype.itemsize == 1  # and may stay so
    if node.op in primitives.PRIMITIVES and not (is_quantized and g.target.quantized_dtypes):
        yield Candidate(partial(storing.stored_results, g, node), widens=widens)
    if operands_matter:
        yield Candidate(partial(_with_stored_operands, g, node), widens=widens)
    for rule in sorted(substitutes_for(node.op), key=lambda rule: bool(rule.inexact)):
        yield Candidate(partial(_substituted, g, node, rule), rule.inexact)
    if operands_matter and node.op not in _NO_DETOUR:
        given = {x.known_dtype for x in node.inputs if x is not None}
        for dtype, other, inexact in _DETOURS:
            is_alike = node.op in _ALIKE_IN_FLOATS and not g.in_halves
            if dtype in given and (dtype.kind == other.kind or is_alike):
                yield Candidate(partial(_in_other_dtype, g, node, dtype, other), inexact)


def _spreading(g: TargetBuilder, node: Node, rule: Substitute) -> str | None:
    """Why a substitute would spoil the results of this model."""
    for kind in rule.spreads:
        readers = g.recall("infinities") or g.remember(
            "infinities", readers_of_infinities(g.module)
        )
        if cause := readers[kind].get(node.origin):
            return f"its rewrite is wrong at {kind}: {cause}"
    return None


def _substituted(g: TargetBuilder, node: Node, rule: Substitute) -> Results | None:
    return None if _spreading(g, node, rule) else rule(g, node)


def _with_stored_operands(g: TargetBuilder, node: Node) -> Results | None:
    twin = storing.with_stored_operands(g, node)
    return g.add(twin) if g.is_legal(twin) else None


def _in_other_dtype(g: TargetBuilder, node: Node, dtype: DType, other: DType) -> Results | None:
    twin, former = recast(node, {dtype: other}, Tensor.astype)
    if g.refuses(twin) or not g.retyper.may_move(node, dtype, other):
        return None
    return [y if y is None or was is None else y.astype(was) for y, was in zip(g.add(twin), former)]
