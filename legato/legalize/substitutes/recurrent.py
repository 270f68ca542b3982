"""Recurrent layers, for a target that fails on some of their operands."""

from typing import Any

from legato.ir import Builder, Tensor
from legato.legalize.substitutes.registry import substitute
from legato.legalize.waiting import computed_after


@substitute("LSTM")
def with_cell_apart(g: Builder, x: Tensor, *others: Tensor | None, **attrs: Any) -> list[Tensor]:
    """The first cell state is computed from the input, so that no engine takes it for another."""
    w, r, bias, lengths, hidden, cell, peepholes = (*others, *[None] * 7)[:7]
    assert r is not None
    if cell is None:
        batch, (directions, _, size) = x.shape[0 if attrs.get("layout") else 1], r.shape
        shape = (batch, directions, size) if attrs.get("layout") else (directions, batch, size)
        cell = g.full(shape, 0, x.dtype)
    operands = x, w, r, bias, lengths, hidden, computed_after(g, cell, x), peepholes
    return g.ops("LSTM", 3, *operands, **attrs)
