"""`Session`, with onnxruntime's way of running a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from legato.api.model import Model, read
from legato.api.signature import Argument, ModelMetadata, inputs_of, outputs_of
from legato.errors import LegatoError, about
from legato.frontends import files
from legato.host.memory import collector_paused
from legato.ir import Module
from legato.messages import Names, listed

_CPU = "CPUExecutionProvider"


class Session:
    """Runs a model on Legato's own runtime, by default on every core that the process may use."""

    def __init__(
        self,
        model: Model | files.Source,
        threads: int | None = None,
        *,
        providers: Sequence[Any] | None = None,
    ) -> None:
        """`providers` is onnxruntime's list of devices, which must allow the CPU."""
        with collector_paused():  # only running a model needs a compiler
            from legato.runtime.program import Program
            from legato.runtime.weights import open_spool

        names = [each[0] if isinstance(each, tuple) else each for each in listed(providers) or ()]
        if names and _CPU not in names:
            raise LegatoError(f"Legato runs only on the CPU, so providers must include '{_CPU}'")
        is_shared = isinstance(model, Model)
        model = model if isinstance(model, Model) else read(model, open_spool)
        self.source, self._metadata = model.source, ModelMetadata.of(model.module)
        with about(self.source):
            self.program = Program(model.module, threads)
        if not is_shared:
            self.program.map_weights()

    @property
    def module(self) -> Module:
        return self.program.resources.module

    @property
    def output_names(self) -> list[str]:
        return [str(output.name) for output in self.program.graph.outputs]

    def get_inputs(self) -> list[Argument]:
        """Those that must be fed."""
        return inputs_of(self.program.graph)

    def get_overridable_initializers(self) -> list[Argument]:
        return inputs_of(self.program.graph, with_default=True)

    def get_outputs(self) -> list[Argument]:
        return outputs_of(self.program.graph)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def run(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[np.ndarray]:
        """The named outputs, or all for None. The arrays are the caller's to keep."""
        try:
            return self.program.run(input_feed, listed(output_names))
        except Exception:
            with about(self.source):  # only now, as a small model would feel its cost
                raise
