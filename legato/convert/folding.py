"""`--dim` and `--simplify`: replaying a graph through a builder that folds and shares."""

import copy
import numbers
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from legato.convert.runnable import require_runnable
from legato.errors import LegatoError, ModelError
from legato.frontends import writer
from legato.ir import (
    Graph,
    Module,
    Node,
    Output,
    Shape,
    Tensor,
    dims,
    dtypes,
    inference,
    lineage,
    traits,
)
from legato.lowerings.lowerer import Lowerer
from legato.messages import suggestion
from legato.quantized.formats import DEQUANTIZERS


class Folder(Lowerer):
    """Folds what follows from shapes and small constants. Its inputs may have new shapes."""

    trusts_shapes = False

    def refuses(self, node: Node) -> str | None:
        if node.op == "SequenceMap":
            return "its body has types only once it is unrolled"
        return "it is spelled for an old opset" if node.is_legacy else None

    def resized(self, shapes: Mapping[Tensor, Shape]) -> Module:
        graph, mapping = self.module.graph, {}
        for old in graph.inputs:
            new = copy.copy(old)
            if old in shapes:
                new.known_shape = shapes[old]
                new.declared = redeclared(old.declared, new)
            (mapping[old],) = self.adopt_inputs(Graph([new], [], [])).values()
        graph = self.rebuild(graph, mapping)
        if shapes:
            for tensor in (y for node in graph.walk() for y in node.results()):
                tensor.declared = None if tensor.known_shape is None else tensor.declared
            graph.outputs = [
                Output(name, y, redeclared(declared, y)) for name, y, declared in graph.outputs
            ]
        return replace(self.module, graph=graph)


def redeclared(declared: onnx.ValueInfoProto | None, x: Tensor) -> onnx.ValueInfoProto | None:
    """With the sizes that are now known. A size that is still open keeps its name."""
    if declared is None or x.known_shape is None or x.known_dtype is None:
        return declared
    info = copy.deepcopy(declared)
    info.type.tensor_type.elem_type = info.type.tensor_type.elem_type or dtypes.to_onnx(x.dtype)
    old, new = info.type.tensor_type.shape, writer.value_info("", x).type.tensor_type.shape
    if len(old.dim) != len(new.dim):
        old.CopyFrom(new)
    for before, after in zip(old.dim, new.dim):
        if after.HasField("dim_value") or after.dim_param:
            before.MergeFrom(after)
        else:
            before.ClearField("dim_value")
    return info


def input_axis(graph: Graph, text: str) -> tuple[Tensor, int]:
    """The input and the axis that INPUT:AXIS names."""
    name, _, axis = text.rpartition(":")
    inputs = {str(x.name): x for x in graph.inputs if x.default is None}
    if not name or not axis.removeprefix("-").isdecimal():
        raise LegatoError(f"'{text}' is not INPUT:AXIS, as in {next(iter(inputs), 'x')}:0")
    if name not in inputs:
        raise ModelError(f"it has no input '{name}'{suggestion(name, inputs)}")
    return inputs[name], dims.axis_index(int(axis), inputs[name].rank)


def with_sizes(
    module: Module, sizes: Mapping[str, int], spared: Container[tuple[str | None, int]] = ()
) -> Module:
    """A dimension is given by its name, or as INPUT:AXIS. The `spared` axes stay open."""
    shapes: dict[Tensor, Shape] = {}
    for (x, axis), size in _sizes_by_axis(module.graph, sizes).items():
        if x.shape[axis] != size and (x.name, axis) not in spared:
            shapes[x] = dims.replaced(shapes.get(x, x.shape), axis, size)
    module = Folder(module).resized(shapes)
    require_runnable(module)
    for output in module.graph.outputs:  # also those whose shapes could not be inferred
        for dim in output.declared.type.tensor_type.shape.dim if output.declared else ():
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return module


def _sizes_by_axis(graph: Graph, sizes: Mapping[str, int]) -> dict[tuple[Tensor, int], int]:
    """An INPUT:AXIS also sets its namesakes in other inputs, unless they are given a size too."""
    axes = {(x, axis): n for x in graph.inputs for axis, n in enumerate(x.known_shape or ())}
    open_axes = {place: dims.by_name(n) for place, n in axes.items() if not isinstance(n, int)}
    names = sorted(set(filter(None, map(dims.name_of, open_axes.values()))))
    implied, by_name, by_axis = (dict[tuple[Tensor, int], int]() for _ in range(3))
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or not 0 <= size < 2**63:
            raise LegatoError(f"the size of '{name}' cannot be {size!r}")
        if name in names:
            by_name |= {place: int(size) for place, n in open_axes.items() if n == dims.named(name)}
        elif ":" in name:
            x, axis = given = input_axis(graph, name)
            if given not in open_axes and x.shape[axis] != size:
                raise ModelError(f"{name} is fixed at {x.shape[axis]}; make it symbolic by --free")
            alike = (place for place, n in open_axes.items() if n == open_axes.get(given))
            implied |= {place: int(size) for place in alike if place[0] is not x}
            by_axis[given] = int(size)
        else:
            remedy = suggestion(name, names) or "; give one without a name as INPUT:AXIS=N"
            raise ModelError(f"its inputs have no dimension '{name}'{remedy}")
    return implied | by_name | by_axis


class _Simplifier(Folder):
    fold_weights = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        readers = Counter(x for node in module.graph.walk() for x in set(node.inputs))
        self._tied = {x.name for x in module.graph.initializers if readers[x] > 1}

    def initializer(self, name: str | None, value: np.ndarray) -> Tensor:
        """Folding one use of a weight that has several would store it twice, and cut the tie."""
        weight = super().initializer(name, value)
        is_learned_matrix = value.ndim > 1 and bool(lineage.sources(value))
        weight.pinned = name in self._tied and (is_learned_matrix or value.size > inference.SMALL)
        return weight

    def give_types(self, node: Node) -> None:
        """Folding what decodes or widens a weight would undo its quantization.

        Folding what repeats a weight would make several of it.
        """
        super().give_types(node)
        for y in node.results():
            if y.value is not None and (
                node.op in DEQUANTIZERS or _widens(node, y) or _repeats(node, y)
            ):
                y.value = None

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        """A folded weight is named for the only weight that it comes from, or else for itself."""
        results = super().add(node, verbatim)
        sources = [x.name for x in node.inputs if _is_weight(x)]
        for old, new in zip(node.outputs, results):
            if old is not None and new is not None and _is_weight(new):
                new.name = new.name or (sources[0] if len(sources) == 1 else None) or old.name
        return results


def _widens(node: Node, y: Tensor) -> bool:
    """Whether it gives a wider type to a stored array of codes, or to any large one."""
    arrays = [x.value for x in node.inputs if x is not None and x.value is not None]
    stored = max(arrays, key=np.size, default=None)
    if stored is None or not stored.ndim or node.op in traits.SIZES_ONLY:
        return False
    is_codes = stored.itemsize == 1 and stored.dtype != dtypes.BOOL
    is_kept = y.numpy().size > inference.SMALL or (is_codes and y.numpy().size >= stored.size)
    return is_kept and y.dtype.itemsize > stored.itemsize


def _repeats(node: Node, y: Tensor) -> bool:
    arrays = [x.numpy() for x in node.inputs if x is not None and lineage.sources(x.value)]
    if not arrays or node.op in traits.SIZES_ONLY:
        return False
    if node.op == "Gather" and np.unique(indices := node.inputs[1].numpy()).size < indices.size:
        return True
    return y.numpy().size > sum(array.size for array in arrays)


def _is_weight(x: Tensor | None) -> bool:
    return x is not None and not x.node and x.is_stored and x.numpy().size > inference.SMALL


def simplified(module: Module) -> Module:
    return _Simplifier(module).resized({})
