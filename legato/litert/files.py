"""Saving a `.tflite` file, which takes its name only once LiteRT has loaded it."""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from legato.engines.process import Engine, EngineError
from legato.errors import LegatoError, UnsupportedError
from legato.frontends.arrays import write_arrays
from legato.frontends.atomic import atomic_write, is_special, require_writable
from legato.frontends.files import require_litert
from legato.frontends.ledger import require_unread
from legato.ir import Module
from legato.legalize.targets.target import Target
from legato.legalize.targets.target_file import find_target
from legato.litert.driver import state_of, translated, without_defaults
from legato.litert.examples import examples
from legato.litert.flatbuffer import Flatbuffer
from legato.messages import file_size

_loading = threading.Lock()


@dataclass(frozen=True)
class Written:
    builtins: dict[str, int]  # how many nodes of each, the commonest first
    size: int  # in bytes
    state: Path | None = None  # the file with the first values of a training step's state

    def as_json(self) -> dict[str, object]:
        state = {} if self.state is None else {"state": self.state}
        return {"builtins": self.builtins, "bytes": self.size, **state}

    def __str__(self) -> str:
        text = f"{sum(self.builtins.values()):,} LiteRT ops, {file_size(self.size)}"
        return text if self.state is None else f"{text}; its first state is in {self.state}"


def save(module: Module, path: Path) -> Written:
    """LiteRT has no defaults, so those of a training step's state go to a file beside it."""
    require_litert()
    require_unread(path, module.weight_files)
    if is_special(path):
        raise LegatoError(f"cannot write {path}: LiteRT must load it, so it needs a regular file")
    state, beside = state_of(module.graph), path.with_suffix(".state.npz")
    if state:
        require_writable(beside)
    try:
        written = write(without_defaults(module, state), path, find_target("litert"), _load)
    except EngineError as error:
        text = f"{path} is not written, since LiteRT does not load it: {error}"
        if not all(x.is_static for x in module.graph.inputs):
            text += "\n  If the model takes only some sizes of a symbolic axis, fix one by --dim"
        raise UnsupportedError(text) from None
    if not state:
        return written
    write_arrays(beside, state)
    return replace(written, state=beside)


def write(module: Module, path: Path, target: Target, load: Callable[[Path], None]) -> Written:
    """A module without defaults, at the first stored sizes at which `load` raises no error."""
    graph, errors = translated(module, target), []
    metadata = {entry.key: entry.value for entry in module.header.metadata_props}
    for example in examples(module, graph):
        try:
            with atomic_write(path) as file:
                size = sum(map(file.write, Flatbuffer(graph, example, metadata).chunks()))
                file.flush()
                load(Path(file.name))
        except EngineError as error:
            errors.append(error)
        else:
            names = Counter(node.op_type for node in graph.walk() if node.op != "Constant")
            return Written(dict(names.most_common()), size)
    raise errors[-1]


@functools.cache
def _loader() -> Engine:
    """One process serves all files, and ends with Legato."""
    return Engine("litert")


def _load(path: Path) -> None:
    with _loading:
        _loader().load(path)
