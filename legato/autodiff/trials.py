"""Running a few nodes of a typed graph in NumPy, to learn what they compute however spelled."""

from collections.abc import Mapping, Sequence

import numpy as np

from legato.errors import LegatoError
from legato.ir import Module, Node, Tensor, dims, inference, primitives
from legato.lowerings.lowerer import ToPrimitives


def shape_at(x: Tensor, size: int) -> tuple[int, ...]:
    return tuple(dims.at_size(n, size) for n in x.shape)


def trial(
    module: Module, nodes: Sequence[Node], y: Tensor, given: Mapping[Tensor, np.ndarray], size: int
) -> np.ndarray | None:
    """`y` for `given` arrays, with each free size at `size`. None if that cannot be computed."""
    g = ToPrimitives(module)
    g.trusts_shapes = False
    mapping = {x: g.input(None, x.dtype, array.shape) for x, array in given.items()}
    arrays = {mapping[x]: array.astype(x.dtype) for x, array in given.items()}
    wanted, path = {y}, []
    for node in reversed(nodes):
        if any(x in wanted and x not in given and not x.is_known for x in node.results()):
            path.append(node)
            wanted.update(node.reads())
    known = {x for x in wanted - given.keys() if x.is_known}
    if not wanted <= {*given, *known, *(x for node in path for x in node.results())}:
        return None
    try:
        mapping |= {x: g.const(_value_at(x, size), x.dtype) for x in known}
        for node in reversed(path):
            g.replay_node(node, mapping)
        return _computed(g.nodes, mapping[y], arrays)
    except (LegatoError, IndexError):  # the nodes do not fit these sizes or values
        return None


def _value_at(x: Tensor, size: int) -> np.ndarray:
    if x.content is None:
        return x.numpy()
    return np.reshape([dims.at_size(n, size) for n in x.content.flat], x.static_shape)


def _computed(nodes: list[Node], y: Tensor, arrays: dict[Tensor, np.ndarray]) -> np.ndarray | None:
    for node in nodes:
        primitive = primitives.PRIMITIVES.get(node.op)
        if primitive is None or node.refusal or node.op == "RandomUniformLike":
            return None
        if not node.output.is_static:
            return None
        operands = (None if x is None else arrays.get(x, x.value) for x in node.inputs)
        arrays.update(zip(node.outputs, inference.compute(node, *operands)))
    return arrays.get(y, y.value)
