"""What ONNX's operator schemas say about versions."""

from functools import cache
from typing import Any

import numpy as np
import onnx

NEWEST = onnx.defs.onnx_opset_version()  # rules read and emit this spelling
OLDEST_READ, OLDEST_WRITTEN = 7, 11
WORKING = 18  # written for a model that imports no default opset

# The last opset at which an op's inputs, attributes or meaning changed other than by addition.
_RESPELLED = {
    9: ["MeanVarianceNormalization", "Scan", "Upsample"],
    10: ["Slice", "TopK"],
    11: ["Clip", "OneHot", "Pad", "Resize"],
    12: ["Dropout"],
    13: ["Hardmax", "LogSoftmax", "ReduceSum", "Softmax", "Squeeze", "Unsqueeze"],
    14: ["BatchNormalization"],
    16: ["RoiAlign"],
    18: [
        "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
        "ReduceMin", "ReduceProd", "ReduceSumSquare", "Split",
    ],
    20: ["DFT", "GridSample"],
    21: ["GroupNormalization"],
    29: ["HammingWindow"],
}  # fmt: skip
_LAST_RESPELLED = {op: opset for opset, ops in _RESPELLED.items() for op in ops}


def last_respelled(op: str) -> int:
    return _LAST_RESPELLED.get(op, 0)


@cache
def schema(op: str, opset: int = NEWEST) -> onnx.defs.OpSchema | None:
    """The schema of a default-domain op at an opset, if that opset has the op."""
    try:
        return onnx.defs.get_schema(op, opset, "")
    except onnx.defs.SchemaError:
        return None


@cache
def default(op: str, name: str, opset: int = NEWEST) -> Any:
    """What an attribute is when it is left out, if the schema says."""
    found = schema(op, opset)
    formal = found.attributes.get(name) if found else None
    if formal is None or not formal.default_value.type:
        return None
    value = onnx.helper.get_attribute_value(formal.default_value)
    if isinstance(value, list):
        return tuple(v.decode() if isinstance(v, bytes) else v for v in value)
    return value.decode() if isinstance(value, bytes) else value


@cache
def attribute_names(op: str, opset: int) -> frozenset[str]:
    found = schema(op, opset)
    return frozenset(found.attributes if found else ())


def same_value(a: Any, b: Any) -> bool:
    """As values of an attribute, which holds floats in float32."""
    if isinstance(a, float) and isinstance(b, int | float):
        return bool(np.float32(a) == np.float32(b))
    return bool(a == b)


def same_version(op: str, a: int, b: int) -> bool:
    """Whether two opsets spell an op alike. They do for every op of another domain."""
    first, second = schema(op, a), schema(op, b)
    return (first and first.since_version) == (second and second.since_version)
