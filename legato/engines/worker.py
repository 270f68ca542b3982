"""The process that holds an engine: `python worker.py ENGINE`. It needs NumPy, and not Legato.

It answers each pickled request on its input with a pickled reply on its output, after a greeting
with its version.
"""

from __future__ import annotations

import functools
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from typing import Any

PICKLE_PROTOCOL = 5  # which writes an array without copying it


def _users(file: str) -> tuple[str, Callable[..., Any]]:
    sys.path[0] = os.path.dirname(file)
    names = runpy.run_path(file, run_name="engine")
    if not callable(names.get("run")):
        raise TypeError("it has no function run(path, feeds)")
    return str(names.get("__version__", "")), lambda path, feeds, _: names["run"](path, feeds)


def _through_files(run: Callable[..., Any], **request: Any) -> None:
    """Another interpreter's NumPy may not read our pickled arrays, but each reads an `.npz`."""
    import numpy as np

    with np.load(request["feeds"]) as file:
        feeds = {name: file[f"arr_{index}"] for index, name in enumerate(request["inputs"])}
    results = run(request["model"], feeds, request["outputs"])
    if not isinstance(results, (list, tuple)):
        raise TypeError(f"run() must return a list of arrays, not {type(results).__name__}")
    np.savez(request["results"], *map(np.asarray, results))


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
        del sys.modules["adapters"]  # a user's engine may have a module of that name
        if engine == adapters.ORACLE:
            version, serve = adapters.oracle()
        else:
            version, run = adapters.ADAPTERS.get(engine, lambda: _users(engine))()
            serve = functools.partial(_through_files, run)
    except BaseException as error:
        return answer(**_described(error))
    answer(version=version)
    while requests.peek():
        answer(**_reply(serve, pickle.load(requests)))


if __name__ == "__main__":
    main(sys.argv[1])
