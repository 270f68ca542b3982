"""Nodes that wait for a size that data decide, such as the length of a NonZero.

An engine may hold such a size as a symbol, and turn each Shape into a constant of symbols. Nothing
then orders the readers of that constant after the node that gives the symbol its value, nor keeps
that node alive. So each reader gets an operand that is computed from that node's result.
"""

from legato.ir import Builder, Dim, Node, Tensor, dims, dtypes, shapes
from legato.legalize.widening import Results

_DECIDING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Range", "TopK", "Unique"})
# They take sizes as settings, beside a first operand of data.
_SHAPING = frozenset({"Expand", "Pad", "Reshape", "Slice", "Tile"})


def after_its_sizes(g: Builder, node: Node) -> Results | None:
    """The results of a node that waits, or None if this one need not."""
    if node.op == "Range":
        return _range(g, *node.inputs)
    if node.op == "Cast" and dtypes.from_onnx(node.attrs["to"]) in dtypes.FLOATS:
        return _as_float(g, node)
    if node.op not in _SHAPING or (x := node.inputs[0]).content is not None:
        return None
    sizes = [n for y in node.inputs[1:] if y is not None for n in _sizes(y)]
    if (late := _after(g, x, sizes)) is x:
        return None
    return [g.op(node.op, late, *node.inputs[1:], **node.attrs)]


def computed_after(g: Builder, x: Tensor, other: Tensor) -> Tensor:
    """The values of `x`, by nodes that read `other`."""
    total = g.sum(other.astype(dtypes.FLOAT32))
    never = total < total
    return x | never if x.dtype == dtypes.BOOL else x - never.astype(x.dtype)


def _sizes(x: Tensor) -> dims.Shape:
    return () if x.content is None else x.dims()


def _deciders(g: Builder, sizes: list[Dim] | dims.Shape) -> list[Tensor]:
    """The results whose lengths these sizes are made of, where data decide them."""
    atoms = {atom for n in sizes if isinstance(n, dims.Expr) for atom in n.atoms}
    found = (g.recall(atom) for atom in sorted(atoms, key=lambda atom: atom.order))
    return [x for x, _ in filter(None, found) if x.node is not None and x.node.op in _DECIDING]


def _after(g: Builder, x: Tensor, sizes: list[Dim] | dims.Shape) -> Tensor:
    """The same values, which cannot be computed before the sizes are known."""
    awaited = [*_deciders(g, x.known_shape or ()), *(g.recall(("awaits", x)) or ())]
    missing = [y for y in _deciders(g, sizes) if y not in awaited]
    if not missing or x.known_dtype not in dtypes.ORDINARY:
        return x
    for decider in missing:
        x = computed_after(g, x, decider)
    g.remember(("awaits", x), awaited + missing)
    return x


def _as_float(g: Builder, cast: Node) -> Results | None:
    (size,) = cast.inputs
    if (late := _after(g, size, _sizes(size))) is size:
        return None
    y = g.op("Cast", late, **cast.attrs)
    g.remember(("size", y), size)
    return [y]


def _range(g: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Results | None:
    """If it can, its length stays a formula of the same symbols, so that shapes still agree."""
    size = g.recall(("size", limit))
    if size is not None and all(x.value is not None and x.item() % 1 == 0 for x in (start, delta)):
        first, step = (g.const(x.item(), size.dtype) for x in (start, delta))
        return [g.op("Range", first, size, step).astype(limit.dtype)]
    (count,) = shapes.range_(start, limit, delta)
    if not (deciders := _deciders(g, [count])):
        return None
    if _compares(count):
        bounds = (_after(g, x, _sizes(x)) for x in (start, limit))
        return [g.op("Range", *bounds, delta)]
    places = next((x for x in deciders if _counts_to(x, count)), None)
    if places is None:
        places = g.cumsum(g.full([count], 1, dtypes.INT32), 0, exclusive=1)
    return [places.astype(start.dtype) * delta + start]


def _compares(size: Dim) -> bool:
    """Whether its formula has a maximum or the like, which an engine may not take for a shape."""
    symbols = (symbol for monomial in dims.terms(size) for symbol in monomial if not symbol.is_atom)
    return any(symbol.kind != "//" or any(map(_compares, symbol.args)) for symbol in symbols)


def _counts_to(x: Tensor, count: Dim) -> bool:
    """Whether it holds 0, 1, 2 and so on, and as many."""
    node = x.made_by("Range")
    if node is None or x.shape != (count,):
        return False
    return [y.value for y in node.inputs[::2]] == [0, 1]
