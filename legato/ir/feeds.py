"""Whether users' arrays fit the inputs that they are to feed: by name, type, range and shape."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from legato.errors import InputError, warn
from legato.ir import Tensor, dims, dtypes
from legato.messages import some

_NAMES_SHOWN = 12
_SHAPES_REMEMBERED = 16


def require_known(kind: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known:
            listed = some(list(map(repr, known)), _NAMES_SHOWN) or "none"
            raise InputError(f"there is no {kind} '{name}'; the {kind}s are {listed}")


class FeedCheck:
    """Made once for a model's inputs, since a language model is fed dozens for each token."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = inputs
        tests: dict[object, Callable[[tuple[int, ...]], bool]] = {}
        self._expected = []
        for name, x in inputs.items():
            sizes = tuple(n if isinstance(n, int) else None for n in x.known_shape or ())
            shape = None if x.known_shape is None else sizes
            if shape not in tests:  # inputs that are alike are mostly fed alike
                fits = functools.partial(shape_fits, declared=x.known_shape)
                tests[shape] = functools.lru_cache(_SHAPES_REMEMBERED)(fits)
            self._expected.append((name, x.known_dtype, tests[shape]))

    def __call__(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The feeds in the order of the inputs, or an `InputError` that says why they misfit."""
        inputs, expected, fed = self._inputs, self._expected, {}
        if feeds.keys() != inputs.keys():
            require_known("input", feeds, inputs)
            if missing := [n for n, x in inputs.items() if n not in feeds and x.default is None]:
                raise InputError(f"input '{missing[0]}' is missing")
            expected = [each for each in expected if each[0] in feeds]
        for name, dtype, fits in expected:
            given = feeds[name]
            is_typed = type(given) is np.ndarray and dtype is not None and given.dtype == dtype
            is_ready = is_typed and given.flags.c_contiguous and fits(given.shape)
            fed[name] = given if is_ready else _checked(inputs[name], given)
        return fed


def _checked(x: Tensor, given: Any) -> np.ndarray:
    """An array that kernels may read: of the declared type, native byte order and row-major."""
    is_numpy = isinstance(given, np.ndarray | np.generic)
    try:
        array = np.asarray(given, None if is_numpy else x.known_dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"input '{x.name}' is not an array of numbers: {error}") from None
    if not is_numpy and not x.is_float and not np.array_equal(array, given):
        raise InputError(f"input '{x.name}' must be {x.dtype}, which cannot hold these values")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if x.known_dtype is not None and dtype != x.dtype:
        raise InputError(f"input '{x.name}' must be {x.dtype}, not {dtype}")
    if not shape_fits(array.shape, x.known_shape):
        wanted = "the shape" if array.ndim == x.rank else f"rank {x.rank}, as in"
        expected, got = dims.show(x.shape), dims.show(array.shape)
        raise InputError(f"input '{x.name}' must have {wanted} {expected}, not {got}")
    return array.astype(dtype, order="C", copy=False)


def shape_fits(shape: Sequence[int], declared: Sequence[dims.Dim] | None) -> bool:
    """A symbolic dimension takes any size."""
    if declared is None:
        return True
    for wanted, size in zip(declared, shape):
        if isinstance(wanted, int) and wanted != size:
            return False
    return len(shape) == len(declared)


def cast_to_input(x: Tensor, array: np.ndarray) -> np.ndarray:
    """An array from a file, in the input's dtype if that holds the same kind of number."""
    dtype, given = x.known_dtype, array.dtype.newbyteorder("=")
    if dtype is None or array.dtype == dtype:
        return array
    if given.kind == "V" and not given.names and given.itemsize == 2 and dtype == dtypes.BFLOAT16:
        return array.view(dtype)  # which is how NumPy stores it
    if given.kind == "U" and dtype.kind == "O":
        return array.astype(object)
    if not any({given, dtype} <= kind for kind in (dtypes.FLOATS, dtypes.INTEGERS)):
        return array
    if (value := _out_of_range(array, dtype)) is not None:
        raise InputError(f"input '{x.name}' is {dtype}, which cannot hold {value}")
    if given != dtype:
        warn(f"input '{x.name}' is cast from {given} to {dtype}")
    return array.astype(dtype)


def require_castable(name: str, array: np.ndarray, x: Tensor) -> None:
    """For samples that are cast batch by batch, where whole numbers may feed floats too."""
    is_float = array.dtype.kind == "f" or array.dtype in dtypes.FLOATS
    if not (array.dtype.kind in "iub" or (is_float and x.is_float)):
        raise InputError(f"'{name}' holds {array.dtype}, where {x.dtype} is needed")
    if x.dtype in dtypes.INTEGERS and (value := _out_of_range(array, x.dtype)) is not None:
        raise InputError(f"'{name}' holds {value}, which does not fit in {x.dtype}")


def _out_of_range(array: np.ndarray, dtype: dtypes.DType) -> float | None:
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            return next(iter(array[np.isinf(array.astype(dtype)) & ~np.isinf(array)]), None)
    if np.can_cast(array.dtype, dtype):
        return None
    ends = int(array.min(initial=0)), int(array.max(initial=0))
    return next((n for n in ends if not dtypes.lowest(dtype) <= n <= dtypes.highest(dtype)), None)
