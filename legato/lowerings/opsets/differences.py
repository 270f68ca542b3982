"""How ops differ in older opsets, where their signatures do not tell."""

from collections.abc import Callable

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Builder, Node, Tensor, Window, dims, dtypes, schemas
from legato.ir.signatures import named_dtype
from legato.lowerings.opsets.upgrade import HAMMING_BEFORE_29

# Changes the node's inputs and attributes from its own opset to another, or raises `Unsayable`.
Downgrade = Callable[[Builder, Node, int], None]
SPECIAL: dict[str, Downgrade] = {}
CEIL_MODE_OPSET = 22  # before it, `ceil_mode` kept a last window that starts in the padding


class Unsayable(UnsupportedError):
    pass


def _downgrades(*ops: str) -> Callable[[Downgrade], Downgrade]:
    def register(function: Downgrade) -> Downgrade:
        SPECIAL.update(dict.fromkeys(ops, function))
        return function

    return register


def _needs(first: int, opset: int, node: Node, what: str) -> None:
    if opset < first:
        raise Unsayable(f"{node.op} needs opset {first} for {what}")


def _drop(node: Node, *names: str) -> None:
    """Remove attributes that have no effect on this node."""
    for name in names:
        node.attrs.pop(name, None)


def _rank(x: Tensor) -> int | None:
    return None if x.known_shape is None else x.rank


# The opset that brought a value of an attribute that was there before.
_NEWER_VALUES = {
    "Pad": ("mode", {"wrap": 19}),
    "Resize": ("coordinate_transformation_mode", {"half_pixel_symmetric": 19}),
    "ScatterElements": ("reduction", {"max": 18, "min": 18, "mean": 29}),
    "ScatterND": ("reduction", {"max": 18, "min": 18, "mean": 29}),
}


@_downgrades(*_NEWER_VALUES)
def _values(g: Builder, node: Node, opset: int) -> None:
    name, firsts = _NEWER_VALUES[node.op]
    value = node.attrs.get(name, "")
    _needs(firsts.get(value, 0), opset, node, f"{name} '{value}'")


@_downgrades("Softmax", "LogSoftmax", "Hardmax")
def _flattening(g: Builder, node: Node, opset: int) -> None:
    last = (_rank(node.inputs[0]) or 0) - 1
    if opset < 13 and node.attrs.setdefault("axis", -1) not in (-1, last):
        _needs(13, opset, node, "an axis that is not the last")


@_downgrades("Split")
def _split(g: Builder, node: Node, opset: int) -> None:
    if opset < 18 and (count := node.attrs.pop("num_outputs", None)):
        shape = node.inputs[0].known_shape
        if shape is None or shape[node.attrs.get("axis", 0)] % count != 0:
            _needs(18, opset, node, "parts that may be unequal")


@_downgrades(
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
def _reduction(g: Builder, node: Node, opset: int) -> None:
    axes = node.input(1)
    if opset < schemas.last_respelled(node.op) and axes is not None and axes.is_static:
        if axes.size:
            _drop(node, "noop_with_empty_axes")
        else:
            node.inputs = node.inputs[:1]


@_downgrades("Reshape")
def _reshape(g: Builder, node: Node, opset: int) -> None:
    """`allowzero` has no effect beside a -1, nor where each size that may be 0 is the input's."""
    x, shape = node.inputs
    if opset < 14 and (shape.value is not None or shape.content is not None):
        sizes, old = shape.dims(), x.known_shape or ()
        doubtful = (i for i, n in enumerate(sizes) if not isinstance(n, int) or n == 0)
        if -1 in sizes or all(sizes[i : i + 1] == old[i : i + 1] for i in doubtful):
            _drop(node, "allowzero")


@_downgrades("Resize")
def _resize(g: Builder, node: Node, opset: int) -> None:
    _values(g, node, opset)
    mode = node.attrs.get("coordinate_transformation_mode")
    if mode == "tf_half_pixel_for_nn" and opset >= 13:
        raise Unsayable(f"Resize has no mode '{mode}' from opset 13 on")
    x, roi, scales, sizes = map(node.input, range(4))
    if opset < 18 and "axes" in node.attrs and x is not None and mode != "tf_crop_and_resize":
        ones = (1.0,) * (_rank(x) or 0)
        given, whole = (scales, ones) if sizes is None else (sizes, x.known_shape)
        if given is not None and given.value is not None and whole:
            merged = np.array(whole, object)
            merged[list(node.attrs["axes"])] = given.numpy()
            if dims.is_static(merged):
                full = g.const(merged.tolist(), given.dtype)
                scales, sizes = (full, None) if sizes is None else (scales, full)
                _drop(node, "axes")
    if opset < 13:  # which wants empty tensors for what is left out
        roi, scales = (g.const([], np.float32) if v is None else v for v in (roi, scales))
    elif scales is not None and scales.known_shape == (0,):
        scales = None
    node.inputs = g.draft(node.op, 0, x, roi, scales, sizes).inputs


@_downgrades("GridSample")
def _grid_sample(g: Builder, node: Node, opset: int) -> None:
    if _rank(node.inputs[0]) != 4:
        _needs(20, opset, node, "other than 2 spatial axes")
    if opset < 20 and node.attrs.get("mode") in ("linear", "cubic"):
        node.attrs["mode"] = f"bi{node.attrs['mode']}"


@_downgrades("DFT")
def _dft(g: Builder, node: Node, opset: int) -> None:
    if opset < 20 and node.input(2) is None:
        node.attrs["axis"] = -2


@_downgrades("RoiAlign")
def _roi_align(g: Builder, node: Node, opset: int) -> None:
    if opset < 16 and node.attrs.pop("coordinate_transformation_mode", "") != "output_half_pixel":
        _needs(16, opset, node, "half-pixel coordinates")


@_downgrades("HammingWindow")
def _hamming_window(g: Builder, node: Node, opset: int) -> None:
    for name, value in HAMMING_BEFORE_29.items() if opset < 29 else ():
        if not schemas.same_value(node.attrs.pop(name, schemas.default(node.op, name)), value):
            _needs(29, opset, node, f"this '{name}'")


@_downgrades("Dropout")
def _dropout(g: Builder, node: Node, opset: int) -> None:
    if opset < 12:
        ratio, training = node.input(1), node.input(2)
        if training is not None and (training.value is None or training.item()):
            _needs(12, opset, node, "training mode")
        if len(node.results()) > 1:
            _needs(12, opset, node, "a mask that is defined at inference")
        node.inputs = node.inputs[: 1 if ratio is None or ratio.value is None else 2]
        _drop(node, "seed")


@_downgrades("Mod")
def _mod(g: Builder, node: Node, opset: int) -> None:
    if node.inputs[0].is_float and not node.attrs.get("fmod"):
        _needs(28, opset, node, "the floored remainder of floats")


@_downgrades("Gemm")
def _gemm(g: Builder, node: Node, opset: int) -> None:
    if _rank(node.inputs[0]) not in (2, None):
        _needs(29, opset, node, "an A that is no matrix")


@_downgrades("Cast", "CastLike", "Range")
def _rounding(g: Builder, node: Node, opset: int) -> None:
    """These attributes matter only for the 8-bit floats, and for a Range of halves."""
    dtype = named_dtype(node) if node.op == "Cast" else node.inputs[-1].known_dtype
    if dtype in dtypes.ORDINARY - dtypes.HALVES or (dtype in dtypes.HALVES and node.op != "Range"):
        _drop(node, *node.attrs.keys() - schemas.attribute_names(node.op, opset))


@_downgrades("QuantizeLinear", "DequantizeLinear")
def _quantization(g: Builder, node: Node, opset: int) -> None:
    scale, zero = node.inputs[1], node.input(2)
    if scale.known_shape not in ((), (1,)):
        _needs(13, opset, node, "a scale for each channel")
    idle = {"axis"}
    implied = scale if node.op == "DequantizeLinear" else zero
    dtype = np.dtype(np.uint8) if implied is None else implied.known_dtype
    if (named := named_dtype(node)) is not None and named == dtype:
        idle.add("output_dtype")
    if named in (None, *dtypes.INTEGERS) and dtype in dtypes.INTEGERS:
        idle.add("saturate")
    _drop(node, *idle - schemas.attribute_names(node.op, opset))


@_downgrades("AveragePool", "LpPool", "MaxPool")
def _pool(g: Builder, node: Node, opset: int) -> None:
    if not opset < CEIL_MODE_OPSET <= node.opset or not node.attrs.get("ceil_mode"):
        return
    attrs, shape = node.attrs, node.inputs[0].known_shape
    window = Window.of(attrs["kernel_shape"], *map(attrs.get, ("strides", "dilations", "pads")))
    sizes = shape[2:] if shape else [dims.unknown()] * window.rank
    axes = zip(sizes, window.extents, window.strides, window.before, window.after)
    for n, extent, stride, before, after in axes:
        last = dims.ceil_div(n + before + after - extent, stride) * stride
        if not dims.at_least(extent, stride + after) and not dims.at_least(n + before - 1, last):
            _needs(CEIL_MODE_OPSET, opset, node, "a last window that may start in the padding")


def has_short_mask(attention: Node) -> bool:
    keys, mask, past = attention.inputs[1], attention.input(3), attention.input(4)
    if mask is None or not mask.known_shape or not keys.known_shape:
        return False
    length = keys.shape[-2] + (past.shape[-2] if past is not None and past.known_shape else 0)
    return dims.at_least(length, mask.shape[-1] + 1)


@_downgrades("Attention")
def _attention(g: Builder, node: Node, opset: int) -> None:
    if has_short_mask(node):
        _needs(24, opset, node, "a mask that is shorter than the keys")


@_downgrades("MeanVarianceNormalization")
def _mean_variance_normalization(g: Builder, node: Node, opset: int) -> None:
    """ONNX's shape inference fails on the older versions unless `axes` is written out."""
    node.attrs.setdefault("axes", schemas.default(node.op, "axes"))


@_downgrades("Identity")
def _identity(g: Builder, node: Node, opset: int) -> None:
    (x,) = node.inputs
    kind = x.declared.type.WhichOneof("value") if x.declared is not None else None
    if x.known_dtype is None and kind in ("sequence_type", "optional_type"):
        _needs(14 if kind == "sequence_type" else 16, opset, node, "other than a tensor")
