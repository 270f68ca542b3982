"""`legato ops`."""

import click

from legato.cli import options
from legato.cli.output import Result
from legato.columns import table

_PAGE = """\
# Operators

`legato ops --markdown` writes this page from the rules that are registered.

A *primitive* is what everything else is *lowered* to; the *free* ops do no work. Any other op
is *passed on*: it stays where the target has it, and is refused elsewhere. An op is differentiable
if a gradient, be it zero, flows from its floating-point outputs to its inputs, by a rule of its own
or through its lowering.
"""


@options.command(example="legato ops --json")
@click.option("--markdown", is_flag=True, help="Print the manual's page of operators.")
def ops(markdown: bool) -> Result:
    """List every op: primitive or lowered, differentiable or not."""
    from legato.api.catalog import catalog

    entries = catalog()
    header = ("op", "domain", "kind", "differentiable")
    rows = [(e.op, e.domain, e.kind, "yes" if e.differentiable else "no") for e in entries]
    lines = (f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))
    data = [
        {
            "op": e.op,
            "domain": e.domain,
            "primitive": e.kind == "primitive",
            "differentiable": e.differentiable,
        }
        for e in entries
        if e.kind != "passed on"
    ]
    return Result(data, "\n".join([_PAGE, *lines]) if markdown else table(header, rows))
