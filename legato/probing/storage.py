"""Which of the types that are only stored, such as int4 and float8, an engine can decode."""

import ml_dtypes
import numpy as np
import onnx

from legato.engines.process import Engine, EngineError
from legato.frontends import files
from legato.ir.dtypes import DType

# With the first opset in which both Cast and DequantizeLinear take them.
_SINCE = {
    ml_dtypes.float8_e4m3fn: 19,
    ml_dtypes.float8_e4m3fnuz: 19,
    ml_dtypes.float8_e5m2: 19,
    ml_dtypes.float8_e5m2fnuz: 19,
    ml_dtypes.int4: 21,
    ml_dtypes.uint4: 21,
    ml_dtypes.float4_e2m1fn: 23,
    ml_dtypes.int2: 25,
    ml_dtypes.uint2: 25,
}
_CAST, _DEQUANTIZE = "Cast <to = 1> (w)", "DequantizeLinear(w, one)"


def undecoded(engine: Engine, max_opset: int) -> tuple[set[DType], set[DType]]:
    """The types that it cannot dequantize, and those that it can, but cannot cast."""
    lacking, only_quantized = set[DType](), set[DType]()
    for kind, opset in _SINCE.items():
        if opset > max_opset:
            continue
        codes = (np.arange(32).reshape(4, 8) % 7 - 3).astype(kind)
        ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
        if not _decodes(engine, header, _DEQUANTIZE, codes):
            lacking.add(codes.dtype)
        elif not _decodes(engine, header, _CAST, codes):
            only_quantized.add(codes.dtype)
    return lacking, only_quantized


def _decodes(engine: Engine, header: str, call: str, codes: np.ndarray) -> bool:
    model = onnx.parser.parse_model(f"""{header}
        sample (float[4, 8] x) => (float[4, 8] y) <float one = {{1}}> {{
            decoded = {call}
            y = Add(x, decoded)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(codes, "w"))
    x = np.full(codes.shape, 0.5, np.float32)
    try:
        y = engine.run(files.load_module(model), {"x": x})["y"]
    except EngineError:
        return False
    return np.array_equal(y, x + codes.astype(np.float32))
