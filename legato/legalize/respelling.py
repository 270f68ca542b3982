"""Each node in its commonest spelling, which is the one that engines are tested on.

A respelling changes a node in place. It keeps the op and the result, and costs nothing at run time.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from legato.errors import LegatoError
from legato.ir import Builder, Node, Tensor, Window, dims, schemas, shapes, traits
from legato.ir.simplify import permutation
from legato.lowerings.rules.control.recurrent import USUAL_ACTIVATIONS
from legato.lowerings.rules.movement import split_lengths
from legato.lowerings.rules.padding import on_every_axis

Respelling = Callable[[Builder, Node], None]

_RESPELLINGS: dict[str, Respelling] = {}
_POOLS = ("AveragePool", "LpPool", "MaxPool")
# For these, -1 is the usual name of the last axis, and the one that engines' fusions look for.
_ALONG_LAST = traits.SOFTMAXES | {"LayerNormalization", "RMSNormalization"}
# Whole numbers whose default some engine has wrong.
_MISREAD = ("axis", "keepdims", "sampling_ratio", "upper")
# By op, the inputs that hold one number.
_SCALARS = {
    "Clip": (1, 2), "CumSum": (1,), "DequantizeLinear": (1, 2), "Pad": (2,),
    "QuantizeLinear": (1, 2), "Range": (0, 1, 2), "Trilu": (1,),
}  # fmt: skip


def respell(g: Builder, node: Node) -> None:
    """What needs a rank, a size or a value that is not known is left as it is."""
    before = dict(node.attrs)
    for respelling in (_write_defaults, _plain_axis, _plain_scalars, _RESPELLINGS.get(node.op)):
        if respelling is not None:
            with contextlib.suppress(LegatoError):
                respelling(g, node)
    if node.attrs.keys() != before.keys() or any(node.attrs[k] is not before[k] for k in before):
        node.proto = node.proto_without_attributes()


def _respells(*ops: str) -> Callable[[Respelling], Respelling]:
    def register(respelling: Respelling) -> Respelling:
        _RESPELLINGS.update(dict.fromkeys(ops, respelling))
        return respelling

    return register


def _set(node: Node, **attrs: Any) -> None:
    """None removes an attribute."""
    for name, value in attrs.items():
        if value is None:
            node.attrs.pop(name, None)
        elif node.attrs.get(name) != value:
            node.attrs[name] = value


def _set_input(node: Node, index: int, x: Tensor | None) -> None:
    inputs: list[Any] = [*node.inputs, *[None] * (index + 1 - len(node.inputs))]
    inputs[index] = x
    while inputs[-1] is None:
        inputs.pop()
    node.inputs = tuple(inputs)


def _set_ints(g: Builder, node: Node, index: int, values: Any) -> None:
    """An int64 operand that holds these values already stays, with its name."""
    old, array = node.input(index), np.asarray(values, np.int64)
    held = None if old is None else old.value
    if held is None or held.dtype != array.dtype or not np.array_equal(held, array):
        _set_input(node, index, g.const(array))


def _write_defaults(g: Builder, node: Node) -> None:
    """Engines have wrong defaults for numbers such as epsilon, and for axes."""
    for name in sorted(schemas.attribute_names(node.op, node.opset) - node.attrs.keys()):
        default = schemas.default(node.op, name, node.opset)
        is_quantized = name == "axis" and node.op.endswith("izeLinear")  # it may have no such axis
        if isinstance(default, float) or (name in _MISREAD and not is_quantized):
            _set(node, **{name: default})


def _plain_axis(g: Builder, node: Node) -> None:
    axis, x = node.attrs.get("axis"), node.input(0)
    if axis is None or x is None or not -x.rank <= axis < x.rank or node.op == "OneHot":
        return
    axis %= x.rank
    _set(node, axis=-1 if node.op in _ALONG_LAST and axis == x.rank - 1 else axis)


def _plain_scalars(g: Builder, node: Node) -> None:
    """Exporters often give them the shape [1]."""
    for index in () if node.attrs.get("block_size") else _SCALARS.get(node.op, ()):
        if (x := node.input(index)) is not None and x.known_shape == (1,):
            scalar = g.squeeze(x, 0) if x.value is None else g.const(x.value.reshape(()))
            _set_input(node, index, scalar)


@_respells(*traits.FOLDS, *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp")))
@_respells("ReduceMean", "ReduceSumSquare")
def _named_axes(g: Builder, node: Node) -> None:
    x, axes = node.inputs[0], node.input(1)
    given = () if axes is None or axes.size == 0 else axes.ints()
    chosen = shapes.reduced_axes(x.rank, given, node.attrs.get("noop_with_empty_axes", 0))
    if chosen:
        _set_ints(g, node, 1, given if given == (-1,) else sorted(chosen))
        _set(node, noop_with_empty_axes=None)


@_respells("ConstantOfShape")
def _written_zero(g: Builder, node: Node) -> None:
    node.attrs.setdefault("value", np.zeros(1, np.float32))


@_respells("Squeeze")
def _squeezed_axes(g: Builder, node: Node) -> None:
    x, axes = node.inputs[0], node.input(1)
    if axes is not None and axes.size != 0:
        _set_ints(g, node, 1, sorted(shapes.distinct_axes(axes.ints(), x.rank)))
    elif ones := [axis for axis, size in enumerate(x.static_shape) if size == 1]:
        _set_ints(g, node, 1, ones)


@_respells("Unsqueeze")
def _added_axes(g: Builder, node: Node) -> None:
    x, axes = node.inputs[0], node.inputs[1].ints()
    _set_ints(g, node, 1, sorted(shapes.distinct_axes(axes, x.rank + len(axes))))


@_respells("Transpose")
def _permutation(g: Builder, node: Node) -> None:
    _set(node, perm=permutation(node) or None)


@_respells("Slice")
def _whole_slice(g: Builder, node: Node) -> None:
    """With its axes and steps, and all in int64."""
    x, starts, ends = node.inputs[:3]
    axes, steps, count = node.input(3), node.input(4), int(starts.size)
    for index, operand in enumerate((starts, ends, axes, steps), 1):
        if operand is not None and operand.dtype != np.int64:
            _set_input(node, index, operand.astype(np.int64))
    if steps is None:
        _set_ints(g, node, 4, [1] * count)
    _set_ints(
        g, node, 3, shapes.distinct_axes(range(count) if axes is None else axes.ints(), x.rank)
    )
    _set_ints(g, node, 4, node.inputs[4].ints())


@_respells("Split")
def _split_lengths(g: Builder, node: Node) -> None:
    size = node.inputs[0].shape[node.attrs.get("axis", 0)]
    if node.input(1) is None and isinstance(size, int):
        _set_ints(g, node, 1, split_lengths(g, size, None, len(node.outputs)))
        _set(node, num_outputs=None)


@_respells("Pad")
def _plain_pad(g: Builder, node: Node) -> None:
    """With pads for every axis, and no idle value, for which tract would disregard the mode."""
    x, pads, axes = node.inputs[0], node.inputs[1], node.input(3)
    if node.attrs.get("mode", "constant") != "constant":
        _set_input(node, 2, None)
    if axes is not None and axes.value is not None and pads.value is not None:
        _set_input(node, 1, on_every_axis(g, pads, axes, x.rank))
        _set_input(node, 3, None)


@_respells("Gather", "GatherElements", "ScatterElements")
def _indices_from_the_front(g: Builder, node: Node) -> None:
    indices, size = node.inputs[1].numpy(), node.inputs[0].shape[node.attrs.get("axis", 0)]
    if isinstance(size, int) and -size <= indices.min(initial=0) < 0:
        _set_ints(g, node, 1, np.where(indices < 0, indices + size, indices))


@_respells("NonMaxSuppression")
def _settings_as_vectors(g: Builder, node: Node) -> None:
    for index in (2, 3, 4):
        if (x := node.input(index)) is not None and x.known_shape == ():
            _set_input(
                node, index, g.unsqueeze(x, 0) if x.value is None else g.const(x.value[None])
            )


@_respells("GridSample")
def _implied_mode(g: Builder, node: Node) -> None:
    """Opset 20 renamed the default, and TensorRT takes a name that is new to it for "nearest"."""
    if node.attrs.get("mode") == "linear":
        _set(node, mode=None)


@_respells("Resize")
def _without_idle_rounding(g: Builder, node: Node) -> None:
    """PyTorch writes a `nearest_mode` for every mode."""
    if node.attrs.get("mode", "nearest") != "nearest":
        _set(node, nearest_mode=None)


@_respells("Reshape")
def _without_allowzero(g: Builder, node: Node) -> None:
    if node.attrs.get("allowzero") and all(dims.at_least(abs(n), 1) for n in node.inputs[1].ints()):
        _set(node, allowzero=None)


@_respells(*traits.RECURRENT)
def _plain_layer(g: Builder, node: Node) -> None:
    """Engines hand out the results by their position among those that are named."""
    count = 3 if node.op == "LSTM" else 2
    if not node.is_typed and any(y is not None for y in node.outputs[1:]):
        outputs = [*node.outputs, *[None] * count][:count]
        node.outputs = tuple(Tensor() if y is None else y for y in outputs)
    usual = [name.lower() for name in USUAL_ACTIVATIONS[node.op]]
    if [name.lower() for name in node.attrs.get("activations", ())] in (usual, usual * 2):
        _set(node, activations=None)
    _set(node, hidden_size=int(node.inputs[2].shape[-1]))


def _set_window(node: Node, window: Window) -> None:
    """With `auto_pad` as pads, unless those depend on a symbolic size."""
    _set(node, kernel_shape=window.attributes["kernel_shape"], strides=window.strides)
    if dims.is_static(window.pads) and all(dims.at_least(n, 0) for n in window.pads):
        _set(node, pads=window.pads, auto_pad=None)


@_respells("Conv", "ConvInteger", "QLinearConv")
def _explicit_convolution(g: Builder, node: Node) -> None:
    x, w = node.inputs[0], node.inputs[3 if node.op == "QLinearConv" else 1]
    _set_window(node, Window.for_conv(x.shape[2:], w.shape[2:], **node.attrs))


@_respells(*_POOLS)
def _explicit_pool(g: Builder, node: Node) -> None:
    sizes = node.inputs[0].shape[2:]
    window = Window.for_conv(sizes, node.attrs["kernel_shape"], **node.attrs)
    if window.output(sizes) == Window.for_pooling(sizes, **node.attrs).output(sizes):
        _set(node, ceil_mode=None)
    if all(dims.at_least(taps - 1, pad) for taps, pad in zip(window.kernel * 2, window.pads)):
        _set_window(node, window)  # runtimes refuse larger pads, which dilations may need


@_respells("ConvTranspose")
def _explicit_transposed(g: Builder, node: Node) -> None:
    """`output_shape` and `auto_pad` as pads, with the rest in `output_padding`."""
    x, w = node.inputs[:2]
    window = Window.for_transposed(x.shape[2:], w.shape[2:], **node.attrs)[0]
    _set(node, kernel_shape=window.attributes["kernel_shape"], strides=window.strides)
    is_implied = "output_shape" in node.attrs or node.attrs.get("auto_pad", "NOTSET") != "NOTSET"
    if is_implied and dims.is_static(window.pads):
        extra = tuple(max(-int(n), 0) for n in window.after)
        if all(n < stride for n, stride in zip(extra, window.strides)):
            _set(node, pads=window.with_plain_pads().pads, auto_pad=None, output_shape=None)
            _set(node, output_padding=extra if any(extra) else None)
