"""`legato train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli import options
from legato.cli.data_flags import data_flags
from legato.cli.output import Result
from legato.cli.step_flags import step_flags
from legato.columns import table
from legato.training.options import HEADS, POOLS, SCHEDULES, Adaptation, RunOptions, TrainingStep

if TYPE_CHECKING:
    from legato.training.dry_run import DryRun


def _option(record: type, flag: str, help: str, **settings: Any) -> Any:
    """A flag whose default is that of a record's field."""
    default = getattr(record, flag[2:].partition("/")[0].replace("-", "_"))
    return click.option(flag, default=default, show_default="/" not in flag, help=help, **settings)


def _number(flag: str, help: str, kind: type = int) -> Any:
    return _option(RunOptions, flag, help, type=kind, metavar="N" if kind is int else "X")


@options.command(
    example="legato train model.onnx --data train.npz -o tuned.onnx --epochs 3\n"
    "legato train minilm.onnx --data tickets.csv --head classify -o classifier.onnx"
)
@options.model
@data_flags
@options.out(required=False)
@click.option("--head", type=click.Choice(HEADS), help="Add a new head, named head.*.")
@click.option(
    "--features", metavar="NAME",
    help="Where the head attaches.  [default: before a final linear layer, or at the output]",
)  # fmt: skip
@_option(
    Adaptation, "--pool", "How the head pools over tokens or pixels.", type=click.Choice(POOLS)
)
@click.option("--lora", type=int, metavar="RANK", help="Train low-rank updates of linear layers.")
@click.option("--lora-alpha", type=float, metavar="X", help="[default: the rank]")
@step_flags(optimizer=TrainingStep.optimizer)
@click.option(
    "--lr", multiple=True, metavar="[GLOB=]X",
    help="The learning rate, of all weights or of some. May be repeated.  "
    "[default: 0.001, and 5e-5 below a new head or on text, without --lora]",
)  # fmt: skip
@_number("--epochs", "Passes over the data.")
@_number("--accumulate", "Batches whose gradients make one step.")
@_number("--warmup", "Steps over which the learning rate rises.")
@_option(
    RunOptions, "--schedule", "The learning rate after the warm-up.", type=click.Choice(SCHEDULES)
)
@_option(TrainingStep, "--training/--no-training", "The mode of dropout and batch norm.")
@_option(RunOptions, "--shuffle/--no-shuffle", "Reorder the samples each epoch.")
@click.option("--validate", type=options.FILE, help="Held-out data, scored after each epoch.")
@click.option("--keep-best", is_flag=True, help="Write the epoch of the lowest validation loss.")
@_number("--patience", "Stop after this many epochs without a lower validation loss.")
@click.option(
    "--dry-run", is_flag=True, help="Print the loss, the shapes and the weights, and stop."
)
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
def train(
    model: Path, data: Path, out: Path | None, checkpoint: Path | None, dry_run: bool, **flags: Any
) -> Result:
    """Fine-tune a model, and write it with its new weights."""
    if out is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.", click.get_current_context())
    from legato.api import training
    from legato.cli.epochs import TrainingDisplay, scores
    from legato.training.world import find_world

    with TrainingDisplay() as shown:
        if out is None or dry_run:
            plan = training.train(model, data, observer=shown, dry_run=True, **flags)[1].plan
            if plan is None or find_world().rank:
                click.get_current_context().exit()
            return Result(plan.to_json(), _listing(plan))
        history = training.train_to_file(model, data, out, checkpoint, observer=shown, **flags)
    if history is None:
        click.get_current_context().exit()
    epoch = (flags["keep_best"] and history.best) or history.epochs[-1]
    summary = f"wrote {out} after {epoch.steps:,} steps: {scores(epoch)}"
    return Result({"output": out, **history.to_json()}, summary)


def _listing(plan: "DryRun") -> str:
    weights = [
        (state, name, weight.dtype, list(weight.shape), weight.elements, weight.reason or "")
        for state, group in (("trained", plan.trained), ("frozen", plan.frozen))
        for name, weight in group.items()
    ]
    shapes = [(name, list(shape)) for name, shape in plan.shapes.items()]
    parts = [
        f"loss: {plan.objective}",
        table(["first batch", "shape"], shapes),
        table(["", "weight", "dtype", "shape", "elements", "why"], weights),
    ]
    return "\n\n".join(parts)
