"""The check that `--free` makes of its own result, by running it."""

import numpy as np

from legato.comparing.runners import Runtime
from legato.errors import LegatoError, UnsupportedError, warn
from legato.frontends.arrays import Arrays
from legato.inputs.generate import generate_inputs
from legato.ir import Module, dims, dtypes, traits

_PARTS = 3  # the second size is so many times the first
_SHARES = {"float16": 2e-2, "bfloat16": 1e-1}  # of the largest value; else 1e-3


def check_freed(
    fixed: Module, freed: Module, batch: dims.Dim, sizes: tuple[int, int], is_by_sample: bool
) -> None:
    """It must give what it gave at the old size, and run at another.

    With `is_by_sample`, it must also give for several batches at once what it gave for each.
    """
    try:
        parts = [generate_inputs(fixed)]
        results = [Runtime().run(fixed, parts[0])]
    except LegatoError as error:
        return warn(f"'{batch}' was not tried at a second size, as the model did not run: {error}")
    is_random = any(node.op in traits.RANDOM - traits.DROPOUTS for node in fixed.graph.walk())
    if not is_random:
        _require_same(Runtime().run(freed, parts[0]), results[0], f"at the old size of {sizes[0]}")
    axes = {
        str(x.name): [axis for axis, n in enumerate(x.known_shape or ()) if n == batch]
        for x in freed.graph.inputs
    }
    is_simple = all(len(found) < 2 for found in axes.values())
    if is_random or not is_by_sample or not is_simple:
        resized = {name: _resized(x, axes[name], sizes[1]) for name, x in parts[0].items()}
        Runtime().run(freed, resized)
        return None
    random = np.random.default_rng(0)
    for _ in range(_PARTS - 1):
        parts.append({k: _varied(x, random) if axes[k] else x for k, x in parts[0].items()})
        results.append(Runtime().run(fixed, parts[-1]))
    whole = {
        name: np.concatenate([part[name] for part in parts], axes[name][0]) if axes[name] else x
        for name, x in parts[0].items()
    }
    expected = {}
    for name, y, _ in freed.graph.outputs:
        if (shape := y.known_shape or ()).count(batch) == 1:
            expected[str(name)] = np.concatenate(
                [r[str(name)] for r in results], shape.index(batch)
            )
    return _require_same(Runtime().run(freed, whole), expected, f"at size {_PARTS * sizes[0]}")


def _resized(x: np.ndarray, axes: list[int], size: int) -> np.ndarray:
    for axis in axes:
        x = x.take(np.arange(size), axis, mode="wrap")
    return x


def _varied(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Floats change places, so that they stay in their range. Masks and lengths stay put."""
    is_noise = x.dtype in dtypes.FLOATS and not np.isin(x, (0, 1)).all()
    is_ids = x.dtype in dtypes.INTEGERS and x.ndim > 1 and x.max(initial=0) > 1
    return random.permutation(x.ravel()).reshape(x.shape) if is_noise or is_ids else x


def _require_same(got: Arrays, expected: Arrays, when: str) -> None:
    for name, wanted in expected.items():
        if not isinstance(wanted, np.ndarray):
            continue
        if got[name].shape != wanted.shape:
            shapes = dims.show(got[name].shape), dims.show(wanted.shape)
            raise UnsupportedError("{}, '{}' has the shape {}, not {}".format(when, name, *shapes))
        if wanted.dtype in dtypes.FLOATS:
            a, b = got[name].astype(float), wanted.astype(float)
            size = np.abs(b).max(initial=1e-3, where=np.isfinite(b))
            if not np.allclose(
                a, b, 0, _SHARES.get(wanted.dtype.name, 1e-3) * size, equal_nan=True
            ):
                raise UnsupportedError(f"{when}, '{name}' is not what the model gave")
