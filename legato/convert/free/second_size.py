"""The check that `--free` makes of its own result, by running it."""

from typing import Any

import numpy as np

from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import FREED, as_array, difference
from legato.comparing.nudging import nudged_results
from legato.comparing.runners import Runtime
from legato.errors import LegatoError, UnsupportedError, warn
from legato.inputs.generate import generate_inputs
from legato.ir import Arrays, Module, Tensor, dims, dtypes, traits

_PARTS = 3  # the second size is so many times the first


def check_freed(
    fixed: Module, freed: Module, batch: dims.Dim, sizes: tuple[int, int], is_by_sample: bool
) -> None:
    """It must give what it gave at the old size, and run at another.

    With `is_by_sample`, it must also give for several batches at once what it gave for each.
    """
    try:
        feeds = generate_inputs(fixed)
        results = Runtime().run(fixed, feeds)
    except LegatoError as error:
        warn(f"'{batch}' was not tried at a second size, as the model did not run: {error}")
        return
    is_random = any(node.op in traits.RANDOM - traits.DROPOUTS for node in fixed.graph.walk())
    if not is_random:
        _require_same(freed, feeds, results, f"at the old size of {sizes[0]}")
    axes = {str(x.name): _axes(x, batch) for x in freed.graph.inputs}
    if is_random or not is_by_sample or any(len(found) > 1 for found in axes.values()):
        Runtime().run(freed, {name: _resized(x, axes[name], sizes[1]) for name, x in feeds.items()})
        return
    random, parts, answers = np.random.default_rng(0), [feeds], [results]
    for _ in range(_PARTS - 1):
        parts.append({name: _varied(x, random) if axes[name] else x for name, x in feeds.items()})
        answers.append(Runtime().run(fixed, parts[-1]))
    output_axes = {str(y.name): _axes(y.tensor, batch) for y in freed.graph.outputs}
    whole, expected = feeds | _joined(parts, axes), _joined(answers, output_axes)
    _require_same(freed, whole, expected, f"with '{batch}' at size {_PARTS * sizes[0]}")


def _axes(x: Tensor, batch: dims.Dim) -> list[int]:
    return [axis for axis, n in enumerate(x.known_shape or ()) if dims.by_name(n) == batch]


def _joined(parts: list[Arrays], axes: dict[str, list[int]]) -> Arrays:
    """The arrays that have the batch on one axis, concatenated along it."""
    return {
        name: np.concatenate([part[name] for part in parts], axes[name][0])
        for name in parts[0]
        if len(axes[name]) == 1
    }


def _resized(x: np.ndarray, axes: list[int], size: int) -> np.ndarray:
    for axis in axes:
        x = x.take(np.arange(size), axis, mode="wrap")
    return x


def _varied(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Floats change places, so that they stay in their range. Masks and lengths stay put."""
    is_noise = x.dtype in dtypes.FLOATS and not np.isin(x, (0, 1)).all()
    is_ids = x.dtype in dtypes.INTEGERS and x.ndim > 1 and x.max(initial=0) > 1
    return random.permutation(x.ravel()).reshape(x.shape) if is_noise or is_ids else x


def _require_same(freed: Module, feeds: Arrays, expected: Arrays, when: str) -> None:
    got = Runtime().run(freed, feeds)
    for name, wanted in expected.items():
        found = difference(name, got[name], wanted, FREED)
        if found.agrees:
            continue
        is_discrete = not found.mismatch and as_array(wanted).dtype not in dtypes.FLOATS
        if not (is_discrete and _are_ties(freed, feeds, name, got[name], wanted)):
            raise UnsupportedError(f"{when}, '{name}' is not what the model gave: {found}")


def _are_ties(module: Module, feeds: Arrays, name: str, got: Any, wanted: Any) -> bool:
    """Whether a nudge tips over each integer that differs, as a label among near-equal scores."""
    piece, got = Piece(with_names(module), feeds), as_array(got)
    unexplained = got != as_array(wanted)
    for results in nudged_results(piece, Runtime(), piece.precision):
        if (moved := as_array(results[name])).shape == got.shape:
            unexplained &= moved == got
    return not unexplained.any()
