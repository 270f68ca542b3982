"""Two runs that should agree: of one model on two engines, or of two models on one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from legato.comparing.cutting import Piece
from legato.comparing.difference import (
    Difference,
    Tolerance,
    as_array,
    coarsest,
    difference,
    structure,
)
from legato.comparing.nudging import is_within_nudges, is_within_steps, off_where_steady
from legato.comparing.oracle import Oracle, is_onnxruntime
from legato.comparing.runners import Runner
from legato.engines.process import Engine, EngineError
from legato.errors import about
from legato.ir import Arrays, dtypes


@dataclass(frozen=True)
class Case:
    ours: Piece
    theirs: Piece  # which gives what is expected
    engine: Runner  # runs ours
    oracle: Oracle
    tolerance: Tolerance
    other: str | None = None  # what the second model is called, if there is one

    @property
    def is_of_two_files(self) -> bool:
        """Whether the oracle runs both sides, so that any difference is the files' own."""
        return isinstance(self.engine, Oracle)

    @property
    def oracle_title(self) -> str:
        """Its name, unless a reader would take that for another onnxruntime."""
        is_unclear = is_onnxruntime(self.engine) or self.oracle.is_corrected
        return (
            "the oracle" if is_unclear and self.oracle.name == "onnxruntime" else self.oracle.name
        )

    def at_own_precision(self) -> Case:
        """With the default tolerance of the coarsest float type in either model, or the engine."""
        types = [self.ours.precision, self.theirs.precision, self.tolerance.precision]
        if isinstance(self.engine, Engine):
            types.append(self.engine.precision)
        return replace(self, tolerance=replace(self.tolerance, precision=coarsest(types)))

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

    def rough_differences(self, got: Arrays, expected: Arrays) -> list[Difference]:
        """By the tolerance alone, which lets large values hide an error in small ones."""
        names = (name for name in got if name in expected)
        mixed = self.other is not None
        return [difference(x, got[x], expected[x], self.tolerance, mixed) for x in names]

    def differences(self, got: Arrays, expected: Arrays) -> list[Difference]:
        """By default small values are held to their own size, unless nudges show them to cancel."""
        found = {each.name: each for each in self.rough_differences(got, expected)}
        if not self.tolerance.is_default:
            return list(found.values())
        inexact = {name: got[name] for name, each in found.items() if each.agrees and each.error}
        closely = replace(self, tolerance=replace(self.tolerance, roundings=0))
        close = {x.name: x for x in closely.rough_differences(inexact, expected) if not x.agrees}
        if doubtful := {name: expected[name] for name in close}:
            piece, precision = self.theirs.cut(doubtful), self.tolerance.precision
            off = off_where_steady(got, doubtful, piece, self.oracle, precision)
            found |= {name: close[name] for name in off}
        return list(found.values())

    def unexplained(self, got: Arrays, expected: Arrays) -> list[Difference]:
        """Those beyond the tolerance. Rounding may excuse them only if that is the default."""
        off = [found for found in self.differences(got, expected) if not found.agrees]
        return [] if off and self.tolerance.is_default and self.is_rounding(got, expected) else off

    def first_difference(self) -> Difference | None:
        """Of an output, unless rounding explains it."""
        try:
            got = self.got()
        except EngineError as error:
            return Difference.total(self.ours.outputs[-1], f"it does not run: {error}")
        return next(iter(self.unexplained(got, self.expected())), None)

    def is_rounding(self, got: Arrays, expected: Arrays) -> bool:
        """Whether rounding explains all that is beyond the tolerance."""
        off = {found.name for found in self.differences(got, expected) if not found.agrees}
        rough = self.rough_differences(got, missed := {name: expected[name] for name in off})
        if any(found.agrees for found in rough):  # it is off where nudges do not move it
            return False
        if not all(self._is_same_type(got[name], expected[name]) for name in off):
            return False
        question = got, missed, self.theirs, self.oracle, self.tolerance.precision
        is_rough = isinstance(self.engine, Engine) and self.engine.rescales_roughly
        return (is_rough and is_within_steps(*question)) or is_within_nudges(*question)

    def _is_same_type(self, got: np.ndarray, expected: np.ndarray) -> bool:
        """In rank and dtype. A length is no part of it, since a rounded value may decide that."""
        is_regrouped = structure(got) != structure(expected)
        got, expected = as_array(got), as_array(expected)
        if is_regrouped and got.shape == expected.shape:
            return False
        is_mixed = self.other is not None and {got.dtype, expected.dtype} <= dtypes.FLOATS
        return got.ndim == expected.ndim and (got.dtype == expected.dtype or is_mixed)
