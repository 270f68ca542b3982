"""The ways to run a model: Legato's runtime, and the oracles that it is held to."""

import contextlib
import ctypes
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from legato.errors import LegatoError, LegatoWarning, ModelError, UnsupportedError
from legato.frontends import files, writer
from legato.frontends.arrays import Arrays
from legato.ir import Module, dtypes
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets import onnxruntime_kernels
from legato.legalize.targets.peculiarities import pads_itself
from legato.legalize.targets.target_file import find_target
from legato.runtime.program import Program


class Runner(Protocol):
    def run(self, module: Module, feeds: Arrays) -> Arrays: ...


class Runtime:
    def run(self, module: Module, feeds: Arrays) -> Arrays:
        program = Program(module)
        return dict(zip(program.outputs, program.run(feeds, list(program.outputs))))


class OracleError(UnsupportedError):
    """onnxruntime or onnx.reference refused a model, or failed on it."""


@contextlib.contextmanager
def _foreign_errors() -> Iterator[None]:
    try:
        yield
    except (LegatoError, MemoryError):
        raise
    except Exception as error:  # theirs share no base class
        # Without the status code, and the place in onnxruntime's source.
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ", "", str(error))
        raise OracleError(" ".join(text.split())[:300] or type(error).__name__) from error


class StockSession:
    """onnxruntime on the CPU. As an oracle, it runs the nodes as they are, without its rewrites."""

    def __init__(self, module: Module, threads: int = 0, optimized: bool = False) -> None:
        with _foreign_errors():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, threads
            if not optimized:
                options.graph_optimization_level = (
                    onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                )
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            with _serialized(module) as model:
                self.session = onnxruntime.InferenceSession(
                    model, options, ["CPUExecutionProvider"], enable_fallback=False
                )
        self.names = [y.name for y in self.session.get_outputs()]
        ends = (*self.session.get_inputs(), *self.session.get_outputs())
        self._is_beyond_numpy = any(re.search("bfloat16|float8", x.type) for x in ends)

    def run(self, feeds: Mapping[str, Any]) -> Arrays:
        with _foreign_errors():
            if not self._is_beyond_numpy:
                return dict(zip(self.names, self.session.run(None, feeds)))
            from onnxruntime import OrtValue

            wrap = OrtValue.ortvalue_from_numpy_with_onnx_type
            values = {name: wrap(x, dtypes.to_onnx(x.dtype)) for name, x in feeds.items()}
            results = self.session.run_with_ort_values(None, values)
            return dict(zip(self.names, map(_unwrapped, results)))


def _unwrapped(value: Any) -> np.ndarray:
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtypes.from_onnx(value.element_type())).reshape(value.shape())


@contextlib.contextmanager
def _serialized(module: Module) -> Iterator[bytes | str]:
    """A model too large for one message goes through a file."""
    if files.weight_bytes(module.graph) <= files.INLINE_LIMIT:
        yield writer.write_model(module).SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        files.save_module(module, path := Path(folder, "model.onnx"), external_data=True)
        yield str(path)


def for_onnxruntime(module: Module) -> tuple[Module, str]:
    """The model as onnxruntime can load it, and what was done to it."""
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        legal, report = carry_out(module, plan(module, find_target("onnxruntime")))
    changes = []
    if module.opset > onnxruntime_kernels.NEWEST_OPSET:
        changes.append(f"converted down from opset {module.opset} to {legal.opset}")
    if report.rewritten:
        changes.append(f"legalized ({', '.join(rewrite.op for rewrite in report.rewritten)})")
    return legal, " and ".join(changes) or "written again at the lowest IR version that fits"


def on_onnxruntime(
    module: Module, feeds: Arrays, note: Callable[[str], object], **options: Any
) -> tuple[StockSession, Arrays]:
    """A session that has run the model, legalized only if it must be, and its results."""
    try:
        session = StockSession(module, **options)
        return session, session.run(feeds)
    except OracleError:
        legal, changes = for_onnxruntime(module)
    session = StockSession(legal, **options)
    results = session.run(feeds)
    note(f"onnxruntime refuses the model as it is, so it was {changes} for onnxruntime")
    return session, results


def on_reference(module: Module, feeds: Arrays) -> Arrays:
    with _foreign_errors(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(writer.write_model(module))
        results: Any = evaluator.run(None, feeds)
    arrays = (np.asarray(y) if isinstance(y, np.generic) else y for y in results)
    return dict(zip(evaluator.output_names, arrays))


class Oracle:
    """onnxruntime, or else onnx.reference. `name` and `notes` tell how it got its first answer."""

    def __init__(self) -> None:
        self.name = ""
        self.notes: list[str] = []

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        name, notes = "onnxruntime", list[str]()
        try:
            results = on_onnxruntime(module, feeds, notes.append)[1]
        except ModelError:
            raise
        except UnsupportedError as refusal:
            name, cause = "onnx.reference", " ".join(str(refusal).split())
            notes.append(f"onnx.reference answered, since onnxruntime cannot run it: {cause}")
            try:
                results = on_reference(module, feeds)
            except OracleError as error:
                lines = ["no oracle can run it:", f"onnxruntime: {cause}", f"{name}: {error}"]
                raise OracleError("\n  ".join(lines)) from error
        if not self.name:
            self.name, self.notes = name, notes
        return results


class CorrectedOracle(Oracle):
    """To judge other engines by, which may be right where onnxruntime's SAME padding is wrong."""

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        if any(map(pads_itself, module.graph.walk())):
            with contextlib.suppress(UnsupportedError):
                module = for_onnxruntime(module)[0]
        return super().run(module, feeds)
