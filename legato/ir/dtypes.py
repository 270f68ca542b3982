"""Element types. They are NumPy dtypes everywhere but in the file."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx

from legato.errors import ModelError

DType = np.dtype[Any]
Arrays = dict[str, np.ndarray]  # by the names of their tensors

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
# The types that Legato computes in. Others (4-bit, float8, strings) are only stored and passed on.
ORDINARY: frozenset[Any] = FLOATS | INTEGERS | {BOOL}


def from_onnx(code: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def to_onnx(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are taken."""
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float | int:
    """The value that never wins a maximum."""
    return -np.inf if dtype in FLOATS else False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float | int:
    """The value that never wins a minimum."""
    return np.inf if dtype in FLOATS else True if dtype == BOOL else int(np.iinfo(dtype).max)
