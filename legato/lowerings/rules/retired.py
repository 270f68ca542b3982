"""Experimental ops that ONNX has dropped, and that onnxruntime still runs."""

from collections.abc import Sequence

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims
from legato.lowerings.registry import in_float32, lowering


@lowering("Affine")
@in_float32
def affine(g: Builder, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@lowering("Scale")
def scaled(g: Builder, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@lowering("ScaledTanh")
def scaled_tanh(g: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.tanh(x * beta) * alpha


@lowering("ParametricSoftplus")
def parametric_softplus(g: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.op("Softplus", x * beta) * alpha


@lowering("ImageScaler")
@in_float32
def image_scaler(
    g: Builder, x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()
) -> Tensor:
    if not bias:
        return x * scale
    dims.same(x.shape_of_rank(4)[1], len(bias), "the numbers of channels and of biases")
    return x * scale + g.const(bias, x.dtype).reshape(len(bias), 1, 1)


@lowering("Crop")
def crop(g: Builder, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width of the result, which then heeds only two of the borders."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError("it needs four borders and two sizes or none, and none of them negative")
    left, top, right, bottom = border
    height, width = x.shape_of_rank(4)[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    spare = (rows, columns, height - top - rows, width - left - columns)
    if any(isinstance(n, int) and n < 0 for n in spare):
        raise ModelError(f"the crop does not fit an image of {height} by {width}")
    return g.narrow(g.narrow(x, 2, top, rows), 3, left, columns)


@lowering("DynamicSlice")
def dynamic_slice(
    g: Builder, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None
) -> Tensor:
    return g.op("Slice", x, starts, ends, axes)
