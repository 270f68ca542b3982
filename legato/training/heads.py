"""`--head`: pooling and a new last layer, grafted onto the user's graph at its own opset."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.autodiff.losses import unit_length
from legato.editing.edits import edited
from legato.editing.layers import Layers
from legato.errors import LegatoError
from legato.inputs.tokens import TokenInputs
from legato.ir import Builder, Graph, Module, Node, Output, Tensor, dims, dtypes, needed, traits
from legato.ir.graph import fresh_name
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.target_file import find_target
from legato.lowerings.lowerer import Lowerer
from legato.quantized.formats import ROUNDING, computing
from legato.training.options import Adaptation
from legato.training.programs import Typed

OUTPUTS = {"classify": "logits", "regress": "prediction", "embed": "embedding"}
_ACTIVATIONS = traits.SCORINGS | computing(*traits.SCORINGS)
_AFTER_LAST_LAYER = traits.RESHAPES | ROUNDING | _ACTIVATIONS | {"Cast", "Flatten", "Identity"}


class _Features(NamedTuple):
    x: Tensor
    replaced: Node | None = None  # the layer that read them
    encoding: tuple[Tensor, ...] = ()  # the scale and the zero point, if they are integers


def at_opset(module: Module, opset: int) -> Module:
    return carry_out(module, plan(module, find_target("onnx"), opset))[0]


def attachment(model: Typed, features: str | None) -> Tensor:
    """The typed tensor that a head would read."""
    return model.twins[_find_features(model, features).x]


def with_head(model: Typed, how: Adaptation, width: int, seed: int) -> tuple[Module, str]:
    """The model with a new first output, and what was done, in words."""
    module = model.module
    features = _find_features(model, how.features)
    kept = module.graph.outputs
    if features.replaced is not None:
        kept = [
            y for y in kept if features.replaced not in needed(module.graph.nodes, [y.tensor])[0]
        ]
    rest = replace(module.graph, outputs=[*kept, Output(None, features.x)]).pruned()
    taken = set(replace(rest, inputs=[x for x in rest.inputs if x.default is None]).by_name())

    g, sources = Lowerer(module), []

    def stand_in(x: Tensor) -> Tensor:
        twin = model.twins[x]
        sources.append(x)
        return g.input(f"operand {len(sources)}", twin.dtype, twin.shape)

    with g.on_behalf_of("head"):
        x = stand_in(features.x)
        if features.encoding:
            x = g.op("DequantizeLinear", x, *map(stand_in, features.encoding))
        is_conv = features.replaced is not None and features.replaced.op == "Conv"
        x = _channels_last(g, x, is_last=features.replaced is not None and not is_conv)
        mask = TokenInputs(module.graph).mask
        is_masked = x.rank == 3 and mask is not None and len(mask.known_shape or ()) == 2
        pooling = f"the {how.pool} of " if x.rank > 2 else ""
        x = _pooled(g, x, how.pool, stand_in(mask) if mask is not None and is_masked else None)
        if how.head == "embed":
            y = unit_length(g, x.astype(dtypes.accumulator(x.dtype))).astype(x.dtype)
        else:
            y = _linear(g, x, width, seed, taken)
    name = fresh_name(OUTPUTS[str(how.head)], taken)
    head = replace(module, graph=g.finish([Output(name, y)]))
    legal = at_opset(head, module.opset).graph
    what = f"head: '{name}' {dims.show(y.shape)}, from {pooling}'{features.x.name}'"
    what += f", in place of {features.replaced.label}" if features.replaced else ""
    return _grafted(module, legal, sources, kept), what


def _grafted(module: Module, head: Graph, sources: list[Tensor], kept: list[Output]) -> Module:
    """With `head` reading `sources`, and without what only the outputs that are not kept need."""
    nodes, outputs = module.graph.nodes + head.nodes, head.outputs + kept
    graph = replace(module.graph, nodes=nodes, outputs=outputs)
    operands = dict(zip(head.inputs, sources))
    module = edited(replace(module, graph=graph), operands, {}, head.initializers)
    graph = module.graph.pruned()
    used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
    graph.inputs = [x for x in graph.inputs if x.default is None or x in used]
    return replace(module, graph=graph)


def _find_features(model: Typed, name: str | None) -> _Features:
    layers, named = Layers(model.module.graph), model.module.graph.by_name()
    try:
        (found, *others) = model.results(name)
    except LegatoError as error:
        raise LegatoError(str(error).replace("--of", "--features")) from None
    if others or found not in named:
        raise LegatoError(f"--features '{name}' must name one tensor of the main graph")
    last = _last_layer(layers, model, named[next(iter(model.results()))])
    if name is None:
        return last or _Features(named[found])
    return _Features(named[found], None if last is None else last.replaced)


def _last_layer(layers: Layers, model: Typed, output: Tensor) -> _Features | None:
    """The input of the linear layer that makes an output, if one does."""
    by_node = {layer.last: layer for layer in layers.all if not layer.is_fused}
    y = output
    while (node := layers.makers.get(y)) is not None:
        if layer := by_node.get(node):
            x, maker = layer.x, layers.makers.get(layer.x)
            is_flattened = model.twins[x].rank == 2 < model.twins[output].rank == 3
            if is_flattened and maker is not None and maker.op == "Reshape":
                x = maker.inputs[0]
            return _Features(x, node, layer.x_encoding)
        if node.op == "Conv" and set(model.twins[node.inputs[1]].shape[2:]) == {1}:
            return _Features(node.inputs[0], node)
        computed = [x for x in node.inputs if x is not None and not layers.is_stored(x)]
        if node.op not in _AFTER_LAST_LAYER and (node.op != "Add" or len(computed) != 1):
            return None
        y = computed[0] if node.op == "Add" else node.inputs[0]
    return None


def _channels_last(g: Builder, x: Tensor, is_last: bool) -> Tensor:
    """`x` with its features on the last axis.

    They are taken to be last for tokens and on axis 1 for pixels, unless that size is symbolic.
    """
    if x.rank < 2:
        raise LegatoError(f"the shape {dims.show(x.shape)} has no features; choose --features")
    axes = (-1, 1) if is_last or x.rank == 3 else (1, -1)
    axis = next((axis for axis in axes if isinstance(x.shape[axis], int)), None)
    if axis is None:
        remedy = "choose other --features, or fix it with `legato convert --dim`"
        raise LegatoError(f"the number of features in {dims.show(x.shape)} is not known; {remedy}")
    return g.moveaxis(x, axis, -1) if axis == 1 and x.rank > 2 else x


def _pooled(g: Builder, x: Tensor, pool: str, mask: Tensor | None) -> Tensor:
    places = range(1, x.rank - 1)
    if pool == "first":
        for _ in places:
            x = g.gather(x, 0, 1)
        return x
    if mask is None:
        return g.max(x, places) if pool == "max" else g.mean(x, places)
    # A decoder's mask covers the past too.
    mask = g.narrow(mask, 1, mask.shape[1] - x.shape[1], x.shape[1])
    if pool == "max":
        return g.max(g.where(g.unsqueeze(mask, 2).astype(bool), x, dtypes.lowest(x.dtype)), 1)
    counted = g.unsqueeze(mask, 2).astype(x.dtype)
    return g.sum(x * (counted / g.maximum(g.sum(counted, 1, keepdims=True), 1)), 1)


def _linear(g: Builder, x: Tensor, width: int, seed: int, taken: set[str]) -> Tensor:
    """A new linear layer. Its weight is initialized as in PyTorch, and its bias at zero."""
    depth = int(x.shape[1])
    weight = np.random.default_rng(seed % 2**64).uniform(-1, 1, (width, depth)) / np.sqrt(depth)
    stored = (
        g.initializer(fresh_name(name, taken), value.astype(x.dtype))
        for name, value in {"head.weight": weight, "head.bias": np.zeros(width)}.items()
    )
    return g.op("Gemm", x, *stored, transB=1)
