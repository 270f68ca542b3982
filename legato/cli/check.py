"""`--check`: runs the file that a command has written, and compares it as `conform` does."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from legato.cli.output import Result
from legato.errors import LegatoError

if TYPE_CHECKING:
    from legato import Model
    from legato.autodiff.step import Step

check_flag = click.option(
    "--check", is_flag=True, help="Run the written file and compare it, as `conform` does."
)


def checked(result: Result, out: Path, source: Model | Step) -> Result:
    """A rewrite is held to its source, and a step to onnxruntime and to finite differences."""
    import legato
    from legato.conformance.gradients import check_step
    from legato.inputs.generate import generate_inputs

    try:
        written = legato.load(out)
        if isinstance(source, legato.Model):
            report = legato.conform(written, against=source)
        else:
            report = legato.conform(written)
            check_step(report, source, generate_inputs(written.module))
    except LegatoError as error:
        raise LegatoError(f"{out} was written, but could not be checked: {error}") from error
    data = result.data | {"check": report.as_dict()}
    return Result(data, f"{result.text}\n{report}", int(not report))
