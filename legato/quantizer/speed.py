"""Whether quantizing has made the model faster, on onnxruntime and this CPU."""

import time

from legato.comparing.oracle import foreign_errors, serialized
from legato.engines.adapters import StockSession
from legato.frontends import files
from legato.ir import Arrays, Module

_SECONDS = 0.2  # the least that is spent on the runs


def run_time(module: Module, feeds: Arrays) -> float:
    """The mean run on one thread, in seconds of CPU time, which other processes hardly disturb."""
    with foreign_errors(), serialized(module, files.INLINE_LIMIT) as model:
        session = StockSession(model, 1, optimized=True)
        session.run(feeds)
        start, runs = time.thread_time(), 0
        while (spent := time.thread_time() - start) < _SECONDS:
            session.run(feeds)
            runs += 1
    return spent / runs
