"""The method that stores the remaining weights as bytes, with a step for each row or channel.

Their ops compute in float. A weight that several nodes read is stored once.
"""

from typing import Any

import numpy as np

from legato.ir import Node, Tensor, dtypes, traits
from legato.quantizer.integer.layers import Weight
from legato.quantizer.integer.saturation import neighbours, safe_steps
from legato.quantizer.rewrite import Draft, Rewrite

_SMALLEST_TABLE, _NARROWEST_TABLE = 4096, 16  # smaller ones save little, and may be no embeddings


def stored_bytes(job: Rewrite) -> None:
    for node in filter(job.is_open, job.module.graph.walk()):
        draft = Draft(node)
        if node.op == "Gather":
            _look_up(job, draft, node)
        else:
            _compute(job, draft, node)
        if draft.nodes:
            job.replace([node], draft)


def _output_axes(node: Node) -> dict[int, int]:
    """For each input that may be a weight, the axis along which it has the op's outputs."""
    if node.op in traits.RECURRENT:
        return {1: 1, 2: 1}
    if node.op == "Gemm":
        return {0: node.attrs.get("transA", 0), 1: 1 - node.attrs.get("transB", 0)}
    return {"Conv": {1: 0}, "ConvTranspose": {1: 1}, "MatMul": {0: -2, 1: -1}}.get(node.op, {})


def weight_axes(job: Rewrite, node: Node) -> dict[int, int | None]:
    """For each input that may be a weight, the axis along which it has steps, if any."""
    is_by_channel = node.op in job.target.scheme.by_channel
    return {index: axis if is_by_channel else None for index, axis in _output_axes(node).items()}


def _compute(job: Rewrite, draft: Draft, node: Node) -> None:
    inputs = list(node.inputs)
    for index, axis in weight_axes(job, node).items():
        if weight := Weight.of(node.input(index)):
            inputs[index] = decoded(job, draft, weight, axis)
    if draft.nodes:
        draft.again(node, inputs)


def table_of(gather: Node) -> Weight | None:
    """The embeddings whose rows it looks up."""
    table = Weight.of(gather.inputs[0])
    if table is None or table.is_transposed or gather.attrs.get("axis", 0) or table.array.ndim != 2:
        return None
    is_large = table.array.size >= _SMALLEST_TABLE and table.array.shape[1] >= _NARROWEST_TABLE
    return table if is_large else None


def _look_up(job: Rewrite, draft: Draft, node: Node) -> None:
    """Rows are decoded after they are gathered, or each run would decode the whole table."""
    if table := table_of(node):
        codes, steps = nearest_codes(job, table, 0, is_multiplied=False)
        indices = node.inputs[1]
        rows = draft.again(node, [codes, indices], outputs=(Tensor(),))
        levels = draft.op("Cast", rows, to=dtypes.to_onnx(dtypes.FLOAT32))
        draft.op("Mul", levels, draft.op("Gather", steps[:, None], indices), into=node.output)


def nearest_codes(
    job: Rewrite, weight: Weight, axis: int | None, is_multiplied: bool = True
) -> tuple[Tensor, np.ndarray]:
    """Its codes, in the layout in which it is stored, and a step for each place along an axis."""
    array = np.asarray(weight.stored.stored)
    if axis is not None:
        axis = 1 - axis % 2 if weight.is_transposed else axis % array.ndim
    if (weight.stored, axis) not in job.shared:
        saturates = is_multiplied and job.target.scheme.saturates
        if axis is None:  # any two weights may be neighbours, so they get 7 bits
            steps = spread = np.asarray(safe_steps(array.ravel(), []) * np.float32(1 + saturates))
        else:
            filters = np.moveaxis(np.moveaxis(array, axis, 0), 1, -1)
            rows = filters.reshape(len(filters), -1)
            pairs = neighbours(rows.shape[1], filters.shape[-1]) if saturates else []
            steps = safe_steps(rows, pairs)
            spread = np.expand_dims(steps, [other for other in range(array.ndim) if other != axis])
        codes = np.rint(array / spread).astype(np.int8)
        job.shared[weight.stored, axis] = Draft.stored(codes, weight.stored.name), steps
    return job.shared[weight.stored, axis]


def decoded(job: Rewrite, draft: Draft, weight: Weight, axis: int | None) -> Tensor:
    codes, steps = nearest_codes(job, weight, axis)
    if weight.is_transposed:
        codes = draft.op("Transpose", codes, perm=(1, 0))
    return dequantized(draft, codes, steps, (axis or 0) % weight.array.ndim)


def dequantized(draft: Draft, codes: Tensor, steps: np.ndarray, axis: int) -> Tensor:
    """With its zero points written out, without which onnxruntime runs a Gemm in float."""
    layout: dict[str, Any] = {"axis": axis} if steps.ndim else {}
    return draft.op("DequantizeLinear", codes, steps, np.zeros(steps.shape, np.int8), **layout)
