"""Whether a model keeps its samples apart, as far as the primitives and their shapes tell."""

from collections.abc import Container, Sequence

from legato.errors import UnsupportedError
from legato.ir import Dim, Expr, Graph, Module, Node, Shape, Tensor, dims, traits
from legato.lowerings.lowerer import ToPrimitives

_INDEXING = ("Gather", "GatherElements", "ScatterElements", "Concat")
_ONE_OPERAND = (
    (traits.MOVES - {"Concat"}) | traits.RESIZES | {"CastLike", "CumSum", "OneHot", "TopK"}
)


def require_apart(module: Module, graph: Graph, count: Expr, drawing: Container[str]) -> bool:
    """Returns whether that is evident. Positions that are computed from the batch may hide more.

    `count` is the size of the batch, and `drawing` has the origins of dropout's nodes.
    """
    lowered = ToPrimitives(module).rebuild(graph)
    sampled = {x for x in lowered.inputs if count in (x.known_shape or ())}
    for node in lowered.walk():
        read = [x for x in node.reads() if x in sampled]
        if not read or node.op == "Shape":
            continue
        sampled.update(node.results(), *(body.inputs[2:] for body in node.subgraphs()))
        if _works_along(node, sampled, count) or any(_mixes(y, count) for y in node.results()):
            raise _refusal(node, "mixes the samples of a batch")
    counted: set[Tensor] = set()  # what follows from the batch's size, or from positions in it
    for node in lowered.walk():
        if node.origin not in drawing and _is_counted(node, counted, count):
            if any(y.is_float for y in node.results()):
                raise _refusal(node, "computes with the size of the batch, or positions in it")
            counted.update(node.results())
    return not any(_may_reach_others(node, counted, count) for node in lowered.walk())


def _may_reach_others(node: Node, counted: set[Tensor], count: Expr) -> bool:
    if node.op in traits.CONTROL_FLOW:
        return node.input(0) in counted
    if node.op not in _INDEXING or node.output.content is not None:
        return False
    size = node.inputs[0].shape[node.attrs.get("axis", 0)] if node.inputs[0].known_shape else count
    return _holds(size, count) or node.input(1) in counted


def _refusal(node: Node, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{node.label} {what}, so no sample has a gradient of its own; the batch is taken to be "
        "the first axis of the first input"
    )


def _holds(size: Dim, count: Expr) -> bool:
    return isinstance(size, Expr) and count.atoms <= size.atoms


def _is_counted(node: Node, counted: set[Tensor], count: Expr) -> bool:
    if (content := node.results()[0].content) is not None:
        few, many = (dict.fromkeys(count.atoms, samples) for samples in (1, 1000))
        return any(dims.substituted(n, few) != dims.substituted(n, many) for n in content.flat)
    if node.subgraphs():
        return False
    return not counted.isdisjoint(node.inputs if node.op == "Range" else data_inputs(node))


def _mixes(y: Tensor, count: Expr) -> bool:
    """Whether a result of the samples has lost their axis, or has it twice."""
    if y.known_shape is None:
        return False
    atoms = [n.atoms for n in y.shape if isinstance(n, Expr)]
    is_known = all(atom.kind == "name" or atom in count.atoms for each in atoms for atom in each)
    having = sum(count.atoms <= each for each in atoms)
    return having > 1 or (is_known and having == 0)


def _works_along(node: Node, sampled: set[Tensor], count: Expr) -> bool:
    """Whether a node reaches from one sample to another, though its result keeps their axis."""
    operands = node.inputs if node.op == "Concat" else node.inputs[:1]
    x = next((x for x in operands if x in sampled), None)
    if x is None or x.known_shape is None:
        return False
    if node.op == "Reshape":
        return _moves_batch(x.shape, node.output.known_shape or (), count)
    if node.op in _INDEXING:  # in a flattened batch, each sample may keep to its own rows
        return x.shape[node.attrs.get("axis", 0)] == count
    sizes = (x.shape[axis] for axis in spanned_axes(node, x))
    return any(_holds(n, count) for n in sizes)


def _moves_batch(before: Shape, after: Shape, count: Expr) -> bool:
    """As when a Reshape stands where a Transpose was meant."""
    if count not in before or count not in after:
        return False
    strides = [dims.product(shape[shape.index(count) + 1 :]) for shape in (before, after)]
    return dims.is_static(strides) and strides[0] != strides[1]


def data_inputs(node: Node) -> list[Tensor]:
    """Those whose values go into the node's, unlike sizes, axes and positions."""
    if node.op in traits.SIZES_ONLY or node.op == "Range":
        return []
    if node.op in _ONE_OPERAND or node.op.startswith("Reduce"):
        return list(node.inputs[:1])
    places = {"Loop": 0, "ScatterElements": 1, "ScatterND": 1}
    place = node.input(places[node.op]) if node.op in places else None
    return [x for x in node.reads() if x is not place]


def spanned_axes(node: Node, x: Tensor) -> Sequence[int]:
    """The axes along which a node reaches from one element of `x` to another."""
    if node.is_legacy:
        return []
    if node.op == "TopK" or node.op in traits.SOFTMAXES:
        return [node.attrs.get("axis", -1)]
    if node.op == "Conv":
        return [axis for axis in range(2, x.rank) if node.inputs[1].shape[axis] != 1]
    if node.op == "CumSum" and node.inputs[1].value is not None:
        return node.inputs[1].ints()
    if node.op == "Pad" and node.inputs[1].value is not None:
        return [i % x.rank for i, width in enumerate(node.inputs[1].ints()) if width]
    return _cut_axes(node, x) if node.op == "Slice" else []


def _cut_axes(node: Node, x: Tensor) -> list[int]:
    """Those that a Slice does not take whole and in order."""
    starts, axes, steps = node.inputs[1], node.input(3), node.input(4)
    if not starts.is_static or any(
        each is not None and each.value is None for each in (axes, steps)
    ):
        return []
    named = range(int(starts.size)) if axes is None else axes.ints()
    strides = [1] * len(named) if steps is None else steps.ints()
    kept = node.output.shape
    return [axis for axis, step in zip(named, strides) if step != 1 or kept[axis] != x.shape[axis]]
