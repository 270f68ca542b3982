"""`legato eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from legato.cli import options
from legato.cli.data_flags import data_flags
from legato.cli.output import Result
from legato.cli.step_flags import loss_flags
from legato.columns import table

_WIDEST = 16  # classes in a full table


@options.command(example="legato eval classifier.onnx --data test.csv")
@options.model
@data_flags
@loss_flags
@click.option(
    "--mistakes", type=options.FILE, metavar="FILE",
    help="Write the samples that were wrong to a .csv, .tsv or .jsonl file.",
)  # fmt: skip
@click.option("--threads", type=int, metavar="N", help="[default: all cores]")
def eval(model: Path, data: Path, **flags: Any) -> Result:
    """Score a model on labelled data."""
    from legato.api.training import evaluate
    from legato.cli.epochs import TrainingDisplay
    from legato.training.world import find_world

    with TrainingDisplay() as shown:
        scores = evaluate(model, data, observer=shown, **flags)
    if find_world().rank:
        click.get_current_context().exit()
    lines = [f"samples: {scores.samples:,}", f"loss: {scores.loss:.4g} ({scores.objective})"]
    if scores.accuracy is not None:
        lines.append(f"accuracy: {scores.accuracy:.2%}")
    if scores.classes and scores.confusion:
        lines += ["", _confusion(scores.classes, scores.confusion)]
    if flags["mistakes"] is not None:
        lines.append(f"wrote {flags['mistakes']}")
    return Result(asdict(scores), "\n".join(lines))


def _confusion(classes: list[str], counts: list[list[int]]) -> str:
    """With many classes, only the commonest mistakes."""
    if len(classes) <= _WIDEST:
        rows = [(name, *row) for name, row in zip(classes, counts)]
        return table(["true \\ predicted", *classes], rows)
    mistakes = [
        (truth, guess, count)
        for truth, row in zip(classes, counts)
        for guess, count in zip(classes, row)
        if count and guess != truth
    ]
    mistakes.sort(key=lambda mistake: -mistake[2])
    return table(["true", "predicted", "count"], mistakes[:_WIDEST])
