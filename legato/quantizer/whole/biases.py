"""A MatMul and the Add of its bias as one Gemm, so that no rounding comes between them."""

from dataclasses import replace

from legato.ir import Module, Node, Tensor
from legato.lowerings.lowerer import Lowerer
from legato.quantizer.integer.layers import Readers, find_layers


def with_gemms(module: Module) -> Module:
    return replace(module, graph=_GemmWriter(module).rebuild(module.graph))


class _GemmWriter(Lowerer):
    verbatim = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        layers = find_layers(module.graph, Readers(module.graph))
        self._layers = {each.nodes[-1]: each for each in layers if len(each.nodes) > 1}

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        layer = self._layers.get(old)
        if layer is None or layer.product.inputs[0].known_shape is None:
            return super().replay_node(old, mapping)
        product = layer.product
        x, weight = (mapping[each] for each in product.inputs)
        bias = mapping[next(each for each in old.inputs if each is not product.output)]
        with self.on_behalf_of(product.origin):
            rows = self.op("Gemm", x.reshape(-1, weight.shape[0]), weight, bias)
            y = mapping[old.output] = rows.reshape(*x.shape[:-1], weight.shape[1])
        y.name = old.output.name
