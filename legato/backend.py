"""ONNX's backend interface over `Session`. The module itself serves as the backend, too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from legato.api import Session
from legato.errors import InputError, UnsupportedError
from legato.ir import dtypes, schemas


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are arrays by name, a list in the model's order, or a single array."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [argument.name for argument in self.session.get_inputs()]
            if len(arrays) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, not {len(arrays)}")
            inputs = dict(zip(names, arrays))
        results = self.session.run(None, inputs)
        return base.namedtupledict("Outputs", self.session.output_names)(*results)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"Legato runs on the CPU, not on '{device}'")
        return PreparedModel(Session(model, kwargs.get("threads")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            onnx.helper.make_tensor_value_info(name, dtypes.to_onnx(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", declared, outputs)
        opset = onnx.helper.make_opsetid("", kwargs.get("opset_version", schemas.NEWEST))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device).run(feeds)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
