"""Small things to make of weights.

A stored plan names these functions, and here it finds them without importing the planner.
"""

from typing import Any

import numpy as np

from legato.ir import DType, Node, Tensor, inference
from legato.ir.dtypes import INT32


def fold(op: str, attrs: Any, index: int, *arrays: np.ndarray | None) -> np.ndarray | None:
    """One result of a primitive, unless it is too large to be worth keeping."""
    inputs: Any = tuple(None if array is None else Tensor.holding(array) for array in arrays)
    node = Node(op, inputs, dict(attrs), (Tensor(), Tensor()) if op == "TopK" else (Tensor(),))
    inference.infer(node, fold_weights=True)
    return node.outputs[index].value


def cast(array: np.ndarray, dtype: DType) -> np.ndarray:
    return array.astype(dtype)


def summed(array: np.ndarray, kept_axis: int) -> np.ndarray:
    others = tuple(axis for axis in range(array.ndim) if axis != kept_axis)
    return np.asarray(np.sum(array, others, INT32))


def random_stream(origin: str, seed: float | None) -> np.ndarray:
    """A counter that runs advance. Each node has its own, though equal seeds start alike."""
    entropy = None if seed is None else int(np.float64(seed).view(np.uint64))
    return np.random.SeedSequence(entropy).generate_state(1, np.uint64)


def lengthened(array: np.ndarray, axis: int, extra: int, fill: int) -> np.ndarray:
    widths = [(0, extra if index == axis else 0) for index in range(array.ndim)]
    return np.pad(array, widths, constant_values=fill)
