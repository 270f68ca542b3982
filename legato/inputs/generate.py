"""Seeded inputs that a model accepts."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from legato.errors import InputError
from legato.host.memory import memory_limit
from legato.inputs.feeding import required_inputs
from legato.inputs.roles import Role, find_roles
from legato.inputs.sizes import choose_sizes
from legato.inputs.tokens import TokenInputs, TokenRole, count_positions
from legato.ir import Arrays, Module, Tensor, dims, dtypes

Shape = tuple[int, ...]
Span = tuple[float, float]

_LONGEST_SERIES = 16
_MOST_SETTINGS = 4  # a shorter vector of floats holds scales, rates or temperatures
_TIMESTEPS, _LATE = ("timestep", "timesteps"), (500, 1000)  # of a diffusion model
_NEGATIVE_INDICES = 11  # the opset since which an index may count from the end
_IDS = re.compile(r"token|position|(^|_)ids?$", re.IGNORECASE)


class Draw(NamedTuple):
    """Values for a comparison, which are less tame: some indices count from the end."""

    seed: int = 0
    span: Span | None = None  # of the floats that may be anything


def generate_inputs(
    module: Module,
    sizes: Mapping[str, int] | None = None,
    variant: int = 0,
    draw: Draw | None = None,
) -> Arrays:
    """For the inputs without a default. Each variant has other values and other sizes."""
    sized = choose_sizes(module, sizes or {}, variant)
    seed, span = draw or Draw()
    random = np.random.default_rng([variant, seed] if seed else variant)
    roles, arrays = find_roles(sized.graph), {}
    counts_back = draw is not None and module.opset >= _NEGATIVE_INDICES
    for name, x in required_inputs(module.graph).items():
        shape = sized.shapes[name]
        if x.dtype not in dtypes.ORDINARY:
            kind = "strings" if x.dtype == object else x.dtype
            raise InputError(f"cannot generate {kind} for input '{name}'; give it by --input")
        if 16 * math.prod(shape) > memory_limit():
            raise InputError(f"input '{name}' of shape {dims.show(shape)} would not fit in memory")
        if x.is_float:
            values = _floats(random, name, shape, roles[name], span)
        else:
            values = _integers(random, name, x.dtype, shape, roles[name])
        if counts_back and x.dtype.kind == "i" and not _IDS.search(name):
            values = _counted_back(random, values, roles[name])
        arrays[name] = np.asarray(values).astype(x.dtype)
        if choices := roles[name].choices:
            arrays[name] = np.full(shape, choices[variant % len(choices)], x.dtype)
    return _with_agreeing_tokens(arrays, TokenInputs(module.graph), roles)


def _with_agreeing_tokens(drawn: Arrays, tokens: TokenInputs, roles: Mapping[str, Role]) -> Arrays:
    """With a cache, nothing is masked. Positions follow the mask and the past.

    Values that would lie past the end of a table stay as they were drawn.
    """
    arrays = dict(drawn)

    def put(x: Tensor, values: np.ndarray | int) -> None:
        name = str(x.name)
        if all(np.max(values, initial=0) < size for size in roles[name].tables):
            arrays[name] = np.full_like(drawn[name], values)

    if tokens.mask is not None and tokens.cache_sizes({n: x.shape for n, x in drawn.items()}):
        put(tokens.mask, 1)
    for x in tokens.of_role(TokenRole.POSITIONS):
        if shape := drawn[str(x.name)].shape[-2:]:
            put(x, count_positions(tokens.whole_mask(arrays, shape), shape[-1]))
    return arrays


def generate_series(module: Module, ranges: Mapping[str, range]) -> list[Arrays]:
    """Requests whose sizes are spread evenly over their ranges, ends included, and shuffled."""
    count, random = min(max(map(len, ranges.values())), _LONGEST_SERIES), np.random.default_rng(0)
    columns = {
        name: random.permutation(np.linspace(sizes[0], sizes[-1], count).round()).tolist()
        for name, sizes in ranges.items()
    }
    rows = ({name: int(column[i]) for name, column in columns.items()} for i in range(count))
    return [generate_inputs(module, sizes) for sizes in rows]


def describe(arrays: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {x.dtype}{dims.show(x.shape)}" for name, x in arrays.items())


def _floats(
    random: np.random.Generator, name: str, shape: Shape, role: Role, span: Span | None
) -> np.ndarray:
    if role.is_mask or role.tables:
        return _integers(random, name, dtypes.INT64, shape, role)
    if name.lower() in _TIMESTEPS:
        return random.uniform(*_LATE, shape)
    if name.lower() in ("lr", "learning_rate"):
        return np.full(shape, 1e-3)
    if span and not role.sets_size and not (role.is_positive and span[0] < 0):
        return random.uniform(*span, shape) + role.is_above_one
    if role.is_positive or role.is_above_one or (len(shape) < 2 and sum(shape) <= _MOST_SETTINGS):
        return random.uniform(0.5, 0.95, shape) + role.is_above_one
    return random.standard_normal(shape)


def _integers(
    random: np.random.Generator, name: str, dtype: dtypes.DType, shape: Shape, role: Role
) -> np.ndarray:
    if dtype == dtypes.BOOL:
        return _mask(random, shape) if shape else np.array(False)
    most = int(dtypes.highest(dtype))
    if role.tables:
        return random.integers(0, min(*role.tables, most), shape)
    if role.axes and not (role.is_mask and len(shape) > 1):
        return _lengths(random, shape, min(*role.axes, most))
    if role.is_mask:
        return _mask(random, shape)
    if name.lower() in _TIMESTEPS and most > _LATE[1]:
        return random.integers(*_LATE, shape)
    if dtype.itemsize == 1 and not role.is_positive:  # pixels or quantized values
        return random.integers(int(dtypes.lowest(dtype)), most, shape, endpoint=True)
    return random.integers(1, 5, shape)


def _counted_back(random: np.random.Generator, indices: np.ndarray, role: Role) -> np.ndarray:
    """With the first and about half of the others negative, if they may be."""
    if not (role.tables and role.may_count_back):
        return indices
    is_negative = np.asarray(random.random(np.shape(indices)) < 0.5)
    is_negative.reshape(-1)[:1] = True
    return np.where(is_negative, -1 - indices, indices)


def _lengths(random: np.random.Generator, shape: Shape, size: int) -> np.ndarray:
    """The first fills its axis, and the others at least half of it."""
    lengths = np.asarray(random.integers((size + 1) // 2, max(size, (size + 1) // 2 + 1), shape))
    lengths.reshape(-1)[:1] = size
    return lengths


def _mask(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Rows of ones that end in zeros, as padding leaves them."""
    if not shape:
        return np.array(1)
    if math.prod(shape[:-1]) == 1:
        return np.arange(shape[-1]).reshape(shape) < shape[-1] - shape[-1] // 4
    return np.arange(shape[-1]) < _lengths(random, (*shape[:-1], 1), shape[-1])
