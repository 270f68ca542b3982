"""`legato inspect`."""

from pathlib import Path

import click

from legato.cli import options
from legato.cli.output import Result


@options.command(example="legato inspect model.onnx --target primitives --dim batch=8")
@options.model
@options.target(None)
@options.dims
@click.option("--graph", is_flag=True, help="List the nodes too.")
@click.option("--layers", is_flag=True, help="List each node's parameters, FLOPs and bytes too.")
def inspect(
    model: Path, target: str | None, dims: dict[str, int], graph: bool, layers: bool
) -> Result:
    """Show the signature, ops, FLOPs and what a target would refuse."""
    import legato

    found = legato.inspect(model, target, dims, graph, layers)
    return Result(found, str(found))
