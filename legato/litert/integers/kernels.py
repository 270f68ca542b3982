"""The builtins that LiteRT has for 8-bit codes, and what each asks of their scales."""

import numpy as np

from legato.ir import Node, Tensor
from legato.legalize.quantized.grids import Grid
from legato.litert.integers.codes import INT8

# Each element of their result is one of an operand, or a padding. All have one scale.
MOVING = frozenset({
    "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "EXPAND_DIMS", "GATHER", "MIRROR_PAD",
    "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SQUEEZE",
    "STRIDED_SLICE", "TILE", "TRANSPOSE",
})  # fmt: skip
SELECTING = MOVING | {
    "MAX_POOL_2D", "MAXIMUM", "MINIMUM", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "SELECT_V2",
}  # fmt: skip
CLAMPING = frozenset({"RELU", "RELU6", "RELU_N1_TO_1"})
# They make new values, and yet their operand and their result must have one scale.
AVERAGING = frozenset({"AVERAGE_POOL_2D", "RESIZE_BILINEAR"})
# Their operands and their result may have any scales.
RESCALING = CLAMPING | {
    "ABS", "ADD", "BATCH_MATMUL", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "MEAN", "MUL",
    "PRELU", "SUB", "SUM",
}  # fmt: skip
# Their results have these levels. To reach others from there would round twice.
FIXED_RESULTS = {
    "LOGISTIC": Grid(1 / 256, -128, INT8),
    "SOFTMAX": Grid(1 / 256, -128, INT8),
    "TANH": Grid(1 / 128, 0, INT8),
}
# Their results are no floats, and are the same for the codes as for the values.
INSPECTING = frozenset({"ARG_MAX", "ARG_MIN", "SHAPE"})
# The places of the operand, the weight and the bias, and the weight's axis of output channels.
LAYERS = {
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "FULLY_CONNECTED": (0, 1, 2, 0),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
}

_HIGHEST_RANKS = {"PRELU": 4, "RESHAPE": 8, "TRANSPOSE": 6}
_LARGEST_GAIN, SMALLEST_GAIN = 128, 2.0**-30


def takes_rank(node: Node) -> bool:
    highest = _HIGHEST_RANKS.get(node.op_type, 5)
    return all(x.rank <= highest for x in (*node.reads(), *node.outputs))


def takes_gains(gains: np.ndarray | list[float]) -> bool:
    """A gain is by how many steps a result moves, for one of what the kernel adds up."""
    return bool(np.min(gains) > SMALLEST_GAIN and np.max(gains) < _LARGEST_GAIN)


def takes_scales(node: Node, operands: list[Grid], result: Grid) -> bool:
    """For one of RESCALING."""
    scales = [grid.scale for grid in operands]
    if node.op_type in ("BATCH_MATMUL", "MUL"):
        scales = [scales[0] * scales[1]]
    elif node.op_type == "PRELU":
        scales = [scales[0], scales[0] * scales[1]]
    return takes_gains([scale / result.scale for scale in scales])


def scaling(node: Node) -> tuple[Tensor, float] | None:
    """The operand and the factor, if a node only multiplies by a positive number."""
    if node.op_type == "MUL" and not node.attrs:
        for x, factor in (node.inputs, node.inputs[::-1]):
            if factor.value is not None and factor.size == 1 and 1e-9 < factor.item() < 1e9:
                return x, factor.item()
    return None
