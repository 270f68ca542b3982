"""`--free`: making a fixed axis symbolic, as a batch or as the length of a sequence."""

import contextlib
import re
from collections.abc import Collection, Sequence

from legato.convert.border import unlisted
from legato.convert.folding import input_axis, with_sizes
from legato.convert.free.length import LengthMender
from legato.convert.free.mending import RECURRENT, Mender
from legato.convert.free.second_size import check_freed
from legato.convert.free.traced import kept_sizes, refuse_traced_scale, refuse_traced_size
from legato.errors import LegatoError, ModelError, UnsupportedError, warn
from legato.ir import Dim, Graph, Module, Shape, Tensor, dims, dtypes
from legato.messages import shell_word, some

_TRIAL_SIZES = (7, 13)
_LENGTH_NAMES = re.compile("seq|len|time|frame|token|step", re.IGNORECASE)


def with_free_axes(module: Module, axes: Sequence[str]) -> Module:
    """Each is INPUT:AXIS or INPUT:AXIS=NAME. Those with one name get one size."""
    groups: dict[str, list[str]] = {}
    for text in axes:
        input_name, colon, rest = text.rpartition(":")
        axis, _, name = rest.partition("=")
        groups.setdefault(name or "batch", []).append(input_name + colon + axis)
    module = unlisted(module, dtypes.ORDINARY, _sizeless(module.graph))
    for name, places in groups.items():
        module = _freed(module, name, places)
    return module


def _sizeless(graph: Graph) -> set[str]:
    """The inputs that hold neither a shape nor a recurrent layer's state, and so stay inputs."""
    states = {x for node in graph.walk() if node.op in RECURRENT for x in node.inputs[4:7]}
    others = (x for x in graph.inputs if x.known_dtype != dtypes.INT64 and x not in states)
    return {str(x.name) for x in others}


def _freed(module: Module, name: str, places: list[str]) -> Module:
    """The axis is first taken for a batch, and then for a length if it may be one."""
    batch, axes = dims.named(name), [input_axis(module.graph, place) for place in places]
    size = _common_size(places, [x.shape[axis] for x, axis in axes])
    if any(dims.name_of(n) == name for x in module.graph.inputs for n in x.known_shape or ()):
        flag = shell_word(f"{places[0]}=NAME")
        raise ModelError(f"it has a dimension '{name}' already; choose a name by {flag}")
    shapes: dict[Tensor, Shape] = {}
    for x, axis in axes:
        shapes[x] = dims.replaced(shapes.get(x, x.shape), axis, batch)
    may_be_length = _LENGTH_NAMES.search(name) or any(axis > 0 for _, axis in axes)
    try:
        if not may_be_length:
            return _as_batch(Mender(module, batch, size), shapes, is_sure=True)
        with contextlib.suppress(LegatoError):
            return _as_batch(Mender(module, batch, size), shapes, is_sure=False)
        return _as_length(LengthMender(module, batch, size), shapes)
    except LegatoError as error:
        problem = f"cannot be sure how to free {', '.join(places)}: {error}"
        raise UnsupportedError(problem + _remedies(module.graph, shapes)) from error


def _common_size(places: list[str], sizes: list[Dim]) -> int:
    for place, size in zip(places, sizes):
        if not isinstance(size, int) or not size:
            raise ModelError(f"{place} is {size}, which is no fixed size to set free")
    if len(set(sizes)) > 1:
        raise LegatoError(f"{' and '.join(places)} differ in size; name them as INPUT:AXIS=NAME")
    return int(sizes[0])


def _remedies(graph: Graph, freed: Collection[Tensor]) -> str:
    others = [str(x.name) for x in graph.inputs if x not in freed and x.default is None]
    hint = f"; if {' or '.join(others)} has the axis too, free it as well" if others else ""
    names = ",".join(str(x.name) for x in freed)
    return f"{hint}; --vmap {shell_word(names)} would give it a new first axis instead"


def _as_batch(g: Mender, shapes: dict[Tensor, Shape], is_sure: bool) -> Module:
    freed = g.resized(shapes)
    if g.mixes_samples and not is_sure:
        raise UnsupportedError("a node works along the axis")
    refuse_traced_size(freed, g.batch, g.fixed_size)
    if not is_sure:
        refuse_traced_scale(freed.graph, g.batch, g.fixed_size)
    for size in _TRIAL_SIZES:
        with_sizes(freed, {str(g.batch): size})
    sizes, is_by_sample = (g.fixed_size, g.fixed_size + 1), is_sure and not g.mixes_samples
    check_freed(g.module, freed, g.batch, sizes, is_by_sample)
    _warn_of_kept_sizes(g, freed)
    return freed


def _as_length(g: LengthMender, shapes: dict[Tensor, Shape]) -> Module:
    freed = g.resized(shapes)
    refuse_traced_size(freed, g.batch, g.fixed_size)
    refuse_traced_scale(freed.graph, g.batch, g.fixed_size)
    other = g.fixed_size - 1 if g.tables else 2 * g.fixed_size
    check_freed(g.module, freed, g.batch, (g.fixed_size, other), is_by_sample=False)
    _warn_of_kept_sizes(g, freed)
    if g.tables:
        warn(f"'{g.batch}' is bounded by the positions that are stored: {', '.join(g.tables)}")
    return freed


def _warn_of_kept_sizes(g: Mender, freed: Module) -> None:
    if numbers := list(kept_sizes(freed.graph, g.batch, g.fixed_size)):
        remedy = "if one stands for that size, export the model with the axis dynamic"
        warn(
            f"'{g.batch}' was {g.fixed_size}, and these stay as they are: {some(numbers)}; {remedy}"
        )
