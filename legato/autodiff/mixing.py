"""Whether a model keeps its samples apart, as far as the primitives and their shapes tell."""

from collections.abc import Sequence

from legato.errors import UnsupportedError
from legato.ir import Expr, Graph, Module, Node, Shape, Tensor, dims
from legato.lowerings.lowerer import ToPrimitives

_INDEXING = ("Gather", "GatherElements", "ScatterElements", "Concat")


def require_apart(module: Module, graph: Graph, count: Expr) -> None:
    """`count` is the size of the batch."""
    lowered = ToPrimitives(module).rebuild(graph)
    sampled = {x for x in lowered.inputs if count in (x.known_shape or ())}
    for node in lowered.walk():
        read = [x for x in node.reads() if x in sampled]
        if not read or node.op == "Shape":
            continue
        sampled.update(node.results(), *(body.inputs[2:] for body in node.subgraphs()))
        if _works_along(node, sampled, count) or any(_mixes(y, count) for y in node.results()):
            raise UnsupportedError(
                f"{node.label} mixes the samples of a batch, so no sample has a gradient of its "
                "own; the batch is taken to be the first axis of the first input"
            )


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
    sizes = (x.shape[axis] for axis in _spanned_axes(node, x))
    return any(isinstance(n, Expr) and count.atoms <= n.atoms for n in sizes)


def _moves_batch(before: Shape, after: Shape, count: Expr) -> bool:
    """As when a Reshape stands where a Transpose was meant."""
    if count not in before or count not in after:
        return False
    strides = [dims.product(shape[shape.index(count) + 1 :]) for shape in (before, after)]
    return dims.is_static(strides) and strides[0] != strides[1]


def _spanned_axes(node: Node, x: Tensor) -> Sequence[int]:
    if node.op == "TopK":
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
