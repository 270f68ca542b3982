"""What a target asks of a whole file: its inputs and outputs, and declared shapes."""

import copy
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx

from legato.errors import UnsupportedError, warn
from legato.frontends import writer
from legato.ir import DType, Graph, Module, Node, Output, Tensor, dtypes, traits
from legato.legalize.narrowing import Widths
from legato.legalize.retyping import saturated
from legato.legalize.targets.operands import is_derived
from legato.legalize.targets.target import Target
from legato.lowerings.lowerer import Lowerer
from legato.messages import shell_word, some

CAST_LIKE_OPSET = 15
_RESHAPING = traits.RESHAPES | {"Flatten"}


def dim_flags(graph: Graph) -> str:
    """The flags that would fix every size of the inputs."""
    names = [
        str(n) if n.symbol and n.symbol.kind == "name" else f"{x.name}:{axis}"
        for x in graph.inputs
        for axis, n in enumerate(x.known_shape or ())
        if not isinstance(n, int)
    ]
    return " ".join(f"--dim {shell_word(f'{name}=N')}" for name in dict.fromkeys(names))


def misfit_ends(graph: Graph, target: Target) -> list[str]:
    """What is wrong with the inputs and outputs, which no rewrite can change."""
    ends = [("input", x.name, x) for x in graph.inputs]
    ends += [("output", y.name, y.tensor) for y in graph.outputs]
    misfits = ((role, name, target.misfit(x)) for role, name, x in ends)
    return [f"{role} '{name}' has {what}" for role, name, what in misfits if what]


def with_defaults_stored(module: Module, names: Container[str | None]) -> Module:
    """With initializers in place of these inputs, which have defaults."""
    graph = module.graph
    twins = {
        x: Tensor.holding(x.default, x.name)
        for x in graph.inputs
        if x.default is not None and x.name in names
    }
    if not twins:
        return module
    listed = some([f"'{x.name}'" for x in twins])
    warn(f"what was both stored and listed as an input is now only stored: {listed}")
    inputs = [x for x in graph.inputs if x not in twins]
    initializers = [*graph.initializers, *twins.values()]
    graph = replace(graph.substituted(twins), inputs=inputs, initializers=initializers)
    return replace(module, graph=graph)


def listed_settings(nodes: Iterable[Node]) -> set[str | None]:
    """Their shapes, axes and the like that have a value, but that old exporters list as inputs."""
    operands = (x for node in nodes for x in node.inputs[1:] if x is not None)
    return {x.name for x in operands if x.default is not None and x.dtype == dtypes.INT64}


def _nearest_dtype(name: str | None, dtype: DType, choices: frozenset[DType]) -> DType:
    """One of the same kind if there is one: the narrowest that holds it, or else the widest."""
    numbers = sorted(choices - {dtypes.BOOL} & dtypes.ORDINARY, key=lambda d: (d.itemsize, d.name))
    alike = [d for d in numbers if (d in dtypes.FLOATS) == (dtype in dtypes.FLOATS)]
    if dtype not in dtypes.ORDINARY or not (alike or (numbers and dtype not in dtypes.FLOATS)):
        kind = "strings" if dtype.kind == "O" else dtype
        raise UnsupportedError(f"'{name}': none of the target's io_dtypes can stand for {kind}")
    holding = (d for d in alike or numbers if np.can_cast(dtype, d))
    return next(holding, (alike or numbers)[-1])


def with_io_dtypes(module: Module, target: Target, only: Container[str] | None = None) -> Module:
    """With casts at the inputs and outputs whose dtype the target lacks, or at `only` those."""
    graph, choices = module.graph, target.io_dtypes
    if not choices:
        return module
    typed = _Copier(module).rebuild(graph)
    ends = {x.name: x for x in typed.inputs} | {y.name: y.tensor for y in typed.outputs}
    changes = {
        name: _nearest_dtype(name, x.dtype, choices)
        for name, x in ends.items()
        if x.known_dtype is not None and x.dtype not in choices and (only is None or name in only)
    }
    if not changes:
        return module
    widths = Widths(module)
    for name, narrow in changes.items():
        if cause := widths.objection_at_end(str(name), wide := ends[name].dtype, narrow):
            raise UnsupportedError(f"the target cannot take '{name}' as {wide}, and {cause}")
    if only is None:
        said = (f"'{name}' is {new}, not {ends[name].dtype}" for name, new in changes.items())
        warn(f"the target's inputs and outputs have few dtypes, so {', '.join(said)}")
    g = _Copier(module)
    mapping = g.adopt_inputs(graph)
    for old, new in mapping.items():
        if (dtype := changes.get(old.name)) is not None:
            new.known_dtype, new.declared = dtype, _redeclared(old.declared, dtype)
            new.default = None if old.default is None else saturated(old.default, dtype)
            new.value, mapping[old] = None, new.astype(old.dtype)
    outputs = []
    for (name, _, declared), y in zip(graph.outputs, g.replay(graph, mapping)):
        if (dtype := changes.get(name)) is not None:
            y, declared = y.astype(dtype), _redeclared(declared, dtype)
        outputs.append(Output(name, y, declared))
    return replace(module, graph=g.finish(outputs, graph))


def scalar_inputs(graph: Graph) -> list[str]:
    return [str(x.name) for x in graph.inputs if x.known_shape == () and x.default is None]


def with_vector_inputs(module: Module, names: Collection[str]) -> Module:
    """With the shape [1] for these inputs, which are scalars."""
    if not names:
        return module
    graph, g = module.graph, _Copier(module)
    mapping = g.adopt_inputs(graph)
    for old, new in mapping.items():
        if old.name in names and old in graph.inputs:
            new.known_shape, new.declared, new.content = (1,), None, None
            mapping[old] = g.op("Reshape", new, g.const([], np.int64))
    results = g.replay(graph, mapping)
    outputs = [y._replace(tensor=result) for y, result in zip(graph.outputs, results)]
    return replace(module, graph=g.finish(outputs, graph))


def fed_as(x: Tensor, given: np.ndarray) -> np.ndarray:
    """What the source is fed, for an input to which a target has given another type."""
    given = given.reshape(1) if (given.shape, x.known_shape) == ((), (1,)) else given
    return given if given.dtype == x.known_dtype else saturated(given, x.dtype)


class _Copier(Lowerer):
    verbatim = True

    def refuses(self, node: Node) -> str | None:
        return None


def _redeclared(declared: onnx.ValueInfoProto | None, dtype: DType) -> onnx.ValueInfoProto | None:
    """A copy of a tensor's declaration, with another dtype."""
    if (info := copy.deepcopy(declared)) is not None and info.type.HasField("tensor_type"):
        info.type.tensor_type.elem_type = dtypes.to_onnx(dtype)
    return info


def outputs_of_kind(graph: Graph, kind: str) -> set[Tensor]:
    """Those that a word of a target's `cast_outputs` names."""
    made = {y for _, y, _ in graph.outputs if y.node is not None and y.known_dtype is not None}
    if kind == "int64":
        return {y for y in made if y.dtype == dtypes.INT64 and not _is_cast_like(y)}
    if kind == "carried":
        loops = (node for node in graph.nodes if node.op == "Loop")
        return made & {y for loop in loops for y in loop.outputs[: len(loop.inputs[2:])]}
    if kind == "captured":
        bodies = (body for node in graph.nodes for body in node.subgraphs())
        return made & {x for body in bodies for x in body.captures()}
    if kind == "clipped":
        clips = [node for node in graph.nodes if node.op in ("Clip", "Relu")]
        moved = {node.output for node in clips if _source_op(node.inputs[0]) in _RESHAPING}
        return {y for y in made & (moved | {node.inputs[0] for node in clips}) if y.is_float}
    read = {x for node in graph.nodes for x in node.reads()}
    sources = _RESHAPING | {"Gemm", "MatMul"}  # which an engine may make a Conv between reshapes
    return {y for y in made & read if y.dtype.kind in "fi" and _source_op(y) in sources}


def _source_op(y: Tensor) -> str | None:
    """The op that makes a tensor, behind elementwise functions of that result and of weights."""
    while y.node is not None and y.node.op in traits.ELEMENTWISE - traits.CASTS:
        computed = {x for x in y.node.reads() if not is_derived(x)}
        if len(computed) != 1:
            break
        (y,) = computed
    return None if y.node is None else y.node.op


def _is_cast_like(y: Tensor) -> bool:
    node = y.made_by("CastLike")
    return node is not None and node.inputs[1].is_stored


def with_cast_outputs(graph: Graph, kinds: Collection[str], opset: int) -> Graph:
    """With a cast that changes no value before each output that an engine would mishandle."""
    plain = (y for kind in kinds if kind != "int64" for y in outputs_of_kind(graph, kind))
    casts: dict[Tensor, DType | Tensor] = {y: y.dtype for y in plain}
    if "int64" in kinds and needs_cast_like(graph):
        if opset < CAST_LIKE_OPSET:
            warn(f"the target's int64 results need a CastLike, and so --opset {CAST_LIKE_OPSET}")
        else:
            zero = Tensor.holding(np.zeros((), dtypes.INT64))
            for node in _casts_of_data(graph):
                node.op, node.inputs, node.attrs = "CastLike", (node.inputs[0], zero), {}
                node.proto = node.proto_without_attributes()
            casts |= dict.fromkeys(outputs_of_kind(graph, "int64"), zero)
            graph = replace(graph, initializers=[*graph.initializers, zero])
    return with_casts(graph, casts, opset)


def needs_cast_like(graph: Graph) -> bool:
    """Whether it has data that an engine would take for sizes, were they not cast like a tensor."""
    return bool(outputs_of_kind(graph, "int64") or _casts_of_data(graph))


def _casts_of_data(graph: Graph) -> list[Node]:
    """The Casts to int64 of what follows from the inputs' values or a Range, and is no size."""
    data = {x for x in graph.inputs if x.value is None}
    for node in graph.nodes:
        reads_data = node.op not in traits.SIZE_READERS and not data.isdisjoint(node.reads())
        if reads_data or node.op == "Range":
            data.update(node.results())
    casts = (node for node in graph.nodes if node.op == "Cast" and node.inputs[0] in data)
    return [node for node in casts if node.output.known_dtype == dtypes.INT64]


def with_casts(graph: Graph, casts: Mapping[Tensor, DType | Tensor], opset: int) -> Graph:
    """With some outputs cast to a dtype, or like a tensor."""
    nodes, outputs = list(graph.nodes), []
    for output in graph.outputs:
        if (to := casts.get(x := output.tensor)) is not None:
            y, origin = Tensor(x.dtype, x.known_shape), f"{output.name}/cast"
            if isinstance(to, Tensor):
                y.node = Node("CastLike", (x, to), {}, (y,), opset, origin=origin)
            else:
                y.known_dtype = to
                y.node = Node("Cast", (x,), {"to": dtypes.to_onnx(to)}, (y,), opset, origin=origin)
            nodes.append(y.node)
            output = output._replace(tensor=y)
        outputs.append(output)
    return replace(graph, nodes=nodes, outputs=outputs)


def with_a_node(graph: Graph, opset: int) -> Graph:
    """One that nothing reads, if the outputs are the inputs: MNN refuses a graph without any."""
    if graph.nodes or not all(y.tensor in graph.inputs for y in graph.outputs) or not graph.inputs:
        return graph
    x = graph.inputs[0]
    y = Tensor(x.known_dtype, x.known_shape)
    y.node = Node("Identity", (x,), {}, (y,), opset, origin=f"{x.name}/idle")
    return replace(graph, nodes=[y.node])


def declare_shapes(graph: Graph) -> None:
    """Give `value_info` to every tensor whose shape is fixed."""
    for each in graph.graphs():
        for y in (y for node in each.nodes for y in node.results() if y.is_static):
            y.declared = writer.value_info("", y)
        each.outputs = [
            y._replace(declared=None) if y.tensor.is_static else y for y in each.outputs
        ]


def declared_symbolic(graph: Graph) -> list[Tensor]:
    """The results that have `value_info` and no fixed shape."""
    results = (y for node in graph.walk() for y in node.results())
    return [y for y in results if y.declared is not None and not y.is_static]
