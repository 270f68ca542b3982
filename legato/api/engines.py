"""`probe`, `targets`, and legalizing against an engine."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from legato.comparing.difference import Tolerance
from legato.conformance.compare import generated_inputs
from legato.engines.process import Engine
from legato.frontends.atomic import atomic_write
from legato.ir import Module
from legato.ir.feeds import checked_feeds
from legato.legalize.report import Legalization
from legato.legalize.targets.conditions import spelled
from legato.legalize.targets.target_file import find_target, target_names
from legato.lowerings.spelling import find_ops, known_ops
from legato.probing.fitting import Judge, Legalize, fit
from legato.probing.survey import survey
from legato.progress import SILENT, Progress

Location = str | os.PathLike[str]

_TIME_LIMIT_OF_A_SAMPLE = 10.0


@dataclass(frozen=True)
class Probed:
    """What an engine runs correctly."""

    engine: str
    opset: int
    ir_version: int | None
    runs: int
    ops: list[str]  # that are right in some forms
    denied: list[str]  # that are right in none
    faults: dict[str, list[str]]  # the forms in which the others fail
    text: str  # the target file

    def save(self, path: Location) -> None:
        with atomic_write(Path(path)) as file:
            file.write(self.text.encode())


def probe(
    engine: Location,
    engine_python: Location | None = None,
    only: Iterable[str] | None = None,
    extends: str | None = None,
    time_limit: float | None = None,
    progress: Progress = SILENT,
) -> Probed:
    """Run samples of every op, or of `only` some, on an engine.

    With `extends`, just what that target accepts is tried, and the result adds to it.
    """
    base = None if extends is None else find_target(extends)
    ops = None if only is None else find_ops([only] if isinstance(only, str) else only, known_ops())
    seconds = _TIME_LIMIT_OF_A_SAMPLE if time_limit is None else time_limit
    with Engine(engine, engine_python, seconds) as running:
        found = survey(running, base, ops, progress)
    denied = found.denied
    faults = {op: list(map(spelled, forms)) for op, forms in found.partial.items()}
    return Probed(
        running.title, found.opset, found.target.ir_version, found.runs,
        sorted(found.evidence.keys() - denied), sorted(denied), faults, found.text(),
    )  # fmt: skip


def fitted(
    source: Module,
    legalize: Legalize,
    target: Location | None,
    engine: Engine,
    inputs: Mapping[str, Any] | None,
    tolerance: Tolerance,
    progress: Progress,
) -> tuple[Module, Legalization]:
    if inputs is None:
        trials = list(generated_inputs(source, {}))
    else:
        trials = [checked_feeds({str(x.name): x for x in source.graph.inputs}, inputs)]
    with engine:
        start = find_target(_shipped_for(engine) if target is None else target)
        judges = [Judge(engine, tolerance, feeds) for feeds in trials]
        return fit(source, legalize, start, judges, progress)


def _shipped_for(engine: Engine) -> str:
    release = ".".join(engine.version.split(".")[:2])
    names = (f"{engine.name}-{release}", engine.name) if engine.is_built_in else ()
    return next((name for name in names if name in target_names()), "onnx")
