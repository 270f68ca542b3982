"""`legato generate`."""

from pathlib import Path
from typing import Any

import click

from legato.cli import feeds, options, output
from legato.cli.compiling import hide_compile_progress
from legato.cli.output import Result


@options.command(example='legato generate smollm/model.onnx --prompt "Who are you?"')
@options.model
@click.option(
    "--prompt", required=True, metavar="TEXT", help="The question, or the text to go on from."
)
@click.option("--system", metavar="TEXT", help="A system message, in place of the template's own.")
@click.option("--raw", is_flag=True, help="Leave out the model's chat template.")
@click.option("--max-new-tokens", type=int, metavar="N", help="[default: 256]")
@click.option(
    "--temperature", type=float, default=0, metavar="X",
    help="Sample the tokens.  [default: 0, which takes the likeliest]",
)  # fmt: skip
@click.option(
    "--top-p", type=float, default=1, metavar="X",
    help="Sample among the likeliest tokens that together have this probability.",
)  # fmt: skip
@click.option("--seed", type=int, metavar="N", help="Sample the same tokens each time.")
@click.option(
    "--tokenizer", type=options.FILE, metavar="FILE",
    help="A tokenizer.json.  [default: the model's own, or the one beside it]",
)  # fmt: skip
@feeds.threads
def generate(model: Path, prompt: str, **flags: Any) -> Result:
    """Stream a language model's answer."""
    from legato.api.generating import GenerateOptions, answer
    from legato.errors import warn

    is_streamed = not click.get_current_context().params["as_json"]
    found = answer(model, prompt, GenerateOptions(**flags), _show if is_streamed else None)
    if is_streamed:
        output.stream("\n")
    if found.caveat:
        warn(found.caveat)
    return Result({key: value for key, value in found._asdict().items() if key != "caveat"}, "")


def _show(piece: str) -> None:
    hide_compile_progress()
    output.stream(piece)
