"""Quantizing a model, measuring the result, and leaving layers in float until it is good enough."""

import bisect
import copy
from dataclasses import replace
from pathlib import Path

from legato.convert.precision.converter import named
from legato.data.opening import Source
from legato.errors import LegatoError, UnsupportedError, about
from legato.frontends.atomic import require_writable
from legato.ir import Graph, Module, Node
from legato.legalize.driver import legalized
from legato.legalize.targets.target_file import find_target
from legato.messages import listed, shell_word, some
from legato.progress import Progress
from legato.quantized.formats import FORMATS
from legato.quantizer import border, pipeline
from legato.quantizer.blame import Switchboard
from legato.quantizer.engine import run_errors, run_time
from legato.quantizer.measuring import Yardstick
from legato.quantizer.options import COLLAPSE, QuantizeOptions
from legato.quantizer.page import write_page
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.samples import read_samples, reading_for
from legato.quantizer.summary import Quantization
from legato.quantizer.whole.masks import with_moderate_fills

_NARROW_ENOUGH = 0.1  # above this error, a target's wider activations are taken by default
_WORTH_FLOATS = 2 / 3  # of the error, at most, for falling back to products only
# An error on onnxruntime counts if it is above so many times ours, plus so much.
_ENGINE_MARGIN, _FLOAT_NOISE = 1.1, 1e-4
_NO_DATA = "only the weights are quantized, since there is no --data"
_NOT_MEASURED = "the error was not measured; give --data or --validate"


class Quantizer:
    """Making it checks the model and the options, and reads the samples."""

    module: Module

    def __init__(
        self,
        source: Module,
        path: Path | None,
        data: Source | None,
        validate: Source | None,
        options: QuantizeOptions,
        progress: Progress,
    ) -> None:
        if data is None and options.activations not in (None, "float"):
            raise LegatoError(f"--activations {options.activations} needs --data")
        for flag, value in (("--max-error", options.max_error), ("--report", options.report)):
            if data is None and validate is None and value is not None:
                raise LegatoError(f"{flag} needs --data or --validate")
        if options.report is not None:
            require_writable(Path(options.report))
        self.source, self.options, self.progress = source, options, progress
        self.target = find_target(options.target)
        self.widths = pipeline.widths(options, self.target, data is not None)
        self.retype = border.wanted_codes(source.graph, options.retype or {}, self.widths)
        self._prepare()
        reading = reading_for(self.module, path, options)
        self.calibration, self.held_out = read_samples(reading, data, validate, progress)
        if self.calibration is not None and self.widths and self.target.scheme.covers_all:
            self.module = with_moderate_fills(self.module, self.calibration)
            self.kept = _kept(source.graph, self.module.graph, listed(options.keep) or [])

    def _prepare(self) -> None:
        source, options = self.source, self.options
        self.module = self.reference = pipeline.prepared(source, options, self.target, self.widths)
        self.kept = _kept(source.graph, self.module.graph, listed(options.keep) or [])

    def run(self) -> tuple[Module, Quantization]:
        result, summary = self._best()
        return border.with_codes(result, self.retype), summary

    def _for_products_only(self, error: float) -> tuple[Module, Quantization] | None:
        """If the target may fall back, and that pays for its float nodes. `error` is with all.

        Codes at the border need all nodes in integers.
        """
        scheme, twin = self.target.scheme, copy.copy(self)
        if not (scheme.falls_back and scheme.covers_all) or self.retype:
            return None
        reason = f"all nodes give an error of {error:.3g}"
        self.progress.note(f"{reason}; again, with only the products in integers")
        keys = {**self.target.quantization, "nodes": "products"}
        twin.target = replace(self.target, quantization=keys)
        twin._prepare()
        try:
            result, summary = twin._best()
        except UnsupportedError:  # it collapses too
            return None
        is_optional = self.options.max_error is None and error <= COLLAPSE
        if is_optional and max(summary.errors.values()) > _WORTH_FLOATS * error:
            return None
        summary.notes.append(f"only products are in integers: {reason}")
        return result, summary

    def _best(self) -> tuple[Module, Quantization]:
        if self.held_out is None:
            _, result, summary = self._attempt()
            summary.notes.append(_NOT_MEASURED)
            return result, summary
        yardstick = Yardstick(self.reference, self.held_out, self.progress)
        left_out: list[str] = []
        widened: list[str] = []
        while True:
            job, result, summary = self._attempt()
            summary.kept = left_out
            self._measure(
                result if yardstick.can_measure(result) else job.result(), summary, yardstick
            )
            error = max(summary.errors.values())
            is_coarse = not error <= (self.options.max_error or _NARROW_ENOUGH)
            is_last_resort = is_coarse and len(self.widths) == 1 and not left_out
            if is_last_resort and (found := self._for_products_only(error)):
                return found
            if is_coarse and len(self.widths) > 1:
                narrow = self.widths.pop(0)
                widened = [
                    f"activations get {self.widths[0]} bits: {narrow} give an error of {error:.3g}"
                ]
                self.progress.note(widened[0])
                continue
            summary.notes += widened
            switchboard = Switchboard(job, yardstick)
            summary.layers = switchboard.layer_errors()
            if error <= (self.options.max_error or COLLAPSE):
                self._time(result, summary)
                self._report(summary)
                return result, summary
            if self.options.max_error is None:
                self._report(summary)
                raise UnsupportedError(self._collapse(summary))
            for number in self._next_to_leave(switchboard, summary, self.options.max_error):
                self.kept.update(job.replacements[number].old)
                left_out.append(summary.layers[number].name)
            self.progress.note(f"the error is {error:.3g}; again, with {len(left_out)} in float")

    def _attempt(self) -> tuple[Rewrite, Module, Quantization]:
        samples, bits = self.calibration, self.widths[0] if self.widths else None
        job = Rewrite(
            self.module, self.options, self.target, samples, self.kept, self.progress, bits
        )
        for method in pipeline.METHODS[self.options.weights]:
            method(job)
        if not job.replacements:
            raise UnsupportedError(self._nothing_left())
        result = legalized(job.result(), self.target)
        if not any(node.op in FORMATS for node in result.graph.walk()) and any(
            node.op in FORMATS for each in job.replacements for node in each.draft.nodes
        ):
            raise UnsupportedError(f"target '{self.target.name}' has no quantized ops")
        sizes = _stored_bytes(self.source), _stored_bytes(result)
        summary = Quantization(*sizes, len(job.replacements), samples.count if samples else 0)
        summary.notes = job.notes + [_NO_DATA] * (
            samples is None and self.options.weights == "int8"
        )
        return job, replace(result, weight_files=self.source.weight_files), summary

    def _measure(self, result: Module, summary: Quantization, yardstick: Yardstick) -> None:
        summary.measured_on = yardstick.samples.count
        summary.errors = yardstick.errors(yardstick.program(result))
        if yardstick.selections:
            picks = some([f"'{name}'" for name in yardstick.selections])
            summary.notes.append(f"the error is that with the float model's selection in {picks}")
        if self.target.name != "onnxruntime":
            return
        try:
            there = run_errors(result, yardstick)
        except UnsupportedError:  # `_time` tells whose fault that is
            return
        exact = max(summary.errors.values())
        if max(there.values()) > _ENGINE_MARGIN * exact + _FLOAT_NOISE:
            summary.errors = there
            summary.notes.append(
                "the error is that on onnxruntime, whose kernels round more than the file says; "
                f"in exact arithmetic, as in the layers' errors, it is {exact:.3g}"
            )

    def _next_to_leave(
        self, switchboard: Switchboard, summary: Quantization, limit: float
    ) -> list[int]:
        """The worst layers: half as many as the switches say it takes, and at least one.

        A layer that was fitted behind a bad one looks worse than it will in the next attempt.
        """
        layers = summary.layers
        worst = sorted(range(len(layers)), key=lambda number: -layers[number].error)
        counts = range(1, len(worst))
        enough = bisect.bisect_left(
            counts, True, key=lambda n: switchboard.error(worst[n:]) <= limit
        )
        return worst[: enough // 2 + 1]

    def _nothing_left(self) -> str:
        if self.options.max_error is not None and self.kept:
            return f"no layer can be quantized within --max-error {self.options.max_error}"
        if self.kept:
            return "--keep leaves nothing to quantize"
        return "it has no weights to quantize: no layer or large table stores finite ones"

    def _collapse(self, summary: Quantization) -> str:
        worst = [layer.name for layer in summary.worst_layers()]
        cures = ["give --max-error 0.1, which finds the layers to leave in float"]
        if worst:
            cures.append(f"leave the worst by --keep {shell_word(','.join(worst))}")
        if self.calibration is not None:
            cures.append("calibrate on more samples, which are like those that are measured")
        return "\n  or ".join([
            f"the result has collapsed: its relative error is {summary.error:.3g}, mostly from "
            f"{some(worst) or 'no single layer'}. To cure it,\n  {cures[0]}", *cures[1:],
        ])  # fmt: skip

    def _report(self, summary: Quantization) -> None:
        if self.options.report is not None:
            write_page(summary, Path(self.options.report))

    def _time(self, result: Module, summary: Quantization) -> None:
        if self.target.name != "onnxruntime" or self.held_out is None:
            return
        feeds = next(iter(self.held_out))
        try:
            before = run_time(legalized(self.module, self.target), feeds)
        except UnsupportedError as error:
            summary.notes.append(
                f"it was not timed, since onnxruntime fails on the source: {error}"
            )
            return
        with about("onnxruntime fails on the quantized model"):
            summary.time_ratio = run_time(result, feeds) / before


def _kept(source: Graph, prepared: Graph, patterns: list[str]) -> set[Node]:
    """`--keep` may name a node as the user has it, or as it is after inlining and fusing."""
    found = named(Graph([], [], source.nodes + prepared.nodes), patterns)
    origins = {node.origin for node in source.walk() if node in found}
    return {node for node in prepared.walk() if node in found or node.origin in origins}


def _stored_bytes(module: Module) -> int:
    arrays = (x.stored for graph in module.graph.graphs() for x in graph.tensors())
    return sum(array.nbytes for array in arrays if array is not None)
