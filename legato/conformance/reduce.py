"""The smallest model and inputs that still show a fault, as files for a bug report."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from legato.comparing.case import Case
from legato.comparing.cutting import Piece
from legato.errors import LegatoError
from legato.frontends import files, writer
from legato.frontends.arrays import write_arrays
from legato.ir import Arrays, Module, Tensor
from legato.lowerings import functions

_MOST_ATTEMPTS = 100


def reduced(case: Case) -> Case:
    """Halves the axes of the inputs for as long as the results still differ."""
    attempts, is_shrinking = 0, True
    while is_shrinking:
        is_shrinking = False
        for feeds in _halves(case.theirs.feeds | case.ours.feeds):
            if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                return case
            smaller = case.cut(case.ours.outputs, feeds)
            with contextlib.suppress(LegatoError):  # the nodes do not take these shapes
                if (found := smaller.first_difference()) and _is_sound(smaller, case, found.name):
                    case, is_shrinking = smaller, True
                    break
    return case


def _is_sound(smaller: Case, case: Case, name: str) -> bool:
    """Whether the same oracle still answers, and with something."""
    oracle = type(case.oracle)()
    result = oracle.run(smaller.theirs.module, smaller.theirs.feeds)[name]
    return oracle.name == case.oracle.name and np.size(result) > 0


def _halves(feeds: Arrays) -> Iterator[Arrays]:
    """Axes of one size are cut together, as most ops need them to match, and then one by one."""
    axes = [(name, axis, n) for name, x in feeds.items() for axis, n in enumerate(x.shape) if n > 1]
    groups = [tuple(entry for entry in axes if entry[1:] == other[1:]) for other in axes]
    groups += [tuple(entry for entry in axes if entry[2] == other[2]) for other in axes]
    for group in dict.fromkeys([*groups, *((entry,) for entry in axes)]):
        for half in (0, 1):
            cut = dict(feeds)
            for name, axis, n in group:
                cut[name] = np.ascontiguousarray(np.array_split(cut[name], [n // 2], axis)[half])
            yield cut


def companions(path: Path) -> tuple[Path, Path]:
    """Where a reduced model's inputs go, and its twin."""
    return path.with_suffix(".inputs.npz"), path.with_suffix(f".twin{path.suffix}")


def write_case(case: Case, path: Path) -> list[Path]:
    """The model, its twin if two models are compared, and their inputs."""
    pieces, (inputs, twin) = {path: case.ours}, companions(path)
    if case.other:
        pieces[twin] = case.theirs
    for file, piece in pieces.items():
        files.save_module(_standalone(case, piece), file, external_data=None)
    write_arrays(inputs, case.theirs.feeds | case.ours.feeds)
    return [*pieces, inputs]


def _standalone(case: Case, piece: Piece) -> Module:
    """With its weights inside, and with the types of its outputs, which the checker asks for."""
    module, graph = piece.module, piece.module.graph
    outputs = graph.outputs
    with contextlib.suppress(LegatoError):
        results = case.got() if piece is case.ours else case.expected()
        types = {name: Tensor(y.dtype, y.shape) for name, y in results.items()}
        named = zip(piece.outputs, outputs)
        outputs = [y._replace(declared=writer.value_info(name, types[name])) for name, y in named]
    called = functions.reachable(module, graph.walk())
    return replace(module, graph=replace(graph, outputs=outputs), functions=called, weight_files={})
