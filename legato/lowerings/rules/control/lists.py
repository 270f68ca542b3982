"""Sequences whose length only the run tells, held in tensors.

| Form | Made by | Holds |
|---|---|---|
| `RowList` | a Loop that appends one tensor of one shape in each step | their stack |
| `ListParts` | SplitToSequence along a symbolic axis, or by fed sizes | the tensor that is split |
| `PackedList` | any other Loop or If that edits a list | a vector of elements and one of shapes |

As in `sequences.py`, the node that stands for a list is looked through, and then dropped.
"""

from dataclasses import dataclass

from legato.errors import UnsupportedError
from legato.ir import Builder, Dim, Node, Tensor, dims, dtypes

ROWS, PACKED = "legato::RowSequence", "legato::PackedSequence"


def _place(g: Builder, position: Tensor, length: Tensor) -> Tensor:
    """From the front, as a vector of one. It fails in the run if it is out of range."""
    return g.gather(g.op("Range", g.size(0), length, g.size(1)), position.reshape(1))


@dataclass
class RowList:
    g: Builder
    stack: Tensor

    def marked(self) -> Tensor:
        return self.g.op(ROWS, self.stack)

    def length(self) -> Tensor:
        return self.g.size(self.stack.shape[0])

    def at(self, position: Tensor) -> Tensor:
        return self.g.gather(self.stack, position.reshape())

    def joined(self, axis: int, new_axis: int) -> Tensor:
        count, *item = self.stack.shape
        axis = dims.axis_index(axis, len(item) + new_axis)
        y = self.g.moveaxis(self.stack, 0, axis)
        return y if new_axis else self.g.reshape(y, dims.replaced(item, axis, count * item[axis]))

    def packed(self) -> "PackedList":
        g, (count, *item) = self.g, self.stack.shape
        shapes = g.expand(g.sizes([*item, 1]), (count, len(item) + 1))
        return PackedList(g, self.stack.reshape(-1), shapes.reshape(-1), len(item))


@dataclass
class ListParts:
    g: Builder
    x: Tensor
    axis: int
    sizes: Tensor  # of each part, or of all but the last

    def length(self) -> Tensor:
        if self.sizes.rank:
            return self.g.size(self.sizes.size)
        return (self.g.size(self.x.shape[self.axis]) + self.sizes - 1) / self.sizes

    def at(self, position: Tensor) -> Tensor:
        g, total = self.g, self.x.shape[self.axis]
        place = _place(g, position, self.length())
        if self.sizes.rank:
            end = g.gather(g.cumsum(self.sizes, 0), place)
            start = end - g.gather(self.sizes, place)
        else:
            start = place * self.sizes
            end = g.minimum(start + self.sizes, g.size(total))
        return g.op("Slice", self.x, start, end, g.const([self.axis]))

    def joined(self, axis: int, new_axis: int) -> Tensor:
        g, shape = self.g, self.x.shape
        if not new_axis and dims.axis_index(axis, len(shape)) == self.axis:
            return self.x
        if self.sizes.rank or self.sizes.value is None:
            return _joined_one_by_one(g, self, axis, new_axis)
        step = self.sizes.item()  # they have one shape, or they could not be joined so
        apart = dims.replaced(shape, self.axis, shape[self.axis] // step, step)
        return RowList(g, g.moveaxis(g.reshape(self.x, apart), self.axis, 0)).joined(axis, new_axis)

    def packed(self) -> "PackedList":
        g, rank = self.g, self.x.rank

        def step(i: Tensor, values: Tensor, shapes: Tensor) -> list[Tensor]:
            return PackedList(g, values, shapes, rank).appended(self.at(i)).tensors()

        values, shapes = g.loop(self.length(), PackedList.empty(g, self.x.dtype).tensors(), step)
        return PackedList(g, values, shapes, rank)


@dataclass
class PackedList:
    """Each shape is followed by a 1, so that scalars can be counted too."""

    g: Builder
    values: Tensor
    shapes: Tensor
    rank: int | None  # None while no item has been seen

    @classmethod
    def empty(cls, g: Builder, dtype: dtypes.DType) -> "PackedList":
        return cls(g, g.const([], dtype), g.const([], dtypes.INT64), None)

    def tensors(self) -> list[Tensor]:
        return [self.values, self.shapes]

    def marked(self) -> Tensor:
        return self.g.op(PACKED, self.values, self.shapes, rank=self.rank)

    def appended(self, x: Tensor) -> "PackedList":
        g = self.g
        if self.rank not in (None, x.rank):
            raise UnsupportedError("the items of a list that grows in the run must have one rank")
        shapes = g.concat([self.shapes, g.sizes([*x.shape, 1])], 0)
        return PackedList(g, g.concat([self.values, x.reshape(-1)], 0), shapes, x.rank)

    def _table(self) -> Tensor:
        if self.rank is None:
            raise UnsupportedError("a list is read before the rank of its items is known")
        return self.shapes.reshape(-1, self.rank + 1)

    def length(self) -> Tensor:
        return self.g.size(self._table().shape[0])

    def at(self, position: Tensor) -> Tensor:
        g, table = self.g, self._table()
        place, counts = position.reshape(1), g.prod(table, 1)
        end = g.gather(g.cumsum(counts, 0), place)
        elements = g.op("Slice", self.values, end - g.gather(counts, place), end)
        shape = g.narrow(g.gather(table, position.reshape()), 0, 0, table.shape[1] - 1)
        return g.op("Reshape", elements, shape, allowzero=1)

    def joined(self, axis: int, new_axis: int) -> Tensor:
        return _joined_one_by_one(self.g, self, axis, new_axis)

    def packed(self) -> "PackedList":
        return self


Dynamic = RowList | ListParts | PackedList


def _joined_one_by_one(
    g: Builder, items: ListParts | PackedList, axis: int, new_axis: int
) -> Tensor:
    def item(position: Tensor) -> Tensor:
        return g.unsqueeze(items.at(position), [axis] if new_axis else [])

    def step(i: Tensor, so_far: Tensor) -> list[Tensor]:
        return [g.concat([so_far, item(i + 1)], axis)]

    return g.loop(items.length() - 1, [item(g.size(0))], step)[0]


def held_by(g: Builder, maker: Node) -> Dynamic | None:
    """The list that a node stands for, if its length is not known."""
    if maker.op == ROWS:
        return RowList(g, maker.inputs[0])
    if maker.op == PACKED:
        return PackedList(g, maker.inputs[0], maker.inputs[1], maker.attrs.get("rank"))
    if maker.op != "SplitToSequence":
        return None
    x, sizes = maker.inputs[0], maker.input(1)
    axis = dims.axis_index(maker.attrs.get("axis", 0), x.rank)
    if sizes is not None and sizes.rank:
        count: Dim | None = sizes.size
    else:
        count = x.shape[axis] if sizes is None or sizes.value is not None else None
    if isinstance(count, int):
        return None
    is_single = sizes is None or (not sizes.rank and sizes.value is not None and sizes.item() == 1)
    if is_single and not maker.attrs.get("keepdims", 1):
        return RowList(g, g.moveaxis(x, axis, 0))
    return ListParts(g, x, axis, g.size(1) if sizes is None else sizes.astype(dtypes.INT64))
