"""`probe`, and its result."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from legato.engines.journal import JournaledEngine
from legato.frontends.atomic import atomic_write
from legato.frontends.extensions import TARGET, require_extension
from legato.legalize.targets.conditions import spelled
from legato.legalize.targets.target_file import find_target
from legato.litert.engine import ProbedLiteRT
from legato.lowerings.spelling import find_ops, known_ops
from legato.messages import require_number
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
        require_extension(Path(path), TARGET)
        with atomic_write(Path(path)) as file:
            file.write(self.text.encode())


def probe(
    engine: Location,
    engine_python: Location | None = None,
    only: Iterable[str] | None = None,
    extends: str | None = None,
    time_limit: float | None = None,
    progress: Progress = SILENT,
    rtol: float | None = None,
    journal: Location | None = None,
) -> Probed:
    """Run samples of every op, or of `only` some, on an engine.

    With `extends`, just what that target accepts is tried, and the result adds to it. The engine's
    answers are kept in the file `journal`, and those that it holds already are not asked for again.
    """
    require_number("--rtol", rtol, 0)
    base = None if extends is None else find_target(extends)
    ops = None if only is None else find_ops([only] if isinstance(only, str) else only, known_ops())
    seconds = _TIME_LIMIT_OF_A_SAMPLE if time_limit is None else time_limit
    kind = ProbedLiteRT if engine == "litert" else JournaledEngine
    with kind(engine, engine_python, seconds, path=journal) as running:
        if running.answers:
            progress.note(f"resuming from the {len(running.answers)} runs in {journal}")
        found = survey(running, base, ops, progress, rtol)
    denied = found.denied
    faults = {op: list(map(spelled, forms)) for op, forms in found.partial.items()}
    opset = found.start.opset or found.start.max_opset
    return Probed(
        running.title, opset, found.target.ir_version, found.runs,
        sorted(found.seen.keys() - denied), sorted(denied), faults, found.text(),
    )  # fmt: skip
