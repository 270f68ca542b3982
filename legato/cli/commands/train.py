"""`legato train`."""

from pathlib import Path
from typing import Any

import click

from legato.cli import options
from legato.cli.output import Result
from legato.cli.step_flags import step_flags
from legato.training.options import BATCH_SIZE, SCHEDULES, RunOptions


def _number(flag: str, help: str, kind: type = int) -> Any:
    default = getattr(RunOptions, flag[2:].replace("-", "_"))
    metavar = "N" if kind is int else "X"
    return click.option(
        flag, type=kind, default=default, show_default=True, metavar=metavar, help=help
    )


@options.command(example="legato train model.onnx --data train.npz -o tuned.onnx --epochs 3")
@options.model
@click.option(
    "--data", type=options.FILE, required=True, help="An .npz, or a folder of .npy files."
)
@options.out()
@step_flags(optimizer="adamw")
@_number("--lr", "The learning rate.", float)
@_number("--epochs", "Passes over the data.")
@_number("--batch-size", f"Over all ranks.  [default: {BATCH_SIZE}, or the model's fixed size]")
@_number("--accumulate", "Batches whose gradients make one step.")
@_number("--warmup", "Steps over which the learning rate rises.")
@click.option(
    "--schedule", type=click.Choice(SCHEDULES), default=RunOptions.schedule, show_default=True,
    help="The learning rate after the warm-up.",
)  # fmt: skip
@click.option("--training/--no-training", default=True, help="The mode of dropout and batch norm.")
@click.option("--shuffle/--no-shuffle", default=True, help="Reorder the samples each epoch.")
@click.option("--validate", type=options.FILE, help="Held-out data, scored after each epoch.")
@click.option(
    "--checkpoint", type=options.FILE, metavar="DIR",
    help="Where to keep checkpoints.  [default: OUT.checkpoint, until OUT is written]",
)  # fmt: skip
@_number("--checkpoint-seconds", "The time between checkpoints within an epoch.", float)
@click.option("--resume", is_flag=True, help="Continue from the checkpoint, if there is one.")
@click.option(
    "--plot", type=options.FILE, metavar="FILE", help="Draw the curves: .png, .svg, .pdf."
)
@_number("--threads", "For each rank.  [default: its share of the cores]")
def train(model: Path, data: Path, out: Path, checkpoint: Path | None, **flags: Any) -> Result:
    """Fine-tune a model, and write it with its new weights."""
    from legato.api.training import train_to_file
    from legato.cli import progress

    with progress.display() as shown:
        history = train_to_file(model, data, out, checkpoint, observer=shown, **flags)
    if history is None:
        click.get_current_context().exit()
    summary = (
        f"wrote {out} after {len(history.losses):,} steps: {progress.scores(history.epochs[-1])}"
    )
    return Result({"output": out, **history.to_json()}, summary)
