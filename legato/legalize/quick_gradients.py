"""Other spellings of a gradient graph's costly nodes, which onnxruntime runs faster.

Each takes the same products and sums as its node, at most in another order.
"""

from collections.abc import Callable

import numpy as np

from legato.ir import Builder, Node, Tensor, dims, dtypes, traits
from legato.ir.match import SCALAR, Match, Pattern, op, var
from legato.ir.simplify import permutation
from legato.lowerings.rules.reductions import reduced_axes

_FEWEST_ROWS = 16  # of a sample, which are worth a sum of their own
_PANEL = 128  # columns of a product, for each of which a transposed left operand is copied again

_A, _B = var("a"), var("b")


def quicker(g: Builder, node: Node) -> Tensor | None:
    """None for a node that is best as it is."""
    if node.op not in _SPELLINGS or node.inputs[0].known_dtype != dtypes.FLOAT32:
        return None
    if any(x is not None and x.known_shape is None for x in node.inputs):
        return None
    if node.op != "Add" and not node.origin.endswith("/grad"):  # the Add is of the forward pass
        return None
    return next((y for spell in _SPELLINGS[node.op] if (y := spell(g, node)) is not None), None)


def _is_at_least(size: dims.Dim, least: int) -> bool:
    return isinstance(size, int) and size >= least


def _summed_by_sample(g: Builder, node: Node) -> Tensor | None:
    """A bias's gradient. Each thread then reads whole samples, and not a part of every row."""
    x, given = node.inputs[0], node.input(1)
    if given is None or given.value is None:
        return None
    axes = sorted(reduced_axes(x, given, node.attrs.get("noop_with_empty_axes", 0)))
    if axes != list(range(len(axes))) or not 1 < len(axes) < x.rank:
        return None
    rows = dims.product(x.shape[1 : len(axes)])
    if isinstance(rows, int) and rows < _FEWEST_ROWS:
        return None
    keepdims = bool(node.attrs.get("keepdims", 1))
    return g.sum(g.sum(x, axes[1:], keepdims), 0, keepdims)


def _swapping(first: int, second: int, source: Pattern) -> Pattern:
    """A Transpose of only these two axes."""

    def swaps(x: Tensor) -> bool:
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return x.node is not None and permutation(x.node) == tuple(order)

    return op("Transpose", source).where(lambda x: len(x.known_shape or ()) > 1 and swaps(x))


def _by_channel(name: str) -> Pattern:
    """A batch of images as a matrix with a row for each channel."""
    matrix = op(traits.RESHAPES, _swapping(0, 1, var(name))).named(f"{name}_rows")
    return matrix.given(lambda found: found[f"{name}_rows"].shape[:-1] == found[name].shape[1:2])


_OVER_PIXELS = _by_channel("a") @ _swapping(-2, -1, _by_channel("b"))


def _product_by_sample(g: Builder, node: Node) -> Tensor | None:
    """A 1x1 filter's gradient, if one for each sample is less to write than the images again."""
    if not (found := _OVER_PIXELS.match(node)):
        return None
    a, b = found["a"], found["b"]
    (batch, rows), columns, pixels = a.shape[:2], b.shape[1], dims.product(a.shape[2:])
    if b.shape[0] != batch or not _is_at_least(pixels * (rows + columns) - rows * columns, 0):
        return None
    return g.sum(a.reshape(batch, rows, pixels) @ b.reshape(batch, columns, pixels).mT, 0)


_SCALED = op(traits.RESHAPES, _A * SCALAR.named("scale")).named("rows")
_LEFT_SCALED = _swapping(-2, -1, _SCALED) @ _B


def _scaled_afterwards(g: Builder, node: Node) -> Tensor | None:
    """A factor goes into the product, unless a Reshape stands between them."""
    if not (found := _LEFT_SCALED.match(node)) or found["a"].known_shape is None:
        return None
    return g.reshape(found["a"], found["rows"].shape).mT @ found["b"] * found["scale"].reshape()


_LEFT_TRANSPOSED = (_swapping(0, 1, _A) @ _B).given(lambda m: m["a"].rank == m["b"].rank == 2)


def _transposed_once(g: Builder, node: Node) -> Tensor | None:
    """A Transpose of three axes is not folded into the product, which would repeat it."""
    if not (found := _LEFT_TRANSPOSED.match(node)):
        return None
    a, b = found["a"], found["b"]
    rows, columns = a.shape[1], b.shape[1]
    if not (_is_at_least(rows, 2 * _PANEL) and _is_at_least(columns, 2 * _PANEL)):
        return None
    if rows >= 2 * columns:  # the narrower operand is the one to transpose
        return (b.mT @ a).mT
    return g.op("Flatten", g.moveaxis(g.unsqueeze(a, 0), 2, 0), axis=1) @ b


def _is_by_channel(found: Match) -> bool:
    x = found["x"]
    if len(x.known_shape or ()) != 4 or not isinstance(x.shape[1], int):
        return False
    return found["a"].known_shape == found["b"].known_shape == (x.shape[1], 1, 1)


_AFFINE = (var("x") * _A + _B).given(_is_by_channel)


def _affine_in_one_node(g: Builder, node: Node) -> Tensor | None:
    """BatchNormalization stays in the blocked layout of the Convs around it, and Add does not."""
    if not (found := _AFFINE.match(node)):
        return None
    x, channels = found["x"], found["x"].shape[1]
    scale, bias = (found[name].reshape(channels) for name in "ab")
    mean, variance = (g.const(np.full(int(channels), n, np.float32)) for n in (0, 1))
    return g.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=0.0)


_SPELLINGS: dict[str, tuple[Callable[[Builder, Node], Tensor | None], ...]] = {
    "Add": (_affine_in_one_node,),
    "MatMul": (_product_by_sample, _scaled_afterwards, _transposed_once),
    "ReduceSum": (_summed_by_sample,),
}
