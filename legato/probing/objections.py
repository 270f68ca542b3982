"""What an engine may hold against a whole file, such as its versions, though it runs each node."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.errors import UnsupportedError
from legato.frontends import files
from legato.ir import Module, schemas
from legato.legalize.driver import legalized
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET
from legato.legalize.targets.target import BUILT_IN

_OLDEST_IR_VERSION = 4
_SIMPLEST = ("Add(x, x)", "Mul(x, x)", "Relu(x)")  # one of which any engine has
# Exporters and Legato name some sizes by a formula, which an engine may hold against its own.
_DECLARED = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[n, m] x) => (float[n, m] y)
    <int64[1] zero = {0}, int64[1] one = {1}, float[n, "min(1, m)"] column> {
        column = Slice(x, zero, one, one)
        y = Add(x, column)
    }"""
_OUTPUTS = {
    "captured": """
        <ir_version: 6, opset_import: ["" : 11]>
        sample (float[2, 3] x) => (float[2, 3] z, float[2, 3] y) <float zero = {0}> {
            z = Neg(x)
            total = ReduceSum <keepdims = 0> (x)
            flag = Greater(total, zero)
            y = If(flag) <then_branch = a () => (float[2, 3] p) { p = Abs(z) },
                else_branch = b () => (float[2, 3] q) { q = Mul(z, z) }>
        }""",
    "carried": """
        <ir_version: 6, opset_import: ["" : 11]>
        sample (float[2, 3] x) => (float[2, 3] y) <int64 steps = {2}, bool going = {1}> {
            y = Loop(steps, going, x) <body = step (int64 i, bool c, float[2, 3] h)
                => (bool d, float[2, 3] k) { d = Identity(c) k = Neg(h) }>
        }""",
    "clipped": """
        <ir_version: 6, opset_import: ["" : 11]>
        sample (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Add(x, x) z = Relu(y) }""",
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
# In these six, y is all ones if x is.
_WHOLE_QUOTIENT = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[2, 3] x) => (float[2, 3] y) <float divisor = {41}, float lowest = {41}> {
        dividend = Max(x, lowest)
        quotient = Div(dividend, divisor)
        y = Floor(quotient)
    }"""
_DECIDED_SIZE = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[2, 3] x) => (float[2, 3] y) <float zero = {0}, float one = {1}> {
        largest = ReduceMax <keepdims = 0> (x)
        places = Range(zero, largest, one)
        size = Shape(places)
        length = Cast <to = 1> (size)
        y = Mul(x, length)
    }"""
_MADE_BYTES = """
    <ir_version: 7, opset_import: ["" : 14]>
    sample (float[2, 3] x) => (float[2, 3] y) {
        whole = Floor(x)
        bytes = Cast <to = 3> (whole)
        magnitudes = Abs(bytes)
        y = Cast <to = 1> (magnitudes)
    }"""
_STATE_READ_AGAIN = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[2, 3] x) => (float[2, 3] y) <int64 steps = {2}, bool going = {1}> {
        first = Abs(x)
        last = Loop(steps, going, first) <body = step (int64 i, bool c, float[2, 3] h)
            => (bool d, float[2, 3] k) { d = Identity(c) k = Add(h, h) }>
        y = Min(last, first)
    }"""
_TWO_IFS = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[2, 3] x) => (float[2, 3] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        flag = Greater(total, zero)
        z = If(flag) <then_branch = a () => (float[2, 3] p) { p = Neg(x) },
            else_branch = b () => (float[2, 3] q) { q = Add(x, x) }>
        y = If(flag) <then_branch = c () => (float[2, 3] r) { r = Abs(z) },
            else_branch = d () => (float[2, 3] s) { s = Add(z, z) }>
    }"""
_IF_BEFORE_LARGER = """
    <ir_version: 6, opset_import: ["" : 11]>
    sample (float[n, m] x) => (float[n, m] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        flag = Greater(total, zero)
        z = If(flag) <then_branch = a () => (float[n, m] p) { p = Neg(x) },
            else_branch = b () => (float[n, m] q) { q = Add(x, x) }>
        ones = Abs(z)
        larger = Concat <axis = 0> (ones, ones, ones)
        turned = Transpose(larger)
        shares = Softmax(turned)
        back = Transpose(shares)
        least = ReduceMin <keepdims = 0> (back)
        one = Ceil(least)
        y = Mul(ones, one)
    }"""
# By key of a target, a model that shows the need for it, and its value then.
SHORTCUTS: dict[str, tuple[str, Any]] = {
    "exact_division": (_WHOLE_QUOTIENT, False),
    "waits_for_sizes": (_DECIDED_SIZE, False),
    "sound_loops": (_STATE_READ_AGAIN, False),
    "sound_ifs": (_TWO_IFS, False),
    "keeps_if_results": (_IF_BEFORE_LARGER, False),
    "moved_dtypes": (_MADE_BYTES, frozenset(map(np.dtype, ("int8", "uint8")))),
}


def _parsed(text: str) -> Module:
    return files.load_module(onnx.parser.parse_model(text))


def _failure(engine: Engine, module: Module, shape: tuple[int, ...] = (2, 3)) -> str | None:
    """The input x and the output y both have that shape."""
    try:
        y = engine.run(module, {"x": np.ones(shape, np.float32)})["y"]
    except EngineError as error:
        return str(error)
    return None if y.shape == shape else f"its shape is {y.shape} where {shape} was expected"


def _cured(engine: Engine, text: str, **keys: Any) -> str | None:
    """How the engine fails on a model that it runs once a target has these keys."""
    source, target = _parsed(text), replace(BUILT_IN["onnx"], **keys)
    failure = _failure(engine, source)
    return failure if failure and not _failure(engine, legalized(source, target)) else None


def to_value_info(engine: Engine) -> str | None:
    return _cured(engine, _DECLARED, symbolic_value_info=False)


def to_output(engine: Engine, kind: str) -> str | None:
    return _cured(engine, _OUTPUTS[kind], cast_outputs=frozenset({kind}))


def to_shortcut(engine: Engine, key: str) -> str | None:
    """How the engine fails on a model that it gets right once a target has this key."""

    def failure(module: Module) -> str | None:
        try:
            y = engine.run(module, {"x": np.ones((2, 3), np.float32)})["y"]
        except EngineError as error:
            return str(error)
        return None if np.array_equal(y, np.ones((2, 3))) else f"it gave {y.tolist()} for ones"

    text, value = SHORTCUTS[key]
    source, target = _parsed(text), replace(BUILT_IN["onnx"], **{key: value})
    found = failure(source)
    return found if found and not failure(legalized(source, target)) else None


def computes_in_halves(engine: Engine) -> bool:
    """Whether the results of float32 come back rounded to float16."""
    x = np.linspace(1.01, 1.99, 24, dtype=np.float32).reshape(1, 2, 3, 4)
    for call, truth in zip(_SIMPLEST, (x + x, x * x, x)):
        with contextlib.suppress(EngineError):
            y = engine.run(_simplest(call, 13, 7), {"x": x})["y"]
            if y.shape == x.shape and np.allclose(y, truth, 3e-3):
                return np.allclose(y, y.astype(np.float16), 1e-6)
    return False


def _simplest(call: str, opset: int, ir_version: int) -> Module:
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
    return _parsed(f"{header} g (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y) {{ y = {call} }}")


def to_versions(engine: Engine, opset: int, ir_version: int) -> str | None:
    """Why it does not run the simplest models of these versions."""
    for call in _SIMPLEST:
        if not (failure := _failure(engine, _simplest(call, opset, ir_version), (1, 2, 3, 4))):
            break
    return failure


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
