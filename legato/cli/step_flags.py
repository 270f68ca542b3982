"""The flags that `grad` and `train` share. They arrive as the keywords of `StepOptions`."""

from collections.abc import Callable
from typing import Any

import click

from legato.autodiff.options import OPTIMIZERS, PRECISIONS, StepOptions

_LOSSES = (
    "cross-entropy, nll, soft-cross-entropy, kl, bce-logits, mse, l1, next-token, contrastive, "
    "dice, ctc, sum, mean or FILE.py:FUNCTION"
)


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not a list of numbers, as in 1,2.5.") from None


def stacked(*flags: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Several decorators as one."""

    def decorate(function: Any) -> Any:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


# `eval` has these too.
loss_flags = stacked(
    click.option(
        "--of", multiple=True, metavar="NAME",
        help="What to differentiate or score.  [default: the first floating-point output]",
    ),
    click.option(
        "--loss", multiple=True, metavar="[OUTPUT=][WEIGHT*]LOSS",
        help=f"{_LOSSES}. May be repeated.",
    ),
    click.option(
        "--class-axis", type=int, metavar="N",
        help="The axis of the classes.  [default: a last Softmax's, else -1 to rank 3, or 1]",
    ),
    click.option(
        "--class-weights", metavar="X,...", callback=_numbers,
        help="How much each class counts.",
    ),
    click.option(
        "--label-smoothing", type=float, default=StepOptions.label_smoothing, metavar="X",
        help="The share of a label that is spread over all classes.",
    ),
)  # fmt: skip


def step_flags(optimizer: str | None) -> Callable[[Any], Any]:
    return stacked(
        click.option(
            "--wrt", multiple=True, metavar="GLOB",
            help="What to differentiate by. May be repeated.  [default: the trainable weights]",
        ),
        click.option("--freeze", multiple=True, metavar="GLOB", help="What to leave out of --wrt."),
        loss_flags,
        click.option(
            "--optimizer", type=click.Choice(OPTIMIZERS), default=optimizer, show_default=True,
            help="How the weights are updated.",
        ),
        click.option("--momentum", type=float, metavar="X", help="The momentum of sgd."),
        click.option(
            "--weight-decay", type=float, metavar="X", help="[default: 0.01 for adamw, else 0]"
        ),
        click.option("--clip-norm", type=float, metavar="X", help="Limit the gradients' norm."),
        click.option(
            "--seed", type=int, default=StepOptions.seed, metavar="N",
            help="Seeds all that is random.",
        ),
        click.option(
            "--freeze-statistics", is_flag=True,
            help="Batch normalization stays in inference mode, while dropout trains.",
        ),
        click.option(
            "--recompute", is_flag=True,
            help="Keep fewer activations, and compute them again on the way back.",
        ),
        click.option(
            "--precision", type=click.Choice(PRECISIONS), default=StepOptions.precision,
            show_default=True,
            help="Of the layers' products. Weights, sums and the optimizer stay as they are.",
        ),
    )  # fmt: skip
