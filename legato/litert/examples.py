"""The sizes at which symbolic axes are stored. LiteRT prepares every node for them as it loads."""

import contextlib
from collections.abc import Callable, Iterator

from legato.errors import LegatoError, ModelError
from legato.inputs.sizes import axes_of, choose_sizes, symbols
from legato.ir import Dim, Expr, Graph, Module, dims
from legato.ir.dims import Symbol

Example = Callable[[Dim], int]

_SPACIOUS = (16, 256)  # for the constant indices that point into an axis


def examples(module: Module, builtins: Graph) -> Iterator[Example]:
    """Best first: all 1, as is the custom; a batch of 1; any that the model takes.

    Those at which an axis vanishes come last, since XNNPACK would leave its nodes for good.
    """
    tensors = (x for graph in builtins.graphs() for x in graph.tensors())
    sizes = {n for x in tensors for n in x.shape if isinstance(n, Expr)}
    poor = []
    for example in map(_example, _candidates(module, builtins)):
        if all(map(example, sizes)):
            yield example
        else:
            poor.append(example)
    yield from poor


def _candidates(module: Module, builtins: Graph) -> Iterator[dict[Symbol, int]]:
    yield {}
    positions = symbols(axes_of(module.graph))
    batches = {name: 1 for name, axes in positions.items() if axes == {0}}
    for fixed in (batches, {}) if positions else ():
        with contextlib.suppress(LegatoError):
            shapes = choose_sizes(module, fixed).shapes
            pairs = (pair for x in builtins.inputs for pair in zip(x.shape, shapes[str(x.name)]))
            yield {n.symbol: size for n, size in pairs if isinstance(n, Expr) and n.symbol}
    yield _filling(builtins)
    atoms = {atom for x in builtins.inputs for atom in _atoms(x.size)}
    yield from (dict.fromkeys(atoms, size) for size in _SPACIOUS if atoms)


def _atoms(dim: Dim) -> list[Symbol]:
    return sorted(dim.atoms, key=lambda atom: atom.order) if isinstance(dim, Expr) else []


def _filling(builtins: Graph) -> dict[Symbol, int]:
    """Sizes at which each tensor fills the fixed shape that it is reshaped to."""
    found: dict[Symbol, int] = {}
    for node in builtins.nodes:
        if node.op_type == "RESHAPE" and node.output.is_static:
            size = dims.substituted(node.inputs[0].size, found)
            for atom in _atoms(size)[-1:]:
                found[atom] = int(node.output.size) // max(dims.at_size(size, 1), 1)
    return found


def _example(values: dict[Symbol, int]) -> Example:
    def example(dim: Dim) -> int:
        try:
            return max(dims.at_size(dims.substituted(dim, values), 1), 0)
        except ModelError:  # what does not broadcast counts as vanished, and LiteRT has the say
            return 0

    return example
