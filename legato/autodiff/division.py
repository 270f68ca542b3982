"""A loss of any formula for a part of a batch, such that the parts add up to the whole batch's.

A loss is a function of sums over the batch, and the batch's size is one of them. Each is replaced
by the whole batch's, and the result is weighted by the part's `share` of the samples:

    a count, which no weight changes     its total, which a pass over all parts finds first
    a sum in which the loss is linear    sum / share
    any other sum                        its total, with the gradient of sum / share

So the usual loss, a sum over a count, needs only a pass over the labels.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.autodiff.mixing import data_inputs, spanned_axes
from legato.autodiff.signature import Names
from legato.errors import ModelError, UnsupportedError
from legato.ir import Dim, Expr, Node, Tensor, dims, dtypes, needed, primitives, traits
from legato.ir.dims import Symbol
from legato.lowerings.lowerer import Lowerer

_BY_PART = ("BatchNormalization", "DynamicQuantizeLinear")
_SUMS = ("ReduceSum", "MatMul")
_LINEAR = (traits.MOVES - {"Pad"}) | traits.CASTS | {
    "Add", "Mean", "Neg", "ReduceMean", "ReduceSum", "Sub", "Sum", "Where",
}  # fmt: skip


class Total(NamedTuple):
    """The input `whole` takes the sum of `part` over all parts. Lower rounds come first."""

    whole: Tensor
    part: Tensor
    round: int


class Indivisible(UnsupportedError):
    """The parts of a batch cannot be shown to add up to the whole."""


def _mixing(node: Node) -> Indivisible:
    return Indivisible(f"{node.label} ({node.op_type}) mixes the samples other than by a sum")


class Division:
    """It works in `g`, whose inputs have the batch first.

    `varying` holds what has a gradient. Batch normalization and dynamic quantization keep to the
    part that they see.
    """

    def __init__(self, g: Lowerer, names: Names, varying: Container[Tensor] = ()) -> None:
        self.g, self.names, self.varying = g, names, varying
        self.totals: list[Total] = []
        self._apart = {node.origin for node in g.module.graph.walk() if node.op in _BY_PART}
        self._atoms: set[Symbol] = set()  # the symbols of the batch's size
        self._starts: set[Tensor] = set()

    def divided(self, loss: Tensor, operands: Iterable[Tensor], share: Tensor) -> Tensor:
        """What `share` is to weigh. The search ends at those `operands` that have the batch."""
        fed = [x for x in self.g.inputs if x.default is None and x.known_shape]
        self._atoms |= {atom for x in fed if isinstance(n := x.shape[0], Expr) for atom in n.atoms}
        self._starts = set(operands)
        loss = self._opened(loss)
        path = self._path(loss)
        sums = self._sums(path)
        if not sums and any(x in fed for data in path.values() for x in data):
            raise Indivisible("its graph does not show the batch")
        sloped = {x for x in sums if x in self.varying}
        is_linear = self._is_linear(path, sloped)
        mapping: dict[Tensor, Tensor] = {}
        rounds: dict[Tensor, int] = {}  # that a tensor has to wait for
        for node, data in path.items():
            self._repeat(node, data, mapping)
            waits = max((rounds.get(x, 0) for x in data), default=0)
            for y in node.results():
                rounds[y] = waits
                if y not in sums:
                    continue
                part = mapping.get(y, y)
                if y in sloped and is_linear:
                    mapping[y] = part / share.astype(y.dtype)
                    continue
                mapping[y], rounds[y] = self._total(node, y, part, waits), waits + 1
                if y in sloped:
                    mapping[y] += (part - self.g.stop_gradient(part)) / share.astype(y.dtype)
        return mapping.get(loss, loss)

    def _total(self, node: Node, y: Tensor, part: Tensor, waits: int) -> Tensor:
        if not y.is_static or y.dtype in dtypes.HALVES:
            raise Indivisible(f"the sum of {node.label} has a free size or too few bits")
        whole = self.g.input(self.names.claim(f"total_{len(self.totals)}"), y.dtype, y.shape)
        self.totals.append(Total(whole, part, waits))
        if y.content is None:
            return whole
        is_count = np.reshape([self._grows(n) for n in y.content.flat], y.static_shape)
        return self.g.where(self.g.const(is_count), whole, part)

    def _repeat(self, node: Node, data: Iterable[Tensor], mapping: dict[Tensor, Tensor]) -> None:
        """Emit a node again if its data has changed. Its sizes stay those of the part."""
        if changed := {x: mapping[x] for x in data if x in mapping}:
            self.g.replay_node(node, changed)
            mapping.update((y, changed[y]) for y in node.results())

    def _opened(self, loss: Tensor) -> Tensor:
        """With the formula of each op that reduces the batch, down to the primitives."""
        path, mapping = self._path(loss), dict[Tensor, Tensor]()
        for node, data in path.items():
            if not self._ends_batch(node, data) or _is_primitive(node):
                self._repeat(node, data, mapping)
                continue
            inputs = tuple(mapping.get(x, x) for x in node.inputs)
            outputs = tuple(None if y is None else Tensor() for y in node.outputs)
            if node.subgraphs() or node.refusal:
                raise _mixing(node)
            with self.g.on_behalf_of(node.origin):
                results = self.g.lower(replace(node, inputs=inputs, outputs=outputs))
            pairs = zip(node.outputs, results)
            mapping.update((y, new) for y, new in pairs if y is not None and new is not None)
        return self._opened(mapping[loss]) if loss in mapping else loss

    def _path(self, loss: Tensor) -> dict[Node, list[Tensor]]:
        """The nodes whose values reach the loss, in order, each with the inputs that do."""
        nodes = needed(self.g.nodes, [loss])[0]
        for node in nodes:
            self._follow_batch(node)
        reached, path = {loss}, {}
        for node in reversed(nodes):
            if not reached.isdisjoint(node.outputs):
                path[node] = self._data(node)
                reached.update(x for x in path[node] if x not in self._starts or not self._axes(x))
        return dict(reversed(path.items()))

    def _data(self, node: Node) -> list[Tensor]:
        content = node.results()[0].content
        if content is not None and all(map(self._is_additive, content.flat)):
            return []
        if node.origin not in self._apart:
            return data_inputs(node)
        return [x for x in data_inputs(node) if self._axes(x)]

    def _follow_batch(self, node: Node) -> None:
        """A size that only the run tells, as after selecting by a mask, may hide the batch."""
        read = [n for x in node.reads() for n in (*(x.known_shape or ()), *_content(x))]
        if any(map(self._grows, read)):
            seen = {atom for n in read if isinstance(n, Expr) for atom in n.atoms}
            for y in (y for y in node.results() if not self._axes(y)):
                new = (n.atoms - seen for n in y.known_shape or () if isinstance(n, Expr))
                self._atoms |= next(filter(None, new), set())

    def _at(self, size: Dim, samples: int) -> Dim:
        try:
            return dims.substituted(size, dict.fromkeys(self._atoms, samples))
        except ModelError:
            raise Indivisible("the batch is broadcast against a fixed size") from None

    def _grows(self, size: Dim) -> bool:
        return isinstance(size, Expr) and self._at(size, 1000) != self._at(size, 10)

    def _is_additive(self, size: Dim) -> bool:
        """Whether it is the same in each part, or else the sum of the parts'."""
        return not self._grows(size) or self._at(size, 3) + self._at(size, 7) == self._at(size, 10)

    def _axes(self, x: Tensor) -> list[int]:
        """Those that hold the batch."""
        return [axis for axis, n in enumerate(x.known_shape or ()) if self._grows(n)]

    def _ends_batch(self, node: Node, data: Sequence[Tensor]) -> bool:
        y = node.results()[0]
        return any(map(self._axes, data)) and y.known_shape is not None and not self._axes(y)

    def _sums(self, path: dict[Node, list[Tensor]]) -> set[Tensor]:
        sums = set()
        for node, data in path.items():
            y = node.results()[0]
            is_size = not data and any(map(self._grows, _content(y)))
            if is_size or self._ends_batch(node, data):
                is_sum = all(map(self._is_additive, _content(y))) if is_size else node.op in _SUMS
                if not is_sum:
                    raise _mixing(node)
                sums.add(y)
            elif len(self._axes(y)) > 1 or self._works_along(node):
                raise _mixing(node)
        return sums

    def _works_along(self, node: Node) -> bool:
        x = node.input(0)
        return x is not None and bool(axes := self._axes(x)) and any(
            axis % x.rank in axes for axis in spanned_axes(node, x)
        )  # fmt: skip

    def _is_linear(self, path: dict[Node, list[Tensor]], sums: set[Tensor]) -> bool:
        """Refuses a sum that goes back to the samples, whose gradient would need all parts."""
        derived, is_linear = set(sums), True
        for node, data in path.items():
            if read := [x for x in data if x in derived]:
                if any(map(self._axes, node.results())):
                    raise _mixing(node)
                derived.update(node.results())
                is_divided = node.op == "Div" and node.inputs[1] not in derived
                is_scaled = is_divided or (node.op == "Mul" and len(read) == 1)
                is_linear &= (is_scaled or node.op in _LINEAR) and node.results()[0].is_float
        return is_linear


def _content(x: Tensor) -> Sequence[Dim]:
    return () if x.content is None else x.dims()


def _is_primitive(node: Node) -> bool:
    return not node.is_legacy and primitives.is_primitive(node)
