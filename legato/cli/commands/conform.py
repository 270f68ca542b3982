"""`legato conform`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli import feeds, options
from legato.cli.output import Result, note
from legato.columns import table
from legato.errors import LegatoError

if TYPE_CHECKING:
    from legato.conformance.report import Report


@options.command(
    example="legato conform model.onnx\n"
    "legato conform after.onnx --against before.onnx --reduce bug.onnx"
)
@click.argument("models", type=options.FILE, nargs=-1, metavar="[MODEL]...")
@click.option("--against", type=options.FILE, metavar="OTHER", help="Compare with another model.")
@options.engine("Compare this in Legato's place")
@feeds.input_flags
@click.option("--grad", is_flag=True, help="Check the gradients too.")
@options.rtol
@options.atol
@click.option(
    "--reduce", type=options.FILE, metavar="OUT", help="Write the smallest model that differs."
)
@click.option("--report", "page", type=options.FILE, metavar="FILE.html", help="Write a web page.")
@click.option("--suite", is_flag=True, help="Run ONNX's operator tests.")
@options.name_list("--only", "OP,...", "With --suite, run the tests of these ops.")
def conform(
    models: Sequence[Path],
    reduce: Path | None,
    page: Path | None,
    suite: bool,
    only: list[str] | None,
    **flags: Any,
) -> Result:
    """Find the first node where results differ.

    It compares Legato or an engine with onnxruntime, or two models. A MODEL may also be a folder
    in the layout of the ONNX model zoo.
    """
    from legato.frontends.atomic import require_unread, require_writable

    has_flags = any(x or isinstance(x, float) for x in (reduce, page, *flags.values()))
    misuses = {
        "Give a MODEL, or --suite.": not models and not suite,
        "--suite takes no MODEL, and no option but --only.": suite and (models or has_flags),
        "--only goes with --suite.": only and not suite,
        "--reduce takes one MODEL.": reduce and len(models) > 1,
    }
    options.refuse_misuse(misuses)
    if suite:
        return _suite(only)
    read = [*models, flags["against"], Path(flags["engine"] or ""), *feeds.files(flags["inputs"])]
    for path in filter(None, (reduce, page)):
        require_writable(path)
        require_unread(path, read)

    outcomes: list[Report | LegatoError] = []
    for model in models:
        try:
            outcomes.append(_compare(model, every_node=page is not None, **flags))
        except LegatoError as error:
            if len(models) == 1:
                raise
            outcomes.append(error)
    return _result(models, outcomes, _write(outcomes, reduce, page))


def _compare(model: Path, inputs: Sequence[str], dims: dict[str, int], **flags: Any) -> Report:
    from legato.api.conformance import conform, load_with_data

    source, folder = load_with_data(model)
    given = feeds.read_feeds(source, inputs, dims)
    return conform(source, given, dims=dims, data_sets=folder, **flags)


def _write(
    outcomes: Sequence[Report | LegatoError], reduce: Path | None, page: Path | None
) -> list[Path]:
    from legato.conformance.page import write_page
    from legato.conformance.reduce import reduced, write_case

    written, first = [], outcomes[0]
    if reduce is not None and not isinstance(first, LegatoError) and first.fault:
        written += write_case(reduced(first.fault.case), reduce)
    elif reduce is not None:
        note(f"no node is wrong, so {reduce} was not written")
    if page is not None:
        write_page(outcomes, page)
        written.append(page)
    return written


def _result(
    models: Sequence[Path], outcomes: Sequence[Report | LegatoError], written: list[Path]
) -> Result:
    data, lines, status = [], [], 0
    for model, outcome in zip(models, outcomes):
        if isinstance(outcome, LegatoError):
            note(f"error: {outcome}")
            data.append({"model": model, "agrees": False, "error": str(outcome)})
            status = 2
        else:
            data.append(outcome.as_dict())
            lines.append(str(outcome))
            status = max(status, not outcome)
    lines += (f"wrote {path}" for path in written)
    summary = {"agrees": not status, "models": data, "written": written}
    return Result(summary, "\n".join(lines), int(status))


def _suite(only: list[str] | None) -> Result:
    from legato.cli.progress import Display
    from legato.conformance.suite import run_suite

    with Display() as shown:
        tallies = run_suite(only, shown)
    rows: list[tuple[Any, ...]] = []
    for op, engines in tallies.items():
        groups = [(t["passed"], t["wrong"] + t["known"], t["refused"]) for t in engines.values()]
        counts = [len(names) for group in groups for names in group]
        rows.append((op, sum(counts[:3]), *counts))
    if not rows:
        raise LegatoError("all tests of these ops are random, so nothing was compared")
    rows.append(("all", *(sum(column) for column in list(zip(*rows))[1:])))
    header = ("op", "tests", "Legato passes", "wrong", "refused", "onnxruntime passes")
    ours = [engines["legato"] for engines in tallies.values()]
    wrong = [name for tally in ours for name in tally["wrong"]]
    lines = [table((*header, "wrong", "refused"), rows)]
    lines += (f"a known difference: {name}" for tally in ours for name in tally["known"])
    lines += (f"Legato is wrong in {name}" for name in wrong)
    return Result({"agrees": not wrong, "ops": tallies}, "\n".join(lines), int(bool(wrong)))
