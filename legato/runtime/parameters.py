"""The inputs that a plan needs as numbers, and the shapes that follow once it has them."""

from legato.errors import ModelError
from legato.ir import Dim, Node, Shape, Tensor, dims, shapes, traits

# By op, the inputs that may be symbolic sizes, and those that must be plain numbers.
SIZES = dict.fromkeys(("Reshape", "Expand", "Pad", "TopK"), slice(1, 2))
SIZES |= {"Slice": slice(1, 3), "Range": slice(0, 2)}
NUMBERS = dict.fromkeys((*(traits.RESHAPES - {"Reshape"}), *traits.FOLDS, "CumSum"), slice(1, 2))
NUMBERS |= {"Slice": slice(3, 5), "Range": slice(2, 3)}
LARGEST_PARAMETER = 64  # elements
_NONE = slice(0)


def parameters(node: Node) -> list[Tensor]:
    given = (*node.inputs[SIZES.get(node.op, _NONE)], *node.inputs[NUMBERS.get(node.op, _NONE)])
    return [x for x in given if x is not None]


def slice_starts(node: Node) -> dict[int, tuple[Dim, int]]:
    """By axis, the first position that a Slice takes, and its step."""
    return {axis: (_clamped(start, size, step), step) for axis, size, start, _, step in _cuts(node)}


def _cuts(node: Node) -> list[tuple[int, Dim, Dim, Dim, int]]:
    (x, starts, ends), axes, steps = node.inputs[:3], node.input(3), node.input(4)
    chosen = shapes.distinct_axes(range(starts.size) if axes is None else axes.ints(), x.rank)
    strides = [1] * len(chosen) if steps is None else steps.ints()
    return list(zip(chosen, (x.shape[i] for i in chosen), starts.dims(), ends.dims(), strides))


def _clamped(bound: Dim, size: Dim, step: int, lowest: int = 0) -> Dim:
    highest = size if step > 0 else size - 1
    if isinstance(bound, int) and abs(bound) >= shapes.FAR and not isinstance(size, int):
        return highest if bound > 0 else lowest
    return dims.minimum(dims.maximum(bound + size if bound < 0 else bound, lowest), highest)


def exact_shape(node: Node) -> Shape | None:
    """Where a shape rule has to give up on a symbolic size, or take it on trust."""
    x, y = node.inputs[0], node.output
    if node.op == "Reshape":
        return _reshaped(x, node.inputs[1].dims(), y.shape)
    if node.op == "Slice":
        shape = list(y.shape)
        for axis, size, start, stop, step in _cuts(node):
            if step < 0:
                span = _clamped(start, size, step) - _clamped(stop, size, step, lowest=-1)
                shape[axis] = dims.ceil_div(dims.maximum(span, 0), -step)
        return tuple(shape)
    if node.op == "Squeeze":
        if y.known_shape is None:
            return tuple(n for n in x.shape if n != 1)
        dims.same(x.size, y.size, "the sizes before and after squeezing")
    if node.op == "TopK" and y.size > x.size:
        raise ModelError("k is larger than the axis")
    if node.op == "GatherElements":
        axis = node.attrs.get("axis", 0) % x.rank
        if any(n > m for i, (n, m) in enumerate(zip(y.shape, x.shape)) if i != axis):
            raise ModelError("its indices do not fit its data")
    return y.known_shape


def _reshaped(x: Tensor, wanted: Shape, inferred: Shape) -> Shape:
    if -1 in wanted:
        axis = wanted.index(-1)
        rest = dims.product(dims.replaced(inferred, axis))
        inferred = dims.replaced(inferred, axis, x.size // rest if x.size != 0 else 0)
    dims.same(x.size, dims.product(inferred), "the sizes before and after reshaping")
    return inferred
