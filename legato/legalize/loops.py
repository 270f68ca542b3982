"""Loops for an engine that overwrites their first state, and gives their counter an axis."""

from legato.ir import Builder, Graph, Node, Tensor, dtypes


def guard(g: Builder, loop: Node, number: int) -> None:
    """In place, once its body is traced. Its states are numbered from `number` on."""
    copies = [_copy(g, x, number + index) for index, x in enumerate(loop.inputs[2:])]
    loop.inputs = (*loop.inputs[:2], *copies)
    _squeeze_counter(loop.attrs["body"], loop.origin)


def _copy(g: Builder, x: Tensor, number: int) -> Tensor:
    """Engines merge equal nodes, so each copy is a Slice with an end of its own."""
    if x.value is not None or x.known_shape is None:
        return x
    whole = g.draft("Slice", 1, g.unsqueeze(x, 0), g.const([0]), g.const([1 + number]))
    (y,) = g.add(whole, verbatim=True)
    assert y is not None
    return g.squeeze(y, 0)


def _squeeze_counter(body: Graph, origin: str) -> None:
    counter = body.inputs[0]
    read = [*(x for node in body.nodes for x in node.reads()), *(y.tensor for y in body.outputs)]
    if counter in read and counter.known_shape == ():
        body.inputs[0] = Tensor(dtypes.INT64, ())
        counter.node = Node("Squeeze", (body.inputs[0],), {}, (counter,), origin=origin)
        body.nodes.insert(0, counter.node)
