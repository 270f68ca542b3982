"""What a probe assumes of a condition before it has evidence: how likely a cause it is."""

import functools
from collections.abc import Iterable, Set

from legato.legalize.targets.conditions import (
    Condition,
    Form,
    OfAttribute,
    OfNode,
    OfOperand,
    parse_form,
)

# Conditions by topic, from the likeliest cause of a failure to the least. Attributes precede all.
_DTYPE = {OfOperand.DTYPE, OfOperand.FLOAT, OfOperand.INTEGER, OfNode.MIXED_FLOATS}
_RANK = {OfOperand.RANK, OfOperand.RANK_ABOVE, OfOperand.RANK_BELOW}
_VALUES = {
    OfOperand.NEGATIVE, OfOperand.BROADCAST, OfOperand.DERIVED, OfOperand.EXTREME, OfOperand.FED,
    OfOperand.INTRICATE, "broadcast-batch",
}  # fmt: skip
_SYMBOLIC = {
    OfOperand.SYMBOLIC, OfOperand.SYMBOLIC_CHANNELS, OfOperand.SYMBOLIC_LAST, OfNode.ANY_SYMBOLIC,
    "symbolic-filters",
}  # fmt: skip
_COUNT = {
    OfOperand.GIVEN, OfOperand.SINGLE, OfNode.INPUTS_ABOVE, OfNode.OUTPUTS_ABOVE, "single-filter"
}  # fmt: skip
_FIXED = {OfOperand.CONSTANT, OfOperand.STATIC, OfOperand.FROM, OfNode.ALL_CONSTANT}
_BY_LIKELIHOOD: tuple[Set[str], ...] = (
    _DTYPE, _RANK, _VALUES, {OfOperand.COMPUTED}, _SYMBOLIC, _COUNT | {OfOperand.ABSENT}, _FIXED
)  # fmt: skip
_SHAPE_OR_SOURCE = {
    *_RANK, *_SYMBOLIC, *_COUNT, *_FIXED, OfOperand.SQUARE, OfOperand.COMPUTED, OfOperand.DERIVED
}  # fmt: skip
_GEOMETRY = ("kernel_shape", "strides", "pads", "output_shape", "group")

# Settings that few models have, and that a rewrite can do without at little cost.
UNUSUAL = parse_form("""
    auto_pad:set ceil_mode:set output_shape:set softcap:set clip:set reduction:set
    left_window_size:set right_window_size:set local_window_size:set dilations>1 outputs>1
    output_padding>0 pads.negative indices.negative mode=wrap mode=cubic implied-strides
    same-padding fractional-nearest more-indices partial-indices volumetric mixed-signs""")


def _topic(condition: Condition) -> str:
    """Its kind, or the name of a peculiarity."""
    return str(condition.value) if condition.kind == OfNode.PECULIARITY else condition.kind


@functools.cache
def unlikeliness(condition: Condition) -> float:
    """By its topic; more if it is about a later operand, or names a narrow range of numbers."""
    kind, subject, value = condition
    places = (n for n, topics in enumerate(_BY_LIKELIHOOD, 1) if _topic(condition) in topics)
    is_later = isinstance(kind, OfOperand) and subject != ""
    is_exact = kind in (OfAttribute.EQUAL, OfOperand.RANK)
    is_narrow = isinstance(value, int) and (is_exact or (kind.endswith(">") and value > 1))
    return next(places, 0) + 0.5 * is_later + 0.25 * is_narrow


def is_incidental(condition: Condition) -> bool:
    """Whether it tells little unless many samples bear it out, as the size of a window does."""
    if condition in UNUSUAL:
        return False
    if condition.subject == "dilations":
        return condition.kind not in (OfAttribute.ABOVE, OfAttribute.BELOW)
    return condition.subject in _GEOMETRY or condition == Condition(OfOperand.STATIC)


def depends_on_shape(conditions: Iterable[Condition]) -> bool:
    """Whether any is about the shape or the source of an operand."""
    return any(_topic(condition) in _SHAPE_OR_SOURCE for condition in conditions)


def at_any_shape(form: Form) -> Form:
    """The form without shapes and sources, for a fault that the values decide."""
    return frozenset(condition for condition in form if _topic(condition) not in _SHAPE_OR_SOURCE)
