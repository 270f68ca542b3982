"""The flags that `grad` and `train` share. They arrive as the keywords of `StepOptions`."""

from collections.abc import Callable
from typing import Any

import click

from legato.autodiff.options import LOSSES, OPTIMIZERS, PRECISIONS


def step_flags(optimizer: str | None) -> Callable[[Any], Any]:
    flags = [
        click.option(
            "--wrt", multiple=True, metavar="GLOB",
            help="What to differentiate by. May be repeated.  [default: the trainable weights]",
        ),
        click.option("--freeze", multiple=True, metavar="GLOB", help="What to leave out of --wrt."),
        click.option(
            "--of", multiple=True, metavar="NAME",
            help="What to differentiate.  [default: the first floating-point output]",
        ),
        click.option("--loss", type=click.Choice(LOSSES), help="The loss to put on the output."),
        click.option(
            "--class-axis", type=int, metavar="N",
            help="The axis of the classes.  [default: the last up to rank 3, and 1 above]",
        ),
        click.option(
            "--optimizer", type=click.Choice(OPTIMIZERS), default=optimizer, show_default=True,
            help="How the weights are updated.",
        ),
        click.option("--momentum", type=float, metavar="X", help="The momentum of sgd."),
        click.option(
            "--weight-decay", type=float, metavar="X", help="[default: 0.01 for adamw, else 0]"
        ),
        click.option("--clip-norm", type=float, metavar="X", help="Limit the gradients' norm."),
        click.option("--seed", type=int, default=0, metavar="N", help="Seeds all that is random."),
        click.option(
            "--precision", type=click.Choice(PRECISIONS), default="float32", show_default=True,
            help="Of the layers' products. Weights, sums and the optimizer stay as they are.",
        ),
    ]  # fmt: skip

    def decorate(function: Any) -> Any:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate
