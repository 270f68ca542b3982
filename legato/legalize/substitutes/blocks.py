"""The weights of a MatMulNBits, which its gradient needs as floats, by one op."""

from legato.ir import Builder, Tensor, dims
from legato.legalize.substitutes.registry import substitute
from legato.quantized.formats import DEQUANTIZE_BLOCKS

_SMALLEST_BLOCK = 16


@substitute(DEQUANTIZE_BLOCKS)
def decode_by_lookup(
    g: Builder,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor | None:
    """As all rows of a table. onnxruntime would fold the formula, and hold all its steps."""
    is_usual = bits in (4, 8) and block_size >= _SMALLEST_BLOCK and block_size.bit_count() == 1
    if not is_usual or (zeros is not None and zeros.is_float):
        return None
    parameters = [scales.reshape(N, dims.ceil_div(K, block_size))]
    parameters += [] if zeros is None else [zeros.reshape(N, -1)]
    operands = packed.reshape(N, -1), g.arange(N), *parameters
    rows = g.op("com.microsoft::GatherBlockQuantized", *operands, bits=bits, block_size=block_size)
    return g.narrow(rows, 1, 0, K)
