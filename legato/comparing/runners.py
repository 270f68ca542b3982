"""What runs a model for a comparison: Legato's runtime, an engine or the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from legato.ir import Arrays, Module
from legato.runtime.program import Program


class Runner(Protocol):
    def run(self, module: Module, feeds: Arrays) -> Arrays: ...


class Runtime:
    def run(self, module: Module, feeds: Arrays) -> Arrays:
        program = Program(module)
        return dict(zip(program.outputs, program.run(feeds, list(program.outputs))))


@dataclass(frozen=True)
class Chain:
    """Runs the parts of a split model in turn, in that model's place."""

    parts: Sequence[Module]
    runner: Runner

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        values = dict(feeds)
        for part in self.parts:
            read = {str(x.name): values[x.name] for x in part.graph.inputs if x.name in values}
            values |= self.runner.run(part, read)
        return {str(y.name): values[str(y.name)] for y in module.graph.outputs}
