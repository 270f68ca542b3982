"""What the commands share: the `command` decorator and the common options."""

import contextlib
import functools
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from legato.cli import output
from legato.cli.output import Result
from legato.frontends.ledger import inputs_guarded, note_input

# The layers below say what is wrong with a file, so click only completes its name.
FILE = click.Path(readable=False, path_type=Path)


def command(example: str) -> Callable[[Callable[..., Result]], click.Command]:
    """Make a command of a function that returns a `Result`, with --json, --debug and --rules."""

    def decorate(function: Callable[..., Result]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, rules: Sequence[Path], **arguments: Any) -> None:
            # Whatever else is printed, as by a user's rules, must not mix with the JSON.
            with (
                contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),
                inputs_guarded(),
            ):
                _load_rules(rules)
                if engine := arguments.get("engine"):  # whose file another process reads
                    note_input(Path(engine))
                result = function(**arguments)
            if as_json:
                output.print_json(result.data)
            elif result.text:
                output.show(result.text)
            click.get_current_context().exit(result.status)

        made = click.command(epilog=f"\b\nExample:\n{textwrap.indent(example, '  ')}")(run)
        made.params += [
            click.Option(
                ["--rules"], type=FILE, multiple=True, metavar="FILE.py",
                help="Run a Python file that registers lowerings or gradients.",
            ),
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON value."),
            click.Option(["--debug"], is_flag=True, expose_value=False, help="Show tracebacks."),
        ]  # fmt: skip
        return made

    return decorate


def _load_rules(paths: Sequence[Path]) -> None:
    if paths:
        from legato.lowerings.registry import load_rules

        for path in paths:
            load_rules(path)


def pairs(
    flag: str, name: str, metavar: str, help: str, read: Callable[[str], Any] = str
) -> Callable[[Any], Any]:
    """A repeatable option that gives a dict. `read` raises ValueError for a value that is none."""

    def parse(ctx: click.Context, param: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in given:
            key, _, spelled = text.rpartition("=")
            try:
                value = read(spelled) if key and spelled else None
            except ValueError:
                value = None
            if value is None:
                raise click.BadParameter(f"'{text}' is not {metavar}.")
            if found.setdefault(key, value) != value:
                raise click.BadParameter(f"'{key}' is given two values.")
        return found

    help += " May be repeated."
    return click.option(flag, name, multiple=True, metavar=metavar, callback=parse, help=help)


def size(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def refuse_misuse(misuses: Mapping[str, object]) -> None:
    """Raise the first message whose condition holds."""
    for message in (message for message, holds in misuses.items() if holds):
        raise click.UsageError(message, click.get_current_context())


def names(ctx: click.Context, param: click.Parameter, given: Sequence[str]) -> list[str] | None:
    """The callback of a repeatable option that takes NAME,NAME,..."""
    found = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if given and not found:
        raise click.BadParameter("it names nothing.")
    return found or None


def name_list(flag: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, multiple=True, metavar=metavar, callback=names, help=help)


def _complete_target(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
    from legato.legalize.targets.target_file import target_names

    built_in = [n for n in target_names() if n.startswith(start)]
    return built_in or [CompletionItem(start, type="file")]


def target(default: str | None, shown: str | bool = True) -> Callable[[Any], Any]:
    return click.option(
        "--target", default=default, show_default=shown, metavar="T",
        shell_complete=_complete_target, help="One that `legato targets` lists, or a FILE.toml.",
    )  # fmt: skip


def engine_settings(function: Any) -> Any:
    python = click.option(
        "--engine-python", metavar="PATH", help="An interpreter that has the engine and NumPy."
    )
    limit = click.option(
        "--time-limit", type=float, metavar="SECONDS",
        help="For the engine to run a model, or the oracle one with a Loop."
        "  [default: 120, in a probe 10]",
    )  # fmt: skip
    return python(limit(function))


def engine(purpose: str) -> Callable[[Any], Any]:
    names = (
        "onnxruntime, openvino, opencv, tract, mnn, onnxruntime-web, litert, qnn, rknn or a FILE.py"
    )
    option = click.option("--engine", metavar="E", help=f"{purpose}: {names}.")
    return lambda function: option(engine_settings(function))


def out(required: bool = True, help: str = "The file to write.") -> Callable[[Any], Any]:
    return click.option("-o", "--output", "out", type=FILE, required=required, help=help)


model = click.argument("model", type=FILE)
rtol = click.option(
    "--rtol", type=float, metavar="X", help="Allow this share of a tensor's magnitude."
)
atol = click.option("--atol", type=float, metavar="X", help="Allow this absolute error.")
opset = click.option("--opset", type=int, metavar="N", help="The opset to write.")
dims = pairs("--dim", "dims", "NAME=N", "The size of a symbolic dimension.", size)
