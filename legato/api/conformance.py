"""`conform`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from legato.api.model import Model, load
from legato.autodiff.step import StepGraph
from legato.comparing.difference import Tolerance
from legato.conformance import zoo
from legato.conformance.changes import check_rewrite
from legato.conformance.compare import Comparison
from legato.conformance.gradients import check_gradients, check_step
from legato.conformance.report import Report
from legato.conformance.transforms import check_mode, check_slices
from legato.engines.process import Engine
from legato.errors import LegatoError, about
from legato.frontends import files
from legato.inputs.generate import generate_inputs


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
) -> Report:
    """Compare Legato or an `engine` with onnxruntime, or two models. True when they agree.

    Without `inputs`, those in the model zoo folder `data_sets` are used, or else seeded ones. A
    folder in place of the model serves as both. `every_node` compares the nodes even if the
    outputs agree. A comparison that cannot be made raises a `LegatoError`.
    """
    if grad and against is not None:
        raise LegatoError("--grad checks one model, so it cannot go with --against")
    if engine is not None and (grad or against is not None):
        raise LegatoError(
            "--engine is held to the oracle, so it cannot go with --grad or --against"
        )
    if engine is None and not (engine_python is None and time_limit is None):
        raise LegatoError("--engine-python and --time-limit go with --engine")
    source, folder = load_with_data(model)
    folder = Path(data_sets) if data_sets is not None else folder
    other = None if against is None else load_with_data(against)[0]
    how = {"given": inputs, "dims": dims, "tolerance": Tolerance(rtol, atol)}
    running = None if engine is None else Engine(engine, engine_python, time_limit)
    with running or contextlib.nullcontext(), about(source.source):
        comparison = _comparison(source, other, running, every_node=every_node, **how)
        if folder is not None and inputs is None:
            report = zoo.run_data_sets(comparison, folder)
        else:
            report = comparison.run()
        if grad and report:
            check_gradients(comparison)
    return report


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
) -> Report:
    """A rewrite is held to its source, and a step to onnxruntime and to finite differences."""
    try:
        written = load(path)
        if isinstance(source, Model) and not vmap:
            comparison = _comparison(written, source, None, given=inputs, tolerance=Tolerance(rtol))
            with about(written.source):
                return check_rewrite(comparison)
        report, feeds = conform(written, inputs), dict(inputs or generate_inputs(written.module))
        if isinstance(source, Model):
            check_slices(report, written.module, source.module, vmap or (), feeds)
            return report
        check_step(report, source, feeds)
        if source.options.per_sample or source.options.mode != "reverse":
            check_mode(report, source, written.module, feeds)
        return report
    except LegatoError as error:
        raise LegatoError(f"{path} was written, but could not be checked: {error}") from error


def load_with_data(model: files.Source | Model) -> tuple[Model, Path | None]:
    """A model, and its folder if it was named by one."""
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return load(zoo.model_in(Path(model))), Path(model)
    return load(model), None
