"""Windows of one axis as windows of two, and a large pool as several small ones."""

import math
from typing import Any

from legato.ir import Builder, Tensor, Window, dims, dtypes, traits
from legato.legalize.substitutes.registry import substitute
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.pooling import divisors

# What each list attribute holds for an axis of size 1.
_IDLE = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
_LARGEST_TRIED = 64  # kernel, in the search for one that the target takes


@substitute(*traits.CONVOLUTIONS, "AveragePool", "MaxPool")
def as_image(
    g: Builder, x: Tensor, *operands: Tensor | None, op_type: str, outputs: int, **attrs: Any
) -> list[Tensor] | None:
    if x.rank != 3:
        return None
    attrs |= {name: (idle, attrs[name][-1]) for name, idle in _IDLE.items() if attrs.get(name)}
    if attrs.get("pads"):
        attrs["pads"] = (0, attrs["pads"][0], 0, attrs["pads"][1])
    images = [y if y is None or y.rank < 3 else g.unsqueeze(y, 2) for y in (x, *operands)]
    return [g.squeeze(y, 2) for y in g.ops(op_type, outputs, *images, **attrs)]


@substitute(*traits.CONVOLUTIONS)
def with_bias_apart(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, op_type: str, **attrs: Any
) -> Tensor | None:
    if bias is None:
        return None
    return g.op(op_type, x, w, **attrs) + taps.per_channel(bias, x.rank - 2)


def _first_step(kernel: int, stride: int, most: int, may_overlap: bool) -> tuple[int, int] | None:
    """The kernel and stride of a pool after which a smaller one remains."""
    if kernel <= most:
        return kernel, stride
    common = math.gcd(kernel, stride)
    if (tile := max(n for n in range(1, most + 1) if common % n == 0)) > 1:
        return tile, tile
    return (most, 1) if may_overlap else None


@substitute("AveragePool", "MaxPool")
def pool_in_steps(g: Lowerer, x: Tensor, *, op_type: str, outputs: int, **attrs: Any) -> Any:
    window, is_max = Window.for_pooling(x.shape[2:], **attrs), op_type == "MaxPool"
    kernel, counts = list(map(int, window.kernel)), window.output(x.shape[2:])
    sizes = range(min(max(kernel), _LARGEST_TRIED), 1, -1)
    most = next(
        (n for n in sizes if g.accepts(op_type, x, kernel_shape=[min(n, k) for k in kernel])), 0
    )
    if outputs > 1 or max(window.dilations) > 1 or most in (0, max(kernel)):
        return None
    strides = [k if n == 1 else s for k, s, n in zip(kernel, window.strides, counts)]
    y = g.pad(x, window.before, window.after, dtypes.lowest(x.dtype) if is_max else 0)
    while max(kernel) > 1:
        steps = [_first_step(k, s, most, is_max) for k, s in zip(kernel, strides)]
        if None in steps:
            return None
        small, hops = zip(*filter(None, steps))
        y = g.op(op_type, y, kernel_shape=small, strides=hops)
        kernel = [(k - n) // hop + 1 for k, n, hop in zip(kernel, small, hops)]
        strides = [s // hop for s, hop in zip(strides, hops)]
    y = g.assume(y, (*x.shape[:2], *counts))
    return y if is_max else y * (dims.product(window.kernel) / divisors(g, x, **attrs))
