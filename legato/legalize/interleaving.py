"""The gradient of a filter, as a Conv that onnxruntime does about twice as fast.

That gradient is a Conv with a sample for each channel of the layer, and a result as small as the
filter. onnxruntime makes a product for each sample, with a column for each element of the result,
and so few fill no vector. Interleaved along the last axis, the samples are one wide product.
"""

from dataclasses import replace

from legato.ir import Builder, Node, Tensor, Window, dims
from legato.lowerings.rules.windows.convolution import convolve

_WIDEST_FILTER = 7


def interleaved(g: Builder, node: Node) -> Tensor | None:
    """None for a node that is no such Conv."""
    if node.op != "Conv" or node.attrs.get("group", 1) != 1 or node.input(2) is not None:
        return None
    x, w = node.inputs[:2]
    if x.known_shape is None or w.known_shape is None or not node.origin.endswith("/grad"):
        return None
    window = Window.for_conv(x.shape[2:], w.shape[2:], **node.attrs)
    samples, counts = x.shape[0], window.output(x.shape[2:])
    if not isinstance(samples, int) or samples < 2 or not _is_of_a_filter(window, counts[-1]):
        return None

    def spread(sizes: tuple[dims.Dim, ...]) -> tuple[dims.Dim, ...]:
        return (*sizes[:-1], sizes[-1] * samples)

    wide = replace(
        window,
        dilations=(*window.dilations[:-1], window.dilations[-1] * samples),
        before=spread(window.before),
        after=spread(window.after),
    )
    y = convolve(g, g.moveaxis(x, 0, -1).reshape(1, *spread(x.shape[1:])), w, wide, 1)
    # Flatten keeps this Transpose from merging with the next. Merged, they take twice as long,
    # since the threads take turns within each cache line of the result.
    y = g.op("Flatten", g.moveaxis(y.reshape(w.shape[0], *counts, samples), -1, 0), axis=1)
    return y.reshape(samples, w.shape[0], *counts)


def _is_of_a_filter(window: Window, count: dims.Dim) -> bool:
    """Its kernel is the layer's whole result."""
    kernel = window.kernel[-1]
    is_small = isinstance(count, int) and count <= _WIDEST_FILTER
    return window.strides[-1] == 1 and (
        not isinstance(kernel, int) or (is_small and count < kernel)
    )
