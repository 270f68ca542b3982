"""Low-rank updates of linear layers (Hu et al., 2021): `x @ W + x @ A @ B * alpha / rank`."""

import zlib
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from legato.editing.edits import edited
from legato.editing.layers import Layer, Layers
from legato.editing.weights import with_weights
from legato.errors import LegatoError
from legato.ir import Arrays, Module, Node, Output, Tensor, dtypes
from legato.ir.graph import fresh_name

ALPHA = "lora_alpha"  # in the state of a step


@dataclass(frozen=True)
class Adapter:
    """The update of one weight, which several layers may share."""

    layers: list[Layer]
    a: Tensor  # (depth, rank)
    b: Tensor  # (rank, width)
    scale: float
    alpha: Tensor | None = None  # an input by which `scale` is still to be multiplied


def adapters_for(
    module: Module, weights: Container[str], rank: int, alpha: float | None, seed: int
) -> list[Adapter]:
    """For those of the weights that belong to linear layers. Alpha defaults to the rank."""
    layers = [
        layers
        for weight, layers in Layers(module.graph).by_weight().items()
        if str(weight.name) in weights and ".lora_" not in str(weight.name)
    ]
    if not layers:
        kinds = "a MatMul, a Gemm or a quantized form of them, with a weight of its own"
        raise LegatoError(f"--lora finds no linear layer among the chosen weights: {kinds}")
    return make_adapters(module, layers, rank, rank if alpha is None else alpha, seed)


def make_adapters(
    module: Module, chosen: list[list[Layer]], rank: int, alpha: float, seed: int
) -> list[Adapter]:
    """A is initialized as a linear layer of PyTorch's, and B at zero, so the update is zero."""
    taken, adapters = set(module.graph.by_name()), []
    for layers in chosen:
        layer, stem = layers[0], f"{layers[0].weight.name}.lora"
        random = np.random.default_rng([seed % 2**64, zlib.crc32(stem.encode())])
        a = random.uniform(-1, 1, (layer.depth, rank)) / np.sqrt(layer.depth)
        matrices = {"A": a, "B": np.zeros((rank, layer.width))}
        first, second = (
            Tensor.holding(matrix.astype(layer.dtype), fresh_name(f"{stem}_{role}", taken))
            for role, matrix in matrices.items()
        )
        adapters.append(Adapter(layers, first, second, alpha / rank))
    return adapters


def with_branches(module: Module, adapters: list[Adapter]) -> Module:
    """With each update computed beside its layer, and added to the layer's result."""
    if not adapters:
        return module
    grown: dict[Node, list[Node]] = {}
    stored = [x for adapter in adapters for x in (adapter.a, adapter.b)]
    for adapter in adapters:
        for layer in adapter.layers:
            branch = _Branch(layer, adapter)
            grown[layer.last] = branch.nodes
            stored += branch.constants
    return edited(module, {}, grown, stored)


def with_branches_and_alpha(module: Module, adapters: list[Adapter]) -> Module:
    """Alpha is an input with a default, and an output, so that it stays in a step's state."""
    if ALPHA in module.graph.by_name():
        raise LegatoError(f"the name '{ALPHA}' is taken already")
    rank = adapters[0].a.static_shape[1]
    alpha = Tensor(dtypes.FLOAT32, (), ALPHA)
    alpha.default = np.array(adapters[0].scale * rank, np.float32)
    module = with_branches(
        module, [replace(each, scale=1 / rank, alpha=alpha) for each in adapters]
    )
    graph = module.graph
    outputs = [*graph.outputs, Output(f"{ALPHA}_next", alpha)]
    return replace(module, graph=replace(graph, inputs=[*graph.inputs, alpha], outputs=outputs))


def with_updates(module: Module, adapters: list[Adapter], state: Arrays) -> Module:
    """The updates of float weights are merged, and those of quantized ones stay side branches."""
    branches = [adapter for adapter in adapters if adapter.layers[0].is_quantized]
    weights = dict(state)
    for adapter in adapters:
        layer = adapter.layers[0]
        if not layer.is_quantized:
            a, b = (state[str(x.name)] for x in (adapter.a, adapter.b))
            merged = b.T @ (a.T * adapter.scale) if layer.is_transposed else a * adapter.scale @ b
            merged += np.asarray(layer.weight.stored)
            weights[str(layer.weight.name)] = merged
    return with_weights(with_branches(module, branches), weights)


class _Branch:
    """The nodes that take the place of a layer's last. Every opset spells them alike."""

    def __init__(self, layer: Layer, adapter: Adapter) -> None:
        self.layer, self.alpha = layer, adapter.alpha
        self.nodes: list[Node] = []
        self.constants: list[Tensor] = []
        last = layer.last
        if layer.is_fused:
            update = self._op("MatMul", self._scaled(adapter.a, adapter.scale), adapter.b)
            update = self._op("Transpose", update) if layer.is_transposed else update
            inputs = (last.inputs[0], self._op("Add", last.inputs[1], update), *last.inputs[2:])
            self.nodes.append(replace(last, inputs=inputs))
            return
        plain = Tensor()
        self.nodes.append(replace(last, outputs=(plain,)))
        narrow = self._op("MatMul", self._real(layer.x, layer.x_encoding), adapter.a)
        update = self._op("MatMul", self._scaled(narrow, adapter.scale * layer.gain), adapter.b)
        y = self._op("Add", self._real(plain, layer.y_encoding), update)
        if layer.y_encoding:
            self._op("QuantizeLinear", y, *layer.y_encoding)
        self.nodes[-1].outputs = last.outputs

    def _op(self, op: str, *inputs: Tensor, **attrs: int) -> Tensor:
        source = self.layer.node
        name = f"{source.name or source.origin}/lora/{op}_{len(self.nodes)}"
        self.nodes.append(Node(op, inputs, attrs, (Tensor(),), source.opset, name, name))
        return self.nodes[-1].output

    def _real(self, x: Tensor, encoding: tuple[Tensor, ...]) -> Tensor:
        return self._op("DequantizeLinear", x, *encoding) if encoding else x

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        if self.alpha is not None:
            x = self._op(
                "Mul", x, self._op("Cast", self.alpha, to=dtypes.to_onnx(self.layer.dtype))
            )
        if factor == 1:
            return x
        self.constants.append(Tensor.holding(np.array(factor, self.layer.dtype)))
        return self._op("Mul", x, self.constants[-1])
