"""ONNX's linear quantization: `(codes - zero) * scale`, by tensor, by channel or by block."""

from legato.errors import ModelError
from legato.ir import Builder, DType, Tensor, dims, dtypes, traits
from legato.ir.dtypes import FLOAT32
from legato.quantized.codes import Code, is_integer, stored_value


def decode(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    step, offset = (spread(g, p, x, axis, block_size) for p in (scale, zero_point))
    y = g.assume((x.astype(FLOAT32) - offset) * step, x.shape)
    return y.astype(dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype)


def code(g: Builder, x: Tensor, scale: Tensor, zero_point: Tensor | None, **layout: int) -> Code:
    step, offset = (stored_value(spread(g, p, x, **layout)) for p in (scale, zero_point))
    return Code(stored_value(x.behind(traits.RESHAPES)), x.static_shape, step, offset)


def along(g: Builder, parameter: Tensor | None, dtype: DType, trailing: int) -> Tensor:
    """A scale or a zero point. A vector of them goes before that many `trailing` axes."""
    if parameter is None:
        return g.const(0, dtype)
    values = parameter.astype(dtype)
    if values.size == 1:
        return values.reshape()
    return g.unsqueeze(values, range(1, 1 + trailing)) if values.rank == 1 else values


def spread(
    g: Builder, parameter: Tensor | None, x: Tensor, axis: int = 1, block_size: int = 0, **_: int
) -> Tensor:
    """A scale or a zero point in float32, shaped to broadcast over `x`."""
    if parameter is None:
        return g.const(0.0)
    values = parameter.astype(FLOAT32)
    if values.size == 1:
        return values.reshape()
    axis = dims.axis_index(axis, x.rank)
    if not block_size:
        if values.rank != 1:
            raise ModelError(f"a scale of shape {dims.show(values.shape)} needs a block_size")
        return along(g, values, FLOAT32, x.rank - axis - 1)
    shape, blocks = values.shape, values.shape_of_rank(x.rank)[axis]
    dims.same(blocks, dims.ceil_div(x.shape[axis], block_size), "the numbers of scales and blocks")
    copies = g.expand(g.unsqueeze(values, axis + 1), dims.replaced(shape, axis, blocks, block_size))
    joined = g.reshape(copies, dims.replaced(shape, axis, blocks * block_size))
    return g.narrow(joined, axis, 0, x.shape[axis])


def steps(g: Builder, x: Tensor, scale: Tensor, precision: int = 0, **layout: int) -> Tensor:
    """`x / scale` in float32, rounded as a division in the node's precision would be."""
    dtype = dtypes.from_onnx(precision) if precision else scale.dtype
    dtype = dtype if dtype in dtypes.FLOATS else FLOAT32
    wide = dtypes.accumulator(dtype)
    divisor = spread(g, scale.astype(dtype), x, **layout)
    return (x.astype(dtype).astype(wide) / divisor.astype(wide)).astype(dtype).astype(FLOAT32)


def levels(g: Builder, count: Tensor, zero_point: Tensor, dtype: DType) -> Tensor:
    """The quantized values, in float32 and before they saturate."""
    return (g.round(count) if is_integer(dtype) else count) + zero_point
