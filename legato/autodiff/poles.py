"""Where a slope may be infinite, as far as the signs of a graph's tensors tell.

Zero times such a slope is NaN. The guards against that cost time, so they go only where this module
sees a need. A layer norm's root, with its epsilon, gets none.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from legato.ir import Node, Tensor, dtypes, traits
from legato.ir.match import ANY

_DEEPEST = 64  # nodes through which a sign is followed
_LARGEST = 2**20  # elements of a constant that are worth reading
_EPSILON = 0.1  # a smaller number is added to keep a value from zero
_NEAR = 4  # elementwise ops after a pole, whose results may still be infinite


class Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


# Exp and its kin are among them, since they underflow.
_NEVER_NEGATIVE = frozenset(
    """Abs Exp HardSigmoid ReduceL1 ReduceL2 ReduceSumSquare Relu Sigmoid Softmax Softplus
    Sqrt""".split()  # noqa: SIM905
)
_POOLING = frozenset(
    """AveragePool CumSum GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum TopK""".split()  # noqa: SIM905
)
# They have the sign of their first input.
_KEEPING = (traits.MOVES - {"Concat", "Pad", "Trilu"}) | _POOLING
_KEEPING |= {"Abs", "Cast", "Reciprocal", "Sqrt", "legato::StopGradient"}
_WITH_POLES_AT_ONE = frozenset(("Acos", "Acosh", "Asin", "Atanh", "Log1p"))


def sign(x: Tensor) -> Sign:
    """Whatever has an epsilon added counts as positive, since that is its purpose."""
    return _Signs().of(x, _DEEPEST)


class _Signs:
    def __init__(self) -> None:
        self._known: dict[Tensor, Sign] = {}

    def of(self, x: Tensor, depth: int) -> Sign:
        if x not in self._known:
            if x.value is not None:
                self._known[x] = _of_constant(x)
            elif x.node is None or not depth:
                self._known[x] = Sign.NOT_NEGATIVE if x.known_dtype == dtypes.BOOL else Sign.ANY
            else:
                is_known = x.node.op in _NEVER_NEGATIVE or x.known_dtype == dtypes.BOOL
                least = Sign.NOT_NEGATIVE if is_known or _is_square(x.node) else Sign.ANY
                self._known[x] = max(least, self._from_inputs(x.node, depth - 1))
        return self._known[x]

    def _from_inputs(self, node: Node, depth: int) -> Sign:
        x = node.input(0)
        if x is None:
            return Sign.ANY
        if node.op in _KEEPING or (node.op == "legato::Watch" and x.value is None):
            return self.of(x, depth)
        if node.op == "Pow":
            return max(self.of(x, depth), Sign(int(is_root(node))))
        if node.op in ("Mul", "Div"):  # a single number, such as `n - 1`, moves no zero
            factors = [x for x in node.inputs if not _is_unknown_number(x)]
            return self._least(factors or node.inputs, depth)
        if node.op in ("Add", "Sum"):
            return self._of_sum(node, depth)
        if node.op in ("Max", "Clip"):
            bounds = node.inputs if node.op == "Max" else (x, node.input(1))
            return max(self.of(x, depth) for x in bounds if x is not None)
        if node.op == "Where":
            return self._of_choice(node, depth)
        return self._of_mixture(node, depth)

    def _least(self, operands: Sequence[Tensor], depth: int) -> Sign:
        least = Sign.POSITIVE
        for x in operands:
            least = least and min(least, self.of(x, depth))
        return least

    def _of_sum(self, node: Node, depth: int) -> Sign:
        numbers = (x for x in node.inputs if x.value is not None and x.value.size == 1)
        if any(0 < x.item() < _EPSILON for x in numbers):
            return Sign.POSITIVE
        return self._least(node.inputs, depth) and max(self.of(x, depth) for x in node.inputs)

    def _of_choice(self, where: Node, depth: int) -> Sign:
        """`where(x == 0, 1, x)` is positive if `x` is not negative."""
        condition, first, second = where.inputs
        least, test = self._least((first, second), depth), condition.made_by("Equal")
        is_replaced = test and test.inputs[0] is second and is_zero(test.inputs[1])
        return self.of(first, depth) if least and is_replaced else least

    def _of_mixture(self, node: Node, depth: int) -> Sign:
        if node.op in ("Concat", "Min"):
            return self._least(node.inputs, depth)
        if node.op in (*traits.PRODUCTS, "Pad", "Trilu"):  # which may add zeros
            floats = [x for x in node.inputs if x is not None and x.is_float]
            return min(self._least(floats, depth), Sign(int(node.op != "Gemm")))
        return Sign.ANY


def _of_constant(x: Tensor) -> Sign:
    value = x.numpy()
    if not 0 < value.size <= _LARGEST or value.dtype not in dtypes.ORDINARY:
        return Sign.ANY
    return Sign(int((value >= 0).all()) + int((value > 0).all()))


def _is_unknown_number(x: Tensor) -> bool:
    return x.value is None and x.known_shape is not None and x.size == 1


def _is_square(node: Node) -> bool:
    if node.op == "Pow" and (exponent := node.inputs[1].value) is not None:
        return bool((exponent % 2 == 0).all())
    return node.op == "Mul" and node.inputs[0] is node.inputs[1]


def is_zero(x: Tensor) -> bool:
    """Whether it is known to be zero throughout."""
    x = x.behind(("Expand", "Cast"))
    filled = x.made_by("ConstantOfShape")
    value = filled.attrs.get("value", 0) if filled else x.value
    return value is not None and not np.any(value)


ZERO = ANY.where(is_zero)


def is_root(node: Node) -> bool:
    exponent = node.inputs[1].value if node.op == "Pow" else None
    return node.op == "Sqrt" if exponent is None else bool(((exponent > 0) & (exponent < 1)).all())


def has_corner(node: Node) -> bool:
    """Whether it is the root of what can touch zero but not cross it, as a norm is."""
    return is_root(node) and sign(node.inputs[0]) == Sign.NOT_NEGATIVE


def has_pole(node: Node) -> bool:
    """Whether its slope may be infinite where its inputs are finite."""
    if node.op == "Div":
        divisor = node.inputs[1]
        return divisor.value is None and not _is_count(divisor) and sign(divisor) != Sign.POSITIVE
    exponent = node.inputs[1].value if node.op == "Pow" else None
    if exponent is not None and (exponent >= 1).all():
        return False
    if node.op in ("Log", "Pow", "Reciprocal", "Sqrt"):
        return sign(node.inputs[0]) < (Sign.NOT_NEGATIVE if is_root(node) else Sign.POSITIVE)
    return node.op in _WITH_POLES_AT_ONE


def _is_count(x: Tensor) -> bool:
    """Whether it is a number that is made of an integer, such as the root of a head's size."""
    source = x.behind(traits.VIEWS | {"Cast", "Sqrt", "Sub"})
    return _is_unknown_number(x) and not source.is_float


def follows_pole(node: Node | None, steps: int = _NEAR) -> bool:
    """Whether it has a pole, or comes shortly after one element by element."""
    if node is None or not steps or node.op not in traits.ELEMENTWISE | _WITH_POLES_AT_ONE:
        return False
    sources = (x.node for x in node.inputs if x.is_float)
    return has_pole(node) or any(follows_pole(source, steps - 1) for source in sources)


def carries_pole(node: Node) -> bool:
    """Whether a pole after it may be met because of a Relu or a Clip before it.

    A Relu's own guard has dealt with the zeros that it makes, and a softmax makes none of zeros.
    """
    return node.op != "Relu" and node.op not in traits.SOFTMAXES
