"""Sizes for a model's symbolic dimensions: small, all different, and ones that it accepts."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from legato.errors import InputError, LegatoError, ModelError
from legato.inputs.feeding import required_inputs
from legato.inputs.tokens import GROUPED_ATTENTION, TokenInputs, grouped_width
from legato.ir import Dim, Graph, Module, Node, dims
from legato.lowerings.typed import typed, typed_tensors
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
    fixed = {**set_by_weights(module, axes), **_single_batch(module.graph, axes), **fixed}
    tried: list[tuple[dict[str, tuple[int, ...]], Sizes]] = []
    errors, flawed = list[ModelError](), list[tuple[int, Sized]]()
    for layout in (_with_lone_axes_as_batch(axes, fixed), axes):
        for sizes in _candidates(symbols(layout), fixed, variant, _sums(module.graph, layout)):
            shapes = {
                name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in shape)
                for name, shape in layout.items()
            }
            if shapes in (earlier for earlier, _ in tried):
                continue
            tried.append((shapes, sizes))
            try:
                sized = Sized(sizes, shapes, typed(module, shapes))
            except ModelError as error:
                errors.append(error)
                continue
            if not (flaws := sum(map(_is_flawed, _reachable(sized.graph)))):
                return sized
            flawed.append((flaws, sized))
    if flawed:
        return min(flawed, key=lambda pair: pair[0])[1]
    remedy = f" (at {show_sizes(tried[0][1])}; choose sizes by --dim)" if positions else ""
    raise ModelError(f"{errors[0]}{remedy}")


def length_axes(module: Module) -> list[str]:
    """The axes of sequences: each is the only free one of some input, the batch aside."""
    axes = axes_of(module.graph)
    taken = {*set_by_weights(module, axes), *_sums(module.graph, axes)}
    taken |= {name for name, positions in symbols(axes).items() if positions == {0}}
    free = ({dim for dim in shape if isinstance(dim, str)} - taken for shape in axes.values())
    found = {name for names in free if len(names) == 1 for name in names}
    cache = TokenInputs(module.graph).cache_sizes(axes)
    if cache and isinstance(cache.past, str):  # a long past is far cheaper than a long prompt
        return [cache.past]
    return sorted(found - {name for name in found if "batch" in name})


def _with_lone_axes_as_batch(axes: Axes, fixed: Sizes) -> Axes:
    """Reads an input's only symbolic axis as the batch, as in an RNN's (layers, ?, width)."""
    batched = [shape for shape in axes.values() if shape[:1] == ["?0"]]

    def renamed(shape: list[int | str]) -> list[int | str]:
        name, *others = [dim for dim in shape if isinstance(dim, str)] or [""]
        is_free = any(name not in fixed or name in other for other in batched)
        is_lone = name.startswith("?") and is_free and not others and name != shape[-1]
        return ["?0" if is_lone and dim == name else dim for dim in shape]

    return {name: renamed(shape) for name, shape in axes.items()}


def _single_batch(graph: Graph, axes: Axes) -> Sizes:
    """onnxruntime's grouped attention takes a past and several new tokens for one sample only."""
    cache = TokenInputs(graph).cache_sizes(axes)
    if cache is None or not any(node.op == GROUPED_ATTENTION for node in graph.walk()):
        return {}
    return {cache.batch: 1} if isinstance(cache.batch, str) else {}


def _reachable(graph: Graph) -> Iterator[Node]:
    """Without the branches that the shapes rule out."""
    for node in graph.nodes:
        yield node
        bodies = node.subgraphs()
        if node.op == "If" and node.inputs[0].value is not None:
            bodies = [node.attrs["then_branch" if node.inputs[0].item() else "else_branch"]]
        for body in bodies:
            yield from _reachable(body)


def show_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _is_flawed(node: Node) -> bool:
    """Whether its operands do not fit it, or it shrinks an image to nothing."""
    if isinstance(node.refusal, ModelError):
        return True
    is_window = "Conv" in node.op or "Pool" in node.op or node.op == "Resize"
    return is_window and 0 in (node.output.known_shape or ())


def _candidates(
    positions: dict[str, set[int]], fixed: Sizes, variant: int, sums: Axes
) -> Iterator[Sizes]:
    """Odd sizes first, as they show the most faults. Then ever rounder, and at last equal ones."""
    free = [name for name in positions if name not in fixed]
    batches = [name for name in free if positions[name] == {0}]
    others = [name for name in free if name not in batches]

    def numbered(names: list[str], start: int, step: int, taken: Sizes) -> Sizes:
        stop = start + step * (len(names) + len(taken))
        return dict(zip(names, (n for n in range(start, stop, step) if n not in taken.values())))

    def with_sums(sizes: Sizes) -> Sizes:
        totals = {
            name: sum(sizes[term] if isinstance(term, str) else term for term in terms)
            for name, terms in sums.items()
            if name not in fixed
        }
        return {name: sizes[name] for name in positions} | totals

    start = fixed | numbered(batches, 2 + variant, 1, fixed)
    odd = start | numbered(others, 7 + 6 * variant, 2, start)
    yield with_sums(odd)
    for unit in _MULTIPLES:
        yield with_sums(start | numbered(others, (2 + variant) * unit, unit, start))
    for batch in (2 + variant, 1):
        start = fixed | dict.fromkeys(batches, batch)
        yield with_sums(odd | start)
        yield from (with_sums(odd | start | {name: 1}) for name in others)
        yield from (with_sums(start | dict.fromkeys(others, size)) for size in _SQUARES)


def _sums(graph: Graph, axes: Axes) -> Axes:
    """The terms of the sizes that are sums: a decoder's mask, and names such as "past + 1"."""
    names, found = symbols(axes), Axes()
    cache = TokenInputs(graph).cache_sizes(axes)
    if cache and isinstance(cache.total, str) and cache.total not in (cache.past, cache.new):
        found[cache.total] = [cache.past, cache.new]
    for name in names:
        terms = [term.strip() for term in name.split("+")]
        if len(terms) > 1 and all(term in names or term.isdecimal() for term in terms):
            found[name] = [term if term in names else int(term) for term in terms]
    return found


def set_by_weights(module: Module, axes: Axes) -> Sizes:
    """A symbolic number of channels or features has the one size that fits the weights."""
    inputs = required_inputs(module.graph)
    names = {
        dim: name
        for key, x in inputs.items()
        for axis, (dim, name) in enumerate(zip(x.shape, axes[key]))
        if isinstance(name, str) and (axis or x.rank == 1)
    }
    found = _cache_widths(module, axes)
    with contextlib.suppress(LegatoError):
        for node in typed(module, lowered=("Gemm",)).nodes if names else ():
            with contextlib.suppress(LegatoError, IndexError):
                for dim, size in _contracted(node):
                    if dim in names and isinstance(size, int):
                        found[names[dim]] = size
    return found


def _contracted(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of sizes that a node needs to be equal."""
    if node.op == "Concat":  # as of a cache and the new keys
        for a, b in itertools.permutations(node.inputs[:2], 2):
            yield from zip(*(dims.replaced(x.shape, node.attrs["axis"]) for x in (a, b)))
    if node.op in ("Conv", "ConvTranspose", "MatMul", "BatchNormalization", "LayerNormalization"):
        x, w = node.inputs[0].shape, node.inputs[1].shape
        if node.op == "MatMul":
            yield from ((x[-1], w[-2:][0]), (w[-2:][0], x[-1]))
        elif node.op == "LayerNormalization":
            yield x[-1], w[-1]
        else:
            yield x[1], w[1] * node.attrs.get("group", 1) if node.op == "Conv" else w[0]


def _cache_widths(module: Module, axes: Axes) -> Sizes:
    """The symbolic widths of the caches that grouped attention reads."""
    nodes = [node for node in module.graph.nodes if node.op == GROUPED_ATTENTION]
    types, found = typed_tensors(module) if nodes else {}, {}
    for node in nodes:
        query, past = types.get(str(node.inputs[0].name)), node.input(3)
        if query is None or not query.known_shape or past is None or past.name not in axes:
            continue
        name, width = axes[str(past.name)][-1], grouped_width(node, query.shape[-1])
        if isinstance(name, str) and isinstance(width, int):
            found[name] = width
    return found
