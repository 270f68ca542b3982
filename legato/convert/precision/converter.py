"""`--dtype`: another floating-point type, but float32 where a half would not do."""

import fnmatch
from collections.abc import Collection, Container, Mapping, Sequence

from legato.convert.border import Retyping
from legato.convert.precision.delicate import Reasons
from legato.errors import LegatoError, UnsupportedError
from legato.ir import DType, Graph, Module, Node, Tensor, dtypes, schemas, traits
from legato.ir.dtypes import FLOAT32
from legato.ir.signatures import operand_dtypes, signature
from legato.legalize.legality import Request
from legato.legalize.narrowing import Widths
from legato.messages import suggestion

_UNMOVABLE = frozenset({"BitCast", "CastLike", "Constant", "If", "Loop", "Scan"})
_DRAWS = frozenset({"RandomNormal", "RandomUniform"})  # which few runtimes have in half precision


def computes_floats(node: Node) -> bool:
    is_plain = node.op not in _UNMOVABLE and node.op not in traits.SIZE_READERS
    return is_plain and any(x.is_float for x in (*node.reads(), *node.results()))


def named(graph: Graph, patterns: Sequence[str]) -> Reasons:
    """The nodes that `--keep` names, by op or by their names in the user's file."""
    names = {node: (node.op_type, node.origin) for node in graph.walk()}
    found: Reasons = {}
    for pattern in patterns:
        matching = [
            node
            for node, pair in names.items()
            if any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in pair)
        ]
        if not matching:
            known = sorted({name for pair in names.values() for name in pair})
            raise LegatoError(
                f"--keep '{pattern}' matches no op or node{suggestion(pattern, known)}"
            )
        found |= dict.fromkeys(Graph([], [], matching).walk(), "--keep names it")
    return found


def unmovable(graph: Graph, dtype: DType) -> Reasons:
    found: Reasons = {}
    for node in filter(computes_floats, graph.walk()):
        inputs, outputs = signature(node.op)
        if node.op in _DRAWS or not any(dtype in each.allowed for each in (*inputs, *outputs)):
            found[node] = f"its op is not known to take {dtype}"
    return found


def _ends(graph: Graph) -> list[tuple[str, Tensor]]:
    inputs = [(str(x.name), x) for x in graph.inputs]
    return inputs + [(str(y.name), y.tensor) for y in graph.outputs]


def float_ends(graph: Graph, dtype: DType) -> dict[str, DType]:
    """What `--io-dtype` asks for."""
    return {name: dtype for name, x in _ends(graph) if x.is_float}


def require_narrow_ends(module: Module, wanted: Mapping[str, DType], remedy: str) -> None:
    """No node in a wider type can make up for what the border loses.

    A change between floats and integers is meant, and an integer that is fed loses nothing.
    """
    widths = Widths(module)
    for name, x in _ends(module.graph):
        if (dtype := wanted.get(name)) is None or x.known_dtype is None:
            continue
        are_floats = x.is_float and dtype in dtypes.FLOATS
        are_integers = {x.dtype, dtype} <= dtypes.INTEGERS and x not in module.graph.inputs
        if (are_floats or are_integers) and (
            cause := widths.objection_at_end(name, x.dtype, dtype)
        ):
            raise UnsupportedError(f"'{name}' cannot be {dtype}: {cause}; {remedy}")


def lowest_opset(module: Module, dtype: DType, wide: Container[Node]) -> int:
    """The first opset, from the model's own on, at which its ops take the dtype if any does."""
    needed = module.opset
    moved = (node for node in module.graph.walk() if node not in wide)
    for op in {node.op for node in moved if any(y.is_float for y in node.results())}:
        for opset in range(module.opset, schemas.NEWEST + 1):
            if any(dtype in formal.allowed for formal in signature(op, opset)[1]):
                needed = max(needed, opset)
                break
    return needed


class Converter(Retyping):
    """It replays a graph that has its types.

    The `wide` nodes compute in float32, and the `exact` ones as they did.
    """

    def __init__(
        self,
        module: Module,
        job: Request,
        dtype: DType,
        io_dtype: bool,
        wide: Collection[Node],
        exact: Collection[Node],
    ) -> None:
        super().__init__(module, job, float_ends(module.graph, dtype) if io_dtype else {})
        self.dtype, self._wide, self._exact = dtype, wide, exact
        self.retyper.settled = {node.origin for node in (*wide, *exact)}  # as an inlined function
        self._moving: Node | None = None  # the source node whose twin is being emitted

    def _changes(self, node: Node) -> dict[DType, DType]:
        """The dtypes that a node of the model still has to give up."""
        source = self.source_node
        if node.op != source.op or node.op in _UNMOVABLE or self.retyper.is_casting:
            return {}
        if source in self._exact:
            return {}
        if any(x.known_dtype is None for x in (*source.reads(), *source.results())):
            return {}  # nothing could cast that back
        wanted = FLOAT32 if source in self._wide else self.dtype
        operands = () if source is self._moving else operand_dtypes(node)
        held = {dtype for formal, dtype in operands if wanted in formal.allowed}
        return dict.fromkeys(held & dtypes.FLOATS - {wanted}, wanted)

    def refuses(self, node: Node) -> str | None:
        return "it has another dtype" if self._changes(node) else super().refuses(node)

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.is_legacy or not (changes := self._changes(node)):
            return super().lower(node)
        self._moving = self.source_node
        try:
            return self.retyper.retyped(node, changes, like=self.source_node)
        finally:
            self._moving = None
