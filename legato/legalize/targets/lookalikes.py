"""Near misses of the formulas that engines fuse, which some of them take for the real thing.

Each is a condition on the formula's last node. The real formula is none, so that it stays fused.
"""

from collections.abc import Callable

from legato.ir import Node, Tensor, dims
from legato.ir.match import ANY, KNOWN, SCALAR, Pattern, op, var

_X = var("x")
_VECTOR = KNOWN.where(lambda x: x.size != 1)


def _near(loose: Pattern, real: Pattern | None = None) -> Callable[[Node], bool]:
    def holds(node: Node) -> bool:
        return loose.match(node) is not None and (real is None or real.match(node) is None)

    return holds


def _softplus(x: Pattern, one: Pattern | float) -> Pattern:
    return op("Log", op("Exp", x) + one)


def _mish(x: Pattern) -> Pattern:
    return x * op("Tanh", _softplus(x, ANY))


def _gelu(x: Pattern, number: Pattern) -> Pattern:
    by_tanh = op("Tanh", number * (x + number * (x * (x * x))))
    return x * ((op("Erf", x / number) | by_tanh) + number) * number


def _may_be_misplaced(weight: Tensor, x: Tensor) -> bool:
    """Whether it may have as many numbers as the last axis, and yet does not lie along that."""
    if not weight.known_shape or not x.known_shape or weight.shape[-1] == weight.size:
        return False
    return weight.size == x.shape[-1] or not dims.is_static(x.shape[-1:])


def _is_over_last(y: Tensor) -> bool:
    """Whether a reduction leaves the last axis with one element."""
    return (y.known_shape or ())[-1:] == (1,)


_DEVIATION = op("Sqrt", op("ReduceMean").where(_is_over_last) + KNOWN)
_ODD_POWER = op("Pow", ANY, ANY.where(lambda n: n.value is None or (n.value != 2).any()))
_ODD_EPSILON = ANY.where(lambda x: x.value is None or x.size != 1)
_ODD_DEVIATION = op(
    "Sqrt", (op("ReduceMean") + _ODD_EPSILON) | (op("ReduceMean", _ODD_POWER) + ANY)
)
_INVERSE = op("Reciprocal", _DEVIATION) | (SCALAR / _DEVIATION)
_NORMALIZED = (ANY / _DEVIATION) | (ANY * _INVERSE)


def _misplaced(name: str, x: Pattern) -> Pattern:
    weighted = op(name, x.named("x"), _VECTOR.named("weight"))
    return weighted.given(lambda found: _may_be_misplaced(found["weight"], found["x"]))


# A sum that has lost its axis is spread along another.
_TOTAL = op("ReduceSum", keepdims=0).where(lambda y: y.known_shape != ())
_SPREAD_TOTAL = (op("Exp") / _TOTAL) | (ANY / op("Sqrt", op(("Add", "Max"), _TOTAL, KNOWN)))

# Slopes along the last axis, where the op would have them along the channels.
_SLOPES = _VECTOR.where(lambda x: x.rank == 1)
_RECTIFIED = op("Relu").where(lambda y: len(y.known_shape or ()) > 2)
_BELOW_ZERO = op("Relu", op("Neg")) | op("Neg", op("Relu")) | (ANY - op("Abs"))
_SLOPED = _BELOW_ZERO * _SLOPES
_PRELU = op(("Add", "Sub"), _RECTIFIED, _SLOPED | op("Neg", _SLOPED) | _SLOPED * SCALAR)

LOOKALIKES: dict[str, dict[str, Callable[[Node], bool]]] = {
    "Add": {
        "near-norm": _near(_misplaced("Add", _NORMALIZED * KNOWN)),
        "near-prelu": _near(_PRELU),
    },
    "Div": {"near-norm": _near(_SPREAD_TOTAL | (_DEVIATION / op("Sub")))},
    "Log": {"near-softplus": _near(_softplus(ANY, ANY), _softplus(ANY, 1))},
    "Mul": {
        "near-gelu": _near(_gelu(ANY, ANY), _gelu(_X, SCALAR)),
        "near-mish": _near(_mish(ANY), _mish(_X)),
        "near-norm": _near(_misplaced("Mul", _NORMALIZED)),
    },
    "Sqrt": {"near-norm": _near(_ODD_DEVIATION)},
    "Sub": {"near-prelu": _near(_PRELU)},
}
