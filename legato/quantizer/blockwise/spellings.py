"""The ways to write a matrix of codes as nodes, and which of them a target takes."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Graph, Module, Node, Output, Tensor, dtypes
from legato.legalize.driver import legalized
from legato.legalize.targets.target import Target
from legato.quantized.bits import packed_array
from legato.quantized.formats import FORMATS
from legato.quantizer.blockwise.grids import BlockCodes, Levels
from legato.quantizer.rewrite import Draft

_MICROSOFT = "com.microsoft"
_TABLE_BLOCKS = (128, 64, 32)
# It lets a product round its input to bytes. Otherwise onnxruntime decodes a whole matrix of 8 bits
# in each run, and a token takes many times as long as in the float model.
_IN_BYTES = {"accuracy_level": 4}


class Packed:
    """For onnxruntime's MatMulNBits and GatherBlockQuantized, which share their codes.

    OpenVINO wants the operands of both stored, and onnxruntime in exactly these shapes. So each
    has its own scales.
    """

    def __init__(self, matrix: BlockCodes, levels: Levels, name: str | None) -> None:
        self._width, self._depth = matrix.codes.shape
        self._layout: dict[str, Any] = {"bits": levels.bits, "block_size": levels.block_size}
        whole = _whole_blocks(matrix.codes, levels.block_size)
        blocks, self._whole_depth = whole.reshape(*matrix.scales.shape, -1), whole.shape[1]
        self._codes = Draft.stored(packed_array(blocks, levels.bits), name)
        self._parameters = [Draft.stored(matrix.scales, name and f"{name}_scales")]
        self._lookup_scales = Draft.stored(
            matrix.scales[..., None], name and f"{name}_lookup_scales"
        )
        if not levels.is_symmetric:
            zeros = packed_array(matrix.zeros, levels.bits)
            self._parameters.append(Draft.stored(zeros, name and f"{name}_zero_points"))

    def multiply(self, draft: Draft, node: Node, x: Tensor) -> None:
        layout = self._layout | {"K": self._depth, "N": self._width}
        if layout["bits"] == 8:
            layout |= _IN_BYTES
        y = draft.op(f"{_MICROSOFT}::MatMulNBits", x, self._codes, *self._parameters, **layout)
        draft.nodes[-1].name = node.name
        y = _times(draft, y, node.attrs.get("alpha", 1))
        if (bias := node.input(2)) is not None:
            draft.op("Add", y, _times(draft, bias, node.attrs.get("beta", 1)))
        draft.nodes[-1].outputs = node.outputs

    def look_up(self, draft: Draft, node: Node) -> None:
        indices = node.inputs[1]
        operands = self._codes, indices, self._lookup_scales
        blocks = draft.op(
            f"{_MICROSOFT}::GatherBlockQuantized", *operands, quantize_axis=2, **self._layout
        )
        draft.nodes[-1].name = node.name
        shape = draft.op("Concat", draft.op("Shape", indices), [self._whole_depth], axis=0)
        rows = draft.op("Reshape", blocks, shape, allowzero=1)
        if self._depth < self._whole_depth:
            draft.op("Slice", rows, *np.array([[0], [self._depth], [-1]]))
        draft.nodes[-1].outputs = node.outputs


def _whole_blocks(codes: np.ndarray, block_size: int) -> np.ndarray:
    return np.pad(codes, [(0, 0), (0, -codes.shape[1] % block_size)])


def _times(draft: Draft, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else draft.op("Mul", x, np.float32(factor))


class Blocked:
    """For DequantizeLinear, as (depth, width). Symmetric codes are signed, with no zero point.

    Many engines take only whole blocks, so the layer's input is padded to those.
    """

    def __init__(self, matrix: BlockCodes, levels: Levels, name: str | None) -> None:
        codes = _whole_blocks(matrix.codes, levels.block_size)
        self._block_size, self._padding = levels.block_size, codes.shape[1] - matrix.codes.shape[1]
        arrays = {"": codes.astype(ml_dtypes.uint4), "_scales": matrix.scales}
        if levels.is_symmetric:
            arrays[""] = (codes.astype(np.int8) - 8).astype(ml_dtypes.int4)
        else:
            arrays["_zero_points"] = matrix.zeros.astype(ml_dtypes.uint4)
        self._operands = [Draft.stored(x.T, name and name + end) for end, x in arrays.items()]

    def multiply(self, draft: Draft, node: Node, x: Tensor) -> None:
        w = draft.op("DequantizeLinear", *self._operands, axis=0, block_size=self._block_size)
        if self._padding:
            x = draft.op("Pad", x, [0, self._padding], None, [-1])
        _product(draft, node, x, w)

    def look_up(self, draft: Draft, node: Node) -> None:
        raise AssertionError("a table has 8 bits")


class ByRow:
    """A table of signed bytes for DequantizeLinear, each row of which is one block."""

    def __init__(self, matrix: BlockCodes, levels: Levels, name: str | None) -> None:
        codes = Draft.stored((matrix.codes ^ 0x80).view(np.int8), name)
        self._operands = codes, Draft.stored(matrix.scales[:, 0], name and f"{name}_scales")

    def multiply(self, draft: Draft, node: Node, x: Tensor) -> None:
        table = draft.op("DequantizeLinear", *self._operands, axis=0)
        _product(draft, node, x, draft.op("Transpose", table, perm=(1, 0)))

    def look_up(self, draft: Draft, node: Node) -> None:
        draft.again(node, [draft.op("DequantizeLinear", *self._operands, axis=0), node.inputs[1]])


def _product(draft: Draft, node: Node, x: Tensor, w: Tensor) -> None:
    attrs = {name: value for name, value in node.attrs.items() if name != "transB"}
    draft.again(node.with_attributes(attrs), [x, w, *node.inputs[2:]])


class Spelling(NamedTuple):
    stored: type[Packed | Blocked | ByRow]
    levels: Levels


def spelling_for(
    module: Module, target: Target, shape: tuple[int, ...], block_size: int, is_table: bool
) -> Spelling | None:
    """The first that the target takes for a matrix (rows, depth), if there is one.

    A tied table has 8 bits: no rounding suits both of its uses, and every token meets it twice.
    """
    if is_table:
        size = next((n for n in _TABLE_BLOCKS if shape[1] % n == 0), _TABLE_BLOCKS[-1])
        spellings = [
            Spelling(Packed, Levels(8, size, is_symmetric=True)),
            Spelling(ByRow, Levels(8, shape[1], is_symmetric=True)),
        ]
    else:
        spellings = [
            Spelling(Packed, Levels(4, block_size, is_symmetric=False)),
            Spelling(Blocked, Levels(4, block_size, is_symmetric=False)),
            Spelling(Blocked, Levels(4, block_size, is_symmetric=True)),
        ]
    return next((s for s in spellings if _is_taken(s, module, target, shape, is_table)), None)


def _is_taken(
    spelling: Spelling, module: Module, target: Target, shape: tuple[int, ...], is_table: bool
) -> bool:
    """Whether a layer of a few such rows keeps its quantized ops when it is legalized."""
    rows = np.random.default_rng(0).standard_normal((16 + shape[0] % 2, shape[1]), np.float32)
    stored = spelling.stored(spelling.levels.rounded(rows), spelling.levels, "w")
    x, ids = Tensor(dtypes.FLOAT32, (2, shape[1]), "x"), Tensor(dtypes.INT64, (2,), "ids")
    product = Node("MatMul", (x, x), {}, (Tensor(name="y"),))
    lookup = Node("Gather", (x, ids), {}, (Tensor(name="rows"),))
    draft = Draft(product)
    stored.multiply(draft, product, x)
    if is_table:
        stored.look_up(draft, lookup)
    outputs = [Output(n.output.name, n.output) for n in [product] + [lookup] * is_table]
    arrays = dict.fromkeys(w for node in draft.nodes for w in node.reads() if w.value is not None)
    trial = replace(module, graph=Graph([x, ids], outputs, draft.nodes, list(arrays)))
    try:
        with warnings.catch_warnings(action="ignore"):
            legal = legalized(trial, target).graph.nodes
    except UnsupportedError:
        return False
    return _formats(legal) == _formats(draft.nodes)


def _formats(nodes: list[Node]) -> set[tuple[str, dtypes.DType]]:
    """Each quantized op, with the dtypes of the arrays that it reads."""
    read = ((node.op, x.stored) for node in nodes if node.op in FORMATS for x in node.inputs)
    return {(op, array.dtype) for op, array in read if array is not None}
