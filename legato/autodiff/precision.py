"""Mixed precision: a step's products in bfloat16, and all else as it was."""

from collections.abc import Sequence
from dataclasses import replace

from legato.autodiff.driver import WATCH
from legato.ir import Module, Node, Tensor, traits
from legato.ir.dtypes import BFLOAT16, FLOAT32
from legato.lowerings.lowerer import Lowerer
from legato.quantized.formats import DEQUANTIZERS

BFLOAT16_OPSET = 22  # the first in which every product takes bfloat16
_VIEWS = traits.RESHAPES | {"Transpose", "Slice", "Identity", WATCH}


def in_bfloat16(module: Module) -> Module:
    return replace(module, graph=_Narrower(module).rebuild(module.graph))


class _Narrower(Lowerer):
    """It takes the products of layers. These stay in float32:

    - products of two batches, as in attention, which are small and feed a softmax;
    - those with neither a weight matrix nor anything trained before them, such as rotary angles;
    - those with a quantized weight, which is narrower already.
    """

    verbatim = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._trained: set[Tensor] = set()

    def attach(self, node: Node) -> None:
        super().attach(node)
        if node.op == WATCH or not self._trained.isdisjoint(node.reads()):
            self._trained.update(node.results())

    def refuses(self, node: Node) -> str | None:
        if node.op not in traits.PRODUCTS or not all(
            x.known_dtype == FLOAT32 for x in node.inputs[:2]
        ):
            return None
        a, b = node.inputs[:2]
        if a.known_shape is None or b.known_shape is None or (node.op == "MatMul" and b.rank > 2):
            return None
        sources = [x.behind(_VIEWS) for x in (a, b)]
        if any(x.node and x.node.op in DEQUANTIZERS for x in sources):
            return None
        is_layer = any(map(_is_matrix, sources)) or not self._trained.isdisjoint((a, b))
        return "it is to be in bfloat16" if is_layer else None

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.is_legacy or node.op == "Gemm":
            return super().lower(node)
        y = self.op(node.op, *map(self._narrowed, node.inputs[:2]), **node.attrs).astype(FLOAT32)
        bias = node.input(2)
        return [y if bias is None else y + self.unsqueeze(bias, range(1, y.rank - 1))]

    def _narrowed(self, x: Tensor) -> Tensor:
        """Cast before it is turned or cut, so that the forward and backward passes share a copy."""
        view = x.node
        if view is None or view.op not in _VIEWS - {WATCH} or view.is_legacy:
            return x.astype(BFLOAT16)
        y = self.op(view.op, self._narrowed(view.inputs[0]), *view.inputs[1:], **view.attrs)
        return self.assume(y, x.shape) if x.known_shape else y


def _is_matrix(x: Tensor) -> bool:
    return x.stored is not None and sum(size > 1 for size in x.stored.shape) > 1
