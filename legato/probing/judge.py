"""Whether an engine gets a whole model right, on one set of inputs."""

from dataclasses import dataclass

from legato.comparing.case import Case
from legato.comparing.cutting import Piece, with_names
from legato.comparing.difference import Tolerance
from legato.comparing.oracle import Oracle
from legato.comparing.randomness import random_outputs
from legato.engines.process import Engine, EngineError
from legato.frontends.arrays import Arrays
from legato.ir import Module
from legato.legalize.retyping import saturated
from legato.probing.evidence import Failure


@dataclass(frozen=True)
class Judge:
    engine: Engine
    tolerance: Tolerance
    feeds: Arrays

    def failure(self, module: Module, source: Module | None = None) -> Failure | None:
        """How the engine differs from the oracle, which runs the `source` if there is one."""
        ours = self._fed(module)
        theirs = ours if source is None else self._fed(source)
        other = None if source is None else "the source"
        case = Case(ours, theirs, self.engine, Oracle(), self.tolerance, other).at_own_precision()
        try:
            got = case.got()
        except EngineError as error:
            return Failure(False, str(error))
        expected = case.expected()
        for name in random_outputs(theirs):
            del got[name]
        for name, y in got.items():  # `io_dtypes` may have changed the type of an output
            if hasattr(expected[name], "dtype") and y.dtype == ours.tensors[name].known_dtype:
                got[name] = y.astype(expected[name].dtype)
        if not (off := case.unexplained(got, expected)):
            return None
        worst = max(off, key=lambda found: found.relative)
        return Failure(True, f"wrong: {worst}", worst)

    def drawn(self, module: Module) -> list[str]:
        """The outputs that depend on a random node."""
        return random_outputs(self._fed(module))

    def _fed(self, module: Module) -> Piece:
        arrays = {}
        for x in (x for x in module.graph.inputs if x.name in self.feeds):
            given = self.feeds[str(x.name)]
            is_retyped = given.dtype != x.known_dtype  # for `io_dtypes`
            arrays[str(x.name)] = saturated(given, x.dtype) if is_retyped else given
        return Piece(with_names(module), arrays)
