"""Whether a model keeps its samples apart, as far as the primitives and their shapes tell."""

from legato.errors import UnsupportedError
from legato.ir import Graph, Module, Node, Tensor, dims, primitives
from legato.ir.dims import Dim, Expr
from legato.legalize.lowerer import Lowerer

_AXES = {"Gather": 0, "GatherElements": 0, "ScatterElements": 0, "TopK": -1, "Concat": 0}


def require_apart(module: Module, graph: Graph, count: Expr) -> None:
    """`count` is the size of the batch."""
    lowered = _ToPrimitives(module).rebuild(graph)
    sampled = {x for x in lowered.inputs if count in (x.known_shape or ())}
    for node in lowered.walk():
        read = [x for x in node.reads() if x in sampled]
        if not read or node.op == "Shape":
            continue
        sampled.update(node.results(), *(body.inputs[2:] for body in node.subgraphs()))
        if _works_along(node, sampled, count) or any(_mixes(y, count) for y in node.results()):
            remedy = "so no sample has a gradient of its own"
            raise UnsupportedError(f"{node.label} mixes the samples of a batch, {remedy}")


class _ToPrimitives(Lowerer):
    def refuses(self, node: Node) -> str | None:
        return super().refuses(node) if primitives.is_primitive(node) else "it is not a primitive"


def _mixes(y: Tensor, count: Expr) -> bool:
    """Whether a result of the samples has lost their axis, or has it twice."""
    if y.known_shape is None:
        return False
    atoms = [n.atoms for n in y.shape if isinstance(n, Expr)]
    is_known = all(atom.kind == "name" or atom in count.atoms for each in atoms for atom in each)
    having = sum(count.atoms <= each for each in atoms)
    return having > 1 or (is_known and having == 0)


def _works_along(node: Node, sampled: set[Tensor], count: Dim) -> bool:
    x = (
        next((x for x in node.inputs if x in sampled), None)
        if node.op == "Concat"
        else node.input(0)
    )
    if x not in sampled or x is None or count not in (x.known_shape or ()):
        return False
    if node.op in _AXES:
        axes = [node.attrs.get("axis", _AXES[node.op])]
    elif node.op == "CumSum" and node.inputs[1].value is not None:
        axes = list(node.inputs[1].ints())
    elif node.op == "Slice" and (given := node.input(3)) is not None and given.value is not None:
        axes = list(given.ints())
    elif node.op == "Pad" and node.inputs[1].value is not None:
        axes = [i % x.rank for i, width in enumerate(node.inputs[1].ints()) if width]
    else:
        return False
    return any(x.shape[dims.axis_index(axis, x.rank)] == count for axis in axes)
