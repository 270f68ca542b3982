"""Casts that change no value, before the outputs that an engine would otherwise mishandle."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from legato.errors import warn
from legato.ir import Graph, Node, Tensor, dtypes, traits

CAST_LIKE_OPSET = 15
_RESHAPING = traits.RESHAPES | {"Flatten"}


def outputs_of_kind(graph: Graph, kind: str) -> set[Tensor]:
    """Those that a word of a target's `cast_outputs` names."""
    made = {y for _, y, _ in graph.outputs if y.node is not None and y.known_dtype is not None}
    if kind == "int64":
        return {y for y in made if y.dtype == dtypes.INT64 and not _is_cast_like(y)}
    reshaped = {y for node in graph.nodes if node.op in _RESHAPING for y in node.results()}
    read = {x for node in graph.nodes for x in node.reads()}
    return {y for y in made & reshaped & read if y.dtype.kind in "fi"}


def _is_cast_like(y: Tensor) -> bool:
    node = y.made_by("CastLike")
    return node is not None and node.inputs[1].is_stored


def with_cast_outputs(graph: Graph, kinds: Collection[str], opset: int) -> Graph:
    integers, reshaped = (
        outputs_of_kind(graph, kind) if kind in kinds else set() for kind in ("int64", "reshaped")
    )
    if integers and opset < CAST_LIKE_OPSET:
        warn(f"the target's int64 outputs need a CastLike, and so --opset {CAST_LIKE_OPSET}")
        integers = set()
    zero = Tensor.holding(np.zeros((), dtypes.INT64))
    nodes, outputs = list(graph.nodes), []
    for output in graph.outputs:
        if (x := output.tensor) in integers | reshaped:
            y, origin = Tensor(x.dtype, x.known_shape), f"{output.name}/cast"
            if x in integers:
                y.node = Node("CastLike", (x, zero), {}, (y,), opset, origin=origin)
            else:
                to = dtypes.to_onnx(x.dtype)
                y.node = Node("Cast", (x,), {"to": to}, (y,), opset, origin=origin)
            nodes.append(y.node)
            output = output._replace(tensor=y)
        outputs.append(output)
    initializers = [*graph.initializers, zero] if integers else graph.initializers
    return replace(graph, nodes=nodes, outputs=outputs, initializers=initializers)
