"""Moving nodes to another dtype, for the dtypes that a target denies.

Each node is moved alone, with casts around it. A cast back that only meets the next cast forth is
skipped and dies, so a region ends up with casts at its border only.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import ml_dtypes
import numpy as np

from legato.errors import UnsupportedError
from legato.ir import DType, Graph, Node, Tensor, dtypes, lineage, traits
from legato.ir.signatures import DTYPE_ATTRIBUTES, named_dtype, signature
from legato.legalize.narrowing import Widths
from legato.legalize.widening import Results, recast
from legato.lowerings.lowerer import Lowerer

Changes = Mapping[DType, DType]

_UNMOVABLE = {"BitCast", "CastLike", "Scan", *traits.LIST_MAKERS}


def saturated(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Cast to another dtype, with finite values clamped to its range."""
    if dtype in dtypes.INTEGERS:
        is_narrower = not np.can_cast(array.dtype, dtype)
        bounds = (dtypes.lowest(dtype), dtypes.highest(dtype))
        return np.asarray(np.clip(array, *bounds) if is_narrower else array, dtype)
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if (beyond := np.isinf(result)).any():
        clamped = np.sign(result) * ml_dtypes.finfo(dtype).max
        return np.where(beyond & np.isfinite(array), clamped, result).astype(dtype)
    return result


class Retyper:
    def __init__(self, g: Lowerer) -> None:
        self.g = g
        self.obstacles: dict[str, str] = {}  # by origin, why a node could not be narrowed
        self._widths = Widths(g.module)
        self.settled: set[str] = set()  # origins whose nodes the pass has judged one by one
        self.is_casting = False  # whether the node being emitted is a cast at a border
        self._sources: dict[Tensor, Tensor] = {}  # what each cast back was made from
        self._weights: dict[tuple[Tensor, DType], Tensor] = {}

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        outer, self.is_casting = self.is_casting, True
        try:
            yield
        finally:
            self.is_casting = outer

    def may_move(self, node: Node, dtype: DType, other: DType) -> bool:
        """Whether the model's constants leave it free to compute in another dtype."""
        if node.origin in self.settled:
            return True
        if cause := self._widths.objection(node.origin, dtype, other):
            self.obstacles[node.origin] = cause
        return not cause

    def needed_in_full(self, node: Node, halved: Iterable[DType]) -> DType | None:
        """Of the dtypes that an engine computes with half their bits, one that a node needs."""
        used = {x.known_dtype for x in node.inputs if x is not None} | {named_dtype(node)}
        for dtype in (dtype for dtype in halved if dtype in used and dtype.itemsize == 8):
            if not self.may_move(node, dtype, np.dtype(f"{dtype.kind}4")):
                return dtype
        return None

    def forth(self, x: Tensor, dtype: DType) -> Tensor:
        """An operand in the new dtype. A weight or a constant is converted, and needs no Cast."""
        if not x.is_constant:
            x = self._sources.get(x, x)
        if x.dtype == dtype:
            return x
        if x.is_stored and x.node is None:
            if (x, dtype) not in self._weights:
                self._weights[x, dtype] = self.g.initializer(x.name, saturated(x.numpy(), dtype))
                self._weights[x, dtype].declared = x.declared  # with its exporter's notes
            return self._weights[x, dtype]
        if x.is_constant:
            return self.g.const(lineage.derived(saturated(x.numpy(), dtype), x.value))
        with self._casting():
            return x.astype(dtype)

    def back(self, y: Tensor, dtype: DType) -> Tensor:
        with self._casting():
            result = y.astype(dtype)
        self._sources[result] = y
        return result

    def retyped(self, node: Node, changes: Changes, like: Node) -> Results:
        """The node's results, computed in other dtypes. It takes the name and notes of `like`."""
        if node.op in _UNMOVABLE or not signature(node.op)[1]:
            raise UnsupportedError(f"{node.op} cannot be moved to another dtype")
        if not all(self.may_move(node, *change) for change in changes.items()):
            raise UnsupportedError(self.obstacles[node.origin])
        if node.op == "Loop":
            return self._loop(node, changes)
        twin, former = recast(node, changes, self.forth)
        named = named_dtype(node)
        if named is not None and changes.get(named) in signature(node.op)[1][0].allowed:
            _rename_dtype(twin, changes[named])
            former[0] = named
        elif twin.inputs == node.inputs:
            raise UnsupportedError(f"{node.op} takes no dtype that could stand in")
        elif named is None and node.op.endswith(("Like", "DequantizeLinear", "Bernoulli")):
            former[0] = node.inputs[node.op == "DequantizeLinear"].dtype
        results = self.g.add(twin)
        if like.op == twin.op:
            twin.name, twin.proto = like.name, like.notes()
        return [
            y if y is None or dtype is None else self.back(y, dtype)
            for y, dtype in zip(results, former)
        ]

    def _loop(self, node: Node, changes: Changes) -> Results:
        """A loop's carried values change their dtype, and so do its body's inputs."""
        given = [None if x is None else x.known_dtype for x in node.inputs[2:]]
        former: list[DType | None] = []

        def forth(x: Tensor) -> Tensor:
            return self.forth(x, changes[x.dtype]) if x.known_dtype in changes else x

        def back(x: Tensor, dtype: DType | None) -> Tensor:
            return self.back(x, dtype) if dtype is not None and dtype in changes else x

        def body(*inputs: Tensor) -> list[Tensor]:
            results = node.attrs["body"](*inputs[:2], *map(back, inputs[2:], given))
            former[:] = [y.known_dtype for y in results[1:]]
            return list(map(forth, results))

        inputs = (*node.inputs[:2], *map(forth, node.inputs[2:]))
        if inputs == node.inputs:
            raise UnsupportedError("a Loop counts in int64")
        results = self.g.ops("Loop", len(node.outputs), *inputs, body=body)
        return list(map(back, results, former))

    def pass_names_on(self, graph: Graph) -> None:
        """A tensor takes the name of its cast back, if that has died."""
        alive = {y for node in graph.walk() for y in node.results()}
        for cast, source in self._sources.items():
            if cast not in alive and source.name is None:
                source.name = cast.name


def _rename_dtype(node: Node, dtype: DType) -> None:
    if node.op == "ConstantOfShape":
        node.attrs["value"] = saturated(node.attrs.get("value", np.zeros(1)), dtype)
    for name in node.attrs.keys() & DTYPE_ATTRIBUTES:
        node.attrs[name] = dtypes.to_onnx(dtype)
