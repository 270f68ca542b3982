"""`--check`: runs the file that a command has written, and compares it as `conform` does."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli.output import Result

if TYPE_CHECKING:
    from legato import Model
    from legato.autodiff.step import StepGraph
    from legato.conformance.report import Report

check_flag = click.option(
    "--check", is_flag=True, help="Run the written file and compare it, as `conform` does."
)


def checked(result: Result, out: Path, source: Model | StepGraph, **options: Any) -> Result:
    from legato.api.conformance import check_written

    return with_report(result, check_written(out, source, **options))


def with_report(result: Result, report: Report) -> Result:
    data = result.data | {"check": report.as_dict()}
    return Result(data, f"{result.text}\n{report}", int(not report))
