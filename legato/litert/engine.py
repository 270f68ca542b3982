"""LiteRT as an engine. It takes no ONNX, so each model is written as `.tflite` for it."""

import os
import warnings
from pathlib import Path

from legato.engines.journal import JournaledEngine
from legato.engines.process import Engine, EngineError
from legato.errors import LegatoWarning, UnsupportedError
from legato.ir import Arrays, Graph, Module, dtypes
from legato.legalize.targets.target_file import find_target
from legato.litert import files
from legato.litert.driver import state_of, without_defaults

Location = str | os.PathLike[str]


class LiteRT(Engine):
    target = "litert"  # for which the models are legalized

    def __init__(
        self, name: str = "litert", python: Location | None = None, time_limit: float | None = None
    ) -> None:
        super().__init__(name, python, time_limit)
        self.precision, self._target = dtypes.FLOAT32, find_target(self.target)

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        """A file takes float32 in the place of bfloat16."""
        short = {name: x for name, x in feeds.items() if x.dtype == dtypes.BFLOAT16}
        wide = {name: x.astype(dtypes.FLOAT32) for name, x in short.items()}
        return super().run(module, feeds | wide)

    def saved(self, module: Module, feeds: Arrays, folder: str) -> tuple[Path, Arrays]:
        path = Path(folder, "model.tflite")
        try:
            with warnings.catch_warnings(action="ignore", category=LegatoWarning):
                files.write(without_defaults(module, feeds), path, self._target, self.load)
        except EngineError:
            raise
        except UnsupportedError as error:
            raise EngineError(" ".join(str(error).split())) from None
        return path, feeds


class ProbedLiteRT(JournaledEngine, LiteRT):
    """It gets every node that the writer has builtins for, whatever an earlier probe found."""

    target = "litert-builtins"


class WrittenFile(LiteRT):
    """It runs the file that a model was saved to. Only pieces of that model are written anew."""

    def __init__(self, module: Module, path: Path) -> None:
        super().__init__()
        self.path, self._ends = path.resolve(), _ends(module.graph)
        self._state = state_of(module.graph)
        stored = {x.name for x in module.graph.inputs if x.stored is not None}
        self._weights = stored - self._state.keys()

    def saved(self, module: Module, feeds: Arrays, folder: str) -> tuple[Path, Arrays]:
        if _ends(module.graph) != self._ends or not self._weights.isdisjoint(feeds):
            return super().saved(module, feeds, folder)
        return self.path, self._state | feeds


def _ends(graph: Graph) -> tuple[set[str | None], set[str | None]]:
    return {x.name for x in graph.inputs if x.stored is None}, {y.name for y in graph.outputs}


def engine_named(name: Location, python: Location | None, time_limit: float | None) -> Engine:
    """Any engine, of which only LiteRT needs a class of its own."""
    if name == "litert":
        return LiteRT("litert", python, time_limit)
    return Engine(name, python, time_limit)
