"""`legato bench`."""

from collections.abc import Sequence
from pathlib import Path

import click

from legato.cli import feeds, options
from legato.cli.output import Result, table
from legato.errors import about


@options.command(example="legato bench model.onnx --dim batch=8 --threads 2")
@options.model
@feeds.input_flags
@feeds.threads
@click.option(
    "--rounds", type=click.IntRange(min=1), default=7, show_default=True, metavar="N",
    help="How often the two take turns.",
)  # fmt: skip
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=1.5, show_default=True, metavar="X",
    help="How long each runs in all.",
)  # fmt: skip
def bench(
    model: Path,
    inputs: Sequence[str],
    dims: dict[str, int],
    threads: int | None,
    rounds: int,
    seconds: float,
) -> Result:
    """Time a model beside onnxruntime."""
    import legato
    from legato.conformance.timing import benchmark
    from legato.inspection.arrays import signature

    source = legato.load(model)
    given = feeds.find_feeds(source, inputs, dims)
    with about(source.source):
        measured = benchmark(source.module, given, threads, rounds, seconds)

    times = {name: each.summary() for name, each in measured.times.items()}
    header = ("ms", "median", "fastest round", "slowest round", "first result")
    rows = [(name, *(round(1000 * t, 3) for t in each.values())) for name, each in times.items()]
    ratios, ratio, text = measured.ratios, measured.ratio, table(header, rows)
    if ratios:
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds"
        text += f"\nLegato takes {ratio:.2f} of onnxruntime's time ({spread}; "
        text += f"threads: {measured.threads})"
    data = {"inputs": signature(given), "threads": measured.threads, "rounds": rounds}
    return Result(data | {"seconds": times, "ratio": ratio}, text)
