"""Two runs that should agree: of one model on two engines, or of two models on one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from legato.comparing.cutting import Piece
from legato.comparing.difference import SHARES, Difference, Tolerance, as_array, difference, gaps
from legato.comparing.oracle import Oracle
from legato.comparing.runners import Runner
from legato.engines.process import EngineError
from legato.errors import LegatoError, about
from legato.frontends.arrays import Arrays
from legato.ir import dtypes

# The sizes of the nudges, as shares of the tolerance. The first is about ten roundings.
_NUDGES = (0.01, 0.03, *[0.1] * 6)
_MARGIN = 4  # how many times further than a nudge a difference may go, and still be rounding
_LARGEST_SETTING = 8  # a smaller weight may be an exponent or set a shape, and is left alone
# No rounding excuses these, as they have one right answer for given inputs.
_EXACT = frozenset(
    """ArgMax ArgMin Cast Ceil Constant Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    MaxPool Mod NonZero Round Sign ThresholdedRelu TopK Unique""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Case:
    ours: Piece
    theirs: Piece  # which gives what is expected
    engine: Runner  # runs ours
    oracle: Oracle
    tolerance: Tolerance
    other: str | None = None  # what the second model is called, if there is one

    def cut(self, outputs: Collection[str], given: Arrays | None = None) -> Case:
        ours = self.ours.cut(outputs, given)
        with about(self.other):
            theirs = self.theirs.cut(outputs, given) if self.other else ours
        return replace(self, ours=ours, theirs=theirs)

    def got(self, piece: Piece | None = None) -> Arrays:
        piece = piece or self.ours
        return self.engine.run(piece.module, piece.feeds)

    def expected(self, piece: Piece | None = None) -> Arrays:
        piece = piece or self.theirs
        with about(self.other):
            return self.oracle.run(piece.module, piece.feeds)

    def differences(self, got: Arrays, expected: Arrays) -> list[Difference]:
        names = (name for name in got if name in expected)
        mixed = self.other is not None
        return [difference(x, got[x], expected[x], self.tolerance, mixed) for x in names]

    def first_difference(self) -> Difference | None:
        """Of an output, unless rounding explains it."""
        try:
            got, expected = self.got(), self.expected()
        except EngineError as error:
            return Difference.total(self.ours.outputs[-1], f"it does not run: {error}")
        off = [found for found in self.differences(got, expected) if not found.agrees]
        is_excused = off and self.tolerance.is_default and self.is_rounding(got, expected)
        return off[0] if off and not is_excused else None

    def is_rounding(self, got: Arrays, expected: Arrays) -> bool:
        """Whether the oracle's own results move about as far when its operands are nudged."""
        if all(node.op in _EXACT for node in self.theirs.module.graph.nodes):
            return False
        off = [found.name for found in self.differences(got, expected) if not found.agrees]
        distances, reach = _distances(got, expected, off), np.zeros((len(off), 2))
        precision, random = self.tolerance.precision, np.random.default_rng(0)
        if np.isinf(distances).any():
            return False
        try:
            unmoved = self.expected()
        except LegatoError:
            return False
        for share in _NUDGES:
            size = max(share * SHARES[precision], float(ml_dtypes.finfo(precision).eps))
            try:
                moved = self.expected(_nudged(self.theirs, size, random))
            except LegatoError:
                continue
            reach = np.maximum(reach, np.nan_to_num(_distances(moved, unmoved, off), posinf=0))
            if (distances <= _MARGIN * reach).all():
                return True
        return False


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
