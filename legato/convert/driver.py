"""The steps of a conversion, in order."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from legato.convert import precision
from legato.convert.batch import with_free_axes
from legato.convert.folding import simplified, with_sizes, with_weights_apart
from legato.errors import LegatoError, ModelError, UnsupportedError
from legato.ir import Graph, Module, Output, dtypes, schemas
from legato.legalize import registry
from legato.legalize.driver import carry_out, plan
from legato.legalize.lowerer import Lowerer
from legato.legalize.targets.target import BUILT_IN
from legato.messages import suggestion


@dataclass(frozen=True)
class Conversion:
    opset: int | None = None
    dims: Mapping[str, int] | None = None
    free: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    dtype: dtypes.DType | None = None
    io_dtype: bool = False  # whether floating-point inputs and outputs take `dtype` too
    simplify: bool = False


def convert(module: Module, how: Conversion) -> Module:
    if how.dtype is not None and how.dtype not in dtypes.FLOATS:
        raise LegatoError(
            f"cannot convert to {how.dtype}; choose float16, bfloat16, float32 or float64"
        )
    if how.io_dtype and how.dtype is None:
        raise LegatoError("--io-dtype needs --dtype")
    if how.outputs:
        module = replace(module, graph=_cut(module.graph, how.outputs))
    _refuse_unknown_ops(module.graph)
    if how.dtype is None and how == Conversion():  # NumPy takes None to equal float64
        return module
    job = plan(module, BUILT_IN["onnx"], how.opset, only=())
    if module.functions and (how.free or how.dtype is not None):
        module = carry_out(module, replace(job, inlines=True))[0]
    if how.simplify or how.dtype is not None:
        module = replace(module, graph=with_weights_apart(module.graph))
    if how.dims:
        module = with_sizes(module, how.dims)
    if how.free:
        module = with_free_axes(module, how.free)
    if how.simplify:
        module = simplified(module)
    if how.dtype is None:
        return carry_out(module, job)[0]
    module = carry_out(module, job)[0]  # which gives it types
    if how.opset is None and how.dtype == dtypes.BFLOAT16:  # which old opsets lack
        job = replace(job, opset=precision.lowest_opset(module, how.dtype))
    builder = functools.partial(precision.Converter, dtype=how.dtype, io_dtype=how.io_dtype)
    return carry_out(module, job, builder)[0]


def _refuse_unknown_ops(graph: Graph) -> None:
    unknown = [
        f"{node.label}: {Lowerer.lacks_rule(node)}"
        for node in graph.walk()
        if not node.domain and not schemas.schema(node.op) and not registry.rules_for(node.op)
    ]
    if unknown:
        raise UnsupportedError("\n  ".join(unknown))


def _cut(graph: Graph, names: Sequence[str]) -> Graph:
    """With the named tensors as its outputs, and without what they do not need."""
    tensors, outputs = graph.by_name(), {output.name: output for output in graph.outputs}
    for name in names:
        if name not in tensors:
            raise ModelError(f"it has no tensor '{name}'{suggestion(name, tensors)}")
    chosen = [outputs.get(name) or Output(name, tensors[name]) for name in dict.fromkeys(names)]
    cut = replace(graph, outputs=chosen).pruned()
    used = {x for node in cut.nodes for x in node.reads()} | {output.tensor for output in chosen}
    return replace(cut, inputs=[x for x in graph.inputs if x in used])
