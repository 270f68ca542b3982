"""`Session`, with onnxruntime's way of running a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from legato.api.model import Model, load
from legato.errors import about
from legato.frontends import files, writer
from legato.ir import Tensor


@dataclass(frozen=True)
class Argument:
    """An input or output. A dimension is a size, a name, or None where nothing is known."""

    name: str
    type: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, name: str, tensor: Tensor, declared: onnx.ValueInfoProto | None) -> Argument:
        info = (
            declared if declared and declared.HasField("type") else writer.value_info(name, tensor)
        )
        kind = info.type.tensor_type
        fields = ((dim, dim.WhichOneof("value")) for dim in kind.shape.dim)
        shape = [getattr(dim, field) if field else None for dim, field in fields]
        element = onnx.TensorProto.DataType.Name(kind.elem_type).lower()
        return cls(name, f"tensor({element})", shape if kind.HasField("shape") else None)


class Session:
    """Runs a model on Legato's own runtime, by default on every core that the process may use."""

    def __init__(self, model: Model | files.Source, threads: int | None = None) -> None:
        from legato.runtime.program import Program  # only running a model needs a compiler

        is_shared = isinstance(model, Model)
        model = load(model)
        self.source = model.source
        with about(self.source):
            self.program = Program(model.module, threads)
        if not is_shared:
            self.program.map_weights()

    @property
    def output_names(self) -> list[str]:
        return [str(output.name) for output in self.program.graph.outputs]

    def get_inputs(self) -> list[Argument]:
        """Those that must be fed."""
        return self._inputs(with_default=False)

    def get_overridable_initializers(self) -> list[Argument]:
        return self._inputs(with_default=True)

    def _inputs(self, with_default: bool) -> list[Argument]:
        inputs = (x for x in self.program.graph.inputs if (x.default is not None) == with_default)
        return [Argument.of(str(x.name), x, x.declared) for x in inputs]

    def get_outputs(self) -> list[Argument]:
        return [Argument.of(str(name), *rest) for name, *rest in self.program.graph.outputs]  # type: ignore[arg-type]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[np.ndarray]:
        """The named outputs, or all for None. The arrays are the caller's to keep."""
        try:
            return self.program.run(input_feed, output_names)
        except Exception:
            with about(self.source):  # only now, as a small model would feel its cost
                raise
