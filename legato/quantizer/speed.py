"""Whether quantizing has made the model faster, on onnxruntime and this CPU."""

import time

from legato.comparing.oracle import foreign_errors, serialized
from legato.engines.adapters import StockSession
from legato.frontends import files
from legato.ir import Arrays, Module

_RUNS, _SECONDS = 5, 0.2  # the least of each


def run_time(module: Module, feeds: Arrays) -> float:
    """The shortest run on one thread, in seconds."""
    with foreign_errors(), serialized(module, files.INLINE_LIMIT) as model:
        session, times = StockSession(model, 1, optimized=True), list[float]()
        while len(times) < _RUNS or sum(times) < _SECONDS:
            start = time.perf_counter()
            session.run(feeds)
            times.append(time.perf_counter() - start)
    return min(times)
