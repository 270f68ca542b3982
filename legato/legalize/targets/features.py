"""The conditions for which an engine is likely to have code of its own, which may be wrong.

A target's `trusted` table lists, for each op, the features that were seen to work.
"""

from legato.ir import traits
from legato.legalize.targets.conditions import (
    Condition,
    Form,
    OfAttribute,
    OfNode,
    OfOperand,
    parse_form,
)

_WINDOW = parse_form("""
    dilations>1 group>1 output_padding>0 pads>0 pads:asymmetric strides>1""")
_ANYWHERE = {
    OfAttribute.SET, OfAttribute.BELOW, OfAttribute.FIRST, OfAttribute.INNER, OfAttribute.LAST,
    OfOperand.BROADCAST, OfOperand.NEGATIVE,
    OfNode.INPUTS_ABOVE, OfNode.OUTPUTS_ABOVE, OfNode.PECULIARITY,
}  # fmt: skip
_IMPLIED = parse_form("axis:set axis<0 epsilon:set hidden_size:set kernel_shape:set momentum:set")
# No node alone has these.
_OF_NEIGHBOURS = parse_form("""
    after-channel-scale after-extreme around-product beyond-a-table dequantized inferred-heads
    repeated-operand spread-residual""")
_NO_CHOICES = _IMPLIED | _OF_NEIGHBOURS | parse_form("no-square")
# Older target files could not list these as trusted.
_ONLY_IN_FAULTS = parse_form("""
    bare-rim column-bias convolution-second crops-all equal-states false-bias far-corner
    near-gelu near-layout near-mish near-norm near-prelu near-softplus nested no-repetition
    of-input of-truncated one-class other-name reads-symbolic reverses-part rounded-size
    strides-normalized strides-reshaped vast-scale weight-led wraps""")


def is_setting(condition: Condition) -> bool:
    """Whether it is a choice that the node makes, and no accident of its sizes."""
    kind, operand, value = condition
    if kind == OfOperand.FED:  # as is any first operand of int32 or int64
        return bool(operand)
    if kind == OfAttribute.EQUAL:
        return isinstance(value, str)
    return condition in _WINDOW or (kind in _ANYWHERE and condition not in _NO_CHOICES)


def features(op: str, form: Form) -> Form:
    """Its settings, its operands' ranks, and the dtypes and sources of all but the first.

    The first's dtype and the op's version are not among them, since a probe tries each.
    """
    dtype = next((c.value for c in form if c.kind == OfOperand.DTYPE and not c.subject), None)

    def is_feature(condition: Condition) -> bool:
        kind, operand, value = condition
        if kind == OfOperand.RANK:
            return op not in traits.ELEMENTWISE and operand != "out"
        if kind == OfOperand.DTYPE:
            return value != dtype and operand != "out"
        return bool(operand) if kind == OfOperand.COMPUTED else is_setting(condition)

    return frozenset(filter(is_feature, form)) - _ONLY_IN_FAULTS
