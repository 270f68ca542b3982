"""The tensors that may be rounded as soon as they are made, since all their readers round them."""

from legato.ir import Graph, Node, Tensor, users
from legato.legalize.quantized.grids import Grid
from legato.litert.integers import kernels
from legato.litert.integers.codes import grid_named_by, in_sign


def roundings(graph: Graph) -> dict[Tensor, Grid]:
    """Of one graph, without its subgraphs."""
    readers, ends = users(graph.nodes), {y.tensor for y in graph.outputs}
    found: dict[Tensor, Grid] = {}
    for y in (y for node in reversed(graph.nodes) for y in node.outputs if y.is_float):
        grids = {_of_operand(node, found) for node in readers[y] if node.op_type != "SHAPE"}
        if y not in ends and len(grids) == 1 and (grid := grids.pop()):
            found[y] = grid
    return found


def of_results(node: Node, found: dict[Tensor, Grid]) -> Grid | None:
    grids = {found.get(y) for y in node.outputs}
    return grids.pop() if len(grids) == 1 else None


def _of_operand(node: Node, found: dict[Tensor, Grid]) -> Grid | None:
    if node.op_type == "QUANTIZE":
        return in_sign(grid_named_by(node))
    grid = of_results(node, found)
    if grid and (scaling := kernels.scaling(node)):
        return grid.times(1 / scaling[1])
    return grid if node.op_type in kernels.SELECTING | kernels.CLAMPING else None
