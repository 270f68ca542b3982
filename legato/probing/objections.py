"""What an engine may hold against a whole file, such as its versions, though it runs each node."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.errors import UnsupportedError
from legato.frontends import files
from legato.ir import Module, schemas
from legato.legalize.driver import carry_out, plan
from legato.legalize.targets.keys import OUTPUT_KINDS
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET
from legato.legalize.targets.target import BUILT_IN

_OLDEST_IR_VERSION = 4
_SIMPLEST = ("Add(x, x)", "Mul(x, x)", "Relu(x)")  # one of which any engine has
_SHAPE = (2, 3)  # of the input and of the output y
# Exporters and Legato name some sizes by a formula, which an engine may hold against its own.
_DECLARED = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[n, m] x) => (float[n, m] y)
    <int64[1] zero = {0}, int64[1] one = {1}, float[n, "min(1, m)"] column> {
        column = Slice(x, zero, one, one)
        y = Add(x, column)
    }"""
_OUTPUTS = {
    "int64": """
        <ir_version: 8, opset_import: ["" : 15]>
        sample (float[2, 3] x) => (int64[2, 3] y) { y = Cast <to = 7> (x) }""",
    "reshaped": """
        <ir_version: 6, opset_import: ["" : 11]>
        sample (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) <int64[2] shape = {2, 3}> {
            turned = Transpose(x)
            grown = Exp(turned)
            y = Reshape(grown, shape)
            z = Neg(y)
        }""",
}


def _failure(engine: Engine, module: Module) -> str | None:
    try:
        y = engine.run(module, {"x": np.ones(_SHAPE, np.float32)})["y"]
    except EngineError as error:
        return str(error)
    return None if y.shape == _SHAPE else f"its shape is {y.shape} where {_SHAPE} was expected"


def _cured(engine: Engine, module: Module, cure: Module) -> str | None:
    failure = _failure(engine, module)
    return failure if failure and not _failure(engine, cure) else None


def to_value_info(engine: Engine) -> str | None:
    """What the engine says of a model that it runs once the `value_info` is gone."""
    declared, bare = (onnx.parser.parse_model(_DECLARED) for _ in range(2))
    bare.graph.ClearField("value_info")
    return _cured(engine, files.load_module(declared), files.load_module(bare))


def to_outputs(engine: Engine, kinds: Iterable[str] = OUTPUT_KINDS) -> dict[str, str]:
    """By kind of output that is right only after a cast, what goes wrong without one."""
    found = {}
    for kind in kinds:
        source = files.load_module(onnx.parser.parse_model(_OUTPUTS[kind]))
        casting = replace(BUILT_IN["onnx"], cast_outputs=frozenset({kind}))
        if failure := _cured(engine, source, carry_out(source, plan(source, casting))[0]):
            found[kind] = failure
    return found


def to_versions(engine: Engine, opset: int, ir_version: int) -> EngineError | None:
    """Why it does not run the simplest models of these versions."""
    for call in _SIMPLEST:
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
        found = next((n for n in ir_versions if not to_versions(engine, opset, n)), None)
        if found is not None:
            opsets = range(NEWEST_OPSET, opset, -1)
            return next((n for n in opsets if not to_versions(engine, n, found)), opset), found
    cause = to_versions(engine, oldest, _OLDEST_IR_VERSION)
    raise UnsupportedError(f"{engine.title} runs not even a model of one Add, Mul or Relu: {cause}")
