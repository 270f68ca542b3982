"""Recurrent layers, for a target that fails on some of their operands."""

from typing import Any

import numpy as np

from legato.ir import Builder, Tensor, traits
from legato.legalize.substitutes.registry import substitute
from legato.legalize.waiting import computed_after
from legato.lowerings.rules.control.recurrent import IS_REVERSED
from legato.lowerings.rules.indexing import within_steps

_SATURATING = 1e4  # its sigmoid is 1, whatever the state adds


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


@substitute(*traits.RECURRENT)
def without_lengths(
    g: Builder, x: Tensor, *others: Tensor | None, op_type: str, **attrs: Any
) -> list[Tensor] | None:
    """Each direction runs forwards over all steps, padding last, and is read at its end."""
    lengths, count = (*others, None, None)[3], 3 if op_type == "LSTM" else 2
    ways = IS_REVERSED.get(attrs.pop("direction", "forward"))
    if lengths is None or not ways or any(map(attrs.get, ("activations", "clip", "layout"))):
        return None
    if g.in_halves:  # which do not hold the places of all rows
        return None
    steps, batch, _ = x.shape
    lengths, time = within_steps(g, lengths, steps), g.unsqueeze(g.arange(steps), 1)
    is_within = g.unsqueeze(time < lengths, 2)
    mirrored = g.where(time < lengths, lengths - 1 - time, time)

    def at(rows: Tensor, places: Tensor) -> Tensor:
        """For each sample, its rows at these steps."""
        return g.gather(
            rows.reshape(steps * batch, rows.shape[2]), places * batch + g.arange(batch)
        )

    runs = []
    for way, is_reversed in enumerate(ways):
        w, r, bias, _, *rest = (y if y is None or y.rank < 2 else y[way : way + 1] for y in others)
        rows = g.where(is_within, at(x, mirrored) if is_reversed else x, 0)
        if op_type == "LSTM" and w is not None:
            rows, w = _holding_the_cell(g, rows, w, is_within)
        y, _, *cell = g.ops(op_type, count, rows, w, r, bias, None, *rest, **attrs)
        y = g.where(is_within, g.squeeze(y, 1), 0)
        last = g.unsqueeze(at(y, g.maximum(lengths - 1, 0)), 0)
        cell = [g.where(g.unsqueeze(lengths > 0, 1), c, 0) for c in cell]
        runs.append([g.unsqueeze(at(y, mirrored) if is_reversed else y, 1), last, *cell])
    sequences, *states = zip(*runs)
    return [g.concat(sequences, 1), *(g.concat(state, 0) for state in states)]


def _holding_the_cell(g: Builder, x: Tensor, w: Tensor, is_within: Tensor) -> tuple[Tensor, Tensor]:
    """With one more feature, which in the padding admits nothing and forgets nothing."""
    pushes = np.repeat([-_SATURATING, 0, _SATURATING, 0], int(w.shape[1]) // 4)
    is_padding = 1 - is_within.astype(x.dtype)
    return g.concat([x, is_padding], 2), g.concat([w, g.const(pushes[None, :, None], w.dtype)], 2)
