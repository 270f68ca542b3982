"""`--input` and `--dim`: the arrays that a command runs a model on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from legato.cli import options, output
from legato.errors import about

if TYPE_CHECKING:
    from legato import Model
    from legato.ir import Arrays

inputs = click.option(
    "--input", "inputs", multiple=True, metavar="FILE.npz|NAME=FILE",
    help="Arrays from .npz, .npy or ONNX .pb files. May be repeated.  [default: seeded ones]",
)  # fmt: skip
threads = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="[default: one for each core]"
)


def input_flags(function: Any) -> Any:
    return inputs(options.dims(function))


def read_feeds(model: Model, sources: Sequence[str], dims: Mapping[str, int]) -> Arrays | None:
    from legato.inputs.feeding import read_inputs

    if sources and dims:
        message = "--dim sizes generated inputs, so it cannot go with --input."
        raise click.UsageError(message, click.get_current_context())
    return read_inputs(model.module.graph, sources) if sources else None


def find_feeds(model: Model, sources: Sequence[str], dims: Mapping[str, int]) -> Arrays:
    """Those in the files, or else generated ones, whose shapes are printed."""
    from legato.inputs.generate import describe, generate_inputs

    feeds = read_feeds(model, sources, dims)
    if feeds is None:
        with about(model.source):
            feeds = generate_inputs(model.module, dims)
        if feeds:
            output.note(f"generated inputs: {describe(feeds)}")
    return feeds
