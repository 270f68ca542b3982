"""Many models in one go, where one that cannot be compared does not stop the others."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from legato.conformance import zoo
from legato.conformance.report import Report, Reports
from legato.errors import InputError, LegatoError
from legato.frontends import files
from legato.inputs.sizes import Sizes, axes_of, symbols
from legato.messages import suggestion
from legato.progress import SILENT, Progress


def compare_each(
    models: Sequence[Path],
    compare: Callable[[Path, Sizes], Report],
    dims: Mapping[str, int],
    progress: Progress = SILENT,
) -> Reports:
    """Each model gets those of `dims` that it has. One that none has is an error."""
    names = {model: _dimensions(model) if dims else set() for model in models}
    known = set().union(*names.values())
    for name in sorted(dims.keys() - known):
        raise InputError(f"no model has a symbolic dimension '{name}'{suggestion(name, known)}")
    reports = Reports([])
    for model in progress.track(models, "models"):
        try:
            own = {name: size for name, size in dims.items() if name in names[model]}
            reports.outcomes.append((model, compare(model, own)))
        except LegatoError as error:
            reports.outcomes.append((model, error))
    return reports


def _dimensions(model: Path) -> set[str]:
    with contextlib.suppress(LegatoError):  # its comparison will say why
        module = files.load_module(zoo.model_in(model) if model.is_dir() else model)
        return set(symbols(axes_of(module.graph)))
    return set()
