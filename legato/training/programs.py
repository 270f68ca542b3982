"""A model in the two forms that training computes with: typed, and on the runtime."""

from dataclasses import replace

import numpy as np

from legato.autodiff.forward import Forward
from legato.autodiff.options import Patterns
from legato.autodiff.selection import Named, choose_results
from legato.ir import Arrays, Module, needed
from legato.runtime.program import Program


class Typed:
    """A user's `module` beside its typed forward pass. `twins` maps its tensors into `graph`."""

    def __init__(self, module: Module, forward: Forward | None = None) -> None:
        forward = Forward(module) if forward is None else forward
        self.module, self.graph = module, forward.build()
        self.named, self.twins = forward.named, forward.twins

    def results(self, patterns: Patterns = None) -> Named:
        return choose_results(self.graph, self.named, patterns)


class PrunedProgram:
    """Without what no output needs: such a node may not run, and such an input is not fed."""

    def __init__(self, module: Module, threads: int) -> None:
        graph = module.graph.pruned()
        used = needed(graph.nodes, (y.tensor for y in graph.outputs))[1]
        graph.inputs = [x for x in graph.inputs if x in used]
        self.program = Program(replace(module, graph=graph), threads)
        self.inputs = self.program.inputs

    def __call__(
        self, feeds: Arrays, outputs: list[str] | None = None, into: Arrays | None = None
    ) -> list[np.ndarray]:
        """Floats are cast, since a model and its twin for training may differ in precision."""
        fed = {
            name: array.astype(x.dtype, copy=False) if x.is_float else array
            for name, array in feeds.items()
            if (x := self.inputs.get(name)) is not None
        }
        return self.program.run(fed, outputs, into)
