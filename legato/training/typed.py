"""A user's model beside its forward pass, in which every tensor has a type."""

from legato.autodiff.forward import Forward
from legato.autodiff.options import Patterns
from legato.autodiff.selection import Named, choose_results
from legato.ir import Module


class Typed:
    """`graph` and `named` are the forward pass's. `twins` maps the tensors of `module` to them."""

    def __init__(self, module: Module) -> None:
        forward = Forward(module)
        self.module, self.graph = module, forward.build()
        self.named, self.twins = forward.named, forward.twins

    def results(self, patterns: Patterns = None) -> Named:
        return choose_results(self.graph, self.named, patterns)
