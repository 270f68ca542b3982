"""Mending the constants that hold the old size of a batch axis that has become symbolic.

Where a Reshape leaves room for doubt, as with a batch of 1, the likeliest reading is taken. No node
may lose the batch.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from legato.convert.folding import Folder
from legato.errors import UnsupportedError
from legato.ir import Dim, Module, Node, Shape, Tensor, dims, shapes, traits
from legato.quantized.formats import computing

_BROADCASTING = traits.ELEMENTWISE | {"BitCast", "Xor"}
_MAY_END_THE_BATCH = ("Shape", "Size", "Reduce", "NegativeLogLikelihood", "SoftmaxCrossEntropy")
RECURRENT = traits.RECURRENT | computing(*traits.RECURRENT)


class Mender(Folder):
    def __init__(self, module: Module, batch: dims.Expr, size: int) -> None:
        super().__init__(module)
        self.batch, self.fixed_size = batch, size
        # For a size that holds the batch: how many of its other elements vary more slowly.
        self._outer: dict[Dim, Dim] = {}
        self._is_mending = False
        self.mixes_samples = False  # whether a node works along the axis

    def _holds(self, dim: Dim) -> bool:
        return isinstance(dim, dims.Expr) and self.batch.atoms <= dim.atoms

    def _axes(self, x: Tensor | None) -> list[int]:
        """Those that hold the batch."""
        shape = None if x is None else x.known_shape
        return [axis for axis, n in enumerate(shape or ()) if self._holds(n)]

    def _as_before(self, dim: Dim) -> Dim:
        return dims.substituted(dim, dict.fromkeys(self.batch.atoms, self.fixed_size))

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        is_batched = any(map(self._axes, node.inputs))
        if self._is_mending or not is_batched or node.is_legacy:
            return super().add(node, verbatim)
        self._is_mending = True
        try:
            mended = self._mended(node)
        finally:
            self._is_mending = False
        if isinstance(mended, Tensor):
            return [mended]
        results = super().add(mended)
        self.mixes_samples |= self._works_along(node, results)
        self._check(node, results)
        return results

    def _works_along(self, node: Node, results: Sequence[Tensor | None]) -> bool:
        if node.op in traits.SIZE_READERS:
            return False
        x, axis = node.inputs[0], node.attrs.get("axis")
        if node.op == "CumSum" and node.inputs[1].value is not None:
            axis = node.inputs[1].item()
        is_along = bool(self._axes(x)) and axis is not None and axis % x.rank in self._axes(x)
        is_batch_norm = node.op == "BatchNormalization" and node.attrs.get("training_mode")
        counts = {len(self._axes(y)) for y in results if y is not None}
        return (is_along and node.op != "Flatten") or bool(is_batch_norm) or counts != {1}

    def _with_states(self, node: Node) -> Node:
        """A recurrent layer's stored lengths and first states, which have a row for each sample."""
        inputs, batch_axis = list(node.inputs), 1 - node.attrs.get("layout", 0)
        shape = inputs[0].shape
        for index, x in enumerate(inputs[4:7], 4):
            if x is None or x.known_shape is None or self._axes(x):
                continue
            steps = self._as_before(shape[1 - batch_axis])
            if index == 4 and x.value is not None and all(n == steps for n in x.ints()):
                inputs[index] = None  # type: ignore[call-overload]
            elif self._holds(shape[batch_axis]):
                axis = 0 if index == 4 else batch_axis
                if x in self.inputs or not _is_uniform(x, axis - x.rank):
                    raise UnsupportedError(f"'{x.name}' holds a row for each sample")
                wanted = dims.replaced(x.shape, axis, shape[batch_axis])
                inputs[index] = self.expand(self.narrow(x, axis, 0, 1), wanted)
        return replace(node, inputs=self.draft(node.op, 0, *inputs).inputs)

    def _is_mendable(self, x: Tensor) -> bool:
        return x.value is not None or self.fixed_size == 1

    def _mended(self, node: Node) -> Node | Tensor:
        """The node with its constants mended, or a tensor to take the place of its result."""
        if node.op == "If":
            raise UnsupportedError("each sample would have a condition of its own")
        if node.op in RECURRENT:
            return self._with_states(node)
        if node.op == "Concat" or node.op in _BROADCASTING:
            return replace(node, inputs=tuple(self._spread(node, x) for x in node.inputs))
        if node.op == "Attention":
            return self._with_shared_mask(node)
        if node.op == "GatherElements":
            return self._with_spread_table(node)
        if node.op in ("Gather", "GatherND"):
            picked = self._picked_per_sample(node)
            return node if picked is None else picked
        if node.op == "Reshape" and self._is_for_old_size(node.inputs[1]):
            x, sizes = node.inputs
            old = Tensor(x.known_dtype, tuple(map(self._as_before, x.shape)))
            after = shapes.reshape(old, sizes, allowzero=node.attrs.get("allowzero", 0))
            return self._reshaped(x, old.shape, after)
        if node.op in ("Expand", "Resize") and self._is_for_old_size(node.inputs[-1]):
            return self._with_new_sizes(node)
        return node

    def _is_for_old_size(self, sizes: Tensor) -> bool:
        """Whether it is a known shape that does not follow the batch."""
        return sizes.is_known and not sizes.is_float and not any(map(self._holds, sizes.dims()))

    def _repeats_one_row(self, x: Tensor) -> bool:
        """Whether its first axis has the old size, with the same values for each sample."""
        return x.shape[0] == self.fixed_size and _is_uniform(x, -x.rank)

    def _with_shared_mask(self, attention: Node) -> Node:
        mask = attention.input(3)
        if mask is None or mask.rank < 4 or not self._repeats_one_row(mask):
            return attention
        inputs = attention.inputs
        return replace(attention, inputs=(*inputs[:3], self.narrow(mask, 0, 0, 1), *inputs[4:]))

    def _with_spread_table(self, gather: Node) -> Node:
        """GatherElements does not broadcast, so its table needs a row for each sample."""
        table, indices = gather.inputs
        if self._axes(table) or self._axes(indices) != [0]:
            return gather
        if gather.attrs.get("axis", 0) % table.rank and self._repeats_one_row(table):
            table = self.expand(self.narrow(table, 0, 0, 1), (self.batch, *table.shape[1:]))
        return replace(gather, inputs=(table, indices))

    def _with_new_sizes(self, node: Node) -> Node:
        """Expand and Resize, whose last input holds the sizes of the last axes, or of `axes`."""
        x, wanted = node.inputs[0], list(node.inputs[-1].dims())
        axes = node.attrs.get("axes") or range(-len(wanted), 0)
        for index, axis in enumerate(axes):
            if axis >= -x.rank and self._holds(x.shape[axis]):
                wanted[index] = self._meant(node, wanted[index], x.shape[axis])
        return replace(node, inputs=(*node.inputs[:-1], self.sizes(wanted)))

    def _meant(self, node: Node, wanted: Dim, size: Dim) -> Dim:
        """What a node that asks for `wanted` along an axis of `size` was traced from."""
        return size if wanted == self._as_before(size) else wanted

    def _spread(self, node: Node, x: Tensor) -> Tensor:
        """An operand that has the old batch size, and is the same for each sample, gets the new."""
        operand, batched = x, next(other for other in node.inputs if self._axes(other))
        for axis in (i - batched.rank for i in self._axes(batched)):
            has_axis = x.known_shape is not None and -axis <= x.rank
            if not has_axis or x.shape[axis] != self._as_before(batched.shape[axis]):
                continue
            if node.op == "Concat" and (node.attrs["axis"] - axis) % x.rank == 0:
                continue
            if _is_uniform(x, axis):
                x = self.narrow(x, axis, 0, 1)
                if node.op == "Concat":
                    x = self.expand(x, dims.replaced(x.shape, axis, batched.shape[axis]))
            elif self._is_mendable(operand):
                x = self._repeated(x, axis % x.rank, batched.shape[axis])
        return x

    def _repeated(self, x: Tensor, axis: int, size: Dim) -> Tensor:
        """Along an axis that merges the batch with another, as a bias for each head does."""
        outer = self._outer.get(size, 1)
        before = (*x.shape[:axis], outer)
        after = (size // self.batch // outer, *x.shape[axis + 1 :])
        apart = self.reshape(x, (*before, self.fixed_size, *after))
        if not _is_uniform(apart, -1 - len(after)):
            return x
        spread = self.expand(self.narrow(apart, axis + 1, 0, 1), (*before, self.batch, *after))
        return self.reshape(spread, dims.replaced(x.shape, axis, size))

    def _picked_per_sample(self, node: Node) -> Tensor | None:
        """`x[arange(batch), positions]`, by pairs of indices or by offsets into a flattened `x`."""
        x, indices = node.inputs
        where, fixed = indices.value, self.fixed_size
        if where is None or self._axes(x) != [0] or where.ndim < 2 or len(where) != fixed:
            return None
        if node.attrs.get("axis", 0) or node.attrs.get("batch_dims", 0):
            return None
        length = x.shape[0] // self.batch
        if node.op == "GatherND" and length == 1 and where.shape[-1] == 2:
            samples, positions = where[..., 0], where[..., 1]
        elif node.op == "Gather" and isinstance(length, int) and length > 1:
            if self._outer.get(x.shape[0], 1) != 1:
                return None
            samples, positions = np.divmod(where, length)
            x = self.reshape(x, (self.batch, length, *x.shape[1:]))
        else:
            return None
        if (np.arange(fixed) != samples.T).any() or (positions != positions[0]).any():
            return None
        return self.gather(x, self.const(positions[0]), 1)

    def _reshaped(self, x: Tensor, before: Shape, after: Shape) -> Tensor:
        """`before` and `after` are the shapes around the Reshape, at the old size."""
        axis, *others = self._axes(x)
        if others:
            raise UnsupportedError("its input has the batch on two axes")
        slower = dims.product(before[:axis]) * self._outer.get(x.shape[axis], 1)
        starts = list(itertools.accumulate(after, operator.mul, initial=1))
        places = [
            i
            for i in range(len(after))
            if _divides(starts[i], slower) and _divides(slower * self.fixed_size, starts[i + 1])
        ]
        if not places:
            raise UnsupportedError(f"its shape {dims.show(after)} splits the batch")
        place = _likeliest(places, before, axis, after)
        size = after[place] // self.fixed_size * self.batch
        if self._outer.setdefault(size, slower // starts[place]) != slower // starts[place]:
            raise UnsupportedError("the model merges the batch with another axis in two ways")
        return self.reshape(x, dims.replaced(after, place, size))

    def _check(self, node: Node, results: Sequence[Tensor | None]) -> None:
        x = node.inputs[0]
        if node.op != "Flatten" and "axis" in node.attrs and self._axes(x):
            size = x.shape[node.attrs["axis"] % x.rank]
            if self._holds(size) and size != self.batch:
                raise UnsupportedError(f"its axis would hold the batch, as {size}")
        y = next(y for y in results if y is not None)
        held = [y.shape[axis] for axis in self._axes(y)]
        is_whole = all(dims.exact_quotient(n, self.batch) is not None for n in held)
        if not is_whole or not (held or node.op.startswith(_MAY_END_THE_BATCH)):
            raise UnsupportedError(f"the batch cannot be followed through this {node.op_type}")


def _divides(a: Dim, b: Dim) -> bool:
    return dims.exact_quotient(b, a) is not None


def _likeliest(places: list[int], before: Shape, axis: int, after: Shape) -> int:
    """Where a batch of 1 goes: to an axis of its own, or else into the axis that changes."""
    if own := [i for i in places if after[i] == 1]:
        ones_ahead = len(list(itertools.takewhile(lambda n: n == 1, reversed(before[:axis]))))
        return own[min(ones_ahead, len(own) - 1)]
    is_next_unchanged = after[places[-1]] in itertools.accumulate(before[axis:], operator.mul)
    return places[0 if is_next_unchanged else -1]


def _is_uniform(x: Tensor, axis: int) -> bool:
    """Whether all its slices along an axis, which counts from the end, are equal."""
    if x.shape[axis] == 1 or x.made_by("ConstantOfShape"):
        return True
    if x.value is not None:
        return bool((x.value == x.value.take([0], axis)).all())
    if (part := x.made_by("Slice")) and _is_uniform(part.inputs[0], axis):  # one layer's state
        return True
    if x.node is None or x.node.op not in {*_BROADCASTING, "Expand"}:
        return False
    sources = x.node.inputs[:1] if x.node.op == "Expand" else x.node.inputs
    return all(
        source.known_shape is not None and (-axis > source.rank or _is_uniform(source, axis))
        for source in sources
    )
