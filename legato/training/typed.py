"""A user's model beside its typed twin, which answers questions about it."""

from legato.autodiff.forward import Forward
from legato.autodiff.options import Patterns
from legato.autodiff.selection import Named, choose_results
from legato.ir import Module, Tensor


class Typed:
    """`graph` and `named` are the twin's. `twins` leads there from the tensors of `module`."""

    def __init__(self, module: Module) -> None:
        forward = Forward(module)
        self.module, self.graph = module, forward.build()
        self.named, self.twins = forward.named, forward.twins

    def results(self, patterns: Patterns = None) -> Named:
        return choose_results(self.graph, self.named, patterns)

    def fed_inputs(self) -> list[Tensor]:
        return [x for x in self.graph.inputs if x.default is None]
