"""`legato legalize`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli import feeds, options
from legato.cli.check import check_flag, with_report
from legato.cli.output import Result
from legato.columns import table
from legato.engines.adapters import ADAPTERS
from legato.messages import file_size

if TYPE_CHECKING:
    from legato.legalize.report import Legalization


@options.command(
    example="legato legalize model.onnx -o out.onnx --target openvino\n"
    "legato legalize model.onnx -o out.onnx --engine my_board.py\n"
    "legato legalize model.onnx -o parts --target rknn --dim batch=1 --split"
)
@options.model
@options.out(required=False, help="The file to write, or with --split the folder.")
@options.target(None, "primitives, or the engine's own")
@options.name_list("--only", "OP,...", "Rewrite no other ops.")
@options.name_list("--keep", "OP,...", "Leave these ops as they are.")
@options.opset
@options.dims
@options.engine("Run the result there, and rewrite until it agrees")
@feeds.inputs
@options.rtol
@options.atol
@click.option(
    "--split", is_flag=True, help="Leave what the target cannot take to parts for a host."
)
@click.option("--dry-run", is_flag=True, help="Report what would be rewritten, and write nothing.")
@check_flag
def legalize(
    model: Path, out: Path | None, inputs: Sequence[str], dry_run: bool, check: bool, **flags: Any
) -> Result:
    """Rewrite the ops that a target lacks."""
    import legato
    from legato.cli.progress import Display
    from legato.frontends.files import is_litert, require_savable

    misuses = {
        "Give -o OUT, or --dry-run.": out is None and not dry_run,
        "--dry-run writes nothing to --check.": check and dry_run,
        "--input is for --engine and --check.": inputs and not (check or flags["engine"]),
        "--split writes ONNX parts, and no .tflite.": flags["split"] and out and is_litert(out),
    }
    options.refuse_misuse(misuses)
    written = None if dry_run else out
    source = legato.load(model)
    if written is not None and not flags["split"]:
        require_savable(written, model)
        if is_litert(written) and not (flags["target"] or flags["engine"]):
            flags["target"] = "litert"
    given = feeds.read_feeds(source, inputs, {})
    with Display() as shown:
        tried = given if flags["engine"] else None
        legal, report = source.legalize_with_report(**flags, inputs=tried, progress=shown)
    files = [] if written is None else legal.save(written) or [written]
    data = {**dataclasses.asdict(report), "output": written}
    is_run = bool(check and written and is_litert(written) and not flags["split"])
    lines = [_summary(report, is_run), *(f"wrote {file}" for file in files)]
    if flags["split"]:
        data["parts"] = [f"{name}.onnx" for name in legal]
        lines.insert(1, f"{len(legal)} parts: {', '.join(legal)}")
    done = Result(data, "\n".join(lines if files else [*lines, "dry run: nothing was written"]))
    if not (check and written):
        return done
    from legato.api.conformance import check_legalized

    sized = source.convert(dims=flags["dims"]) if flags["dims"] else source
    parts = files if flags["split"] else []
    checked = check_legalized(written, parts, sized, given, report.computes_in, legal)
    return with_report(done, checked)


def _summary(report: Legalization, is_run_by_check: bool) -> str:
    from legato.legalize.placement import placement

    rows = [dataclasses.astuple(rewrite) for rewrite in report.rewritten]
    ops = table(("op", "nodes", "became", "because"), rows) if rows else "nothing to rewrite"
    nodes = f"{report.nodes_before} -> {report.nodes_after} nodes"
    lines = [f"{report.engine}: {finding}" for finding in report.findings]
    lines += (ops, f"{nodes}, opset {report.opset_before} -> {report.opset_after}")
    if report.growth:
        before, after = map(file_size, report.growth)
        lines.append(f"the weights cannot stay as small: they grow from {before} to {after}")
    if report.engine or not is_run_by_check:
        lines.append(_verdict(report))
    return "\n".join(lines if report.on_cpu is None else [*lines, placement(report.on_cpu)])


def _verdict(report: Legalization) -> str:
    if report.engine:
        return f"it was run on {report.engine}, which agrees with the oracle"
    name = "onnxruntime" if report.target.startswith("onnxruntime-1") else report.target
    if name in ADAPTERS:
        return f"it was not run on {name}; add --engine {name} to have that done"
    return "it was not run on an engine; add --engine NAME or --engine FILE.py to have that done"
