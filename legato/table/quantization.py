"""Rows for quantization and packing."""

import numpy as np

from legato.table.row import Row, floats, given, ints


def unsigned(*shape, high=256):
    return ints(*shape, high=high, dtype=np.uint8)


def signed(*shape):
    return ints(*shape, low=-128, high=128, dtype=np.int8)


def scales(*shape, differentiable=False):
    return floats(*shape, low=0.01, high=0.02, differentiable=differentiable)


def integer_product(a, b, a_zero, b_zero):
    return (np.int32(a) - a_zero) @ (np.int32(b) - b_zero)


X = floats("n", "m", 7, differentiable=False)
# Without VNNI, onnxruntime saturates a pair of products of uint8 and int8 at 16 bits.
SEVEN_BITS = 128

ROWS = [
    Row("DequantizePacked", ints(2 * 18, high=64, dtype=np.uint8), format="gguf:q4_0",
        shape=[2, 32]),
    Row("QuantizeLinear", X, scales("m"), signed("m"), opset=21),
    Row("QuantizeLinear", X, scales("n", "m", 3), axis=-1, block_size=3, opset=21, tag="blocked"),
    Row("DequantizeLinear", unsigned("n", "h"), scales("n", differentiable=True), unsigned("n"),
        axis=0, opset=21, float64=False),
    Row("DynamicQuantizeLinear", X, outputs=3),
    Row("MatMulInteger", unsigned("n", 3000, high=SEVEN_BITS), signed(3000, "m"), unsigned(),
        signed("m"), reference=integer_product),
    Row("MatMulInteger", unsigned("n", 3000), unsigned(3000, "m"), unsigned(), unsigned("m"),
        reference=integer_product, tag="unsigned"),
    Row("ConvInteger", unsigned("n", 4, "h", "w"), unsigned(6, 2, 3, 2), unsigned(), unsigned(),
        group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
    Row("QLinearMatMul", unsigned("n", "m", "k", high=SEVEN_BITS), scales(), unsigned(),
        signed("k", 4), scales(4), given([0] * 4, np.int8), given(0.05), unsigned()),
    Row("QLinearConv", unsigned("n", 2, "h"), scales(), unsigned(), unsigned(3, 2, 3), scales(3),
        unsigned(), given(0.05), unsigned(), ints(3, high=999, dtype=np.int32), pads=[1, 1]),
    Row("Pack", unsigned("h", "n", high=32), bits=5, axis=0, output_type=12),
    Row("Pack", unsigned("n", 50, high=3), radix=3, group_size=39, tag="ternary"),
    Row("Unpack", unsigned("n", 3, high=243), 13, radix=3, group_size=5),
    Row("Unpack", ints(2, "n", high=2**32, dtype=np.uint32), 11, bits=3, axis=0, tag="words"),
]  # fmt: skip
