"""Whether an engine fails on `value_info` with symbolic sizes."""

import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.frontends import files

# Exporters and Legato name some sizes by a formula, which an engine may hold against its own.
_SAMPLE = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[n, m] x) => (float[n, m] y)
    <int64[1] zero = {0}, int64[1] one = {1}, float[n, "min(1, m)"] column> {
        column = Slice(x, zero, one, one)
        y = Add(x, column)
    }"""


def _failure(engine: Engine, model: onnx.ModelProto) -> str | None:
    try:
        engine.run(files.load_module(model), {"x": np.ones((2, 3), np.float32)})
    except EngineError as error:
        return str(error)
    return None


def objection(engine: Engine) -> str | None:
    """What the engine says of a model that it runs once the `value_info` is gone."""
    model = onnx.parser.parse_model(_SAMPLE)
    failure = _failure(engine, model)
    model.graph.ClearField("value_info")
    return failure if failure and not _failure(engine, model) else None
