"""The process that holds an engine: `python worker.py ENGINE`. It needs NumPy, and not Legato.

It answers each line of JSON on its input with one on its output, after a first with its version.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any


def _users(file: str) -> tuple[str, Callable[..., Any]]:
    sys.path[0] = os.path.dirname(file)
    names = runpy.run_path(file, run_name="engine")
    if not callable(names.get("run")):
        raise TypeError("it has no function run(path, feeds)")
    return str(names.get("__version__", "")), lambda path, feeds, _: names["run"](path, feeds)


def _serve(run: Callable[..., Any], request: dict[str, Any]) -> None:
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


def main(engine: str) -> None:
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the engine, and what it starts, get neither
    os.dup2(2, 1)

    def answer(**fields: Any) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        import adapters

        adapters.die_with_parent()
        del sys.modules["adapters"]  # a user's engine may have a module of that name
        version, run = adapters.ADAPTERS.get(engine, lambda: _users(engine))()
    except BaseException as error:
        return answer(**_described(error))
    answer(version=version)
    for line in requests:
        try:
            _serve(run, json.loads(line))
        except BaseException as error:  # as a panic in Rust is
            answer(**_described(error))
        else:
            answer()


if __name__ == "__main__":
    main(sys.argv[1])
