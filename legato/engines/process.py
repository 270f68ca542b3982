"""An engine in a process of its own, so that a crash or a hang is a finding and not the end."""

import contextlib
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from legato.engines.adapters import ADAPTERS, NPUS
from legato.engines.worker import PICKLE_PROTOCOL
from legato.errors import LegatoError, UnsupportedError
from legato.frontends import files, writer
from legato.ir import Arrays, DType, Module, Tensor, dtypes
from legato.legalize.placement import CpuNode
from legato.lowerings.typed import typed_tensors
from legato.messages import suggestion

# A run's outputs, and the ops and names of the nodes that it left to the CPU, if the engine tells.
Answer = tuple[list[np.ndarray], list[tuple[Any, ...]] | None]

TIME_LIMIT = 120.0  # seconds, to load and run one model
PASSABLE = dtypes.ORDINARY - {dtypes.BFLOAT16}  # what NumPy has by itself
_LEAST_TO_START = 60.0
_PACKAGES = {  # the others have their own names
    "opencv": "opencv-python-headless",
    "litert": "ai-edge-litert",
    "mnn": "MNN",
    "qnn": "onnxruntime-qnn",
}


class EngineError(UnsupportedError):
    """The engine refused a model, crashed on it, or took too long."""


class TimeLimitError(EngineError):
    """It took too long."""


def checked_time_limit(seconds: float | None) -> float:
    if seconds is not None and not 0 < seconds < math.inf:
        raise LegatoError(f"--time-limit must be a positive number of seconds, not {seconds}")
    return seconds or TIME_LIMIT


class Worker:
    """A process that runs `worker.py`. It ends with `stop`, with this object, or with Legato."""

    def __init__(self, engine: str, python: str = sys.executable) -> None:
        self._process = subprocess.Popen(
            [python, str(Path(__file__).with_name("worker.py")), engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _end, self._process, os.getpid())

    @property
    def is_running(self) -> bool:
        """Never in a fork of the process that started it, which cannot wait for it."""
        return self._process.poll() is None

    def ask(self, request: dict[str, Any] | None, seconds: float | None = None) -> dict[str, Any]:
        """Its reply, or without a request its greeting. A crash or a hang stops it."""
        process: Any = self._process
        is_late = threading.Event()  # Windows' clock is too coarse to tell that afterwards

        def give_up() -> None:
            is_late.set()
            _kill(process)

        watchdog = threading.Timer(seconds or 0, give_up)
        try:
            if seconds:
                watchdog.start()
            if request is not None:
                pickle.dump(request, process.stdin, PICKLE_PROTOCOL)
                process.stdin.flush()
            if process.stdout.peek()[:1] != pickle.PROTO:  # it has ended, or is no worker
                raise EOFError
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            if is_late.is_set():
                raise TimeLimitError(f"it gave no answer in {seconds:g} s") from None
            raise _crash(process.returncode) from None
        except BaseException:  # its late reply must not be taken for that to the next request
            self.stop()
            raise
        finally:
            watchdog.cancel()


def _crash(status: int) -> EngineError:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return EngineError(f"it crashed ({cause})")


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started."""
    with contextlib.suppress(OSError):
        if os.name == "posix" and process.returncode is None:  # else its id may be another's
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork leaves its parent's worker alone
        with contextlib.suppress(OSError), process:  # which closes the pipes and waits
            _kill(process)


class Engine:
    """A built-in engine or a user's file. Use it in a `with`, which ends its process."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        python: str | os.PathLike[str] | None = None,
        time_limit: float | None = None,
    ) -> None:
        self.name, self.version = os.fspath(name), ""
        self.is_built_in = self.name in ADAPTERS
        if not self.is_built_in and not os.path.isfile(self.name):
            choices = [] if self.name.endswith(".py") else [*ADAPTERS, "FILE.py"]
            raise LegatoError(f"there is no engine '{self.name}'{suggestion(self.name, choices)}")
        self.python = sys.executable if python is None else os.fspath(python)
        self.time_limit = checked_time_limit(time_limit)
        self.precision: DType = dtypes.FLOAT16 if self.name in NPUS else dtypes.FLOAT64  # at best
        self.falls_back = self.name == "qnn"  # whether another engine runs what it leaves
        self.rescales_roughly = self.name == "litert"  # its kernels for codes, by a few bits
        self.on_cpu: list[CpuNode] | None = None  # in the last run, if the engine tells
        self._worker: Worker | None = None

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".strip()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            self._worker.stop()

    def _start(self) -> Worker:
        engine = self.name if self.is_built_in else os.path.abspath(self.name)
        if shutil.which(self.python) is None:
            raise LegatoError(f"--engine-python: there is no program '{self.python}'")
        self._worker = worker = Worker(engine, self.python)
        try:
            greeting = worker.ask(None, max(self.time_limit, _LEAST_TO_START))
        except EngineError as error:
            raise LegatoError(f"engine '{self.name}' did not start: {error}") from None
        if "error" in greeting:
            worker.stop()
            raise LegatoError(self._unavailable(greeting))
        self.version = greeting["version"]
        return worker

    def _unavailable(self, greeting: dict[str, Any]) -> str:
        text = f"engine '{self.name}' did not start: {greeting['error']}"
        if not (greeting["is_missing"] and self.is_built_in):
            return text
        if self.name == "rknn":  # whose pins would break Legato's own environment
            remedy = "Install rknn-toolkit2 in an environment of its own, as docs/npus.md shows"
            return f"{text}\n  {remedy}, and name its interpreter by --engine-python"
        tool, other = "pip", "name an interpreter that has it by --engine-python"
        if self.name == "onnxruntime-web":
            tool, other = "npm", "put the folder node_modules that has it on NODE_PATH"
        return f"{text}\n  Run `{tool} install {_PACKAGES.get(self.name, self.name)}`, or {other}"

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        """The outputs by name, in the dtypes that the model gives them."""
        self.on_cpu = None
        module, types = _with_typed_outputs(module, feeds)
        given = {str(x.name): feeds[x.name] for x in module.graph.inputs if x.name in feeds}
        for name, x in given.items():
            if x.dtype not in PASSABLE:
                raise EngineError(f"input '{name}' is {x.dtype}, which NumPy cannot hand over")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            results, on_cpu = self._call(folder, *self.saved(module, given, folder), list(types))
        if len(results) != len(types):
            raise EngineError(f"it gave {len(results)} outputs for {len(types)}")
        if on_cpu is not None:
            self.on_cpu = [CpuNode(*each).within(module) for each in on_cpu]
        return {name: _as_declared(y, types[name]) for name, y in zip(types, results)}

    def saved(self, module: Module, feeds: Arrays, folder: str) -> tuple[Path, Arrays]:
        """The file that the engine is handed, and what that is fed."""
        is_large = files.weight_bytes(module.graph) > files.INLINE_LIMIT
        files.save_module(module, path := Path(folder, "model.onnx"), is_large)
        return path, feeds

    def load(self, model: Path) -> None:
        """Ask for no outputs, of an engine that then only loads the file."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self._call(folder, model, {}, [])

    def _call(self, folder: str, model: Path, feeds: Arrays, outputs: list[str]) -> Answer:
        paths = {key: os.path.join(folder, f"{key}.npz") for key in ("feeds", "results")}
        paths["model"] = os.path.abspath(model)
        np.savez(paths["feeds"], *feeds.values())
        worker = self._worker if self._worker and self._worker.is_running else self._start()
        request = paths | {"inputs": list(feeds), "outputs": outputs}
        reply = worker.ask(request, self.time_limit)
        if "crash" in reply:  # of a fork, which an earlier model may have damaged
            reply = worker.ask(request, self.time_limit)
        if "crash" in reply:
            raise _crash(reply["crash"])
        if error := reply.get("error"):
            raise EngineError(f"it refused: {_shortened(error.replace(folder, ''))}")
        try:
            with np.load(paths["results"]) as file:
                return [file[name] for name in file], reply["result"]
        except ValueError:
            raise EngineError("it gave an output that is no array of numbers") from None


def _shortened(message: str) -> str:
    """Without places in the engine's source. Its end tends to hold the cause."""
    text = re.sub(r"(Exception from |at )?\S+\.(cc|cpp|h|hpp|rs):\d+:? ?", "", message)
    return text if len(text) <= 300 else f"...{text[-297:]}"


def _with_typed_outputs(module: Module, feeds: Arrays) -> tuple[Module, dict[str, Tensor]]:
    """Several engines need them declared, and a piece of a model has no types."""
    outputs = module.graph.outputs
    types = {str(y.name): y.tensor for y in outputs}
    if all(y.known_dtype is not None for y in types.values()):
        return module, types
    typed = typed_tensors(module, {name: np.shape(x) for name, x in feeds.items()})
    types = {name: typed.get(name, y) for name, y in types.items()}
    declared = [
        y._replace(declared=y.declared or writer.value_info(name, types[name]))
        for y, name in zip(outputs, types)
    ]
    return replace(module, graph=replace(module.graph, outputs=declared)), types


def _as_declared(y: np.ndarray, declared: Tensor) -> np.ndarray:
    """Engines differ in their widths of number, and in how they hand back a single one."""
    if y.size == 1 and declared.known_shape is not None:
        y = y.reshape((1,) * declared.rank)
    if declared.known_dtype not in dtypes.ORDINARY or y.dtype.kind not in "biuf":
        return y
    with np.errstate(all="ignore"):
        cast = y.astype(declared.dtype)
    return cast if declared.is_float or np.array_equal(cast, y) else y
