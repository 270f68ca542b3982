"""`--normalize`: `(x - mean) / std` at an input, folded into its layers where that is exact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from legato.convert.border import require_names
from legato.errors import LegatoError, UnsupportedError
from legato.ir import Graph, Module, Node, Tensor, dims, dtypes, lineage, traits, users
from legato.ir.graph import fresh_name
from legato.legalize.targets.peculiarities import pads_itself

# A mean that is further from 0, in deviations, would cancel too many digits inside a layer.
_FARTHEST_MEAN = 16


@dataclass(frozen=True)
class Normalization:
    """Each has one number, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    folds: bool = True  # without, it is what `--check` compares with

    @classmethod
    def of(cls, name: str, given: Any) -> "Normalization":
        """From a pair, or from the text MEAN/STD."""
        if isinstance(given, cls):
            return given
        try:
            pair = [x.split(",") for x in given.split("/")] if isinstance(given, str) else given
            mean, std = (np.array(each, float).ravel() for each in pair)
            np.broadcast(mean, std)
        except (TypeError, ValueError):
            wanted = "a mean and a deviation, each one number or one for each channel"
            raise LegatoError(f"to normalize '{name}' takes {wanted}, not {given!r}") from None
        if not (mean.size and std.size and np.isfinite([*mean, *std]).all() and std.all()):
            raise LegatoError(f"to normalize '{name}' takes finite numbers, and no deviation of 0")
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    def arrays(self, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation, shaped to broadcast over an input."""
        count = max(len(self.mean), len(self.std))
        shape = () if count == 1 else (count, *[1] * (x.rank - 1 - _channel_axis(x, count)))
        mean, std = (np.reshape(v, shape if len(v) > 1 else ()) for v in (self.mean, self.std))
        return mean, std


def _channel_axis(x: Tensor, count: int) -> int:
    """The second, or else the last, or else the first of a picture without a batch."""
    places = [axis for axis in (1, x.rank - 1, *[0] * (x.rank == 3)) if 0 <= axis < x.rank]
    fitting = [axis for axis in places if x.shape[axis] == count]
    for axis in fitting or [axis for axis in places[:1] if not isinstance(x.shape[axis], int)]:
        return axis
    raise LegatoError(f"'{x.name}', of shape {dims.show(x.shape)}, has no {count} channels")


def normalized(module: Module, wanted: Mapping[str, Normalization]) -> Module:
    """Its new nodes are in the newest opset's spelling."""
    graph = module.graph
    require_names(wanted, [str(x.name) for x in graph.inputs], "input")
    for name, how in wanted.items():
        graph = _normalized(graph, next(x for x in graph.inputs if x.name == name), how)
    return replace(module, graph=graph.pruned())


def _normalized(graph: Graph, x: Tensor, how: Normalization) -> Graph:
    if not x.is_float or x.default is not None:
        found = "has a stored value" if x.is_float else f"holds {x.known_dtype}"
        raise UnsupportedError(f"'{x.name}' {found}; only a plain input of floats is normalized")
    mean, std = how.arrays(x)
    with np.errstate(all="ignore"):
        stored = [each.astype(x.dtype) for each in (mean, std)]
    if not all(np.isfinite(each).all() for each in stored) or not stored[1].all():
        raise LegatoError(f"the mean or the deviation of '{x.name}' does not fit {x.dtype}")
    layers = _layers_on(graph, x, max(mean.ndim, std.ndim)) if how.folds else []
    is_near = (np.abs(mean) <= _FARTHEST_MEAN * np.abs(std)).all()
    takes_mean = bool(layers) and is_near and all(map(_takes_mean, layers))
    twins = {layer: [_folded(layer, mean * takes_mean, std)] for layer in layers}
    steps = [] if takes_mean or not mean.any() else [("Sub", stored[0])]
    steps += [] if layers or (std == 1).all() else [("Div", stored[1])]
    taken, y, first = set(graph.by_name()), x, []
    for op, array in steps:
        name = fresh_name(f"{x.name}_{'centered' if op == 'Sub' else 'normalized'}", taken)
        y, operands = Tensor(x.dtype, x.known_shape, name), (y, Tensor.holding(array))
        first.append(Node(op, operands, {}, (y,), origin=name))
    edited = graph.substituted({x: y}, twins)
    made = [*first, *(node for each in twins.values() for node in each)]
    added = [w for node in made for w in node.inputs[1:] if w is not None and w.node is None]
    initializers = list(dict.fromkeys([*graph.initializers, *added]))
    return replace(
        edited, inputs=graph.inputs, nodes=first + edited.nodes, initializers=initializers
    )


def _layers_on(graph: Graph, x: Tensor, trailing: int) -> list[Node]:
    """All that read an input's values, if each can take a factor of `trailing` axes."""
    readers = users(graph.walk())
    layers = [node for node in readers[x] if node.op not in traits.SIZE_READERS]

    def takes_factor(node: Node) -> bool:
        if node.op not in ("Conv", "Gemm", "MatMul") or node not in graph.nodes:
            return False
        w, is_conv = node.inputs[1], node.op == "Conv"
        are_own = all(a is None or (a.is_stored and len(readers[a]) == 1) for a in node.inputs[1:])
        is_plain = is_conv or (len(w.known_shape or ()) == 2 and not node.attrs.get("transA"))
        return are_own and is_plain and trailing in (0, w.rank - 1 if is_conv else 1)

    # In half precision, the weights would lose digits and the sums might overflow.
    is_wide = x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    is_output = any(y.tensor is x for y in graph.outputs)
    return layers if is_wide and not is_output and all(map(takes_factor, layers)) else []


def _takes_mean(layer: Node) -> bool:
    """Padding stands for a normalized 0, and a MatMul has no bias."""
    if layer.op == "Conv":
        return not (any(layer.attrs.get("pads", ())) or pads_itself(layer))
    return layer.op == "Gemm" and layer.attrs.get("beta", 1) == 1


def _folded(layer: Node, mean: np.ndarray, std: np.ndarray) -> Node:
    x, w, bias = layer.inputs[0], layer.inputs[1], layer.input(2)
    weights = np.asarray(w.stored, float) / _over_weights(layer, std)
    inputs: Sequence[Tensor | None] = (x, _in_place_of(w, weights, x), *layer.inputs[2:])
    if mean.any():
        is_by_row = layer.op == "Conv" or layer.attrs.get("transB")
        products = weights * _over_weights(layer, mean)
        sums = products.reshape(len(products), -1).sum(1) if is_by_row else products.sum(0)
        shifted = (0 if bias is None else bias.stored) - layer.attrs.get("alpha", 1) * sums
        inputs = (*inputs[:2], _in_place_of(bias, shifted, x))
    return replace(layer, inputs=inputs)  # type: ignore[arg-type]


def _over_weights(layer: Node, values: np.ndarray) -> np.ndarray:
    """A number for each of a layer's input channels, shaped to broadcast over its weights."""
    shape = np.shape(layer.inputs[1].stored)  # type: ignore[arg-type]
    if not values.ndim:
        return values
    if layer.op != "Conv":
        return values if layer.attrs.get("transB") else values[:, None]
    groups = layer.attrs.get("group", 1)
    return values.reshape(groups, -1, *[1] * (len(shape) - 2)).repeat(shape[0] // groups, 0)


def _in_place_of(old: Tensor | None, array: np.ndarray, like: Tensor) -> Tensor:
    values = lineage.derived(array.astype(like.dtype), None if old is None else old.stored)
    return Tensor.holding(values, None if old is None else old.name)
