"""The gradient that the normalizations share."""

from legato.autodiff.registry import gradient
from legato.ir import Builder, Node, Tensor, dims
from legato.lowerings.rules.normalization import STANDARDIZE


@gradient(STANDARDIZE)
def standardize(
    g: Builder,
    node: Node,
    dy: Tensor | None,
    dmean: Tensor | None,
    dinverse: Tensor | None,
    dvariance: Tensor | None = None,
) -> Tensor:
    """It holds the standardized values and the inverse deviation, and not the input."""
    (y, _, inverse, *_), axes = node.outputs, node.attrs["axes"]
    count = dims.product(y.shape[axis] for axis in axes)
    dy = g.zeros_like(y) if dy is None else dy
    slope = g.sum(dy * y, axes, keepdims=True)
    if dinverse is not None:
        slope += dinverse * inverse
    if dvariance is not None:
        slope -= 2 * dvariance / (inverse * inverse)
    dx = dy - y * (slope / count)
    if node.attrs.get("center", 1):
        level = g.sum(dy, axes, keepdims=True)
        dx -= (level if dmean is None else level - dmean / inverse) / count
    return dx * inverse
