"""`conform`."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from legato.api.model import Location, Model, load
from legato.autodiff.step import StepGraph
from legato.comparing.difference import Tolerance, coarsest
from legato.comparing.oracle import Oracle
from legato.comparing.runners import Chain
from legato.conformance import zoo
from legato.conformance.caches import FixedCache, check_cache
from legato.conformance.changes import check_outputs, check_rewrite
from legato.conformance.compare import Comparison
from legato.conformance.folders import compare_each
from legato.conformance.gradients import check_gradients, check_step
from legato.conformance.report import Report
from legato.conformance.suite import Tallies, run_suite
from legato.conformance.transforms import check_mode, check_slices
from legato.engines.process import Engine, checked_time_limit
from legato.errors import LegatoError, about
from legato.frontends import files
from legato.inputs.generate import generate_inputs
from legato.ir import Tensor, dtypes
from legato.ir.feeds import cast_to_input
from legato.legalize.boundary import scalar_inputs, with_vector_inputs
from legato.legalize.targets.target_file import find_target
from legato.litert.engine import WrittenFile, engine_named
from legato.lowerings.typed import typed_tensors
from legato.progress import Progress


def conform(
    model: files.Source | Model,
    inputs: Mapping[str, Any] | None = None,
    against: files.Source | Model | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad: bool = False,
    every_node: bool = False,
    data_sets: str | os.PathLike[str] | None = None,
    engine: str | os.PathLike[str] | None = None,
    engine_python: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    target: str | os.PathLike[str] | None = None,
) -> Any:
    """Compare Legato or an `engine` with onnxruntime, or two models. True when they agree.

    Without `inputs`, those in the model zoo folder `data_sets` are used, or else seeded ones. A
    zoo folder in place of the model serves as both. `every_node` compares the nodes even if the
    outputs agree. With a `target`, the model is legalized and the result is held to it.

    Returns a `Report`, or raises a `LegatoError` if the comparison cannot be made. For a folder of
    several models it returns `Reports`.
    """
    options = ConformOptions(
        against, rtol, atol, grad, every_node, engine, engine_python, time_limit, target
    )
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)
    models = zoo.models_under(Path(model)) if is_folder else []  # type: ignore[arg-type]
    with Conforming(options) as work:

        def compare(each: files.Source | Model, sizes: Mapping[str, int]) -> Report:
            source, folder = load_with_data(each)
            return work.compare(source, inputs, sizes, Path(data_sets) if data_sets else folder)

        if len(models) > 1:
            return compare_each(models, compare, dims or {})
        return compare(models[0] if models else model, dims or {})


@dataclass(frozen=True)
class ConformOptions:
    """The flags of `legato conform` that are the same for each model."""

    against: files.Source | Model | None = None
    rtol: float | None = None
    atol: float | None = None
    grad: bool = False
    every_node: bool = False
    engine: Location | None = None
    engine_python: Location | None = None
    time_limit: float | None = None
    target: Location | None = None

    def __post_init__(self) -> None:
        has_other = self.against is not None
        if self.grad and has_other:
            raise LegatoError("--grad checks one model, so it cannot go with --against")
        if self.engine is not None and (self.grad or has_other):
            raise LegatoError(
                "--engine is held to the oracle, so it cannot go with --grad or --against"
            )
        if self.engine is None and self.engine_python is not None:
            raise LegatoError("--engine-python goes with --engine")
        if self.target is not None and (self.grad or has_other):
            raise LegatoError(
                "--target holds a model's rewrite to it, so it cannot go with --grad or --against"
            )


class Conforming(contextlib.ExitStack):
    """One set of options for any number of models. Use it in a `with`, which ends the engine."""

    def __init__(self, options: ConformOptions) -> None:
        super().__init__()
        self.options, self.tolerance = options, Tolerance(options.rtol, options.atol)
        self.other = None if options.against is None else load_with_data(options.against)[0]
        self.time_limit = checked_time_limit(options.time_limit)
        self.engine: Engine | None = None
        if options.target is not None:
            target = find_target(options.target)  # a wrong name is no model's fault
            self.tolerance = replace(self.tolerance, precision=coarsest([target.computes_in]))
        if options.engine is not None:
            engine = engine_named(options.engine, options.engine_python, options.time_limit)
            self.engine = self.enter_context(engine)

    def compare(
        self,
        model: Model,
        inputs: Mapping[str, Any] | None,
        dims: Mapping[str, int],
        data_sets: Path | None,
    ) -> Report:
        other, target = self.other, self.options.target
        if target is not None:
            source = model.convert(dims=dims) if dims else model
            model, dims = source.legalize(target), {}
            other, inputs = _with_border_of([model], source, inputs)
        every_node, limit = self.options.every_node, self.time_limit
        how = {"given": inputs, "dims": dims, "every_node": every_node, "time_limit": limit}
        with about(model.source):
            comparison = _comparison(model, other, self.engine, tolerance=self.tolerance, **how)
            report = comparison.report
            if target is not None:
                report.model, report.against = f"{report.model} for {target}", "its source"
            if data_sets is not None and inputs is None:
                zoo.run_data_sets(comparison, data_sets)
            elif self.engine is None and self.tolerance.precision == dtypes.FLOAT16:
                check_outputs(comparison)  # masks are clamped, so inner tensors differ
            else:
                comparison.run()
            if self.options.grad and report:
                check_gradients(comparison)
        return report

    def suite(self, only: Collection[str] | None, progress: Progress) -> Tallies:
        """ONNX's operator tests."""
        target = None if self.options.target is None else find_target(self.options.target)
        return run_suite(only, progress, self.engine, target)


def _with_border_of(
    legal: Sequence[Model], source: Model, inputs: Mapping[str, Any] | None
) -> tuple[Model, Mapping[str, Any] | None]:
    """The source and its inputs, with the types that a target gave to inputs and outputs."""
    ends = {name: x for model in legal for name, x in _ends(model).items()}
    retype = {
        name: str(ends[name].dtype)
        for name, x in _ends(source).items()
        if name in ends and x.known_dtype is not None and ends[name].known_dtype is not None
        if x.dtype != ends[name].dtype
    }
    if inputs is not None and retype:
        cast = {k: cast_to_input(ends[k], np.asarray(inputs[k])) for k in retype if k in inputs}
        inputs = {**inputs, **cast}
    source = source.convert(retype=retype) if retype else source
    scalars = scalar_inputs(source.module.graph)
    if vectors := [name for name in scalars if name in ends and ends[name].known_shape == (1,)]:
        source = source._rewritten(with_vector_inputs(source.module, vectors))
        inputs = inputs and {k: np.reshape(x, 1) if k in vectors else x for k, x in inputs.items()}
    return source, inputs


def _ends(model: Model) -> dict[str, Tensor]:
    """Its inputs and outputs, typed."""
    graph, typed = model.module.graph, typed_tensors(model.module)
    names = [*(x.name for x in graph.inputs), *(y.name for y in graph.outputs)]
    return {name: typed[name] for name in names if name in typed}


def _comparison(model: Model, other: Model | None, engine: Engine | None, **how: Any) -> Comparison:
    report = Report(model.source or "the model", engine=engine.title if engine else "Legato")
    report.against = None if other is None else other.source or "the other model"
    return Comparison(model.module, report, other.module if other else None, engine, **how)


def check_written(
    path: Path,
    source: Model | StepGraph,
    inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    vmap: Sequence[str] | None = None,
    saved: Model | None = None,
) -> Report:
    """A rewrite is held to its source, and a step to onnxruntime and to finite differences."""
    with _checking(path), _reopened(path, saved) as (written, engine):
        with about(written.source):
            if isinstance(source, Model) and not vmap:
                how = {"given": inputs, "tolerance": Tolerance(rtol)}
                return check_rewrite(_comparison(written, source, engine, **how))
            report = _comparison(written, None, engine, given=inputs).run()
        feeds = dict(inputs or generate_inputs(written.module))
        if isinstance(source, Model):
            check_slices(report, written.module, source.module, vmap or (), feeds)
            return report
        check_step(report, source, feeds)
        if source.options.per_sample or source.options.mode != "reverse":
            check_mode(report, source, written.module, feeds)
        return report


def check_fixed_cache(
    path: Path,
    source: Model,
    rename: Mapping[str, str],
    inputs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    saved: Model | None = None,
) -> Report:
    """`inputs` are the source's, whose cache grows."""
    with _checking(path), _reopened(path, saved) as (written, engine):
        runner, module = engine or Oracle(), source.module
        types = (x.known_dtype for x in written.module.graph.tensors())
        report = Report(str(path), source.source or "its source")
        report.engine = engine.title if engine else report.engine
        tolerance = Tolerance(rtol, precision=coarsest(types))
        comparison = Comparison(module, report, module, runner, inputs, tolerance=tolerance)
        return check_cache(comparison, FixedCache(written.module, module, rename, runner))


def check_legalized(
    path: Path,
    parts: Sequence[Path],
    source: Model,
    inputs: Mapping[str, Any] | None = None,
    computes_in: str | None = None,
    saved: Model | None = None,
) -> Report:
    """A legalized file is held to its source, and so are the `parts` in a folder, run in turn.

    Formulas for a target that `computes_in` float16 are only as exact as that, and its masks are
    clamped. So only its outputs count.
    """
    precision = coarsest([np.dtype(computes_in or np.float64)])
    if not parts:
        with _checking(path), _reopened(path, saved) as (model, engine):
            source, inputs = _with_border_of([model], source, inputs)
            how = {"given": inputs, "tolerance": Tolerance(precision=precision)}
            check = check_outputs if precision == dtypes.FLOAT16 else check_rewrite
            with about(model.source):
                return check(_comparison(model, source, engine, **how))
    with _checking(path):
        written = [load(file) for file in parts]
        source, inputs = _with_border_of(written, source, inputs)
        modules = [part.module for part in written]
        types = (x.known_dtype for module in modules for x in module.graph.tensors())
        report = Report(str(path), source.source or "its source", engine="the oracle part by part")
        chain, tolerance = (
            Chain(modules, Oracle()),
            Tolerance(precision=coarsest([*types, precision])),
        )
        return check_outputs(
            Comparison(source.module, report, source.module, chain, inputs, tolerance=tolerance)
        )


@contextlib.contextmanager
def _reopened(path: Path, saved: Model | None) -> Iterator[tuple[Model, Engine | None]]:
    """The model in a file. A .tflite file is not read, but run in the place of the one `saved`."""
    if saved is None or not files.is_litert(path):
        yield load(path), None
        return
    with WrittenFile(saved.module, path) as engine:
        yield Model(saved.module, str(path)), engine


@contextlib.contextmanager
def _checking(path: Path) -> Iterator[None]:
    try:
        yield
    except LegatoError as error:
        raise LegatoError(f"{path} was written, but could not be checked: {error}") from error


def load_with_data(model: files.Source | Model) -> tuple[Model, Path | None]:
    """A model, and its folder if it was named by one."""
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return load(zoo.model_in(Path(model))), Path(model)
    return load(model), None
