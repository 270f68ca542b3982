"""`--free`: making a fixed axis symbolic, as a batch or as the length of a sequence."""

import re
from collections.abc import Sequence
from dataclasses import replace

from legato.convert.border import unlisted
from legato.convert.folding import input_axis, with_sizes
from legato.convert.free.length import LengthMender
from legato.convert.free.mending import RECURRENT, Mender
from legato.convert.free.second_size import check_freed
from legato.errors import LegatoError, ModelError, UnsupportedError, warn
from legato.ir import Graph, Module, Shape, Tensor, dims, dtypes

_TRIAL_SIZES = (7, 13)
_LENGTH_NAMES = re.compile("seq|len|time|frame|token|step", re.IGNORECASE)


def with_free_axes(module: Module, axes: Sequence[str]) -> Module:
    """Each is INPUT:AXIS or INPUT:AXIS=NAME. Those with one name get one size."""
    groups: dict[str, list[str]] = {}
    for text in axes:
        input_name, colon, rest = text.rpartition(":")
        axis, _, name = rest.partition("=")
        groups.setdefault(name or "batch", []).append(input_name + colon + axis)
    module = replace(module, graph=unlisted(module.graph, dtypes.ORDINARY, _sizeless(module.graph)))
    for name, places in groups.items():
        module = _freed(module, name, places)
    return module


def _sizeless(graph: Graph) -> set[str]:
    """The inputs that hold neither a shape nor a recurrent layer's state, and so stay inputs."""
    states = {x for node in graph.walk() if node.op in RECURRENT for x in node.inputs[4:7]}
    others = (x for x in graph.inputs if x.known_dtype != dtypes.INT64 and x not in states)
    return {str(x.name) for x in others}


def _freed(module: Module, name: str, places: list[str]) -> Module:
    batch, sizes = dims.named(name), set()
    may_be_length = bool(_LENGTH_NAMES.search(name))
    new_shapes: dict[Tensor, Shape] = {}
    for place in places:
        x, axis = input_axis(module.graph, place)
        if not isinstance(size := x.shape[axis], int) or not size:
            raise ModelError(f"{place} is {size}, which is no fixed size to set free")
        new_shapes[x] = dims.replaced(new_shapes.get(x, x.shape), axis, batch)
        sizes.add(size)
        may_be_length |= axis > 0
    if len(sizes) > 1:
        raise LegatoError(f"{' and '.join(places)} differ in size; name them as INPUT:AXIS=NAME")
    if any(batch in (x.known_shape or ()) for x in module.graph.inputs):
        raise ModelError(f"it has a dimension '{name}' already; choose a name by {places[0]}=NAME")
    (old,) = sizes
    try:
        try:
            return _as_batch(Mender(module, batch, old), new_shapes, not may_be_length)
        except LegatoError:
            if not may_be_length:
                raise
        return _as_length(LengthMender(module, batch, old), new_shapes)
    except LegatoError as error:
        others = [
            str(x.name) for x in module.graph.inputs if x not in new_shapes and x.default is None
        ]
        hint = f"; if {' or '.join(others)} has the axis too, free it as well" if others else ""
        names = ",".join(str(x.name) for x in new_shapes)
        hint += f"; --vmap {names} would give it a new first axis instead"
        raise UnsupportedError(
            f"cannot be sure how to free {', '.join(places)}: {error}{hint}"
        ) from error


def _as_batch(g: Mender, shapes: dict[Tensor, Shape], is_sure: bool) -> Module:
    freed = g.resized(shapes)
    if g.mixes_samples and not is_sure:
        raise UnsupportedError("a node works along the axis")
    for size in _TRIAL_SIZES:
        with_sizes(freed, {str(g.batch): size})
    sizes, is_by_sample = (g.fixed_size, g.fixed_size + 1), is_sure and not g.mixes_samples
    check_freed(g.module, freed, g.batch, sizes, is_by_sample)
    return freed


def _as_length(g: LengthMender, shapes: dict[Tensor, Shape]) -> Module:
    freed = g.resized(shapes)
    other = g.fixed_size - 1 if g.tables else 2 * g.fixed_size
    check_freed(g.module, freed, g.batch, (g.fixed_size, other), is_by_sample=False)
    if g.tables:
        warn(f"'{g.batch}' is bounded by the positions that are stored: {', '.join(g.tables)}")
    return freed
