"""The straight-through gradient of QuantizeLinear followed by DequantizeLinear.

The tensor between the two is an integer, so no cotangent can pass through it. Both nodes stay as
they are, and a mark after them opens a path around them.
"""

from legato.autodiff.registry import gradient
from legato.errors import ModelError
from legato.ir import Builder, Node, Tensor
from legato.quantized.codes import limits
from legato.quantized.linear import levels, spread, steps

STRAIGHT_THROUGH = "legato::StraightThrough"


@gradient(STRAIGHT_THROUGH)
def bypass(g: Builder, node: Node, dy: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """The mark's value is its first input, and its slope is that of the sum of both."""
    if others:  # it has no schema that would have refused them
        raise ModelError(f"{node.op} does not give {len(node.outputs)} outputs")
    return dy, dy.astype(node.inputs[1].dtype)


@gradient("QuantizeLinear", "DynamicQuantizeLinear")
def quantize_linear(g: Builder, node: Node, *dy: Tensor) -> None:
    return None


def straight_through(g: Builder, quantize: Node, dequantize: Node, y: Tensor) -> Tensor:
    """`y`, the pair's result, with the slope that it would have if nothing were rounded."""
    x, dtype = quantize.inputs[0], quantize.output.dtype
    count = steps(g, x, quantize.inputs[1], **quantize.attrs)
    values = levels(g, count, spread(g, quantize.input(2), x, **quantize.attrs), dtype)
    low, high = limits(dtype)
    inside = ~(values < low) & ~(values > high)
    scale = g.stop_gradient(spread(g, dequantize.inputs[1], x, **dequantize.attrs))
    return g.op(STRAIGHT_THROUGH, y, count * (inside.astype(count.dtype) * scale))
