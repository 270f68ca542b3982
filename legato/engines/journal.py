"""An engine that remembers its answers, so that a probe can resume and runs no model twice."""

import base64
import hashlib
import io
import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from legato.engines.process import Answer, Engine, EngineError
from legato.errors import LegatoError
from legato.ir import Arrays, Module
from legato.legalize.placement import placement

_MARK = b"legato probe journal 1 "


class JournaledEngine(Engine):
    """The file has a line that names the engine, and then a line of JSON for each answer."""

    def __init__(self, *engine: Any, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(*engine)
        self.path = None if path is None else Path(path)
        self.answers: dict[str, dict[str, Any]] = {}  # by a hash of the model and its inputs

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            if self.path is not None:
                self._resume(self.path)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _resume(self, path: Path) -> None:
        """The answers of another engine, or of another version of it, are dropped."""
        code = b"" if self.is_built_in else Path(self.name).read_bytes()
        identity = [self.title, self.python, self.time_limit, hashlib.sha256(code).hexdigest()]
        heading = _MARK + json.dumps(identity).encode() + b"\n"
        try:
            held = path.read_bytes() if path.exists() else b""
            if not _MARK.startswith(held[: len(_MARK)]):
                raise LegatoError(f"{path} is not a probe's journal; move it away")
            if not held.startswith(heading):
                path.write_bytes(heading)
                return
            os.truncate(path, held.rindex(b"\n") + 1)  # an interruption may have cut a line
            self.answers = dict(map(json.loads, held.split(b"\n")[1:-1]))
        except OSError as error:
            raise LegatoError(f"cannot keep a journal in {path}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise LegatoError(f"the journal {path} is damaged; delete it to start anew") from None

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        """What runs only on another engine, or only in a simulator, counts as refused."""
        results = super().run(module, feeds)
        if self.on_cpu and (self.falls_back or any(node.is_custom for node in self.on_cpu)):
            raise EngineError(placement(self.on_cpu))
        return results

    def _call(self, folder: str, model: Path, feeds: Arrays, outputs: list[str]) -> Answer:
        digest = hashlib.sha256(model.read_bytes() + (b"" if outputs else b"only loaded"))
        for x in feeds.values():
            digest.update(f"{x.dtype}{x.shape}".encode() + x.tobytes())
        if (key := digest.hexdigest()[:32]) not in self.answers:
            self.answers[key] = self._fresh_answer(folder, model, feeds, outputs)
            if self.path is not None:
                with self.path.open("a", encoding="utf-8", newline="\n") as file:
                    print(json.dumps([key, self.answers[key]]), file=file)
        if "error" in (answer := self.answers[key]):
            raise EngineError(answer["error"])
        return [np.load(io.BytesIO(base64.b64decode(y))) for y in answer["outputs"]], answer["cpu"]

    def _fresh_answer(
        self, folder: str, model: Path, feeds: Arrays, outputs: list[str]
    ) -> dict[str, Any]:
        try:
            results, on_cpu = super()._call(folder, model, feeds, outputs)
        except EngineError as error:
            return {"error": str(error)}
        return {"outputs": list(map(_as_text, results)), "cpu": on_cpu}


def _as_text(y: np.ndarray) -> str:
    np.save(buffer := io.BytesIO(), y)
    return base64.b64encode(buffer.getvalue()).decode()
