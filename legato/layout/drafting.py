"""Makes the new nodes of a layout. Their types follow from the old ones, so nothing is inferred."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import Node, Shape, Tensor, dims, dtypes, lineage, traits
from legato.layout.aliases import Order, in_memory, shape_in


class Drafter:
    """Appends to the nodes of one graph. All constants go to the outermost."""

    def __init__(self, constants: list[Tensor]) -> None:
        self.constants = constants
        self.nodes: list[Node] = []
        self.origin = ""

    def append(self, node: Node) -> None:
        for y in node.results():
            y.node = node
        node.is_typed = True
        self.nodes.append(node)

    def _op(self, op: str, inputs: Sequence[Tensor], y: Tensor, **attrs: Any) -> Tensor:
        self.append(Node(op, tuple(inputs), attrs, (y,), origin=self.origin))
        return y

    def stored(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        x = Tensor.holding(array)
        if like is not None:
            x.name, x.pinned = like.name, like.pinned
            lineage.derived(array, like.value)
        self.constants.append(x)
        return x

    def ints(self, values: Any) -> Tensor:
        return self.stored(np.array(values, np.int64))

    def picked(self, vector: Tensor, indices: Sequence[int]) -> Tensor:
        """Some elements of a vector."""
        if vector.value is not None:
            return self.stored(vector.value[list(indices)])
        y = Tensor(vector.dtype, [len(indices)])
        y.content = None if vector.content is None else vector.content[list(indices)]
        return self._op("Gather", [vector, self.ints(indices)], y, axis=0)

    def sizes(self, x: Tensor) -> Tensor:
        y = Tensor(dtypes.INT64, [x.rank])
        y.content = np.array(x.shape, object)
        return self._op("Shape", [x], y)

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        y = Tensor(first.dtype, [first.size + second.size])
        y.content = np.array([*first.dims(), *second.dims()], object)
        return self._op("Concat", [first, second], y, axis=0)

    def permuted(self, x: Tensor, order: Order) -> Tensor:
        """By a Transpose only if elements move."""
        shape, axes = shape_in(x, order), tuple(axis for axis in order if axis is not None)
        if x.is_stored:
            x = self.stored(x.numpy().transpose(axes), x)
        elif in_memory(x, order) != in_memory(x, range(x.rank)):
            x = self._op("Transpose", [x], Tensor(x.dtype, shape_in(x, axes)), perm=axes)
        reshaped = self.reshaped(x, shape)
        assert reshaped is not None
        return reshaped

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor | None:
        """None if that takes sizes which only the run knows."""
        if x.shape == shape:
            return x
        if x.is_stored and dims.is_static(shape):
            return self.stored(x.numpy().reshape([int(n) for n in shape]), x)
        if sum(not isinstance(n, int) for n in shape) <= 1 and 0 not in shape:
            source = x.behind(traits.RESHAPES)
            sizes = [n if isinstance(n, int) else -1 for n in shape]
            if source.known_shape == shape:
                return source
            return self._op("Reshape", [source, self.ints(sizes)], Tensor(x.dtype, shape))
        if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
            return None
        return self._with_other_ones(x, shape)

    def _with_other_ones(self, x: Tensor, shape: Shape) -> Tensor:
        """Drops the axes of size 1 that are out of place, and adds those that are missing."""
        dropped, added, rest = [], [], list(enumerate(x.shape))
        for axis, n in enumerate(shape):
            while rest and rest[0][1] == 1 != n:
                dropped.append(rest.pop(0)[0])
            if rest and rest[0][1] == n:
                rest.pop(0)
            else:
                added.append(axis)
        if dropped := dropped + [axis for axis, _ in rest]:
            kept = [n for axis, n in enumerate(x.shape) if axis not in dropped]
            x = self._op("Squeeze", [x, self.ints(dropped)], Tensor(x.dtype, kept))
        return self._op("Unsqueeze", [x, self.ints(added)], Tensor(x.dtype, shape)) if added else x

    def reshaped_to(self, x: Tensor, sizes: Tensor, shape: Shape) -> Tensor:
        return self._op("Reshape", [x, sizes], Tensor(x.dtype, shape), allowzero=1)
