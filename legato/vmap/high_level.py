"""The ops beyond the primitives that are batched already, and so stay themselves."""

from collections.abc import Sequence

from legato.ir import Tensor, traits
from legato.vmap.rules import (
    ALL,
    BatchedNode,
    along,
    batched,
    batching,
    elementwise,
    into_batch,
    out_of_batch,
    reduction,
)

batching(
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atanh", "BitwiseNot", "Ceil", "Celu", "Clip", "Cosh",
    "Elu", "Gelu", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Mish", "PRelu",
    "Reciprocal", "Relu", "Selu", "Shrink", "Sign", "Sinh", "Softplus", "Softsign", "Swish", "Tan",
    "ThresholdedRelu", "legato::StopGradient", "legato::Watch",
)(elementwise)  # fmt: skip
batching("BitwiseOr", "Mean", "Or", "Sum", "Xor", *traits.INEQUALITIES, maps=ALL)(elementwise)
batching(
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceMin",
    "ReduceSumSquare",
)(reduction)  # fmt: skip
batching(
    "Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization", "Softmax"
)(along(-1))
batching("ArgMin", "Split")(along(0))
batching("QuantizeLinear", "DequantizeLinear")(
    lambda call: None if call.node.attrs.get("block_size") else along(1)(call)
)
batching(
    "AveragePool", "BatchNormalization", "ConvInteger", "ConvTranspose", "DepthToSpace",
    "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization",
    "InstanceNormalization", "LpPool", "LRN", "MaxPool", "QLinearConv", "SpaceToDepth",
)(batched)  # fmt: skip


@batching("Trilu", "Det", "com.microsoft::MatMulNBits")
def on_last_axes(call: BatchedNode) -> Sequence[Tensor]:
    return call.again(*call.tensors())


@batching("MatMulInteger", "QLinearMatMul")
def quantized_product(call: BatchedNode) -> Sequence[Tensor] | None:
    a, *others = call.operands
    is_plain = a.rank >= 2 and all(x.rank <= 2 for x in others if x)
    by_rows = others[1] if call.node.op == "MatMulInteger" and len(others) > 1 else others[0]
    is_per_tensor = len(others) == 1 or by_rows is None or by_rows.tensor.size == 1
    return on_last_axes(call) if is_plain and is_per_tensor else None


@batching("Gemm")
def gemm(call: BatchedNode) -> Sequence[Tensor] | None:
    c = call.operand(2)
    has_rows = c is not None and c.rank == 2 and c.shape[0] != 1
    return None if has_rows or call.node.attrs.get("transA") else batched(call)


@batching("Resize")
def resize(call: BatchedNode) -> Sequence[Tensor] | None:
    """By scales that leave the first axis alone."""
    scales, attrs = call.operand(2), call.node.attrs
    if scales is None or scales.value is None or scales.size == 0 or "axes" in attrs:
        return None
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return None if crops or scales.numpy().flat[0] != 1 else batched(call)


@batching("GridSample", "Attention", maps=(0, 1, 2))
def all_in_batch(call: BatchedNode) -> Sequence[Tensor] | None:
    """A mask of Attention must be the same for the whole batch, and there may be no cache."""
    data, (mask, *rest) = call.operands[:3], call.operands[3:] or [None]
    if len(call.node.outputs) > 1 or any(rest) or (mask and mask.rank == 4 and mask.shape[0] != 1):
        return None
    (y,) = call.again(*(into_batch(call, x) for x in data), *call.tensors(3))
    return [out_of_batch(call, y, data[0].shape[0])]


@batching("RNN", "GRU", "LSTM", maps=(0, 4, 5, 6))
def recurrent(call: BatchedNode) -> Sequence[Tensor]:
    axis = 0 if call.node.attrs.get("layout") else 1
    batch_axes = {0: axis, 4: 0, 5: axis, 6: axis}  # the input, the lengths and the states
    operands = [
        x and (into_batch(call, x, batch_axes[i]) if i in batch_axes else x.tensor)
        for i, x in enumerate(call.operands)
    ]
    batch, results = call.operands[0].shape[axis], call.again(*operands)
    return [out_of_batch(call, y, batch, at) for y, at in zip(results, (2 * axis, axis, axis))]
