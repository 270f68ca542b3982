"""Gradients of functions that exporters spell out, in parts that overflow or take longer."""

from legato.autodiff.guards import Gradients
from legato.autodiff.poles import ZERO, follows_pole
from legato.autodiff.registry import gradient_of_whole
from legato.autodiff.rules.activations import gated_slope
from legato.ir import Builder, Tensor
from legato.ir.match import KNOWN, SCALAR, Match, op, through, var
from legato.lowerings.rules.arithmetic import widened

_X, _A, _B = var("x"), var("a"), var("b")


@gradient_of_whole("Atan", "Div", pattern=op("Atan", _A / _B))
def atan2(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    """It is finite on both axes, and 0 at the origin. Scaling keeps the squares in range."""
    a, b = widened(found["a"]), widened(found["b"])
    scale = g.stop_gradient(abs(a) + abs(b))
    at_origin = g.equal(scale, 0).astype(a.dtype)
    a, b = a / (scale + at_origin), b / (scale + at_origin)
    slope = widened(dy) / ((a * a + b * b) * scale + at_origin)
    return [(found["a"], slope * b), (found["b"], -(slope * a))]


_SIGMOID = op("Sigmoid", _X)
_COMPLEMENT = (1 - _SIGMOID) | (1 + op("Neg", _SIGMOID))


@gradient_of_whole("Log", "Sigmoid", pattern=op("Log", _SIGMOID))
def log_sigmoid(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    return [(found["x"], dy * g.sigmoid(-found["x"]))]


@gradient_of_whole("Log", "Add", "Neg", "Sigmoid", "Sub", pattern=op("Log", _COMPLEMENT))
def log_of_complement(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    return [(found["x"], -(dy * g.sigmoid(found["x"])))]


_POSITIVE = KNOWN.where(lambda x: (x.numpy() > 0).all()).named("constant")
_SUM_OF_POWERS = op("Exp", _A) + (op("Exp", _B) | _POSITIVE)


@gradient_of_whole("Log", "Add", "Exp", pattern=op("Log", _SUM_OF_POWERS))
def log_add_exp(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    """Each slope is a sigmoid, in a form that engines do not round to zero far to the left."""
    a, b = found["a"], found["b"] if "b" in found else g.log(found["constant"])
    return [(x, dy * g.exp(-g.op("Softplus", other - x))) for x, other in ((a, b), (b, a))]


def _zeroes_whole_rows(found: Match) -> bool:
    """A Softmax makes NaN of a whole row or of none of it."""
    condition, scores = found["condition"], found["x"]
    test = condition.made_by("IsNaN")
    if test and test.inputs[0].behind(("Cast",)) is found["softmax"]:
        return True
    sizes = condition.behind(("Expand",)).shape
    axis = found.node("softmax").attrs.get("axis", -1) % scores.rank - scores.rank
    return len(sizes) < -axis or sizes[axis] == 1


_SOFTMAX = through(("Cast",), op("Softmax", _X).named("softmax"))
_ZEROED = op("Where", var("condition"), ZERO, _SOFTMAX).given(_zeroes_whole_rows)


@gradient_of_whole("Where", "Cast", "Softmax", pattern=_ZEROED)
def safe_softmax(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    """A row that may attend to nothing is NaN, and is then set to zero."""
    x, y, dy = found["x"], widened(y), widened(dy)
    axis = found.node("softmax").attrs.get("axis", -1) % x.rank - x.rank
    return [(x, y * (dy - g.sum(dy * y, axis, keepdims=True)))]


_GATE = (1 + op("Erf", (_X * SCALAR | _X / SCALAR).named("u"))).named("gate")
_FACTOR = SCALAR.named("factor")
# After a pole, each part keeps its own rule, and with it its guard.
_GELU = (_X * _GATE | (_X * _FACTOR) * _GATE | _X * (_GATE * _FACTOR)).given(
    lambda found: not follows_pole(found["x"].node)
)


@gradient_of_whole("Mul", "Add", "Div", "Erf", pattern=_GELU)
def gelu(g: Builder, found: Match, y: Tensor, dy: Tensor) -> Gradients:
    """One slope takes fewer passes over memory than a cotangent for each use of `x`."""
    dy = dy * found["factor"] if "factor" in found else dy
    return [(found["x"], dy * gated_slope(g, found["u"], found["gate"]))]
