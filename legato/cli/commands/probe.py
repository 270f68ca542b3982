"""`legato probe`."""

from pathlib import Path
from typing import Any

import click

from legato.cli import options
from legato.cli.output import Result
from legato.messages import some


@options.command(example="legato probe my_board.py -o my_board.toml")
@click.argument("engine", metavar="ENGINE")
@options.out(help="The target file to write.")
@options.engine_settings
@options.name_list("--only", "OP,...", "Try no other ops, and take them to work.")
@click.option("--extends", metavar="T", help="Try only what this target accepts, and add to it.")
@options.rtol
def probe(engine: str, out: Path, **flags: Any) -> Result:
    """Write a target from what an engine gets right.

    ENGINE is onnxruntime, openvino, opencv, tract, mnn, onnxruntime-web, litert, qnn, rknn, or a
    Python file with run(path, feeds). After an interruption, the same command resumes.
    """
    import legato
    from legato.cli.progress import Display
    from legato.frontends.atomic import require_writable
    from legato.frontends.extensions import TARGET, require_extension

    require_writable(out)
    require_extension(out, TARGET)
    journal = out.with_name(f"{out.name}.journal")
    with Display() as shown:
        found = legato.probe(engine, **flags, progress=shown, journal=journal)
    found.save(out)
    journal.unlink(missing_ok=True)
    lines = [
        f"{found.engine}: opset {found.opset}, IR version {found.ir_version}, {found.runs} runs",
        f"{len(found.ops)} ops work, these not always: {some(list(found.faults), 8) or 'none'}",
        f"always refused or wrong: {some(found.denied, 8) or 'none'}",
        f"wrote {out}",
    ]
    data = {key: value for key, value in vars(found).items() if key != "text"}
    return Result(data | {"output": out}, "\n".join(lines))
