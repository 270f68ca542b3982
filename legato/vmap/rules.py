"""Batching rules: how one node is computed when some of its operands have an axis of samples."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.ir import Builder, Dim, Node, Shape, Tensor, dims, shapes, traits


class Sampled(NamedTuple):
    """A tensor, which has the samples as its first axis if it is mapped."""

    tensor: Tensor
    is_mapped: bool

    @property
    def shape(self) -> Shape:
        """Of one sample."""
        return self.tensor.shape[self.is_mapped :]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def for_each(self, count: Dim) -> Tensor:
        """With the axis of samples, even if all are alike."""
        x = self.tensor
        return x if self.is_mapped else x.g.expand(x, (count, *x.shape))

    def aligned(self, rank: int) -> Tensor:
        """Shaped to broadcast against mapped tensors whose samples have that rank."""
        x = self.tensor
        return x.g.unsqueeze(x, range(1, 1 + rank - self.rank)) if self.is_mapped else x


@dataclass
class BatchedNode:
    """What a rule is given. It returns tensors with the axis of samples, or None to decline."""

    g: Builder
    node: Node
    operands: list[Any]  # each is `Sampled`, or None where an input is left out
    count: Dim

    def tensors(self, start: int = 0) -> list[Any]:
        return [x and x.tensor for x in self.operands[start:]]

    def operand(self, index: int) -> Tensor | None:
        return self.tensors(index)[0] if index < len(self.operands) else None

    def again(self, *inputs: Tensor | None, **changes: Any) -> list[Tensor]:
        node = self.node
        return self.g.ops(node.op, len(node.outputs), *inputs, **node.attrs | changes)


Function = Callable[[BatchedNode], Sequence[Tensor] | None]
RULES: dict[str, tuple[Function, Container[int]]] = {}  # with the operands that may be mapped
_ALL = range(2**31)  # every operand


def batching(*ops: str, maps: Container[int] = (0,)) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(ops, (function, maps)))
        return function

    return register


def _shifted(axis: int) -> int:
    return axis if axis < 0 else axis + 1


def _shifted_axes(g: Builder, axes: Tensor) -> Tensor:
    if axes.value is not None:
        return g.const(axes.numpy() + (axes.numpy() >= 0), axes.dtype)
    return g.where(axes < 0, axes, axes + 1)


@batching(*traits.ELEMENTWISE, "BitCast", "BitwiseOr", "Mean", "Sum", "Xor", maps=_ALL)
@batching("Identity", "RandomUniformLike", "legato::StopGradient", "legato::Watch")
@batching("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh", "Tan")
@batching("Celu", "Mish", "PRelu", "Selu", "Shrink", "Softsign", "Swish", "ThresholdedRelu")
@batching("BitwiseNot", "Clip", "IsInf", "IsNaN", "Sign")
def elementwise(call: BatchedNode) -> Sequence[Tensor]:
    rank = max(x.rank for x in call.operands if x)
    return call.again(*(x and x.aligned(rank) for x in call.operands))


@batching(*traits.FOLDS, "ReduceMean", "ReduceSumSquare")
@batching("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def reduction(call: BatchedNode) -> Sequence[Tensor]:
    x, axes, g = call.operands[0], call.operand(1), call.g
    if axes is not None and axes.size != 0:
        return call.again(x.tensor, _shifted_axes(g, axes))
    every = shapes.reduced_axes(x.rank, None, call.node.attrs.get("noop_with_empty_axes", 0))
    return call.again(x.tensor, g.const([axis + 1 for axis in every]), noop_with_empty_axes=1)


def _along(default: int) -> Function:
    """For an op whose attribute `axis` is all that it knows of its first operand's shape."""
    return lambda call: call.again(
        *call.tensors(), axis=_shifted(call.node.attrs.get("axis", default))
    )


batching("ArgMax", "ArgMin", "Split")(_along(0))
batching("Hardmax", "TopK", *traits.SOFTMAXES)(_along(-1))
batching("LayerNormalization", "LpNormalization", "RMSNormalization")(_along(-1))


@batching("CumSum", "Unsqueeze")
def with_axes(call: BatchedNode) -> Sequence[Tensor]:
    x, axes = call.tensors()
    return call.again(x, _shifted_axes(call.g, axes))


@batching("Squeeze")
def squeeze(call: BatchedNode) -> Sequence[Tensor] | None:
    x, axes = call.operands[0], call.operand(1)
    if axes is not None and axes.size != 0:
        return with_axes(call)
    ones = [axis + 1 for axis, n in enumerate(x.shape) if n == 1]
    return [call.g.squeeze(x.tensor, ones)] if dims.is_static(x.shape) else None


@batching("Reshape")
def reshape(call: BatchedNode) -> Sequence[Tensor]:
    (x, (shape, _)), g = call.operands, call.g
    copies = not call.node.attrs.get("allowzero")
    if shape.value is None and shape.content is None:
        return call.again(x.tensor, g.concat([g.sizes([0 if copies else call.count]), shape], 0))
    sizes = [x.shape[axis] if copies and n == 0 else n for axis, n in enumerate(shape.dims())]
    if -1 in sizes:  # for one sample, since there may be none
        sizes[sizes.index(-1)] = dims.product(x.shape) // dims.product(n for n in sizes if n != -1)
    return [x.tensor.reshape(call.count, *sizes)]


@batching("Transpose")
def transpose(call: BatchedNode) -> Sequence[Tensor]:
    (x,) = call.operands
    perm = call.node.attrs.get("perm") or range(x.rank)[::-1]
    return [x.tensor.transpose(0, *(axis + 1 for axis in perm))]


@batching("Expand")
def expand(call: BatchedNode) -> Sequence[Tensor] | None:
    x, shape = call.operands[0], call.operands[1].tensor
    return call.again(x.aligned(int(shape.size)), shape) if shape.is_static else None


@batching("Slice")
def slice_(call: BatchedNode) -> Sequence[Tensor]:
    (x, starts, ends), axes, g = call.tensors()[:3], call.operand(3), call.g
    axes = g.arange(starts.size, starts.dtype) if axes is None else axes
    return call.again(x, starts, ends, _shifted_axes(g, axes), call.operand(4))


@batching("Pad", maps=(0, 2))
def pad(call: BatchedNode) -> Sequence[Tensor] | None:
    (x, pads, *rest), g = call.operands, call.g
    if call.node.attrs.get("mode", "constant") != "constant" or call.operand(3) is not None:
        return None
    before, after = (g.narrow(pads.tensor, 0, start, x.rank) for start in (0, x.rank))
    widths = g.concat([g.sizes([0]), before, g.sizes([0]), after], 0)
    if not (rest and rest[0] and rest[0].is_mapped):
        return call.again(x.tensor, widths, call.operand(2))
    inside = g.op("Pad", g.full(x.shape, 1, "float32"), pads.tensor) > 0
    value = rest[0].tensor.reshape(call.count, *[1] * x.rank)
    return [g.where(inside, g.op("Pad", x.for_each(call.count), widths), value)]


@batching("Concat", "GatherElements", "ScatterElements", maps=_ALL)
def all_alike(call: BatchedNode) -> Sequence[Tensor]:
    operands = (x.for_each(call.count) for x in call.operands)
    return call.again(*operands, axis=_shifted(call.node.attrs.get("axis", 0)))


@batching("Gather", maps=_ALL)
def gather(call: BatchedNode) -> Sequence[Tensor]:
    (x, indices), g = call.operands, call.g
    axis = dims.axis_index(call.node.attrs.get("axis", 0), x.rank)
    if not indices.is_mapped:
        return [g.gather(x.tensor, indices.tensor, axis + 1)]
    if not x.is_mapped:
        return [g.moveaxis(g.gather(x.tensor, indices.tensor, axis), axis, 0)]
    taken = dims.product(indices.shape)
    places = indices.tensor.reshape(call.count, *dims.replaced([1] * x.rank, axis, taken))
    places = g.expand(places, (call.count, *dims.replaced(x.shape, axis, taken)))
    y = g.op("GatherElements", x.tensor, places, axis=axis + 1)
    return [y.reshape(call.count, *dims.replaced(x.shape, axis, *indices.shape))]


@batching("MatMul", maps=_ALL)
def matmul(call: BatchedNode) -> Sequence[Tensor]:
    """Where one factor is a plain matrix, the samples are more rows of a single product."""
    (a, b), g = call.operands, call.g
    if not b.is_mapped and b.rank <= 2:
        return [a.tensor @ b.tensor]
    if not a.is_mapped and a.rank <= 2 and b.rank == 1:
        return [b.tensor @ (a.tensor.mT if a.rank == 2 else a.tensor)]
    if not a.is_mapped and a.rank == 2:
        return [(b.tensor.mT @ a.tensor.mT).mT]
    left = a._replace(tensor=g.unsqueeze(a.tensor, -2)) if a.rank == 1 else a
    right = b._replace(tensor=g.unsqueeze(b.tensor, -1)) if b.rank == 1 else b
    rank = max(left.rank, right.rank)
    y = left.aligned(rank) @ right.aligned(rank)
    return [g.squeeze(y, [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])]


def _into_batch(call: BatchedNode, x: Sampled, axis: int = 0) -> Tensor:
    """With the samples as a part of an axis that holds a batch already."""
    moved = call.g.moveaxis(x.for_each(call.count), 0, axis)
    return moved.reshape(*dims.replaced(x.shape, axis, call.count * x.shape[axis]))


def _out_of_batch(call: BatchedNode, y: Tensor, batch: Dim, axis: int = 0) -> Tensor:
    return call.g.moveaxis(y.reshape(*dims.replaced(y.shape, axis, call.count, batch)), axis, 0)


@batching("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "DepthToSpace", "SpaceToDepth")
@batching("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
@batching("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN")
def batched(call: BatchedNode) -> Sequence[Tensor] | None:
    """With mapped weights, a convolution is lowered to a product of patches."""
    x = call.operands[0]
    if len(call.node.outputs) > 1 or call.node.attrs.get("training_mode"):
        return None
    (y,) = call.again(_into_batch(call, x), *call.tensors(1))
    return [_out_of_batch(call, y, x.shape[0])]


@batching("QuantizeLinear", "DequantizeLinear")
def quantization(call: BatchedNode) -> Sequence[Tensor] | None:
    return None if call.node.attrs.get("block_size") else _along(1)(call)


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
    (y,) = call.again(*(_into_batch(call, x) for x in data), *call.tensors(3))
    return [_out_of_batch(call, y, data[0].shape[0])]


@batching("RNN", "GRU", "LSTM", maps=(0, 4, 5, 6))
def recurrent(call: BatchedNode) -> Sequence[Tensor]:
    axis = 0 if call.node.attrs.get("layout") else 1
    batch_axes = {0: axis, 4: 0, 5: axis, 6: axis}  # the input, the lengths and the states
    operands = [
        x and (_into_batch(call, x, batch_axes[i]) if i in batch_axes else x.tensor)
        for i, x in enumerate(call.operands)
    ]
    batch, results = call.operands[0].shape[axis], call.again(*operands)
    return [_out_of_batch(call, y, batch, at) for y, at in zip(results, (2 * axis, axis, axis))]
