"""Tells rounding from a fault, by how far a model's results move when its operands are nudged."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from legato.comparing.cutting import Piece
from legato.comparing.difference import SHARES, Tolerance, as_array, gaps
from legato.comparing.runners import Runner
from legato.errors import LegatoError
from legato.ir import Arrays, DType, Node, Tensor, dtypes, traits, users
from legato.quantized.formats import DEQUANTIZERS, FORMATS, QUANTIZERS, ROUNDING

# The sizes of the nudges, as shares of the tolerance. The first is about ten roundings.
_NUDGES = (0.01, 0.03, *[0.1] * 6)
_STEP_NUDGES = (5e-4, 1e-3, *[2e-3] * 6)  # which move the last of 256 levels by up to half a step
_MARGIN = 4  # how many times further than a nudge a difference may go, and still be rounding
_OWN_MARGIN = 16  # the same for one element, whose few nudges may all be small by chance
_LARGEST_SETTING = 8  # a smaller weight may be an exponent or set a shape, and is left alone
_SUMS = traits.PRODUCTS | {"Add", "Sub"}
_SCALINGS = frozenset({"Mul", "Div"})
# No rounding excuses these, as they have one right answer for given inputs.
_EXACT = frozenset(
    """ArgMax ArgMin Cast Ceil Constant Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    MaxPool Mod NonZero Round Sign ThresholdedRelu TopK Unique""".split()  # noqa: SIM905
)


class _Movement:
    """Of one tensor under the nudges so far, beside the error that it is to explain."""

    def __init__(self, got: Any, expected: Any, unmoved: Any, precision: DType) -> None:
        got, expected, self.unmoved = map(as_array, (got, expected, unmoved))
        self.length_error = np.abs(np.subtract(got.shape, expected.shape))
        self.length_reach = np.zeros_like(self.length_error)
        if self.length_error.any():
            got = expected
        self.errors = gaps(got, expected)
        self.allowed = Tolerance(precision=precision, roundings=0).allowed(got, expected)
        self.reach = np.zeros(2)
        # For each element, its farthest move and the next.
        self.farthest = self.second = np.zeros_like(self.errors)
        self.is_measured = False

    def add(self, moved: np.ndarray) -> None:
        if moved.shape == self.unmoved.shape == self.errors.shape:
            moves = np.nan_to_num(gaps(moved, self.unmoved), posinf=0)
            self.reach = np.maximum(self.reach, _extent(moves))
            self.second = np.maximum(self.second, np.minimum(self.farthest, moves))
            self.farthest, self.is_measured = np.maximum(self.farthest, moves), True
        elif moved.ndim == self.unmoved.ndim == len(self.length_error):
            lengthened = np.abs(np.subtract(moved.shape, self.unmoved.shape))
            self.length_reach = np.maximum(self.length_reach, lengthened)

    def explains_whole(self) -> bool:
        is_long_enough = (self.length_error <= _MARGIN * self.length_reach).all()
        return bool(is_long_enough and (_extent(self.errors) <= _MARGIN * self.reach).all())

    def explains_each(self, is_final: bool) -> bool:
        """Whether the elements that are off are those that move.

        Rounding may tip over a label that no nudge did, about as often as just one nudge does.
        """
        by_chance = self._beyond(self.farthest, self.second) if is_final else 0
        return self._beyond(self.errors, self.farthest) <= _MARGIN * by_chance

    def _beyond(self, errors: np.ndarray, moves: np.ndarray) -> int:
        return int(np.count_nonzero((errors - self.allowed) / _OWN_MARGIN > moves))


def _extent(errors: np.ndarray) -> np.ndarray:
    """The largest error and the norm of all: either alone could hide a fault."""
    return np.array([errors.max(initial=0), np.linalg.norm(errors.astype(float))])


def is_within_nudges(
    got: Arrays, expected: Arrays, piece: Piece, runner: Runner, precision: DType
) -> bool:
    """Whether the tensors in `expected` move about as far as `got` is off, and where it is."""
    if all(node.op in _EXACT for node in piece.module.graph.nodes):
        return False
    nudges = nudged_results(piece, runner, precision)
    return _is_explained(_movements(got, expected, piece, runner, precision, nudges))


def is_within_steps(
    got: Arrays, expected: Arrays, piece: Piece, runner: Runner, precision: DType
) -> bool:
    """The same, with the steps of a quantized model nudged, so that its values round anew.

    A result that is rounded may be one more step off.
    """
    nodes = [node for node in piece.module.graph.nodes if node.op != "Constant"]
    scales = (x for x in map(_result_scale, nodes) if x is not None)
    steps = {str(x.name): x.stored for x in scales if x.stored is not None}
    if not steps or all(node.op in QUANTIZERS for node in nodes):  # they are exact alone
        return False
    nearer = {k: _nearer(got[k], y, _step_of(piece.tensors[k])) for k, y in expected.items()}
    nudges = _with_other_steps(piece, runner, steps)
    return _is_explained(_movements(nearer, expected, piece, runner, precision, nudges))


def _is_explained(movements: Iterator[tuple[dict[str, _Movement], bool]]) -> bool:
    return any(
        all(x.explains_whole() and x.explains_each(is_final) for x in found.values())
        for found, is_final in movements
    )


def _result_scale(node: Node) -> Tensor | None:
    """The input that holds it, if the node rounds its result to codes."""
    places = FORMATS[node.op].result if node.op in FORMATS else ()
    return node.input(places[0]) if places else None


def _step_of(y: Tensor) -> float:
    """Between the levels to which the model has rounded it, or else 0."""
    node = y.behind(traits.VIEWS | traits.CASTS).node
    if node is not None and node.op in DEQUANTIZERS & ROUNDING:
        codes, scale = node.inputs[0], node.inputs[1].stored
        return _step_of(codes) * scale.item() if scale is not None and scale.size == 1 else 0
    return int(node is not None and _result_scale(node) is not None)


def _nearer(got: np.ndarray, expected: np.ndarray, step: float) -> np.ndarray:
    if not step or got.shape != expected.shape:
        return got
    return np.asarray(got - np.clip(got.astype(np.float64) - expected, -step, step), got.dtype)


def _with_other_steps(piece: Piece, runner: Runner, steps: Arrays) -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    for size in _STEP_NUDGES:
        with contextlib.suppress(LegatoError):
            moved = {name: _nudged(x, size, random) for name, x in steps.items()}
            nudged = piece.cut(piece.outputs, moved)
            yield runner.run(nudged.module, nudged.feeds)


def off_where_steady(
    got: Arrays, expected: Arrays, piece: Piece, runner: Runner, precision: DType
) -> list[str]:
    """The tensors in `expected` that `got` misses in elements which nudges hardly move."""
    off: list[str] = []
    nudges = nudged_results(piece, runner, precision, _coefficients(piece))
    for found, is_final in _movements(got, expected, piece, runner, precision, nudges):
        unexplained = [name for name, x in found.items() if not x.explains_each(is_final)]
        off = [name for name in unexplained if found[name].is_measured]
        if not unexplained:
            break
    return off


def _movements(
    got: Arrays,
    expected: Arrays,
    piece: Piece,
    runner: Runner,
    precision: DType,
    nudges: Iterator[Arrays],
) -> Iterator[tuple[dict[str, _Movement], bool]]:
    """After each nudge, and once more when it is known to have been the last."""
    try:
        unmoved = runner.run(piece.module, piece.feeds)
    except LegatoError:
        return
    found = {
        name: _Movement(got[name], y, unmoved[name], precision) for name, y in expected.items()
    }
    for moved in nudges:
        for name, movement in found.items():
            movement.add(as_array(moved[name]))
        yield found, False
    yield found, True


def nudged_results(
    piece: Piece, runner: Runner, precision: DType, settings: Collection[str] = ()
) -> Iterator[Arrays]:
    """The outputs under each nudge that the model runs with. `settings` are nudged too."""
    random, operands = np.random.default_rng(0), _operands(piece, settings)
    for share in _NUDGES:
        size = max(share * SHARES[precision], float(ml_dtypes.finfo(precision).eps))
        with contextlib.suppress(LegatoError):
            moved = {name: _nudged(x, size, random) for name, x in operands.items()}
            nudged = piece.cut(piece.outputs, moved)
            yield runner.run(nudged.module, nudged.feeds)


def _coefficients(piece: Piece) -> set[str]:
    """The weights of sums that may cancel, however few their elements.

    A factor with few digits, such as 2 or 0.5, is not rounded, and may scale a shape.
    """
    found = set()
    for x, readers in users(piece.module.graph.walk()).items():
        value = x.stored
        if value is not None and value.size <= _LARGEST_SETTING and value.dtype in dtypes.FLOATS:
            is_round = (np.frexp(np.nan_to_num(value.astype(float)))[0] * 256 % 1 == 0).all()
            if {node.op for node in readers} <= (_SUMS if is_round else _SUMS | _SCALINGS):
                found.add(str(x.name))
    return found


def _operands(piece: Piece, settings: Collection[str]) -> Arrays:
    """Its float inputs and weights, but for masks."""
    stored = {name: x.stored for name, x in piece.tensors.items() if x.stored is not None}
    weights = {k: x for k, x in stored.items() if x.size > _LARGEST_SETTING or k in settings}
    floats = {k: x for k, x in (weights | piece.feeds).items() if x.dtype in dtypes.FLOATS}
    return {name: x for name, x in floats.items() if not _is_mask(name, x)}


def _is_mask(name: str, x: np.ndarray) -> bool:
    """Of 0 and 1. No arithmetic rounds those, and a nudge times -1e9 would excuse anything."""
    return not ((x != 0) & (x != 1)).any() and ("mask" in name.lower() or not x.all())


def _nudged(x: np.ndarray, size: float, random: np.random.Generator) -> np.ndarray:
    """With each element changed by a small share of itself."""
    factors = random.standard_normal(x.shape, dtypes.accumulator(x.dtype)) * size + 1
    with np.errstate(over="ignore"):
        moved = np.asarray(x * factors).astype(x.dtype)
    return np.where(np.isfinite(moved), moved, x)
