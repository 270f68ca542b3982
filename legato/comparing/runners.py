"""What runs a model for a comparison: Legato's runtime, an engine or the oracle."""

from typing import Protocol

from legato.ir import Arrays, Module
from legato.runtime.program import Program


class Runner(Protocol):
    def run(self, module: Module, feeds: Arrays) -> Arrays: ...


class Runtime:
    def run(self, module: Module, feeds: Arrays) -> Arrays:
        program = Program(module)
        return dict(zip(program.outputs, program.run(feeds, list(program.outputs))))
