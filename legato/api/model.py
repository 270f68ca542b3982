"""`load` and `Model`.

Each rewrite is imported by its method, so that a program which only runs a model waits for none.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike

from legato.api.keywords import takes_fields
from legato.api.parts import Parts
from legato.api.signature import Argument, ModelMetadata, inputs_of, outputs_of
from legato.autodiff.options import Losses, Patterns, StepOptions
from legato.errors import LegatoError, about
from legato.frontends import files, writer
from legato.ir import Module
from legato.messages import Names, listed, some
from legato.progress import SILENT, Progress
from legato.quantizer.options import QuantizeOptions

if TYPE_CHECKING:
    from legato.autodiff.step import StepGraph
    from legato.convert.driver import Kept
    from legato.data.opening import Source
    from legato.legalize.report import Legalization
    from legato.litert.files import Written
    from legato.quantizer.summary import Quantization

Location = str | os.PathLike[str]


class Model:
    """An ONNX model. Each method returns a new one and leaves this one unchanged."""

    def __init__(self, module: Module, source: str | None = None) -> None:
        self.module = module
        self.source = source  # the file that it came from, for messages
        self.kept: Kept = {}  # by reason, the nodes that `convert` left in float32
        self.quantization: Quantization | None = None  # what `quantize` saved and lost

    @property
    def inputs(self) -> list[Argument]:
        """Those that must be fed."""
        return inputs_of(self.module.graph)

    @property
    def outputs(self) -> list[Argument]:
        return outputs_of(self.module.graph)

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the file's `metadata_props`."""
        return ModelMetadata.of(self.module).custom_metadata_map

    def __repr__(self) -> str:
        name = "" if self.source is None else f" from {self.source!r}"
        size = f"opset {self.module.opset}, {self.module.graph.count_nodes():,} nodes"
        inputs, outputs = (some(list(map(str, ends)), 4) for ends in (self.inputs, self.outputs))
        return f"<Model{name}: {size}; {inputs} -> {outputs}>"

    def convert(
        self,
        opset: int | None = None,
        dims: Mapping[str, int] | None = None,
        free: Names = None,
        outputs: Names = None,
        dtype: DTypeLike | None = None,
        simplify: bool = False,
        io_dtype: bool = False,
        inputs: Mapping[str, Any] | None = None,
        keep: Names = None,
        start: Names = None,
        rename: Mapping[str, str] | None = None,
        retype: Mapping[str, DTypeLike] | None = None,
        fuse: bool = False,
        dequantize: bool = False,
        vmap: Names = None,
        inference: bool = False,
        weights: Location | Mapping[str, Any] | None = None,
        channels_last: Names = None,
        normalize: Mapping[str, Any] | None = None,
        cache_length: int | None = None,
        codes: bool = False,
    ) -> Model:
        """Change the opset, the dimensions, the inputs and outputs, or the precision.

        `free` holds "INPUT:AXIS". With `io_dtype`, the inputs and outputs take `dtype` too. What
        `keep` names stays in float32, and so does what the sample `inputs` show to need it: see the
        result's `kept`. `weights` is the state of a training step, or an .npz of it. `normalize`
        gives inputs a pair `(mean, std)`, each one number or one for each channel. With `codes`,
        `retype` gives the inputs and outputs that a quantized model rounds their codes.
        """
        from legato.convert.driver import Conversion, convert
        from legato.convert.normalizing import Normalization
        from legato.editing.carrying import carrying
        from legato.editing.restoring.separating import separated
        from legato.lowerings.ranks import with_ranks_if_needed
        from legato.lowerings.spelling import find_dtype

        how = Conversion(
            opset=opset,
            dims=dims or None,
            free=listed(free) or None,
            outputs=listed(outputs) or None,
            dtype=None if dtype is None else find_dtype(dtype),
            io_dtype=io_dtype,
            simplify=simplify,
            inputs=None if inputs is None else dict(inputs),
            keep=listed(keep) or None,
            start=listed(start) or None,
            rename=rename or None,
            retype={name: find_dtype(each) for name, each in (retype or {}).items()} or None,
            fuse=fuse,
            dequantize=dequantize,
            vmap=listed(vmap) or None,
            inference=inference,
            channels_last=listed(channels_last) or None,
            normalize={k: Normalization.of(k, x) for k, x in (normalize or {}).items()} or None,
            cache_length=cache_length,
            codes=codes,
        )
        source = self.module if weights is None else self._with_state(weights)
        with about(self.source):
            if how.folds:  # which would merge the weights that are equal
                source = separated(source)
            with carrying(source) as carrier:
                module, kept = with_ranks_if_needed(source, lambda m: convert(m, how))
                result = self._rewritten(carrier.recorded(module))
        result.kept = kept
        return result

    def _with_state(self, state: Location | Mapping[str, Any]) -> Module:
        from legato.editing.state import with_state
        from legato.frontends.arrays import read_arrays

        if isinstance(state, Mapping):
            with about("the state"):
                return with_state(self.module, {name: np.array(x) for name, x in state.items()})
        with about(os.fspath(state)):
            return with_state(self.module, read_arrays(Path(state)))

    def legalize(
        self,
        target: Location | None = None,
        only: Names = None,
        keep: Names = None,
        opset: int | None = None,
        dims: Mapping[str, int] | None = None,
        engine: Location | None = None,
        inputs: Mapping[str, Any] | None = None,
        split: bool = False,
        engine_python: Location | None = None,
        time_limit: float | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> Any:
        """Rewrite the ops that a target lacks: `only` those named, or all but those to `keep`.

        The target defaults to `primitives`, or to the engine's own. With an `engine`, the result
        is run there on `inputs` and rewritten further until it agrees, within `rtol` and `atol` as
        in `conform`. Returns a `Model`, or with `split` its `Parts`.
        """
        return self.legalize_with_report(
            target, only, keep, opset, dims, engine, inputs, split, engine_python, time_limit,
            rtol, atol,
        )[0]  # fmt: skip

    def legalize_with_report(
        self, *args: Any, progress: Progress = SILENT, **keywords: Any
    ) -> tuple[Any, Legalization]:
        """As `legalize`, and also what was rewritten, by op. `progress` hears of failed tries."""
        from legato.api.legalizing import LegalizeOptions, Legalizing

        options = LegalizeOptions(*args, **keywords)
        source = self.convert(dims=options.dims) if options.dims else self
        work = Legalizing(source.module, options)
        with about(self.source):
            if options.split:
                parts, report = work.parts(progress)
                return Parts({name: source._rewritten(m) for name, m in parts.items()}), report
            module, report = work.whole(progress)
            return self._rewritten(module), report

    @takes_fields(QuantizeOptions)
    def quantize(
        self,
        data: Source | None = None,
        *,
        validate: Source | None = None,
        progress: Progress = SILENT,
        **flags: Any,
    ) -> Model:
        """Store and compute in fewer bits. The keywords are the flags of `legato quantize`.

        The result's `quantization` has its error, and each layer's share of that.
        """
        from legato.quantizer.driver import Quantizer

        options = QuantizeOptions(**flags)
        path = None if self.source is None else Path(self.source)
        with about(self.source):
            module, summary = Quantizer(self.module, path, data, validate, options, progress).run()
            result = self._rewritten(module)
        result.quantization = summary
        return result

    @takes_fields(StepOptions)
    def grad(
        self,
        wrt: Patterns = None,
        of: Patterns = None,
        freeze: Patterns = None,
        loss: Losses = None,
        optimizer: str | None = None,
        suffix: str = "_grad",
        *,
        target: str = "onnx",
        opset: int | None = None,
        dims: Mapping[str, int] | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        **flags: Any,
    ) -> Model:
        """The model with its backward graph, or with an optimizer, a whole training step."""
        options = StepOptions(
            wrt=wrt, of=of, freeze=freeze, loss=loss, optimizer=optimizer, suffix=suffix, **flags
        )
        source = self.convert(dims=dims) if dims else self
        return source.grad_with_step(options, target, opset, lora, lora_alpha)[0]

    def grad_with_step(
        self,
        options: StepOptions,
        target: str,
        opset: int | None,
        lora: int | None = None,
        lora_alpha: float | None = None,
    ) -> tuple[Model, StepGraph]:
        """As `grad`, and also what was differentiated by what."""
        from legato.api.differentiating import prepared
        from legato.autodiff.modes import step_for
        from legato.autodiff.precision import BFLOAT16_OPSET
        from legato.editing.carrying import carrying
        from legato.legalize.driver import carry_out, plan
        from legato.legalize.targets.target_file import find_target
        from legato.lowerings.ranks import with_ranks_if_needed

        found = find_target(target)
        can_rise = found.opset is None and self.module.opset < BFLOAT16_OPSET <= found.max_opset
        if opset is None and options.precision == "bfloat16" and can_rise:
            opset = BFLOAT16_OPSET
        job = plan(self.module, found, opset)
        with about(self.source):
            module, options = prepared(self.module, options, lora, lora_alpha)
            with carrying(module) as carrier:
                step = with_ranks_if_needed(module, lambda each: step_for(each, options))
                return self._rewritten(carrier.recorded(carry_out(step.whole(), job)[0])), step

    def _rewritten(self, module: Module) -> Model:
        from legato.frontends.soundness import require_sound

        require_sound(module, self.module)
        return Model(module, self.source)

    def to_onnx(self) -> onnx.ModelProto:
        return writer.write_model(self.module)

    def save(self, path: str | os.PathLike[str], external_data: bool | None = None) -> None:
        """The format follows the extension. `.tflite` is LiteRT's.

        Unless `external_data` says otherwise, the weights go to `<path>.data` if they were read
        from such a file or pass 2 GB.
        """
        self.save_with_report(Path(path), external_data)

    def save_with_report(self, path: Path, external_data: bool | None = None) -> Written | None:
        """As `save`, and also what a `.tflite` file holds."""
        if not files.is_litert(path):
            files.save_module(self.module, path, external_data)
            return None
        from legato.litert.files import save

        if external_data:
            raise LegatoError(f"cannot write {path} with external data: it holds all its weights")
        with about(self.source):
            return save(self.module, path)


def load(source: files.Source | Model) -> Model:
    """Read a path, bytes or an `onnx.ModelProto`. Nothing is removed or folded."""
    return source if isinstance(source, Model) else read(source)


def read(source: files.Source, open_spool: Callable[[], BinaryIO] | None = None) -> Model:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with about(name):
        return Model(files.load_module(source, open_spool), name)
