"""A model's error and speed on onnxruntime and this CPU, with the fusions that users get."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from legato.comparing.oracle import foreign_errors, serialized
from legato.engines.adapters import StockSession
from legato.frontends import files
from legato.ir import Arrays, Module, needed
from legato.quantizer.measuring import Run, Yardstick

_SECONDS = 0.2  # the least that is spent on the runs


@contextmanager
def _running(module: Module) -> Iterator[Run]:
    """Without the inputs that no output needs, since the samples may lack them."""
    graph = module.graph
    used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
    inputs = [x for x in graph.inputs if x in used or x.default is not None]
    module = replace(module, graph=replace(graph, inputs=inputs))
    names = {str(x.name) for x in inputs}
    with foreign_errors(), serialized(module, files.INLINE_LIMIT) as model:
        session = StockSession(model, 1, optimized=True)
        yield lambda feeds: [*session.run({k: feeds[k] for k in names & feeds.keys()}).values()]


def run_errors(module: Module, yardstick: Yardstick) -> dict[str, float]:
    with _running(yardstick.measurable(module)) as run:
        return yardstick.errors(run)


def run_time(module: Module, feeds: Arrays) -> float:
    """The mean run on one thread, in seconds of CPU time, which other processes hardly disturb."""
    with _running(module) as run:
        run(feeds)
        start, runs = time.thread_time(), 0
        while (spent := time.thread_time() - start) < _SECONDS:
            run(feeds)
            runs += 1
    return spent / runs
