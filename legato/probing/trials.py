"""A probe's runs on an engine, and what counts as right in them."""

from legato.comparing.difference import (
    PROBED,
    PROBED_CONVOLUTION,
    difference,
)
from legato.comparing.oracle import Oracle
from legato.engines.process import Engine, EngineError
from legato.frontends.arrays import Arrays
from legato.ir import Module, traits
from legato.probing.evidence import Failure


class Trials:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.runs = 0

    def failure_against(
        self, module: Module, feeds: Arrays, expected: Arrays | None
    ) -> Failure | None:
        self.runs += 1
        try:
            got = self.engine.run(module, feeds)
        except EngineError as error:
            return Failure(False, str(error))
        convolves = any(node.op in traits.CONVOLUTIONS for node in module.graph.nodes)
        tolerance = PROBED_CONVOLUTION if convolves else PROBED
        arrays = {name: y for name, y in (expected or {}).items() if hasattr(y, "dtype")}
        for name, y in arrays.items():
            if not (found := difference(name, got[name], y, tolerance)).agrees:
                return Failure(True, f"wrong: {found}")
        return None

    def failure(self, module: Module, feeds: Arrays) -> Failure | None:
        """Against the oracle. The feeds may hold more than the module takes."""
        given = {x.name: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
        return self.failure_against(module, given, Oracle().run(module, given))
