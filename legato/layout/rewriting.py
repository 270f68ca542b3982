"""Writes a graph again with the chosen orders, and with a Transpose wherever two of them meet."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import Graph, Node, Tensor, dims, traits
from legato.layout.aliases import Aliases, Order, composed, in_memory, plain, shape_in
from legato.layout.drafting import Drafter
from legato.layout.movers import RESHAPES, SPELLINGS, Slot, listed_axes


class Rewriter:
    def __init__(self, aliases: Aliases, orders: Mapping[Slot, Order]) -> None:
        self.aliases, self.orders = aliases, orders
        self.constants: list[Tensor] = []
        # Each old tensor in the orders that exist so far. The first is the one that it is made in.
        self.forms: dict[Tensor, dict[Order, Tensor]] = defaultdict(dict)
        # Its other forms are made in its own graph, and so not in every round of a Loop.
        self.homes: dict[Tensor, Drafter] = {}

    def whole(self, graph: Graph) -> Graph:
        result = self._graph(graph)
        return replace(result, initializers=result.initializers + self.constants).pruned()

    def _graph(self, graph: Graph) -> Graph:
        d = Drafter(self.constants)
        self.homes |= dict.fromkeys(graph.tensors(), d)
        for x in graph.initializers:
            self.forms[x][plain(x)] = x
        inputs = []
        for index, x in enumerate(graph.inputs):
            order = self.orders.get(Slot(graph, index, True), plain(x))
            inputs.append(x if order == plain(x) else self._made(x, order))
            self.forms[x][order] = inputs[-1]
        for node in graph.nodes:
            d.origin = node.origin
            self._node(d, node)
        outputs = []
        for index, y in enumerate(graph.outputs):
            order = self.orders.get(Slot(graph, index, False), plain(y.tensor))
            declared = y.declared if order == plain(y.tensor) else None
            outputs.append(y._replace(tensor=self._held(y.tensor, order), declared=declared))
        return Graph(inputs, outputs, d.nodes, graph.initializers, graph.header).pruned()

    def _made(self, x: Tensor, order: Order) -> Tensor:
        """A twin for a result, or for the input of a body."""
        if order == plain(x):
            twin = Tensor(name=x.name)
            twin.learn(x)
            twin.declared = x.declared
        else:
            name = x.name and f"{x.name}_{''.join(map(str, order))}"
            twin = Tensor(x.known_dtype, shape_in(x, order), name)
        self.forms[x][order] = twin
        return twin

    def _held(self, x: Tensor, order: Order) -> Tensor:
        """An old tensor in an order."""
        while x in self.aliases and self.aliases[x].decoder is None:
            x, order = self.aliases[x].of, composed(self.aliases[x].order, order)
        forms = self.forms[x]
        if order in forms:
            return forms[order]
        if x in self.aliases:
            return self._decoded(x, order)
        near = self._near(x, order)
        source = near if near in forms else next(iter(forms))
        relative = tuple(None if axis is None else source.index(axis) for axis in order)
        form = self.homes[x].permuted(forms[source], relative)
        forms[order] = form
        return form

    def _near(self, x: Tensor, order: Order) -> Order:
        """An order that exists already and is at most a Reshape away, or else this one."""
        root, axes = self.aliases.root(x, plain(x))
        wanted = in_memory(root, composed(axes, order))
        for existing in self.forms[root]:
            if None not in existing and in_memory(root, existing) == wanted:
                return tuple(map(axes.index, existing))
        return order

    def _decoded(self, y: Tensor, order: Order) -> Tensor:
        node = self.aliases[y].decoder
        assert node is not None
        codes, *parameters = node.inputs
        is_blocked = bool(node.attrs.get("block_size"))
        held = [
            None if x is None else self._held(x, order if is_blocked else plain(x))
            for x in parameters
        ]
        twin = replace(node, inputs=(self._held(codes, order), *held))
        if order != plain(y) and node.inputs[1].size != 1:
            axis = _moved(node.attrs.get("axis", 1), order)
            twin = twin.with_attributes(node.attrs | {"axis": axis})
        twin.outputs = (self._made(y, order),)
        self.homes[y].append(twin)
        return twin.output

    def _node(self, d: Drafter, node: Node) -> None:
        if node.outputs and node.outputs[0] in self.aliases:
            return
        if node.op in traits.SIZE_READERS and node.inputs[0].known_shape:
            return self._size_reader(d, node)
        if node.op in RESHAPES and Slot(node, 0, True) in self.orders:
            return self._reshape(d, node)
        twin = self._twin(node, {})
        if node.op in SPELLINGS and (slot := Slot(node, 0, True)) in self.orders:
            is_by_result = node.op in ("ConstantOfShape", "Expand")
            order = self.orders.get(slot if is_by_result else Slot(node, 0, False), ())
            if order != tuple(range(len(order))):
                twin = _respelled(d, twin, order)
        d.append(twin)

    def _twin(self, node: Node, inputs: Mapping[int, Tensor]) -> Node:
        """With its tensors in their orders. `inputs` gives some of them."""

        def each(tensors: Any, makes: bool, twin: Any, given: Mapping[int, Tensor]) -> Any:
            for index, x in enumerate(tensors):
                if x is None or index in given:
                    yield given.get(index)
                else:
                    yield twin(x, self.orders.get(Slot(node, index, makes), plain(x)))

        read = tuple(each(node.inputs, False, self._held, inputs))
        bodies = {key: self._graph(a) for key, a in node.attrs.items() if isinstance(a, Graph)}
        made = tuple(each(node.outputs, True, self._made, {}))
        return replace(node, inputs=read, attrs=node.attrs | bodies, outputs=made)

    def _size_reader(self, d: Drafter, node: Node) -> None:
        root, axes = self.aliases.root(node.inputs[0], plain(node.inputs[0]))
        order, form = next(iter(self.forms[root].items()))
        if node.op == "Size" or order == axes:
            return d.append(self._twin(node, {0: form}))
        places = [order.index(axis) for axis in axes]
        wanted = places[node.attrs.get("start") : node.attrs.get("end")]
        self.forms[node.output][(0,)] = d.picked(d.sizes(form), wanted)

    def _reshape(self, d: Drafter, node: Node) -> None:
        x, y = node.inputs[0], node.output
        read = self._near(x, self.orders[Slot(node, 0, False)])
        made = self.orders[Slot(node, 0, True)]
        source, shape = self._held(x, read), shape_in(y, made)
        result = d.reshaped(source, shape)
        if result is None and read == plain(x) and made == plain(y):
            return d.append(self._twin(node, {0: source}))
        if result is None:
            result = d.reshaped_to(source, self._sizes(d, node, read, made), shape)
        self.forms[y][made] = result

    def _sizes(self, d: Drafter, reshape: Node, read: Order, made: Order) -> Tensor:
        """A Reshape's list of sizes, permuted. A 0 there copied a size that has now moved."""
        x, sizes = reshape.inputs
        listed, axes = self._held(sizes, plain(sizes)), [a for a in made if a is not None]
        copied = [axis for axis in axes if sizes.dims()[axis] == 0]
        if not copied:
            return d.picked(listed, axes)
        both = d.joined(d.sizes(self._held(x, read)), listed)
        return d.picked(both, [read.index(a) if a in copied else x.rank + a for a in axes])


def _moved(axis: int, order: Order) -> int:
    rank = len(order) - order.count(None)
    return order.index(dims.axis_index(axis, rank))


def _respelled(d: Drafter, node: Node, order: Order) -> Node:
    """With the axes that it names, and its numbers for each axis, in their new places."""
    spelling, inputs = SPELLINGS[node.op], dict(enumerate(node.inputs))
    if spelling.axes is not None and (axes := listed_axes(node)) is not None:
        like = node.input(spelling.axes)
        like = inputs[1] if like is None else like  # a Slice's starts
        moved = np.array([_moved(axis, order) for axis in axes], like.dtype)
        inputs[spelling.axes] = d.stored(moved.reshape(like.static_shape))
    else:
        for index in spelling.vectors:
            if (vector := node.input(index)) is not None and vector.size != 0:
                runs = range(0, int(vector.size), len(order))
                places = [start + axis for start in runs for axis in order if axis is not None]
                inputs[index] = d.picked(vector, places)
    node = replace(node, inputs=tuple(inputs.values()))
    if spelling.axis is None or (node.op == "QuantizeLinear" and node.inputs[1].size == 1):
        return node
    axis = _moved(node.attrs.get("axis", spelling.axis), order)
    return node.with_attributes(node.attrs | {"axis": axis})
