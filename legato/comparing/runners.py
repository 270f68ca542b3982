"""What runs a model for a comparison: Legato's runtime, an engine or the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from legato.comparing.oracle import require_end
from legato.engines.process import TIME_LIMIT
from legato.ir import Arrays, Module
from legato.runtime.program import Program


class Runner(Protocol):
    def run(self, module: Module, feeds: Arrays) -> Arrays: ...


@dataclass(frozen=True)
class Runtime:
    time_limit: float = TIME_LIMIT  # for onnxruntime to show that a Loop ends

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        require_end(module, feeds, self.time_limit)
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
