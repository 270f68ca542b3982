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
    from legato.api.conformance import Conforming
    from legato.conformance.report import Report, Reports


@options.command(
    example="legato conform model.onnx\n"
    "legato conform after.onnx --against before.onnx --reduce bug.onnx\n"
    "legato conform models/ --target openvino --engine openvino"
)
@click.argument("models", type=options.FILE, nargs=-1, metavar="[MODEL]...")
@click.option("--against", type=options.FILE, metavar="OTHER", help="Compare with another model.")
@options.engine("Compare this in Legato's place")
@options.target(None, "none: the model as it is")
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
    inputs: Sequence[str],
    dims: dict[str, int],
    **flags: Any,
) -> Result:
    """Find the first node where results differ.

    It compares Legato or an engine with onnxruntime, or two models. A MODEL may also be a folder
    of models, or one in the layout of the ONNX model zoo. With --target, each is legalized first.
    """
    from legato.api.conformance import Conforming, ConformOptions
    from legato.conformance.zoo import models_under

    for_models: list[Any] = [models, reduce, page, inputs, dims]
    for_models += map(flags.get, ("against", "grad", "rtol", "atol"))
    is_overdone = suite and any(x or isinstance(x, float) for x in for_models)
    found = [model for path in models for model in models_under(path)]
    misuses = {
        "Give a MODEL, or --suite.": not models and not suite,
        "--suite takes no MODEL, and no option but --only, --engine, --target.": is_overdone,
        "--only goes with --suite.": only and not suite,
        "--reduce takes one MODEL.": reduce and len(found) > 1,
        "--reduce and --report need a file each.": reduce and reduce == page,
    }
    options.refuse_misuse(misuses)
    _require_outputs(found, reduce, page, has_twin=bool(flags["against"] or flags["target"]))

    with Conforming(ConformOptions(every_node=page is not None, **flags)) as work:
        if suite:
            return _suite(work, only)
        reports = _compare(work, found, inputs, dims)
    if len(models) == len(found) == 2 and not (flags["against"] or flags["target"]):
        note("each file was checked alone; to compare one with the other, use --against")
    written = _write([outcome for _, outcome in reports.outcomes], reduce, page)
    return _result(reports, written, has_tally=len(found) > 1 or found != list(models))


def _require_outputs(
    models: Sequence[Path], reduce: Path | None, page: Path | None, has_twin: bool
) -> None:
    """Fail before the work if a file could not be written."""
    from legato.conformance.reduce import companions
    from legato.frontends import extensions
    from legato.frontends.atomic import require_writable
    from legato.frontends.ledger import note_input

    for model in models:
        note_input(model)
    if page is not None:
        require_writable(page)
        extensions.require_extension(page, extensions.PAGE)
    if reduce is not None:
        require_writable(reduce)
        extensions.require_extension(reduce, extensions.MODEL)
        inputs, twin = companions(reduce)
        require_writable(inputs)
        if has_twin:
            require_writable(twin)


def _compare(
    work: Conforming, models: Sequence[Path], inputs: Sequence[str], dims: dict[str, int]
) -> Reports:
    from legato.api.conformance import load_with_data
    from legato.cli.progress import Display
    from legato.conformance.folders import compare_each
    from legato.conformance.report import Reports

    def compare(model: Path, sizes: dict[str, int]) -> Report:
        source, folder = load_with_data(model)
        return work.compare(source, feeds.read_feeds(source, inputs, dims), sizes, folder)

    if len(models) == 1:
        return Reports([(models[0], compare(models[0], dims))])
    with Display() as shown:
        return compare_each(models, compare, dims, shown)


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


def _result(reports: Reports, written: list[Path], has_tally: bool) -> Result:
    lines = []
    for _, outcome in reports.outcomes:
        if isinstance(outcome, LegatoError):
            note(f"error: {outcome}")
        else:
            lines.append(str(outcome))
    lines += (f"wrote {path}" for path in written)
    lines += [reports.summary] if has_tally else []
    status = 2 if reports.tally["refused"] else int(not reports)
    return Result(reports.as_dict() | {"written": written}, "\n".join(lines), status)


def _suite(work: Conforming, only: list[str] | None) -> Result:
    from legato.cli.progress import Display

    with Display() as shown:
        tallies = work.suite(only, shown)
    side, title = ("engine", work.engine.title) if work.engine else ("legato", "Legato")
    rows: list[tuple[Any, ...]] = []
    for op, engines in tallies.items():
        groups = [(t["passed"], t["wrong"] + t["known"], t["refused"]) for t in engines.values()]
        counts = [len(names) for group in groups for names in group]
        rows.append((op, sum(counts[:3]), *counts))
    if not rows:
        raise LegatoError("all tests of these ops are random, so nothing was compared")
    rows.append(("all", *(sum(column) for column in list(zip(*rows))[1:])))
    header = ("op", "tests", f"{title} passes", "wrong", "refused", "onnxruntime passes")
    ours = [engines[side] for engines in tallies.values()]
    wrong = [name for tally in ours for name in tally["wrong"]]
    lines = [table((*header, "wrong", "refused"), rows)]
    lines += (f"a known difference: {name}" for tally in ours for name in tally["known"])
    lines += (f"{title} is wrong in {name}" for name in wrong)
    return Result({"agrees": not wrong, "ops": tallies}, "\n".join(lines), int(bool(wrong)))
