"""Tensors that are not computed yet: elementwise formulas over views.

All views of a formula have its shape, so a movement op applies to the formula by applying to each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato.ir import DType
from legato.runtime.codegen import Nest
from legato.runtime.kernels.pointwise import LANE_BY_LANE
from legato.runtime.planning.views import View
from legato.runtime.sizes import Size, typical

# In vector instructions, roughly. Other ops cost 1.
_COSTS = {"Div": 4, "Sqrt": 6, "Exp": 16, "Log": 24, "Tanh": 18, "Erf": 20, "Sigmoid": 22}
_COSTS |= {"Sin": 72, "Cos": 72}
_COSTS |= dict.fromkeys(LANE_BY_LANE, 200)
_COSTS |= {"Load": 0, "Pick": 8}


@dataclass(frozen=True, eq=False)
class Formula:
    """The ops are those of `kernels.loop.Instruction`."""

    op: str
    dtype: DType
    args: tuple[Formula, ...] = ()
    view: View | None = None
    taps: Nest | None = None  # of a "Tap": the offset of each
    parameters: tuple[Size, ...] = ()

    @functools.cached_property
    def parts(self) -> list[Formula]:
        """Every formula within it, each once and after its arguments."""
        return [*dict.fromkeys(part for arg in self.args for part in arg.parts), self]

    @property
    def views(self) -> list[View]:
        return list(dict.fromkeys(part.view for part in self.parts if part.view))

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        return self.view.shape if self.view else self.args[0].shape

    @property
    def cost(self) -> int:
        """Per element."""
        folds = (typical(part.parameters[0]) for part in self.parts if part.op.startswith("Fold"))
        return sum(_COSTS.get(part.op, 1) for part in self.parts) + _COSTS["Pick"] * sum(folds)

    def moved(self, move: Callable[[View], View]) -> Formula:
        made: dict[Formula, Formula] = {}
        for part in self.parts:
            args = tuple(made[arg] for arg in part.args)
            view = part.view and move(part.view)
            made[part] = Formula(part.op, part.dtype, args, view, part.taps, part.parameters)
        return made[self]

    def expand(self, shape: tuple[Size, ...]) -> Formula:
        return self if shape == self.shape else self.moved(lambda view: view.expand(shape))

    def astype(self, dtype: DType) -> Formula:
        return self if dtype == self.dtype else Formula("Cast", dtype, (self,))


def load(view: View) -> Formula:
    return Formula("Load", view.buffer.dtype, view=view)


def constant(value: Any, dtype: DType, shape: tuple[Size, ...]) -> Formula:
    return load(View.of(np.array(value, dtype)).expand(shape))


def apply(op: str, *args: Formula) -> Formula:
    """For an op whose result has the type of its last operand."""
    return Formula(op, args[-1].dtype, args)


def tap(view: View, offsets: Nest) -> Formula:
    return Formula("Tap", view.buffer.dtype, view=view, taps=offsets)


def fold(op: str, count: Size, *args: Formula) -> Formula:
    return Formula(f"Fold.{op}", args[-1].dtype, args, parameters=(count,))
