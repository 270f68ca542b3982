"""`legato bench`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import click

from legato.cli import feeds, options
from legato.cli.output import Result, note
from legato.columns import table
from legato.errors import about

_MOST_DIGITS = 18  # of a range whose length Python can tell


def _range(text: str) -> range:
    low, _, high = text.partition(":")
    if options.size(low) > options.size(high or low):
        raise click.BadParameter(f"in '{text}', the lower size must come first.")
    if len(high or low) > _MOST_DIGITS:
        raise ValueError(text)
    return range(int(low), int(high or low) + 1)


@options.command(example="legato bench model.onnx --dim batch=8 --dim sequence=4:256")
@options.model
@feeds.inputs
@options.pairs(
    "--dim", "dims", "NAME=N|NAME=LOW:HIGH", "The size of a symbolic dimension, or a range.", _range
)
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
    dims: dict[str, range],
    threads: int | None,
    rounds: int,
    seconds: float,
) -> Result:
    """Time a model beside onnxruntime."""
    import legato
    from legato.conformance.timing import benchmark
    from legato.inputs.generate import generate_series
    from legato.inspection.arrays import signature

    source = legato.load(model)
    varied = {name: [sizes[0], sizes[-1]] for name, sizes in dims.items() if len(sizes) > 1}
    if varied and not inputs:
        with about(source.source):
            requests = generate_series(source.module, dims)
        note(f"generated {len(requests)} requests of different sizes")
    else:
        requests = [feeds.find_feeds(source, inputs, {name: n[0] for name, n in dims.items()})]
    with about(source.source):
        threads, first, turns = benchmark(source.module, requests, threads, rounds, seconds)

    times = {
        name: {"median": median(t), "fastest": min(t), "slowest": max(t), "first": first[name]}
        for name, t in turns.items()
    }
    header = ("ms", "median", "fastest round", "slowest round", "first result")
    rows = [(name, *(round(1000 * t, 3) for t in each.values())) for name, each in times.items()]
    ratios = [ours / theirs for ours, theirs in zip(turns["Legato"], turns.get("onnxruntime", ()))]
    ratio, text = median(ratios) if ratios else None, table(header, rows)
    if ratios:
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds"
        text += f"\nLegato takes {ratio:.2f} of onnxruntime's time ({spread}; threads: {threads})"
    data = {"inputs": signature(requests[0]), "threads": threads, "rounds": rounds}
    data |= {"ranges": varied, "requests": len(requests)} if varied else {}
    return Result(data | {"seconds": times, "ratio": ratio}, text)
