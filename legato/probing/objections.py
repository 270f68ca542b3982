"""What an engine may hold against a whole file, though it runs each of its nodes."""

import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.frontends import files

# Exporters and Legato name some sizes by a formula, which an engine may hold against its own.
_DECLARED = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[n, m] x) => (float[n, m] y)
    <int64[1] zero = {0}, int64[1] one = {1}, float[n, "min(1, m)"] column> {
        column = Slice(x, zero, one, one)
        y = Add(x, column)
    }"""
_INTEGERS = """
    <ir_version: 8, opset_import: ["" : 15]>
    sample (float[n, m] x) => (int64[n, m] y) <int64 zero = {0}> {
        whole = Cast <to = 7> (x)
        y = CastLike(whole, zero)
    }"""


def _failure(engine: Engine, model: onnx.ModelProto) -> str | None:
    try:
        engine.run(files.load_module(model), {"x": np.ones((2, 3), np.float32)})
    except EngineError as error:
        return str(error)
    return None


def _cured(engine: Engine, model: onnx.ModelProto, cure: onnx.ModelProto) -> str | None:
    failure = _failure(engine, model)
    return failure if failure and not _failure(engine, cure) else None


def to_value_info(engine: Engine) -> str | None:
    """What the engine says of a model that it runs once the `value_info` is gone."""
    declared, bare = (onnx.parser.parse_model(_DECLARED) for _ in range(2))
    bare.graph.ClearField("value_info")
    return _cured(engine, declared, bare)


def to_int64_outputs(engine: Engine) -> str | None:
    """What the engine says of an int64 output that it hands out only from a CastLike."""
    plain = _INTEGERS.replace("CastLike(whole, zero)", "Add(whole, zero)")
    return _cured(engine, *map(onnx.parser.parse_model, (plain, _INTEGERS)))
