"""The lowest version of a builtin that has what a node asks of it.

An older LiteRT then refuses the file, where it would otherwise ignore an option.
"""

from collections.abc import Callable

from legato.ir import Node, Tensor
from legato.litert.integers.codes import Codes

Need = Callable[[Node], object]


def _data(node: Node) -> Tensor:
    return node.inputs[{"SELECT_V2": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}.get(node.op_type, 0)]


def _of(*dtypes: str) -> Need:
    return lambda node: _data(node).dtype.name in dtypes


def _casts(*dtypes: str) -> Need:
    return lambda node: _of(*dtypes)(node) or node.output.dtype.name in dtypes


def _above(rank: int) -> Need:
    return lambda node: _data(node).rank > rank


def _with(*options: str) -> Need:
    return lambda node: any(map(node.attrs.get, options))


def _broadcasts_five_axes(node: Node) -> bool:
    return node.output.rank > 4 and node.inputs[0].shape != node.inputs[1].shape


def _is_dilated(node: Node) -> bool:
    return max(node.attrs["dilationHFactor"], node.attrs["dilationWFactor"]) > 1


def _is_by_channel(node: Node) -> bool:
    return isinstance(x := node.inputs[0], Codes) and x.grid is None


_INT8, _INT16, _INT64, _BOOL = map(_of, ("int8", "int16", "int64", "bool"))
_PAD = {2: _INT8, 3: _INT16, 4: _above(4), 5: _BOOL}
_EXTREME = {2: _INT8, 3: _broadcasts_five_axes, 4: _INT16}
_NEEDS: dict[str, dict[int, Need]] = {
    "ABS": {5: _of("int32")},
    "ADD": {4: _INT64},
    "BROADCAST_TO": {2: lambda node: True, 3: _of("int8", "int16")},
    "CAST": {
        2: _casts("uint32"),
        3: _casts("int8"),
        4: _casts("uint16"),
        5: _casts("float16", "float64"),
        7: _casts("bfloat16"),
    },
    "CONCATENATION": {2: _INT8, 3: _INT16, 4: _of("uint32")},
    "CONV_2D": {6: lambda node: node.inputs[0].shape[3] != node.inputs[1].shape[3]},
    "DEPTHWISE_CONV_2D": {2: _is_dilated},
    "DEQUANTIZE": {3: _of("float16"), 5: _is_by_channel},
    "DIV": {2: _broadcasts_five_axes},
    "FULLY_CONNECTED": {5: _with("keepNumDims")},
    "GATHER": {2: _INT8, 3: _BOOL, 4: _INT16, 5: _with("batchDims")},
    "MAXIMUM": _EXTREME,
    "MINIMUM": _EXTREME,
    "MIRROR_PAD": {2: _INT8, 3: _INT16},
    "MUL": {5: _INT64},
    "PAD": _PAD,
    "PADV2": _PAD,
    "RESIZE_BILINEAR": {3: _with("halfPixelCenters")},
    "RESIZE_NEAREST_NEIGHBOR": {3: _with("halfPixelCenters")},
    "SELECT_V2": {2: _of("uint32")},
    "SLICE": {2: _INT8, 4: _INT16, 5: _above(4)},
    "SPLIT": {2: _INT8, 3: _of("int32"), 4: _INT16},
    "STRIDED_SLICE": {2: _INT8, 3: _BOOL, 4: _above(4)},
    "SUB": {3: _broadcasts_five_axes, 4: _INT64},
    "TILE": {3: _INT8},
    "TRANSPOSE": {2: _INT8, 3: _BOOL, 4: _above(4), 5: _INT16, 6: _above(5), 8: _above(6)},
    "TRANSPOSE_CONV": {3: lambda node: len(node.inputs) > 3, 4: _with("fusedActivationFunction")},
}


# The versions that brought kernels for int8, where that is not listed above.
_FOR_INT8 = {
    **dict.fromkeys((
        "ABS", "ADD", "ARG_MAX", "ARG_MIN", "AVERAGE_POOL_2D", "BATCH_MATMUL", "DEPTH_TO_SPACE",
        "DEQUANTIZE", "EXP", "GELU", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "REDUCE_MAX",
        "REDUCE_MIN", "RELU", "RELU6", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX",
        "SPACE_TO_DEPTH", "SUB", "SUM", "TANH", "TRANSPOSE_CONV",
    ), 2),
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
}  # fmt: skip


def version(node: Node) -> int:
    needs = [*_NEEDS.get(node.op_type, {}).items()]
    needs += [(_FOR_INT8[node.op_type], _INT8)] if node.op_type in _FOR_INT8 else []
    return max((number for number, need in needs if need(node)), default=1)
