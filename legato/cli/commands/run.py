"""`legato run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from legato.cli import feeds, options
from legato.cli.output import Result
from legato.columns import table

_LONGEST_PROFILE = 30


@options.command(example="legato run model.onnx --input x=image.npy -o outputs.npz")
@options.model
@feeds.input_flags
@options.out(required=False, help="The .npz file to write the outputs to.")
@feeds.threads
@click.option("--profile", is_flag=True, help="Also print the time that each node takes.")
@click.option(
    "--dump", type=options.FILE, metavar="DIR",
    help="Write the graph after each pass, and the generated code, to a folder.",
)  # fmt: skip
def run(
    model: Path, inputs: Sequence[str], dims: dict[str, int], out: Path | None, threads: int | None,
    profile: bool, dump: Path | None,
) -> Result:  # fmt: skip
    """Run a model, and print each output's shape, dtype and range."""
    import legato
    from legato.frontends.arrays import write_arrays
    from legato.frontends.atomic import require_writable
    from legato.frontends.extensions import ARRAYS, require_extension
    from legato.inspection.arrays import signature, value_range

    source = legato.load(model)
    if out is not None:
        require_writable(out)
        require_extension(out, ARRAYS)
    session = legato.Session(source, threads)
    given = feeds.find_feeds(source, inputs, dims)
    results = dict(zip(session.output_names, session.run(None, given)))
    if dump is not None:
        from legato.api.dump import dump as write_dump

        write_dump(source.module, given, threads, dump)
    if out is not None:
        write_arrays(out, results)

    outputs = [entry | value_range(results[entry["name"]]) for entry in signature(results)]
    text = table(("output", "dtype", "shape", "range"), map(_row, outputs))
    data = {"inputs": signature(given), "outputs": outputs, "output": out}
    if profile:
        data["profile"], times = _profile(session.program, given)
        text += f"\n\n{times}"
    return Result(data, text if out is None else f"{text}\nwrote {out}")


def _profile(program: Any, given: Any) -> tuple[Any, str]:
    from legato.runtime.profile import profile

    rows = profile(program, given)
    total = sum(row.seconds for row in rows)
    cells = [
        (
            round(row.seconds * 1e3, 3), round(100 * row.seconds / (total or 1), 1),
            round(row.gflops) if row.gflops else "", row.op,
            f"{row.node} (+{len(row.fused)} fused)" if row.fused else row.node,
        )
        for row in rows[:_LONGEST_PROFILE]
    ]  # fmt: skip
    text = table(("ms", "%", "GFLOP/s", "op", "node"), cells)
    more = f"; --json lists all {len(rows)} nodes" if len(rows) > _LONGEST_PROFILE else ""
    data = [vars(row) | {"gflops": row.gflops} for row in rows]
    return data, f"{text}\n{total * 1e3:.3f} ms in kernels{more}"


def _row(output: dict[str, Any]) -> tuple[str, ...]:
    from legato.ir.dims import show

    ends = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in (output["min"], output["max"]))
    parts = [] if output["min"] is None else [" to ".join(dict.fromkeys(ends))]
    if output["nan"]:
        parts.append(f"{output['nan']} NaN")
    return output["name"], output["dtype"], show(output["shape"]), ", ".join(parts)
