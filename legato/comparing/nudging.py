"""Tells rounding from a fault, by how far a model's results move when its operands are nudged."""

import contextlib
from collections.abc import Collection, Iterator

import ml_dtypes
import numpy as np

from legato.comparing.cutting import Piece
from legato.comparing.difference import SHARES, as_array, gaps
from legato.comparing.runners import Runner
from legato.errors import LegatoError
from legato.ir import Arrays, DType, dtypes

# The sizes of the nudges, as shares of the tolerance. The first is about ten roundings.
_NUDGES = (0.01, 0.03, *[0.1] * 6)
_MARGIN = 4  # how many times further than a nudge a difference may go, and still be rounding
_LARGEST_SETTING = 8  # a smaller weight may be an exponent or set a shape, and is left alone
# No rounding excuses these, as they have one right answer for given inputs.
_EXACT = frozenset(
    """ArgMax ArgMin Cast Ceil Constant Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    MaxPool Mod NonZero Round Sign ThresholdedRelu TopK Unique""".split()  # noqa: SIM905
)


def is_within_nudges(
    got: Arrays, expected: Arrays, piece: Piece, runner: Runner, precision: DType
) -> bool:
    """Whether the tensors in `expected` move about as far as `got` is from them."""
    if all(node.op in _EXACT for node in piece.module.graph.nodes):
        return False
    try:
        unmoved = runner.run(piece.module, piece.feeds)
    except LegatoError:
        return False
    distances = _distances(got, expected, expected)
    reach = np.zeros_like(distances)
    for moved in nudged_results(piece, runner, precision):
        reach = np.maximum(reach, np.nan_to_num(_distances(moved, unmoved, expected), posinf=0))
        if (distances <= _MARGIN * reach).all():
            return True
    return False


def nudged_results(piece: Piece, runner: Runner, precision: DType) -> Iterator[Arrays]:
    """The outputs under each nudge that the model runs with."""
    random = np.random.default_rng(0)
    for share in _NUDGES:
        size = max(share * SHARES[precision], float(ml_dtypes.finfo(precision).eps))
        with contextlib.suppress(LegatoError):
            nudged = _nudged(piece, size, random)
            yield runner.run(nudged.module, nudged.feeds)


def _distances(got: Arrays, expected: Arrays, names: Collection[str]) -> np.ndarray:
    """For each tensor, the largest error and the norm of all: either alone could hide a fault."""
    distances = np.full((len(names), 2), np.inf)
    for row, name in zip(distances, names):
        a, b = as_array(got[name]), as_array(expected[name])
        if a.shape == b.shape:
            errors = gaps(a, b).astype(float)
            row[:] = errors.max(initial=0), np.linalg.norm(errors)
    return distances


def _nudged(piece: Piece, size: float, random: np.random.Generator) -> Piece:
    """With each float of its inputs and weights changed by a small share of itself."""

    def nudge(x: np.ndarray) -> np.ndarray:
        factors = random.standard_normal(x.shape, dtypes.accumulator(x.dtype)) * size + 1
        with np.errstate(over="ignore"):
            moved = np.asarray(x * factors).astype(x.dtype)
        return np.where(np.isfinite(moved), moved, x)

    weights = ((name, x.stored) for name, x in piece.tensors.items())
    arrays = {name: x for name, x in weights if x is not None and x.size > _LARGEST_SETTING}
    floats = ((k, x) for k, x in (arrays | piece.feeds).items() if x.dtype in dtypes.FLOATS)
    return piece.cut(piece.outputs, {name: nudge(x) for name, x in floats})
