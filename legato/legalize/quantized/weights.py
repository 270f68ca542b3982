"""Stored codes: they keep their width, stay next to their readers, and have one meaning each."""

import contextlib
from collections.abc import Collection, Hashable

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Graph, Module, Node, Tensor, dtypes, inference, lineage, traits, users
from legato.ir.emitter import array_key
from legato.legalize.legality import TargetBuilder
from legato.legalize.quantized.evaluation import Evaluator, fixed_value, makers
from legato.legalize.quantized.grids import DEQUANTIZE
from legato.legalize.quantized.patches import Patch
from legato.legalize.targets.operands import is_derived
from legato.quantized.codes import is_integer, limits
from legato.quantized.operands import weight_counts

_SCALING = {"Div", "Mul"}


def holds_codes(x: Tensor) -> bool:
    """Whether it is a large array of narrow numbers, which anything folded from it would widen."""
    if x.value is None or x.value.size <= inference.SMALL or x.dtype == dtypes.BOOL:
        return False
    return x.dtype.itemsize <= (2 if is_integer(x.dtype) else 1)


def decodes(node: Node) -> bool:
    """Whether one of its operands is such codes, or is computed from them before any run."""
    derived = [x for x in node.reads() if is_derived(x)]
    read = (y for x in derived for maker in makers(x) for y in maker.reads())
    return any(map(holds_codes, (*derived, *read)))


def stored_bytes(graph: Graph) -> int:
    arrays = (x.stored for each in graph.graphs() for x in each.tensors())
    return sum(_bytes(array) for array in arrays if array is not None and array.dtype != object)


def _bytes(array: np.ndarray) -> int:
    """In a file, which packs the types of 2 and 4 bits."""
    name = array.dtype.name
    bits = 2 if name.endswith("int2") else 4 if name.endswith(("int4", "e2m1fn")) else 0
    return -(-array.size * bits // 8) if bits else array.nbytes


def has_quantized_weights(graph: Graph) -> bool:
    stored = (x for each in graph.graphs() for x in each.tensors() if x.is_stored)
    return any(map(holds_codes, stored)) or bool(weight_counts(graph))


def keep_apart(g: TargetBuilder, graph: Graph) -> None:
    """Codes that are read with different scales get a copy for each.

    NPU toolchains attach the scale to the stored tensor, and take the first that they meet.
    """
    copies: dict[Tensor, dict[Hashable, Tensor]] = {}
    for node in graph.walk():
        if node.op in DEQUANTIZE and (codes := node.inputs[0]).is_stored:
            parameters = (x if x is None or x.value is None else x.value for x in node.inputs[1:])
            keys = (array_key(p) if isinstance(p, np.ndarray) else p for p in parameters)
            meaning = *keys, node.attrs.get("axis", 1)
            known = copies.setdefault(codes, {meaning: codes})
            if meaning not in known:
                known[meaning] = g.initializer(None, codes.numpy())
                graph.initializers.append(known[meaning])
            node.inputs = (known[meaning], *node.inputs[1:])


def moves_into_codes(
    g: TargetBuilder, graph: Graph, fixed: set[Tensor], origins: Collection[str]
) -> dict[Node, list[Node]]:
    """For each new node that moves or scales a dequantized weight, that weight stored so."""
    readers, changes = users(graph.nodes), {}
    for node in graph.nodes:
        if node.origin not in origins or not fixed.issuperset(node.results()):
            continue
        patch = Patch(g, node.origin)
        is_last = any(not fixed.issuperset(r.results()) for y in node.results() for r in readers[y])
        with contextlib.suppress(UnsupportedError):
            if is_last and node.op in traits.MOVES | _SCALING:
                for y in node.results():
                    _store(patch, y, origins)
                changes[node] = patch
    return {node: patch.linked() for node, patch in changes.items()}


def _store(patch: Patch, y: Tensor, origins: Collection[str]) -> None:
    """The scales and zero points take the same way as the weights, which tells their new axis."""
    nodes, module = makers(y, DEQUANTIZE), patch.g.module
    sources = [node for node in nodes if node.op in DEQUANTIZE]
    steps = [node for node in nodes if node not in sources]
    kinds = {node.inputs[0].dtype for node in sources}
    are_plain = all(node.op in traits.MOVES | _SCALING and node.origin in origins for node in steps)
    if len(kinds) != 1 or not are_plain or y.dtype != dtypes.FLOAT32:
        raise UnsupportedError("it is no quantized weight")
    dtype = kinds.pop()
    ends = [node.output for node in sources]
    parts = [dict(zip(ends, arrays)) for arrays in zip(*(_parts(module, n) for n in sources))]
    evaluate = Evaluator(module, steps, parts[0])
    value, scales, offsets = (evaluate(given)[y] for given in parts)
    axis, scale = _by_channel(scales)
    zero = np.rint(_at_largest(offsets, scales, axis) / scale)
    with np.errstate(all="ignore"):
        codes = np.rint(value.astype(np.float64) / scale) + zero
    low, high = limits(dtype)
    is_within = all(((low <= each) & (each <= high)).all() for each in (codes, zero))
    if not is_within or not np.allclose((codes - zero) * scale, value, 1e-6, 0):
        raise UnsupportedError("its codes would change")
    stored = sources[0].inputs[0]
    codes = lineage.derived(np.array(codes.astype(np.int64), dtype, order="C"), stored.value)
    zeros = np.squeeze(zero).astype(np.int64).astype(dtype)
    patch.decoded(codes, np.squeeze(scale), zeros, axis, stored.name or "")
    patch.nodes[-1].outputs = (y,)


def _parts(module: Module, node: Node) -> list[np.ndarray]:
    """For each element of a DequantizeLinear's result: its value, scale, and zero point's share."""
    if node.attrs.get("block_size") or not is_integer(node.inputs[0].dtype):
        raise UnsupportedError("it has no scale for each channel")
    codes, *parameters = (fixed_value(module, x) for x in node.reads())
    axis = node.attrs.get("axis", 1) % max(codes.ndim, 1)
    shape = [-1 if each == axis else 1 for each in range(codes.ndim)]
    scale, zero = (p.astype(np.float32).reshape(shape) for p in (*parameters, np.zeros(1))[:2])
    arrays = (codes.astype(np.float32) - zero) * scale, scale, zero * scale
    return [np.broadcast_to(array, codes.shape) for array in arrays]


def _by_channel(scales: np.ndarray) -> tuple[int | None, np.ndarray]:
    """The axis along which they differ, if any, and their values. Padding has the scale 0."""
    for axis in (None, *range(scales.ndim)) if scales.size else ():
        largest = _at_largest(scales, scales, axis)
        if ((scales == largest) | (scales == 0)).all() and (largest > 0).all():
            return axis, largest
    raise UnsupportedError("its scales would not run along one axis")


def _at_largest(array: np.ndarray, scales: np.ndarray, axis: int | None) -> np.ndarray:
    """For each channel, the element whose scale is largest, shaped to broadcast."""
    if axis is None:
        return np.asarray(array.flat[scales.argmax()])
    rows, of_scales = (np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in (array, scales))
    picked = rows[np.arange(len(rows)), of_scales.argmax(1)]
    return picked.reshape(-1, *[1] * (array.ndim - axis - 1))
