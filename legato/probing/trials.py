"""A probe's runs on an engine, and what counts as right in them."""

from legato.comparing.difference import Tolerance, as_array, difference, magnitude
from legato.comparing.oracle import Oracle
from legato.engines.process import Engine, EngineError
from legato.frontends.arrays import Arrays
from legato.ir import Module, dtypes, traits
from legato.probing.evidence import Failure

_SHARE = 3e-4  # of a result's magnitude that it may be off by, which allows for fast kernels
_CONVOLUTION_SHARE = 1e-3  # Winograd's method loses more, at sizes that no condition can name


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
        usual = _CONVOLUTION_SHARE if convolves else _SHARE
        for name, y in (expected or {}).items():
            if not hasattr(y, "dtype"):
                continue
            share = 1e-2 if y.dtype == dtypes.FLOAT16 else usual
            slack = share * (y.dtype.kind == "f") * max(1 - magnitude(as_array(y)), 0)
            found = difference(name, got[name], y, Tolerance(share, slack))
            if not found.agrees:
                return Failure(True, f"wrong: {found}")
        return None

    def failure(self, module: Module, feeds: Arrays) -> Failure | None:
        """Against the oracle. The feeds may hold more than the module takes."""
        given = {x.name: feeds[x.name] for x in module.graph.inputs if x.name in feeds}
        return self.failure_against(module, given, Oracle().run(module, given))
