"""The `legato` program: it finds the commands, and turns errors into messages and exit codes."""

import importlib
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from legato import __version__
from legato.cli import commands, output
from legato.cli.compiling import CompileProgress
from legato.errors import LegatoError, LegatoWarning

_EPILOG = """\b
Example:
  legato legalize model.onnx -o out.onnx --target onnxruntime

\b
Shell completion (or zsh_source, fish_source):
  eval "$(_LEGATO_COMPLETE=bash_source legato)"
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        return getattr(importlib.import_module(f"{commands.__name__}.{name}"), name)


@click.group(
    cls=_Commands, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def program() -> None:
    """Legalize, differentiate, run and fine-tune ONNX models.

    Exit status: 0 when done, 1 when results differ, 2 for bad usage, bad input, something
    unsupported or an internal error.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings(), CompileProgress():
        warnings.simplefilter("default", LegatoWarning)
        warnings.showwarning = lambda message, *_: output.note(f"warning: {message}")
        sys.exit(_run(arguments))


def _run(arguments: list[str]) -> int:
    try:
        return program.main(arguments, "legato", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        output.note(error.format_message())
        return 2
    except Exception as error:
        if "--debug" in arguments:
            output.note(traceback.format_exc())
        message = _explain(error)
        output.note(f"error: {message}")
        if "--json" in arguments:
            output.print_json({"error": message})
        return 130 if isinstance(error, click.Abort) else 2


def _explain(error: Exception) -> str:
    match error:
        case click.UsageError(ctx=click.Context(command_path=path)):
            return f"{error.format_message()} See '{path} --help'."
        case click.ClickException():
            return error.format_message()
        case click.Abort():
            return "interrupted"
        case LegatoError():
            return str(error)
        case MemoryError():
            return "there is not enough memory"
        case OSError(filename=str(file), errno=int(code)):
            return f"{file}: {os.strerror(code)}"
    cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return f"internal error ({cause}). This is a bug in Legato; --debug shows where it came from"
