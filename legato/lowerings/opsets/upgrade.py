"""Respelling a node of an older opset in the newest one, which is all that rules read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Node, Tensor, dims, dtypes, schemas
from legato.lowerings.validity import check_structure

Upgrade = Callable[[Builder, Node], Sequence[Tensor | None]]

# Attributes that became an input of another name.
RENAMED = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}
HAMMING_BEFORE_29 = {"alpha": 25 / 46, "beta": 21 / 46}
_LARGEST = float(np.finfo(np.float32).max)
_special: dict[str, Upgrade] = {}


def _equal_parts(split: Node) -> int | None:
    return len(split.outputs) if split.input(1) is None and "split" not in split.attrs else None


# The attributes to change in an old node, where nothing else is needed.
_CHANGES: dict[str, Callable[[Node], dict[str, Any]]] = {
    # A bound that was left out was float32's largest number, whatever the dtype.
    "Clip": lambda node: {"min": -_LARGEST, "max": _LARGEST} | node.attrs,
    "DFT": lambda node: {"axis": node.attrs.get("axis", 1)},
    "GridSample": lambda node: {"mode": node.attrs.get("mode", "linear").removeprefix("bi")},
    "HammingWindow": lambda node: HAMMING_BEFORE_29,
    "RoiAlign": lambda node: {"coordinate_transformation_mode": "output_half_pixel"},
    "Split": lambda node: {"num_outputs": _equal_parts(node)},
    "TopK": lambda node: {"k": (node.attrs["k"],)},
}


def _upgrades(*ops: str) -> Callable[[Upgrade], Upgrade]:
    def register(function: Upgrade) -> Upgrade:
        _special.update(dict.fromkeys(ops, function))
        return function

    return register


def upgrade(g: Builder, node: Node) -> Sequence[Tensor | None]:
    if node.is_legacy and node.op in _special:
        return _special[node.op](g, node)
    return _respell(g, node)


def _respell(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """The common case: attributes have become inputs. An attribute changed to None is dropped."""
    schema = schemas.schema(node.op)
    assert schema is not None
    positions = {formal.name: index for index, formal in enumerate(schema.inputs)}
    inputs: list[Any] = list(node.inputs)
    changes = _CHANGES[node.op](node) if node.is_legacy and node.op in _CHANGES else {}
    attrs = {}
    for name, value in (node.attrs | changes).items():
        position = positions.get(RENAMED.get((node.op, name), name))
        if value is None:
            continue
        if name in schema.attributes:
            attrs[name] = value
        elif position is None:
            raise ModelError(f"{node.op} has no attribute '{name}'")
        else:
            like_data = schema.inputs[position].type_str == schema.inputs[0].type_str
            inputs += [None] * (position + 1 - len(inputs))
            inputs[position] = g.const(value, inputs[0].dtype if like_data else None)
    twin = g.draft(node.op, 0, *inputs, **attrs)
    twin.outputs = tuple(None if y is None else Tensor() for y in node.outputs)
    check_structure(twin)
    return g.add(twin)


@_upgrades("Softmax", "LogSoftmax", "Hardmax")
def _flattening(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """They used to treat all axes from `axis` on as one."""
    (x,), axis = node.inputs, node.attrs.get("axis", 1)
    if axis == -1 or dims.axis_index(axis, x.rank) == x.rank - 1:
        return [g.op(node.op, x, axis=axis)]
    flat = x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    return [g.reshape(g.op(node.op, flat, axis=-1), x.shape)]


@_upgrades("OneHot")
def _one_hot(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """A negative index used to select nothing."""
    indices, depth, values = node.inputs
    indices, depth = indices.astype(np.int64), depth.astype(np.int64)
    beyond = g.where(indices < 0, depth.reshape(), indices)
    return g.ops(node.op, 1, beyond, depth, values, **node.attrs)


@_upgrades("Resize")
def _resize(g: Builder, node: Node) -> Sequence[Tensor | None]:
    return g.ops("Upsample", 1, *node.inputs, **node.attrs)


@_upgrades("MeanVarianceNormalization")
def _mean_variance_normalization(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """It was an experimental op, with two switches in place of `axes`."""
    (x,), attrs = node.inputs, dict(node.attrs)
    across, scales = attrs.pop("across_channels", 0), attrs.pop("normalize_variance", 1)
    axes = attrs.setdefault("axes", [axis for axis in range(x.rank) if across or axis != 1])
    return [g.op(node.op, x, **attrs) if scales else x - g.mean(x, axes, keepdims=True)]


@_upgrades("Dropout")
def _dropout(g: Builder, node: Node) -> Sequence[Tensor | None]:
    y, *mask = _respell(g, node)
    dtype = node.inputs[0].dtype if node.opset < 10 else dtypes.BOOL
    return [y, *(None if kept is None else kept.astype(dtype) for kept in mask)]


@_upgrades("GroupNormalization")
def _group_normalization(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """Scale and bias used to hold one value for each group."""
    x, groups = node.inputs[0], node.attrs["num_groups"]
    spread = (g.expand(g.unsqueeze(p, 1), (groups, x.shape[1] // groups)) for p in node.inputs[1:])
    return g.ops(node.op, 1, x, *(p.reshape(x.shape[1]) for p in spread), **node.attrs)


@_upgrades("BatchNormalization")
def _batch_normalization(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """More than one output used to mean training mode."""
    attrs, (x, *parameters) = dict(node.attrs), node.inputs
    # Statistics for each element of a sample, though MXNet wrote it beside those for each channel.
    if not attrs.pop("spatial", 1) and parameters[0].size != x.shape[1]:
        x = x.reshape(x.shape[0], dims.product(x.shape[1:]))
        parameters = [p.reshape(x.shape[1]) for p in parameters]
    training = len(node.results()) > 1
    y, *running = g.ops(
        node.op, 1 + 2 * training, x, *parameters, **attrs, training_mode=1 if training else None
    )
    if any(saved is not None for saved in node.outputs[3:]):  # the batch's mean and variance
        axes = (0, *range(2, x.rank))
        mean = g.mean(x, axes, keepdims=True)
        running += [mean, g.mean((x - mean) * (x - mean), axes)]
    y = y if x is node.inputs[0] else g.reshape(y, node.inputs[0].shape)
    return [y, *(g.reshape(statistic, node.inputs[3].shape) for statistic in running)]


@_upgrades("Scan")
def _scan(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """It used to have a batch axis first, and a length for each sample. Zeros follow its end."""
    (lengths, *inputs), attrs = node.inputs, dict(node.attrs)
    attrs["scan_input_directions"] = attrs.pop("directions", None)
    carried, steps = len(inputs) - attrs["num_scan_inputs"], inputs[-1].shape[1]

    def sample(b: Tensor) -> list[Tensor]:
        rows = [g.gather(x, b) for x in inputs]
        if lengths is not None:
            end = g.gather(lengths, b).reshape(1)
            rows[carried:] = [g.op("Slice", x, g.const([0]), end) for x in rows[carried:]]
        results = g.ops("Scan", len(node.outputs), *rows, **attrs)
        return results[:carried] + [
            g.pad(y, [0] * y.rank, [steps - y.shape[0], *[0] * (y.rank - 1)])
            for y in results[carried:]
        ]

    return g.loop(inputs[-1].shape[0], [], sample, len(node.outputs))
