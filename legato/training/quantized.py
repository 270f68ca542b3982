"""A trainable twin of a quantized model, which computes what the written file will.

Its products take floats. Activations and the float32 copies of the trained weights are rounded on
the way forward, and gradients pass straight through the rounding.
"""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from legato.autodiff.rules.quantization import STRAIGHT_THROUGH
from legato.convert.dequantizing import Dequantizer
from legato.errors import UnsupportedError
from legato.ir import Module, Node, Tensor, needed, traits
from legato.ir.dtypes import FLOAT32
from legato.lowerings.rules.quantization import dynamic_quantize_linear
from legato.quantized import linear
from legato.quantized.codes import Code, is_integer
from legato.quantized.operands import QuantizedTensor, quantized_operands


def with_copies(
    module: Module, trained: Container[str], seed: int
) -> tuple[Module, dict[str, Code]]:
    """Each copy has the name of its weight. One whose format has no way back gets none."""
    g = _Trainable(module, trained, seed)
    graph = g.rebuild(module.graph)
    used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
    for x in (x for x in used if x.name in g.codes and not x.is_float):
        remedy = "--freeze it, or `legato convert --dequantize` first"
        raise UnsupportedError(f"'{x.name}' is also read as plain integers; {remedy}")
    graph.inputs = [x for x in graph.inputs if x.name not in g.codes]
    return replace(module, graph=graph), g.codes


class _Trainable(Dequantizer):
    def __init__(self, module: Module, trained: Container[str], seed: int) -> None:
        super().__init__(module)
        self.trained, self.seed = trained, seed
        self.codes: dict[str, Code] = {}
        self._copies: dict[str, Tensor] = {}
        self._keeps = False  # whether the node that is being emitted stays as it is
        self._rules["DynamicQuantizeLinear"] = self._dynamic

    def refuses(self, node: Node) -> str | None:
        """A packed weight that is frozen stays packed."""
        packed = [q.codes for q in quantized_operands(node) if q.is_packed]
        if self._keeps or (packed and not any(map(self._trains, packed))):
            return None
        return super().refuses(node)

    def _trains(self, q: Tensor) -> bool:
        q = q.behind(traits.RESHAPES)
        return q.name in self.trained and q.stored is not None and is_integer(q.stored.dtype)

    def _kept(self, op: str, *inputs: Tensor | None, **attrs: int) -> Tensor:
        self._keeps = True
        try:
            return self.op(op, *inputs, **attrs)
        finally:
            self._keeps = False

    def real(self, q: Tensor, scale: Tensor, zero: Tensor | None, **layout: int) -> Tensor:
        is_unscaled = scale is self.const(1.0)
        if self._trains(q) and not is_unscaled:
            return self._rounded_copy(q, linear.code(self, q, scale, zero, **layout))
        maker = q.node
        if maker is not None and maker.op in traits.MOVES | {"MaxPool", "Resize"}:
            return super().real(q, scale, zero, **layout)  # which comes back here for its input
        if zero is not None and zero.dtype != q.dtype:
            return linear.decode(self, q, scale.astype(FLOAT32), zero, **layout)
        return self._kept("DequantizeLinear", q, scale.astype(FLOAT32), zero, **layout)

    def _dynamic(self, node: Node) -> list[Tensor]:
        """The range follows the batch, but is not learned from."""
        x = node.inputs[0]
        _, scale, zero = dynamic_quantize_linear(self, self.stop_gradient(x))
        return [self.op("QuantizeLinear", x, scale, zero), scale, zero]

    def unpacked(self, q: QuantizedTensor) -> Tensor:
        if (code := q.code(self)) is None:
            return super().unpacked(q)
        *rows, width = q.scheme.shape(code.stored.reshape(q.codes.static_shape), **q.layout)
        padded = self._rounded_copy(q.codes, code).reshape(*rows, -1)
        return self.narrow(padded, -1, 0, width)

    def _rounded_copy(self, q: Tensor, code: Code) -> Tensor:
        name = str(q.behind(traits.RESHAPES).name)
        if name not in self.codes:
            self.codes[name] = code
            self._copies[name] = self.initializer(name, code.copy(name, self.seed))
        elif not np.array_equal(code.scale, self.codes[name].scale):
            raise UnsupportedError(f"'{name}' is read with two different scales; --freeze it")
        code, copy = self.codes[name], self._copies[name]
        low, high = (self.const(bound - code.zero, FLOAT32) for bound in code.bounds)
        steps = self.round(self.stop_gradient(copy) / self.const(code.step))
        rounded = self.minimum(self.maximum(steps, low), high) * self.const(code.scale)
        return self.op(STRAIGHT_THROUGH, rounded, copy)
