"""The oracle, which says what a model should give: onnxruntime, or else onnx.reference."""

import contextlib
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from legato.engines.adapters import ORACLE
from legato.engines.process import TIME_LIMIT, Engine, EngineError, TimeLimitError, Worker
from legato.errors import InputError, LegatoError, LegatoWarning, UnsupportedError
from legato.frontends import files, writer
from legato.ir import Arrays, Module, Node, dims
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.peculiarities import pads_itself
from legato.legalize.targets.target_file import find_target
from legato.lowerings import functions
from legato.lowerings.registry import has_user_lowering, has_user_rules

Outcome = TypeVar("Outcome")

_LARGEST_MESSAGE = 2**24  # bytes of weights. More go quicker through a file, which is mapped.
_thread = threading.local()  # each has its own worker, since a worker dies with its thread


class OracleError(UnsupportedError):
    """onnxruntime or onnx.reference refused a model, or failed or crashed on it."""


class Oracle:
    """Its attributes tell how it got its first answer.

    If the engine that it `judges` is onnxruntime too, both round a product's activations alike.
    """

    def __init__(self, judges: object = None, time_limit: float = TIME_LIMIT) -> None:
        self._time_limit = time_limit
        self._heeds_accuracy_level = is_onnxruntime(judges)
        self.name = ""
        self.notes: list[str] = []
        self.is_corrected = False  # whether its answer may differ from stock onnxruntime's
        self.place = ""  # where the first model ran, as in "it runs on ..."
        self.users_rules: list[str] = []  # the ops that it knows only by a user's rule

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        name, notes = "onnxruntime", list[str]()
        exact = module if self._heeds_accuracy_level else _at_full_accuracy(module, notes.append)
        corrected = _with_right_pads(exact, notes.append)
        corrections = len(notes)
        try:
            results = legalized_if_refused(
                corrected, lambda each: on_onnxruntime(each, feeds, self._time_limit), notes.append
            )
        except UnsupportedError as refusal:
            name, cause = "onnx.reference", " ".join(str(refusal).split())
            notes = [f"onnx.reference answered, since onnxruntime cannot run it: {cause}"]
            try:
                results = on_reference(module, feeds)
            except OracleError as error:
                lines = ["no oracle can run it:", f"onnxruntime: {cause}", f"{name}: {error}"]
                self.place = self.place or "no oracle"
                raise OracleError("\n  ".join(lines)) from error
        if not self.name:
            self.name, self.notes, self.is_corrected = name, notes, corrected is not module
            is_rewritten = name == "onnxruntime" and len(notes) > corrections
            is_padded = name == "onnxruntime" and corrected is not exact
            suffix = " with its pads written out" if is_padded else ""
            self.place = self.place or name + (" only once rewritten" if is_rewritten else suffix)
            self.users_rules = _users_rules(corrected) if is_rewritten else []
        return results


def is_onnxruntime(engine: object) -> bool:
    return isinstance(engine, Engine) and engine.name.startswith("onnxruntime")


def has_loop(module: Module) -> bool:
    return "Loop" in _ops(module)


def _ops(module: Module) -> set[str]:
    inner = (op for function in module.functions.values() for op in functions.ops_within(function))
    return {*(node.op for node in module.graph.walk()), *inner}


def require_end(module: Module, feeds: Arrays, time_limit: float) -> None:
    """Tries a model with a Loop on onnxruntime, whose process can be ended and ours not."""
    if has_loop(module):
        with contextlib.suppress(UnsupportedError):
            legalized_if_refused(module, lambda each: on_onnxruntime(each, feeds, time_limit), str)


def on_onnxruntime(module: Module, feeds: Arrays, time_limit: float = TIME_LIMIT) -> Arrays:
    """The model as it is, in a long-lived process of its own, since a signal may end it.

    The time limit is for a model with a Loop. Any other ends.
    """
    seconds = time_limit if has_loop(module) else None
    try:
        with serialized(module) as model:
            reply = _worker().ask({"model": model, "feeds": dict(feeds)}, seconds)
    except TimeLimitError:
        raise InputError(
            f"onnxruntime gave no result in {time_limit:g} s, so a Loop may never end on these "
            "inputs; give others by --input, or more time by `conform --time-limit`"
        ) from None
    except EngineError as error:
        raise OracleError(str(error)) from None
    if "error" in reply:
        raise _refusal(reply["error"])
    return reply["result"]


def _worker() -> Worker:
    if not (hasattr(_thread, "worker") and _thread.worker.is_running):
        worker = Worker(ORACLE)
        if error := worker.ask(None).get("error"):
            raise OracleError(f"it did not start: {error}")
        _thread.worker = worker
    return _thread.worker


@contextlib.contextmanager
def serialized(module: Module, largest_message: int = _LARGEST_MESSAGE) -> Iterator[bytes | str]:
    """As onnxruntime takes it: a message, or the path of a file with external data."""
    if files.weight_bytes(module.graph) <= largest_message:
        yield writer.write_model(module).SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        files.save_module(module, path := Path(folder, "model.onnx"), external_data=True)
        yield str(path)


def on_reference(module: Module, feeds: Arrays) -> Arrays:
    with foreign_errors(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(writer.write_model(module))
        results: Any = evaluator.run(None, feeds)
    arrays = (np.asarray(y) if isinstance(y, np.generic) else y for y in results)
    return dict(zip(evaluator.output_names, arrays))


@contextlib.contextmanager
def foreign_errors() -> Iterator[None]:
    try:
        yield
    except (LegatoError, MemoryError):
        raise
    except Exception as error:  # theirs share no base class
        raise _refusal(str(error) or type(error).__name__) from error


def _refusal(message: str) -> OracleError:
    """Without onnxruntime's status code, and the place in its source."""
    text = re.sub(r"(\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ", "", message)
    return OracleError(" ".join(text.split())[:300])


def legalized_if_refused(
    module: Module, attempt: Callable[[Module], Outcome], note: Callable[[str], object]
) -> Outcome:
    """What an attempt on onnxruntime gives for the model, or else for its legalized form."""
    with contextlib.suppress(OracleError):
        return attempt(module)
    legal, changes = _legalized(module)
    outcome = attempt(legal)
    note(f"onnxruntime refuses the model as it is, so it was {changes} for onnxruntime")
    return outcome


def _users_rules(module: Module) -> list[str]:
    """The ops for which a user's rule goes into the model that is legalized for onnxruntime."""
    if not has_user_rules():
        return []
    kept = {node.op for node in _legalized(module)[0].graph.walk()}
    return sorted(filter(has_user_lowering, _ops(module) - kept))


def _at_full_accuracy(module: Module, note: Callable[[str], object]) -> Module:
    """Without `accuracy_level`, which allows an engine to round, but is no part of the formula."""
    twins = {
        node: [replace(node, attrs=node.attrs | {"accuracy_level": 0})]
        for node in module.graph.walk()
        if node.domain == "com.microsoft" and node.attrs.get("accuracy_level")
    }
    if not twins:
        return module
    note("the oracle is onnxruntime at accuracy_level 0, so that it rounds no activations")
    return replace(module, graph=module.graph.substituted({}, twins))


def _with_right_pads(module: Module, note: Callable[[str], object]) -> Module:
    """With the pads written out wherever onnxruntime would silently choose wrong ones."""
    if ops := {node.op for node in module.graph.walk() if _may_be_padded_wrongly(node)}:
        with contextlib.suppress(UnsupportedError):
            legal = _legalized(module, ops)[0]
            pads = f"the pads of {', '.join(sorted(ops))} written out"
            note(f"the oracle is onnxruntime with {pads}, as it gets some auto_pad SAME wrong")
            return legal
    return module


def _may_be_padded_wrongly(node: Node) -> bool:
    """Whether it has auto_pad SAME, and a dilation or a stride that may be above its kernel."""
    if not pads_itself(node):
        return False
    weights = node.input(3 if node.op == "QLinearConv" else 1)
    shape = () if weights is None else weights.known_shape or ()
    strides = node.attrs.get("strides", ())
    kernel = node.attrs.get("kernel_shape") or shape[2:] or [1] * len(strides)
    is_dense = all(dims.at_least(taps, stride) for taps, stride in zip(kernel, strides))
    return not is_dense or max(node.attrs.get("dilations") or [1]) > 1


def _legalized(module: Module, only: Collection[str] | None = None) -> tuple[Module, str]:
    """The model for onnxruntime, and what was done to it."""
    with warnings.catch_warnings(action="ignore", category=LegatoWarning):
        legal, report = carry_out(module, plan(module, find_target("onnxruntime"), only=only))
    changes = []
    if legal.opset < module.opset:
        changes.append(f"converted down from opset {module.opset} to {legal.opset}")
    if report.rewritten:
        changes.append(f"legalized ({', '.join(rewrite.op for rewrite in report.rewritten)})")
    return legal, " and ".join(changes) or "written again at the lowest IR version that fits"
