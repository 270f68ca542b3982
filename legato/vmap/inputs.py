"""`--vmap`: some inputs and every output get a new first axis."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import onnx

from legato.errors import UnsupportedError
from legato.ir import Module, Output, dims
from legato.ir.feeds import require_known
from legato.lowerings.lowerer import Lowerer, without_lists
from legato.vmap.mapper import Mapper
from legato.vmap.rules import Sampled


def with_samples(module: Module, names: Sequence[str]) -> Module:
    require_known("input", names, {str(x.name): x for x in module.graph.inputs})
    graph, axis = without_lists(module).graph, _free_name(module)
    g, count, given = Lowerer(module), dims.named(axis), {}
    for old in graph.inputs:
        if old.name not in names:
            given[old] = Sampled(g.adopt_inputs(replace(graph, inputs=[old]))[old], False)
            continue
        if old.known_dtype is None or old.known_shape is None:
            raise UnsupportedError(f"--vmap needs '{old.name}' to be a tensor of a known rank")
        given[old] = Sampled(g.input(old.name, old.dtype, (count, *old.shape)), True)
        given[old].tensor.declared = _with_first_axis(old.declared, axis)
    results = Mapper(g, count).whole(graph, given)
    outputs = [
        Output(old.name, y, _with_first_axis(old.declared, axis))
        for old, y in zip(graph.outputs, results)
    ]
    return replace(module, graph=g.finish(outputs, graph))


def _free_name(module: Module) -> str:
    graph = module.graph
    ends = [x.declared for x in graph.inputs] + [y.declared for y in graph.outputs]
    declared = filter(None, ends)
    taken = {dim.dim_param for info in declared for dim in info.type.tensor_type.shape.dim}
    names = ["batch", "samples", *(f"samples_{n}" for n in range(2, 2 + len(taken)))]
    return next(name for name in names if name not in taken)


def _with_first_axis(declared: onnx.ValueInfoProto | None, name: str) -> onnx.ValueInfoProto | None:
    if declared is None or not declared.type.tensor_type.HasField("shape"):
        return declared
    info = copy.deepcopy(declared)
    info.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_param=name))
    return info
