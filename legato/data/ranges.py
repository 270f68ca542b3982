"""Which numbers of the data an input cannot take, so that no cast changes one."""

import re

import numpy as np

from legato.ir import Graph, Tensor, dtypes

_MIXING = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_TESTS = re.compile("IsNaN|IsInf|Imputer|TreeEnsemble")
_ADDITIVE_MASK = re.compile("mask|bias", re.IGNORECASE)


def unfit(values: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """Where a cast would do more than round a float."""
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore", invalid="ignore"):
            return ~np.isfinite(values.astype(dtype)) & np.isfinite(values)
    least, most = (0, 1) if dtype.kind == "b" else (dtypes.lowest(dtype), dtypes.highest(dtype))
    return (values < int(least)) | (values > int(most)) | (values % 1 != 0)


def takes_non_finite(graph: Graph, x: Tensor) -> bool:
    """Whether an input is a mask, or is tested for missing values before a product mixes them."""
    reached = {x}
    for node in graph.walk():
        if node.op not in _MIXING and not reached.isdisjoint(node.inputs):
            is_self_test = node.op == "Equal" and node.inputs[0] is node.inputs[1]
            if is_self_test or _TESTS.search(node.op):
                return True
            if node.op not in ("Shape", "Size"):
                reached.update(y for y in node.outputs if y is not None)
    return bool(_ADDITIVE_MASK.search(str(x.name)))
