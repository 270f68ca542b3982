"""Sizes for a model's symbolic dimensions: small, all different, and ones that it accepts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from legato.errors import InputError, LegatoError, ModelError
from legato.inputs.feeding import required_inputs
from legato.inputs.typed import typed
from legato.ir import Dim, Graph, Module, Node
from legato.messages import suggestion

Sizes = dict[str, int]
Axes = dict[str, list[int | str]]  # for each input, the size or the name of each axis

_MULTIPLES = (4, 8, 16, 32, 64, 128)  # what strides and skip connections may ask of a size
_SQUARES = (8, 16, 32, 64, 224, 256, 384, 512, 1)


class Sized(NamedTuple):
    sizes: Sizes
    shapes: dict[str, tuple[int, ...]]
    graph: Graph  # typed for those shapes


def axes_of(graph: Graph) -> Axes:
    """An axis without a name is called "?N" after its position, in all inputs alike."""
    axes: Axes = {}
    for name, x in required_inputs(graph).items():
        if x.known_dtype is None or x.known_shape is None:
            raise InputError(f"input '{name}' is no tensor of a known rank; give it by --input")
        axes[name] = [_name(dim, axis) for axis, dim in enumerate(x.shape)]
    return axes


def _name(dim: Dim, axis: int) -> int | str:
    if isinstance(dim, int):
        return dim
    return str(dim) if dim.symbol and dim.symbol.kind == "name" else f"?{axis}"


def symbols(axes: Axes) -> dict[str, set[int]]:
    """The positions at which each name stands."""
    found: dict[str, set[int]] = {}
    for shape in axes.values():
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                found.setdefault(dim, set()).add(axis)
    return found


def choose_sizes(module: Module, fixed: Mapping[str, int], variant: int = 0) -> Sized:
    """The first sizes at which every node has a shape and no image shrinks to nothing."""
    axes = axes_of(module.graph)
    positions = symbols(axes)
    for name in fixed.keys() - positions.keys():
        hint = suggestion(name, positions) if positions else ", nor any other"
        raise InputError(f"its inputs have no symbolic dimension '{name}'{hint}")
    fixed = {**_set_by_weights(module, axes), **fixed}
    tried, outcomes = [], list[Sized | ModelError]()
    for sizes in _candidates(positions, fixed, variant):
        if sizes in tried:
            continue
        tried.append(sizes)
        shapes = {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in shape)
            for name, shape in axes.items()
        }
        try:
            outcomes.append(sized := Sized(sizes, shapes, typed(module, shapes)))
        except ModelError as error:
            outcomes.append(error)
        else:
            if not any(map(_vanishes, sized.graph.nodes)):
                return sized
    for outcome in outcomes:
        if isinstance(outcome, Sized):
            return outcome
    remedy = f" (at {show_sizes(tried[0])}; choose sizes by --dim)" if positions else ""
    raise ModelError(f"{outcomes[0]}{remedy}")


def show_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _vanishes(node: Node) -> bool:
    is_window = "Conv" in node.op or "Pool" in node.op or node.op == "Resize"
    return is_window and 0 in (node.output.known_shape or ())


def _candidates(positions: dict[str, set[int]], fixed: Sizes, variant: int) -> Iterator[Sizes]:
    """Odd sizes first, as they show the most faults. Then ever rounder, and at last equal ones."""
    free = [name for name in positions if name not in fixed]
    batches = [name for name in free if positions[name] == {0}]
    others = [name for name in free if name not in batches]

    def numbered(names: list[str], start: int, step: int, taken: Sizes) -> Sizes:
        stop = start + step * (len(names) + len(taken))
        return dict(zip(names, (n for n in range(start, stop, step) if n not in taken.values())))

    def whole(sizes: Sizes) -> Sizes:
        return _with_sums({name: sizes[name] for name in positions}, fixed)

    start = fixed | numbered(batches, 2 + variant, 1, fixed)
    odd = start | numbered(others, 7 + 6 * variant, 2, start)
    yield whole(odd)
    for unit in _MULTIPLES:
        yield whole(start | numbered(others, (2 + variant) * unit, unit, start))
    for batch in (2 + variant, 1):
        start = fixed | dict.fromkeys(batches, batch)
        yield whole(odd | start)
        yield from (whole(odd | start | {name: 1}) for name in others)
        yield from (whole(start | dict.fromkeys(others, size)) for size in _SQUARES)


def _with_sums(sizes: Sizes, fixed: Sizes) -> Sizes:
    """Exporters name the length of a mask "past + sequence", or "past + 1"."""
    for name in sizes.keys() - fixed.keys():
        terms = [term.strip() for term in name.split("+")]
        if len(terms) > 1 and all(term in sizes or term.isdecimal() for term in terms):
            sizes[name] = sum(sizes[term] if term in sizes else int(term) for term in terms)
    return sizes


def _set_by_weights(module: Module, axes: Axes) -> Sizes:
    """A symbolic number of channels or features has the one size that fits the weights."""
    inputs = required_inputs(module.graph)
    names = {
        dim: name
        for key, x in inputs.items()
        for axis, (dim, name) in enumerate(zip(x.shape, axes[key]))
        if isinstance(name, str) and (axis or x.rank == 1)
    }
    found = {}
    with contextlib.suppress(LegatoError):
        for node in typed(module, lowered=("Gemm",)).nodes if names else ():
            with contextlib.suppress(LegatoError, IndexError):
                for dim, size in _contracted(node):
                    if dim in names and isinstance(size, int):
                        found[names[dim]] = size
    return found


def _contracted(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of sizes that a node needs to be equal."""
    if node.op in ("Conv", "ConvTranspose", "MatMul", "BatchNormalization", "LayerNormalization"):
        x, w = node.inputs[0].shape, node.inputs[1].shape
        if node.op == "MatMul":
            yield from ((x[-1], w[-2:][0]), (w[-2:][0], x[-1]))
        elif node.op == "LayerNormalization":
            yield x[-1], w[-1]
        else:
            yield x[1], w[1] * node.attrs.get("group", 1) if node.op == "Conv" else w[0]
