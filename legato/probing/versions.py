"""The highest IR version and opset that an engine loads."""

import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.errors import UnsupportedError
from legato.frontends import files, writer
from legato.ir import Module, schemas
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET

_OLDEST_IR_VERSION = 4
_OPS = ("Add(x, x)", "Mul(x, x)", "Relu(x)")  # one of which any engine has


def ir_version(module: Module) -> int:
    """The IR version with which the model is written."""
    return writer.write_model(module, store=lambda *_: None).ir_version


def refusal(engine: Engine, opset: int, ir_version: int) -> EngineError | None:
    """Why it does not run the simplest models of these versions."""
    for call in _OPS:
        header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
        text = f"{header} g (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y) {{ y = {call} }}"
        try:
            module = files.load_module(onnx.parser.parse_model(text))
            engine.run(module, {"x": np.ones((1, 2, 3, 4), np.float32)})
        except EngineError as error:
            last = error
        else:
            return None
    return last


def highest_versions(engine: Engine) -> tuple[int, int]:
    """The opset, as far as the oracle goes, and the IR version."""
    oldest = schemas.OLDEST_WRITTEN
    ir_versions = range(onnx.IR_VERSION, _OLDEST_IR_VERSION - 1, -1)
    for opset in (oldest, 13, 17):
        found = next((n for n in ir_versions if not refusal(engine, opset, n)), None)
        if found is not None:
            opsets = range(NEWEST_OPSET, opset, -1)
            return next((n for n in opsets if not refusal(engine, n, found)), opset), found
    cause = refusal(engine, oldest, _OLDEST_IR_VERSION)
    raise UnsupportedError(f"{engine.title} runs not even a model of one Add, Mul or Relu: {cause}")
