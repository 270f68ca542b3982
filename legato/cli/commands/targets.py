"""`legato targets`."""

from legato.cli import options
from legato.cli.output import Result
from legato.columns import table


@options.command(example="legato targets")
def targets() -> Result:
    """List the targets, and their sources."""
    from legato.legalize.targets.target_file import find_target, target_names

    rows = [
        {
            "name": target.name,
            "opset": target.opset,
            "probed": target.source.startswith("probed"),
            "source": target.source,
        }
        for target in map(find_target, target_names())
    ]
    cells = [(row["name"], str(row["opset"] or "any"), row["source"]) for row in rows]
    return Result({"targets": rows}, table(("target", "opset", "source"), cells))
