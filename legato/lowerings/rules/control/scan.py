"""Scan, as a Loop that reads one row of each scanned input."""

from collections.abc import Sequence

from legato.ir import Builder, Tensor, dims
from legato.ir.control import Body
from legato.lowerings.registry import lowering


@lowering("Scan")
def scan(
    g: Builder,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    outputs: int,
) -> list[Tensor]:
    carried = len(inputs) - num_scan_inputs
    initial, scanned = inputs[:carried], list(inputs[carried:])
    for i, axis in enumerate(scan_input_axes):
        scanned[i] = g.moveaxis(scanned[i], axis, 0)
    scanned = _directed(g, scanned, scan_input_directions)
    steps = scanned[0].shape[0]
    for x in scanned:
        steps = dims.same(steps, x.shape[0], "the lengths of the scanned inputs")

    def step(i: Tensor, *state: Tensor) -> Sequence[Tensor]:
        return body(*state, *(g.gather(x, i) for x in scanned))

    results = g.loop(steps, initial, step, outputs - carried)
    final = [g.assume(y, x.shape) for x, y in zip(initial, results)]
    stacked = _directed(g, results[carried:], scan_output_directions)
    for i, axis in enumerate(scan_output_axes):
        stacked[i] = g.moveaxis(stacked[i], 0, axis)
    return final + stacked


def _directed(g: Builder, rows: list[Tensor], directions: Sequence[int]) -> list[Tensor]:
    pairs = zip(rows, directions or [0] * len(rows), strict=True)
    return [g.flip(x, 0) if is_reversed else x for x, is_reversed in pairs]
