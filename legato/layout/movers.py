"""What may work in any order of its axes, and how the orders of its tensors hang together.

As in an Einsum, each axis of each tensor has a label, and an order of the labels gives every tensor
its order. Axes of one tensor that share a label, as those that a Reshape joins, stay side by side.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from legato.ir import Graph, Node, Tensor, dims, traits
from legato.ir.shapes import reduced_axes, reshape_groups
from legato.layout.aliases import Order

Labels = tuple[int, ...]


class Slot(NamedTuple):
    """A place where a node or a graph reads a tensor, or makes one."""

    owner: Node | Graph
    position: int
    makes: bool


class Port(NamedTuple):
    tensor: Tensor
    labels: Labels
    is_broadcast: bool = False

    def order(self, labels: Labels) -> Order:
        """The tensor's order, when the labels stand in this one."""
        own = self.labels
        if not self.is_broadcast:
            return tuple(sorted(range(len(own)), key=lambda axis: labels.index(own[axis])))
        first = min(map(labels.index, own))
        return tuple(own.index(label) if label in own else None for label in labels[first:])


@dataclass(eq=False)
class Mover:
    """A node, or a value that passes through an If or a Loop."""

    ports: dict[Slot, Port]
    labels: Labels  # in the order that is chosen so far
    reshapes: bool = False  # then it does not mind where the axes of size 1 are

    def labels_for(self, port: Port, order: Sequence[int]) -> Labels:
        """With those of one tensor in an order. Each other label stays behind its neighbour."""
        labels = list(dict.fromkeys(port.labels[axis] for axis in order))
        for index, label in enumerate(self.labels):
            if label not in labels:
                labels.insert(labels.index(self.labels[index - 1]) + 1 if index else 0, label)
        return tuple(labels)


@dataclass(frozen=True)
class Spelling:
    """Where an op's attributes and inputs speak of axes."""

    operands: int | None = 1  # how many inputs, from the first, take the order; None for all
    axis: int | None = None  # the default of its `axis` attribute, if it has one
    axes: int | None = None  # the input that lists axes
    # The inputs with a number for each axis, or two runs of such, unless the axes are listed.
    vectors: tuple[int, ...] = ()


RESHAPES = traits.RESHAPES | {"Flatten"}

SPELLINGS = {
    **dict.fromkeys(traits.ALL_ELEMENTWISE, Spelling(operands=None)),
    **dict.fromkeys(traits.REDUCTIONS, Spelling(axes=1)),
    **dict.fromkeys((*traits.SOFTMAXES, "Hardmax", "LpNormalization", "TopK"), Spelling(axis=-1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Gather", "Split"), Spelling(axis=0)),
    "Concat": Spelling(operands=None, axis=0),
    "ConstantOfShape": Spelling(operands=0, vectors=(0,)),
    "CumSum": Spelling(axes=1),
    "Expand": Spelling(vectors=(1,)),
    "GatherElements": Spelling(operands=2, axis=0),
    "Pad": Spelling(axes=3, vectors=(1,)),
    "QuantizeLinear": Spelling(axis=1),
    "Resize": Spelling(vectors=(1, 2, 3)),
    "ScatterElements": Spelling(operands=3, axis=0),
    "Slice": Spelling(axes=3),
    "Tile": Spelling(vectors=(1,)),
}


def movers(graph: Graph, may_move: Callable[[Node], bool]) -> Iterator[Mover]:
    for node in graph.walk():
        if node.op in traits.CONTROL_FLOW:
            yield from _passing_through(node)
        elif may_move(node) and node.op in RESHAPES:
            yield from _reshape(node)
        elif may_move(node) and node.op in SPELLINGS and _can_be_respelled(node):
            yield _mover(node)


def listed_axes(node: Node) -> Sequence[int] | None:
    """The axes that a node names by an input, or by leaving that input out."""
    index = SPELLINGS[node.op].axes
    given = None if index is None else node.input(index)
    if given is not None:
        return given.ints()
    return range(int(node.inputs[1].size)) if node.op == "Slice" else None


def _can_be_respelled(node: Node) -> bool:
    spelling = SPELLINGS[node.op]
    if node.attrs.get("block_size") or (node.op == "Resize" and "axes" in node.attrs):
        return False
    if spelling.axes is not None and (axes := node.input(spelling.axes)) is not None:
        return axes.value is not None
    if node.op == "Slice":
        return node.inputs[1].is_static
    vectors = [x for x in map(node.input, spelling.vectors) if x is not None]
    if node.op == "Expand":
        return vectors[0].shape == (node.output.rank,)
    rank = node.output.rank or 1
    return all(x.is_static and x.size % rank == 0 for x in vectors)


def _mover(node: Node) -> Mover:
    is_broadcast = node.op in traits.ALL_ELEMENTWISE or node.op == "Expand"
    operands = node.inputs[: SPELLINGS[node.op].operands]
    rank = node.output.rank if is_broadcast or not operands else operands[0].rank
    labels, ports = tuple(range(rank)), {}
    for index, x in enumerate(operands):
        if x is not None and not (is_broadcast and x.size == 1):
            ports[Slot(node, index, False)] = Port(x, labels[rank - x.rank :], x.rank < rank)
    for index, y in enumerate(node.outputs):
        if y is not None:
            ports[Slot(node, index, True)] = Port(y, _result_labels(node, labels))
    return Mover(ports, labels)


def _result_labels(node: Node, labels: Labels) -> Labels:
    if node.op == "Gather":
        axis = dims.axis_index(node.attrs.get("axis", 0), len(labels))
        return (*labels[:axis], *[axis] * node.inputs[1].rank, *labels[axis + 1 :])
    if node.output.rank == len(labels):
        return labels
    axes = listed_axes(node) if node.op in traits.REDUCTIONS else [node.attrs.get("axis", 0)]
    gone = reduced_axes(len(labels), axes, noop_with_empty_axes=0)
    return tuple(label for label in labels if label not in gone)


def _reshape(node: Node) -> Iterator[Mover]:
    x, y = node.inputs[0], node.output
    if 0 in x.shape or 0 in y.shape or not _can_spell_result(node):
        return
    groups = list(enumerate(reshape_groups(x.shape, y.shape)))
    before, after = (tuple(i for i, sides in groups for _ in sides[side]) for side in (0, 1))
    ports = {Slot(node, 0, False): Port(x, before), Slot(node, 0, True): Port(y, after)}
    yield Mover(ports, tuple(range(len(groups))), reshapes=True)


def _can_spell_result(node: Node) -> bool:
    """By constants, by adding and dropping axes of size 1, or from the node's own list of sizes."""
    before, after = ([n for n in x.shape if n != 1] for x in (node.inputs[0], node.output))
    if before == after or sum(not isinstance(n, int) for n in after) <= 1:
        return True
    sizes = node.inputs[1] if node.op == "Reshape" else None
    return sizes is not None and (sizes.value is not None or sizes.content is not None)


def _passing_through(node: Node) -> Iterator[Mover]:
    """A result of an If has one order in both branches, and a Loop's state in every round."""
    bodies = node.subgraphs()
    for index in range(len(node.outputs) if node.op == "If" else len(node.inputs) - 2):
        if node.op == "If":
            tensors = {Slot(body, index, False): body.outputs[index].tensor for body in bodies}
        else:
            tensors = {
                Slot(node, index + 2, False): node.inputs[index + 2],
                Slot(bodies[0], index + 2, True): bodies[0].inputs[index + 2],
                Slot(bodies[0], index + 1, False): bodies[0].outputs[index + 1].tensor,
            }
        if index < len(node.outputs) and node.outputs[index] is not None:
            tensors[Slot(node, index, True)] = node.outputs[index]
        yield from _alike(tensors)


def _alike(tensors: Mapping[Slot, Tensor]) -> Iterator[Mover]:
    ranks = {None if x.known_shape is None else x.rank for x in tensors.values()}
    if len(ranks) == 1 and (rank := ranks.pop()):
        labels = tuple(range(rank))
        yield Mover({slot: Port(x, labels) for slot, x in tensors.items()}, labels)
