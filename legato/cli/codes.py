"""What the commands that write quantized models say of their inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from legato.cli.output import Result

if TYPE_CHECKING:
    from legato.api.model import Model


def with_scales(done: Result, model: Model) -> Result:
    """With a line for each input or output that is codes."""
    from legato.convert.codes import coded_ends

    grids = coded_ends(model.module.graph)
    lines = [
        f"{name} is {grid.dtype} codes: scale {grid.scale:.9g}, zero point {grid.zero}"
        for name, grid in grids.items()
    ]
    scales = {name: {"scale": grid.scale, "zero_point": grid.zero} for name, grid in grids.items()}
    return Result(done.data | {"codes": scales}, "\n".join([*lines, done.text]))
