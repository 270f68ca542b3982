"""Matches the arrays in a user's files with a model's inputs."""

from collections.abc import Sequence
from pathlib import Path

from legato.errors import InputError, about
from legato.frontends.arrays import read_arrays, stored_name
from legato.ir import Arrays, Graph, Tensor
from legato.ir.feeds import cast_to_input


def required_inputs(graph: Graph) -> dict[str, Tensor]:
    return {str(x.name): x for x in graph.inputs if x.default is None}


def read_inputs(graph: Graph, sources: Sequence[str]) -> Arrays:
    """Each source is FILE or NAME=FILE. An array without a name feeds the next input."""
    inputs = {str(x.name): x for x in graph.inputs}
    originals = {stored_name(name): name for name in inputs} | {name: name for name in inputs}
    arrays: Arrays = {}
    for source in sources:
        wanted, path = name_and_file(source)
        with about(str(path)):
            found = {originals.get(key, key): array for key, array in read_arrays(path).items()}
            if wanted and wanted not in found and len(found) != 1:
                raise InputError(f"it has no array '{wanted}', but {', '.join(found) or 'none'}")
            if wanted:
                found = {wanted: found[wanted if wanted in found else next(iter(found))]}
            for name, array in found.items():
                is_misnamed = path.suffix == ".pb" and not wanted and name not in inputs
                name = _next_input(graph, arrays) if is_misnamed or not name else name
                if name in arrays:
                    raise InputError(f"input '{name}' is given twice")
                arrays[name] = cast_to_input(inputs[name], array) if name in inputs else array
    return arrays


def name_and_file(source: str) -> tuple[str, Path]:
    """A name and a path may both hold '='."""
    if not source or source.endswith("="):
        raise InputError(f"'{source}' names no file; give FILE.npz or NAME=FILE.npy")
    splits = [(source[:i], source[i + 1 :]) for i, c in enumerate(source) if c == "="]
    choices = [(name, Path(file).expanduser()) for name, file in [("", source), *splits]]
    return next((choice for choice in choices if choice[1].exists()), choices[-1])


def _next_input(graph: Graph, given: Arrays) -> str:
    for name in required_inputs(graph):
        if name not in given:
            return name
    raise InputError("no input is left for it to feed; name one, as in NAME=FILE")
