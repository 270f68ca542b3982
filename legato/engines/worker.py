"""The process that holds an engine: `python worker.py ENGINE`. It needs NumPy, and not Legato.

It answers each pickled request on its input with a pickled reply on its output, after a greeting
with its version.
"""

from __future__ import annotations

import functools
import gc
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from typing import Any

PICKLE_PROTOCOL = 5  # which writes an array without copying it


def _users(file: str) -> tuple[str, Callable[..., Any]]:
    from adapters import Placed

    del sys.modules["adapters"]  # a user's engine may have a module of that name
    sys.path[0] = os.path.dirname(file)
    names = runpy.run_path(file, run_name="engine")
    if not callable(names.get("run")):
        raise TypeError("it has no function run(path, feeds)")

    def run(path: str, feeds: dict[str, Any], outputs: list[str]) -> Any:
        results = names["run"](path, feeds)
        if not (callable(names.get("nodes_on_cpu")) and isinstance(results, (list, tuple))):
            return results
        return Placed(results, [("", str(name)) for name in names["nodes_on_cpu"]()])

    return str(names.get("__version__", "")), run


def _through_files(run: Callable[..., Any], **request: Any) -> list[tuple[Any, ...]] | None:
    """Another interpreter's NumPy may not read our pickled arrays, but each reads an `.npz`.

    Returns the nodes that were left to the CPU, if the engine tells.
    """
    import numpy as np

    with np.load(request["feeds"]) as file:
        feeds = {name: file[f"arr_{index}"] for index, name in enumerate(request["inputs"])}
    results = run(request["model"], feeds, request["outputs"])
    if not isinstance(results, (list, tuple)):
        raise TypeError(f"run() must return a list of arrays, not {type(results).__name__}")
    np.savez(request["results"], *map(np.asarray, results))
    return getattr(results, "on_cpu", None)


def _described(error: BaseException) -> dict[str, Any]:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return {"error": text, "is_missing": isinstance(error, ImportError)}


def _reply(serve: Callable[..., Any], request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": serve(**request)}
    except BaseException as error:  # as a panic in Rust is
        return _described(error)


def main(engine: str) -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the engine, and what it starts, get neither
    os.dup2(2, 1)

    def answer(**fields: Any) -> None:
        pickle.dump(fields, answers, PICKLE_PROTOCOL)
        answers.flush()

    try:
        import adapters

        adapters.die_with_parent()
        if engine == adapters.ORACLE:
            version, serve = adapters.oracle()
        else:
            version, run = adapters.ADAPTERS.get(engine, lambda: _users(engine))()
            serve = functools.partial(_through_files, run)
    except BaseException as error:
        return answer(**_described(error))
    answer(version=version)

    def answer_all() -> None:
        while requests.peek():
            answer(**_reply(serve, pickle.load(requests)))

    if engine not in adapters.NPUS or not hasattr(os, "fork"):
        return answer_all()
    # A fork does the work, so that a crash costs only another fork, and not a new start.
    gc.freeze()  # or the collector would have each fork copy all of the toolchain's objects
    while fork := os.fork():
        if not (status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])):
            return
        answer(crash=status)
    adapters.die_with_parent()
    answer_all()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
