"""Gives a decoder's cache a fixed length: its new inputs and outputs, around a padded graph."""

import copy
import numbers
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from legato.convert.cache import rules  # noqa: F401
from legato.convert.cache.ends import DecoderEnds
from legato.convert.cache.lengths import Lengths
from legato.convert.cache.padder import RULES, Padder
from legato.convert.folding import Folder, redeclared
from legato.errors import LegatoError, UnsupportedError
from legato.inputs.sizes import axes_of, set_by_weights
from legato.inputs.tokens import GROUPED_ATTENTION
from legato.ir import Dim, Graph, Module, Node, Output, Shape, Tensor, dims, dtypes, primitives
from legato.ir.graph import fresh_name


def with_fixed_cache(module: Module, capacity: int) -> Module:
    ends, inputs = DecoderEnds.of(module.graph), module.graph.by_name()
    new = dims.by_name(inputs[ends.new].shape[1])
    if not isinstance(capacity, numbers.Integral) or not 1 <= capacity < 2**31:
        raise LegatoError(f"the length of a cache cannot be {capacity!r}")
    if dims.at_least(new, capacity + 1):
        raise LegatoError(f"a cache of {capacity} cannot hold {new} new tokens")
    lengths = Lengths(new, int(capacity))
    graph = _Opener(module, lengths).typed(ends)
    return replace(module, graph=_Fixer(replace(module, graph=graph), lengths, ends).fixed())


class _Opener(Folder):
    """Types the graph in terms of the past's length, and lowers what has no rule for padding."""

    def __init__(self, module: Module, lengths: Lengths) -> None:
        super().__init__(module)
        self.lengths = lengths

    def refuses(self, node: Node) -> str | None:
        if node.op == "Range" and node.inputs[0].is_float and self._whole_bounds(node):
            return "the length of a range of floats is not followed"
        if node.op == "Slice" and self._plain_bounds(node):
            return "the signs of its bounds cannot be proved"
        is_plain = node.op not in primitives.NAMES or primitives.is_primitive(node)
        is_known = node.op in RULES or node.op in primitives.NAMES
        if self.lengths.touches(node.inputs) and not (is_known and is_plain):
            return "it has no rule for padding"
        return super().refuses(node)

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.op == "Range" and (bounds := self._whole_bounds(node)):
            return [self.op("Range", *bounds).astype(node.inputs[0].dtype)]
        if node.op == "Slice" and (sides := self._plain_bounds(node)):
            return [self.op("Slice", node.inputs[0], *map(self.sizes, sides), *node.inputs[3:])]
        return super().lower(node)

    def give_types(self, node: Node) -> None:
        """With sizes in their simplest form, from which inference can go on."""
        super().give_types(node)
        for y in filter(self.lengths.has_padding, node.results()):
            y.known_shape = self.lengths.shape(y)

    def _plain_bounds(self, node: Node) -> list[list[Dim]] | None:
        """A Slice's starts and ends with their signs spelled out, if that changes any."""
        given = node.inputs[1:3]
        if not self.lengths.touches(given) or any(_sizes_in(x) is None for x in given):
            return None
        before = [_sizes_in(x) or [] for x in given]
        after = [list(map(self.lengths.with_sign, side)) for side in before]
        return None if after == before else after

    def _whole_bounds(self, node: Node) -> list[Tensor] | None:
        bounds = [
            self.const(int(x.item()))
            if x.value is not None and float(x.item()).is_integer()
            else x.behind({"Cast"})
            for x in node.inputs
        ]
        is_whole = all(x.known_dtype == dtypes.INT64 for x in bounds)
        return bounds if is_whole and self.lengths.touches(bounds) else None

    def typed(self, ends: DecoderEnds) -> Graph:
        graph, shapes = self.module.graph, self._shapes(ends)
        twins = {}
        for old in sorted(graph.inputs, key=lambda x: x.name == ends.mask):  # whose size is a sum
            x = copy.copy(old)
            x.known_shape = shapes.get(old, old.known_shape)
            (twins[old],) = self.adopt_inputs(Graph([x], [], [])).values()
        self.inputs = [twins[x] for x in graph.inputs]
        for x in graph.inputs:
            if x.name == ends.switch:  # the branch with a past also takes an empty one
                twins[x] = self.const(np.ones(x.static_shape, x.dtype))
        return self.rebuild(graph, twins)

    def _shapes(self, ends: DecoderEnds) -> dict[Tensor, Shape]:
        """Axes of one name are equal, and so are the pasts of all caches."""
        graph, lengths = self.module.graph, self.lengths
        widths = self._head_widths(ends)
        shapes = {
            x: tuple(widths.get(str(n), dims.by_name(n)) for n in x.shape)
            for x in graph.inputs
            if x.known_shape
        }
        inputs = graph.by_name()
        batch = shapes[inputs[ends.new]][0]
        for name, cache in ends.caches.items():
            shapes[inputs[name]] = dims.replaced(shapes[inputs[name]], cache.axis, lengths.past)
        if ends.mask is not None:
            if isinstance(inputs[ends.mask].shape[1], int):
                raise UnsupportedError(f"'{ends.mask}' has a fixed length, though the cache grows")
            shapes[inputs[ends.mask]] = (batch, lengths.total)
        return shapes

    def _head_widths(self, ends: DecoderEnds) -> dict[str, int]:
        """Some exporters leave open a size that only one number fits."""
        inputs = self.module.graph.by_name()
        others = (dims.replaced(inputs[name].shape, c.axis)[1:] for name, c in ends.caches.items())
        if all(map(dims.is_static, others)):
            return {}
        return set_by_weights(self.module, axes_of(self.module.graph))


def _sizes_in(x: Tensor) -> list[Dim] | None:
    return None if x.value is None and x.content is None else list(x.dims())


class _Fixer(Padder):
    def __init__(self, module: Module, lengths: Lengths, ends: DecoderEnds) -> None:
        super().__init__(module, lengths)
        self.ends, self.old = ends, module.graph.by_name()
        self.lags: Tensor | None = None  # how many tokens each sample has less than the longest

    def fixed(self) -> Graph:
        graph, ends = self.module.graph, self.ends
        twins = {x: self._input(x) for x in graph.inputs}
        totals = self._totals(twins)
        longest = totals if totals.size == 1 else self.max(totals, keepdims=True)
        self.past = longest - self.lengths.new
        is_grouped = any(node.op == GROUPED_ATTENTION for node in graph.walk())
        if ends.mask is not None and totals.size != 1 and not is_grouped:
            self.lags = longest - totals
        for name, axis in ends.growing_axes().items():
            old = self.old[name]
            twins[old] = self._aligned(twins[old], axis, 1)
            if name == ends.mask:
                self.zero_padded.add(old)
            else:
                self.caches[old] = twins[old]
                twins[old] = self.narrow(twins[old], axis, 0, self.lengths.padded(old.shape[axis]))
        results = self.replay(graph, twins)
        return self.finish(list(map(self._output, graph.outputs, results)), graph)

    def _input(self, old: Tensor) -> Tensor:
        x = copy.copy(old)
        if (axis := self.ends.growing_axes().get(str(old.name))) is not None:
            x.known_shape = dims.replaced(old.shape, axis, self.lengths.capacity)
        x.declared = redeclared(old.declared, x)
        return self.adopt_inputs(Graph([x], [], []))[x]

    def _totals(self, twins: dict[Tensor, Tensor]) -> Tensor:
        """For each sample, the place behind its newest token."""
        ends, capacity = self.ends, self.lengths.capacity
        if ends.mask is None and ends.positions is not None:
            places = twins[self.old[ends.positions]].astype(dtypes.INT64) + 1
        else:
            mask = self._new_mask() if ends.mask is None else twins[self.old[ends.mask]]
            places = mask.astype(dtypes.INT64) * (self.arange(capacity) + 1)
        totals = self.max(places, 1)
        # A first prompt may be padded on the right.
        return self.where(totals < self.lengths.new, self.lengths.new, totals)

    def _new_mask(self) -> Tensor:
        """Nothing else would tell how full the cache is."""
        shape = (self.old[self.ends.new].shape[0], self.lengths.capacity)
        return self.input(fresh_name("attention_mask", set(self.old)), dtypes.INT64, shape)

    def _aligned(self, x: Tensor, axis: int, direction: int) -> Tensor:
        """Shorter samples roll to the right, as the source takes them, or with -1 back again."""
        if self.lags is None:
            return x
        batch, capacity = self.lags.size, self.lengths.capacity
        before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
        is_stacked = x.rank == 5 and x.shape[0] == 2  # keys and values, as in GPT-2's first exports
        found = [i for i in range(1 + is_stacked) if x.shape[i] == batch]
        if len(found) != 1:
            raise UnsupportedError(
                "cannot tell the cache's batch axis; leave it open, or set it to 1"
            )
        places = (self.arange(capacity) - direction * self.lags[:, None] + capacity) % capacity
        rows = [*x.shape[: found[0] + 1], dims.product(x.shape[found[0] + 1 : axis]), 1]
        starts = self.reshape(self.arange(before), rows) * capacity
        moved = self.gather(self.reshape(x, [before * capacity, after]), starts + places[:, None])
        return self.reshape(moved, x.shape)

    def _output(self, old: Output, y: Tensor) -> Output:
        cache = next((c for c in self.ends.caches.values() if c.present == old.name), None)
        if cache is None:
            y = self.filled(old.tensor, y, 0) if self.lengths.has_padding(old.tensor) else y
            for axis in self.growing_axes(old.tensor) if y.known_shape else ():
                y = self._aligned(y, axis, -1) if y.shape[axis] == self.lengths.capacity else y
        elif self.lengths.shape(old.tensor)[cache.axis :][:1] != (self.lengths.total,):
            raise UnsupportedError(f"'{old.name}' does not hold the past and the new tokens")
        else:
            y = self._aligned(y, cache.axis, -1)
        return Output(old.name, y, redeclared(old.declared, y))
