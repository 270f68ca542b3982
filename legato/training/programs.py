"""A graph on the runtime, with no more nodes or inputs than its outputs need."""

from dataclasses import replace

import numpy as np

from legato.frontends.arrays import Arrays
from legato.ir import Module
from legato.ir.graph import needed
from legato.runtime.program import Program


class PrunedProgram:
    """A node that no output needs may be one that cannot run, and such an input is not fed."""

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
