"""Times Legato beside onnxruntime, in alternating rounds, so that both meet the same load."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from legato.comparing.oracle import foreign_errors, legalized_if_refused, serialized
from legato.engines.adapters import StockSession
from legato.errors import UnsupportedError, warn
from legato.frontends import files
from legato.ir import Arrays, Module
from legato.runtime.program import Program

_SETTLING = 0.05  # seconds for the other's threads to stop spinning


class Benchmark(NamedTuple):
    """In seconds, by engine."""

    threads: int
    first: dict[str, float]  # from the loaded model to its first result
    rounds: dict[str, Sequence[float]]  # the usual run in each round


def benchmark(
    module: Module, requests: Sequence[Arrays], threads: int | None, rounds: int, seconds: float
) -> Benchmark:
    """`seconds` is how long each runs in all, beyond the one pass that a round must have."""
    feeds, start = requests[0], time.perf_counter()
    program = Program(module, threads)
    program.run(feeds)
    first = {"Legato": time.perf_counter() - start}
    runs: list[Callable[[Arrays], object]] = [program.run]

    def started(variant: Module) -> StockSession:
        """In this process, as Legato is, so that neither pays for passing arrays."""
        with foreign_errors(), serialized(variant, files.INLINE_LIMIT) as model:
            session = StockSession(model, program.resources.threads, optimized=True)
            session.run(feeds)
        return session

    try:
        start = time.perf_counter()
        runs.append(legalized_if_refused(module, started, warn).run)
        first["onnxruntime"] = time.perf_counter() - start
    except UnsupportedError as error:
        warn(f"only Legato is timed, since onnxruntime cannot run the model: {error}")
    for run, request in itertools.product(runs, requests):
        run(request)
    turns = [[_round(run, requests, seconds / rounds) for run in runs] for _ in range(rounds)]
    return Benchmark(program.resources.threads, first, dict(zip(first, zip(*turns))))


def _round(run: Callable[[Arrays], object], requests: Sequence[Arrays], seconds: float) -> float:
    """The mean run of the median pass over the requests."""
    time.sleep(_SETTLING)
    run(requests[-1])  # wakes its threads and warms the caches
    marks = [time.perf_counter()]
    while len(marks) < 2 or marks[-1] - marks[0] < seconds:
        for request in requests:
            run(request)
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks)) / len(requests)
