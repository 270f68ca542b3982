"""`--start`, `--outputs`, `--channels-last`, `--retype` and `--rename`: a model's ends."""

import copy
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from legato.errors import LegatoError, ModelError, UnsupportedError
from legato.frontends import reader, writer
from legato.ir import DType, Graph, Module, Node, Output, Tensor, dims, dtypes, traits, users
from legato.ir.graph import fresh_name
from legato.legalize.boundary import with_defaults_stored
from legato.legalize.legality import Request
from legato.legalize.legalizer import Legalizer
from legato.legalize.retyping import saturated
from legato.lowerings.typed import typed_tensors
from legato.messages import suggestion


def require_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ModelError(f"it has no {kind} '{name}'{suggestion(name, known)}")


def _ends(graph: Graph) -> list[str]:
    return [str(x.name) for x in graph.inputs] + [str(y.name) for y in graph.outputs]


def _read(graph: Graph) -> set[Tensor]:
    return {x for node in graph.nodes for x in node.reads()} | {y.tensor for y in graph.outputs}


def cut(module: Module, start: Sequence[str], outputs: Sequence[str]) -> Module:
    """From the tensors in `start` to those in `outputs`. Either may be empty."""
    graph = _starting_at(module, start) if start else module.graph
    if outputs:
        graph = _ending_at(graph, outputs)
    if start:
        graph = graph.pruned()
        needless = _read(module.graph) - _read(graph)  # an input that was never read stays
        graph = replace(graph, inputs=[x for x in graph.inputs if x not in needless])
    return replace(module, graph=graph)


def _ending_at(graph: Graph, names: Sequence[str]) -> Graph:
    """With the named tensors as its outputs, and without what they do not need."""
    tensors, outputs = graph.by_name(), {output.name: output for output in graph.outputs}
    require_names(names, tensors, "tensor")
    chosen = [outputs.get(name) or Output(name, tensors[name]) for name in dict.fromkeys(names)]
    graph = replace(graph, outputs=chosen).pruned()
    used = _read(graph)
    return replace(graph, inputs=[x for x in graph.inputs if x in used])


def _starting_at(module: Module, names: Sequence[str]) -> Graph:
    """With the named tensors as inputs, and still with the nodes that made them."""
    graph, tensors = module.graph, module.graph.by_name()
    require_names(names, tensors, "tensor")
    typed = tensors | typed_tensors(module)
    twins = {tensors[name]: _as_input(name, tensors[name], typed[name]) for name in names}
    graph = graph.substituted(twins)
    for node in graph.nodes:  # one that has other outputs may stay
        node.outputs = tuple(Tensor() if y in twins else y for y in node.outputs)
    inputs = list(dict.fromkeys([*graph.inputs, *twins.values()]))
    initializers = [x for x in module.graph.initializers if x not in twins]
    return replace(graph, inputs=inputs, initializers=initializers)


def _as_input(name: str, x: Tensor, typed: Tensor) -> Tensor:
    info = writer.value_info(name, typed)
    if x.declared is not None and not info.type.tensor_type.HasField("shape"):
        info = x.declared
    if not info.HasField("type"):
        raise UnsupportedError(f"the type of '{name}' is not known, so it cannot be an input")
    return reader.declared_type(info)


def unlisted(module: Module, kinds: Container[object], spared: Collection[str] = ()) -> Module:
    """With weights in place of those inputs that have a stored value of one of these types."""
    listed = (x for x in module.graph.inputs if x.default is not None and x.default.dtype in kinds)
    return with_defaults_stored(module, {x.name for x in listed if x.name not in spared})


def _with_dtype(declared: onnx.ValueInfoProto | None, dtype: DType) -> onnx.ValueInfoProto | None:
    if (info := copy.deepcopy(declared)) is not None:
        info.type.tensor_type.elem_type = dtypes.to_onnx(dtype)
    return info


def _with_channels_last(declared: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto | None:
    if (info := copy.deepcopy(declared)) is not None and len(info.type.tensor_type.shape.dim) > 1:
        sizes = info.type.tensor_type.shape.dim
        sizes.append(sizes.pop(1))
    return info


class ChannelsLast(Legalizer):
    """Moves the second axis of inputs and outputs to the end, by Transposes at the border."""

    def __init__(self, module: Module, job: Request, wanted: Collection[str]) -> None:
        super().__init__(module, job)
        require_names(wanted, _ends(module.graph), "input or output")
        self.wanted = wanted

    def rebuild(self, graph: Graph, mapping: dict[Tensor, Tensor] | None = None) -> Graph:
        mapping = self.adopt_inputs(graph)
        for old, new in mapping.items():
            if old.name in self.wanted:
                _require_channels(str(old.name), old)
                new.known_shape = (old.shape[0], *old.shape[2:], old.shape[1])
                new.declared, new.value = _with_channels_last(old.declared), None
                new.default = None if old.default is None else np.moveaxis(old.default, 1, -1)
                for axis, n in enumerate(new.shape):  # where its sizes are read
                    self.remember(getattr(n, "symbol", None), (new, axis))
                mapping[old] = self.moveaxis(new, -1, 1)
        outputs = []
        for (name, _, declared), y in zip(graph.outputs, self.replay(graph, mapping)):
            if name in self.wanted:
                _require_channels(str(name), y)
                y, declared = self.moveaxis(y, 1, -1), _with_channels_last(declared)
            outputs.append(Output(name, y, declared))
        return self.finish(outputs, graph)


def _require_channels(name: str, x: Tensor) -> None:
    if x.known_shape is None or x.rank < 3:
        found = "an unknown rank" if x.known_shape is None else f"the shape {dims.show(x.shape)}"
        wanted = "a batch, channels and at least one more axis"
        raise UnsupportedError(f"'{name}' has {found}, and --channels-last needs {wanted}")


def has_channels_last(graph: Graph, name: str) -> bool:
    """Whether it is transposed for its convolutions already, as in TensorFlow's exports."""
    passing = traits.ELEMENTWISE | {"DequantizeLinear", "Identity", "Pad", "QuantizeLinear"}
    for output in (y.tensor for y in graph.outputs if y.name == name):
        move = output.behind(passing | {"Softmax"}).node
        if move is None or not _moves_channels(move, to_end=True):
            return False
        layer = move.inputs[0].behind(passing | {"BatchNormalization", "Resize"}).node
        return layer is not None and layer.op in ("Conv", "ConvTranspose")
    readers = users(graph.walk())

    def next_nodes(y: Tensor) -> list[Node]:
        while readers[y] and readers[y][0].op in passing:
            y = readers[y][0].output
        return readers[y]

    firsts = (node for x in graph.inputs if x.name == name for node in next_nodes(x))
    moves = [node for node in firsts if _moves_channels(node, to_end=False)]
    return any(node.op == "Conv" for move in moves for node in next_nodes(move.output))


def _moves_channels(node: Node, to_end: bool) -> bool:
    perm = tuple(node.attrs.get("perm", ())) if node.op == "Transpose" else ()
    last = len(perm) - 1
    return perm == ((0, *range(2, last + 1), 1) if to_end else (0, last, *range(1, last)))


class Retyping(Legalizer):
    """Gives other dtypes to inputs and outputs, by casts at the border."""

    def __init__(self, module: Module, job: Request, wanted: Mapping[str, DType]) -> None:
        super().__init__(module, job)
        require_names(wanted, _ends(module.graph), "input or output")
        self.wanted = wanted

    def from_border(self, name: str, x: Tensor, dtype: DType) -> Tensor:
        return self.retyper.back(x, dtype)

    def to_border(self, name: str, y: Tensor, dtype: DType) -> Tensor:
        return self.retyper.forth(y, dtype)

    def rebuild(self, graph: Graph, mapping: dict[Tensor, Tensor] | None = None) -> Graph:
        mapping = self.adopt_inputs(graph)
        for old, new in mapping.items():
            if (dtype := self.wanted.get(str(old.name))) is not None and dtype != old.dtype:
                new.known_dtype, new.declared = dtype, _with_dtype(old.declared, dtype)
                new.default = None if old.default is None else saturated(old.default, dtype)
                new.value, mapping[old] = None, self.from_border(str(old.name), new, old.dtype)
        outputs = []
        for (name, _, declared), y in zip(graph.outputs, self.replay(graph, mapping)):
            if (dtype := self.wanted.get(str(name))) is not None:
                y, declared = self.to_border(str(name), y, dtype), _with_dtype(declared, dtype)
            outputs.append(Output(name, y, declared))
        return self.finish(outputs, graph)


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """It edits the tensors, so the graph must be fresh from a pass."""
    ends = list(dict.fromkeys(_ends(graph)))
    require_names(names, ends, "input or output")
    new = [names.get(name, name) for name in ends]
    if "" in new:
        raise LegatoError("a name cannot be empty")
    for name in new:
        if new.count(name) > 1:
            raise LegatoError(f"two inputs or outputs would be named '{name}'")
    taken, changes = {*graph.by_name(), *new}, dict(names)
    for name in graph.by_name().keys() & set(new) - set(ends):  # an inner tensor gives way
        changes[name] = fresh_name(f"{name}_inner", taken)
    for x in graph.tensors():
        x.name = changes.get(str(x.name), x.name)
    header = copy.deepcopy(graph.header)
    for note in header.quantization_annotation if header else ():
        note.tensor_name = changes.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = changes.get(entry.value, entry.value)
    outputs = [y._replace(name=changes.get(str(y.name), y.name)) for y in graph.outputs]
    return replace(graph, outputs=outputs, header=header)
