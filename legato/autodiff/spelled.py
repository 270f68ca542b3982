"""Recognizing a Softmax, a LogSoftmax or a Sigmoid that is spelled out in other ops.

Authors, exporters and our own targets have dozens of spellings, so no pattern is matched. The last
nodes are run on random numbers, and their result is compared with each activation's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from legato.autodiff.trials import shape_at, trial
from legato.errors import ModelError
from legato.ir import Module, Node, Tensor, dims, dtypes, traits

_LONGEST = 96  # nodes of a spelling
_SIZES = (3, 16, 64, 256)  # to try for the free ones; strides may leave nothing of the small
_FEWEST = 16  # elements that must agree
_EXPONENTIAL = traits.SCORINGS | {"Exp", "ReduceLogSumExp", "Softplus", "Tanh"}
_GAINS = (1, -1, 2)  # 1 / (1 + exp(x)) and (1 + tanh(x)) / 2 are sigmoids of -x and 2x


class Spelled(NamedTuple):
    """`op(gain * operand)`, with the operand in the result's shape."""

    op: str
    operand: Tensor
    axis: int | None = None
    gain: int = 1


class Spellings:
    def __init__(self, module: Module, nodes: Sequence[Node]) -> None:
        self.module, self.nodes = module, nodes
        self._fixed: set[Tensor] = set()  # what follows from stored values and sizes
        for node in nodes:
            if node.op in traits.SIZE_READERS or all(map(self._is_fixed, node.reads())):
                self._fixed.update(() if node.op in traits.RANDOM else node.results())

    def _is_fixed(self, x: Tensor) -> bool:
        return x in self._fixed or x.value is not None

    def find(self, y: Tensor) -> Spelled | None:
        return next(filter(None, (self._tried(x, y) for x in self._operands(y))), None)

    def _operands(self, y: Tensor) -> Iterator[Tensor]:
        """Each tensor that `y` is a function of, by an exponential and no layer. Nearest first."""
        ends, count, is_exponential = {y}, 0, False
        for node in reversed(self.nodes):
            if ends.isdisjoint(node.outputs):
                continue
            count += 1
            if count > _LONGEST or node.subgraphs() or any(map(self._is_weight, node.reads())):
                return
            ends.difference_update(node.outputs)
            ends.update(x for x in node.reads() if not self._is_fixed(x))
            is_power = node.op == "Pow" and self._is_fixed(node.inputs[0])
            is_exponential |= node.op in _EXPONENTIAL or is_power
            if is_exponential and len(ends) == 1:
                yield from (x for x in ends if x.is_float and x.known_shape is not None)

    def _is_weight(self, x: Tensor) -> bool:
        return x.is_float and x.value is not None and bool((x.value != x.value.flat[:1]).any())

    def _tried(self, x: Tensor, y: Tensor) -> Spelled | None:
        size = next((size for size in _SIZES if _count(y, size) > 1), 1)
        if not (count := _count(y, size)) or _count(x, size) != count:
            return None
        shape = shape_at(y, size)
        candidates = [Spelled("Sigmoid", x, gain=gain) for gain in _GAINS]
        axes = [axis for axis, n in enumerate(shape) if n > 1]
        candidates += [Spelled(op, x, axis) for op in sorted(traits.SOFTMAXES) for axis in axes]
        tolerance = 2e-2 if {x.dtype, y.dtype} & set(dtypes.HALVES) else 1e-4
        random = np.random.default_rng(0)
        for _ in range(-(-_FEWEST // count)):
            values = random.uniform(-6, 6, shape).astype(x.dtype)
            got = trial(self.module, self.nodes, y, {x: values.reshape(shape_at(x, size))}, size)
            if got is None or got.shape != shape:
                return None
            candidates = [each for each in candidates if _error(each, values, got) <= tolerance]
        return next(iter(candidates), None)


def _count(x: Tensor, size: int) -> int:
    """Of its elements, with each free size at `size`. 0 if the model cannot have that."""
    try:
        return max(dims.at_size(x.size, size), 0)
    except ModelError:
        return 0


def _error(spelled: Spelled, operand: np.ndarray, got: np.ndarray) -> float:
    powers = np.exp(spelled.gain * operand.astype(np.float64))
    total = 1 + powers if spelled.op == "Sigmoid" else powers.sum(spelled.axis, keepdims=True)
    expected = np.log(powers / total) if spelled.op == "LogSoftmax" else powers / total
    return float(np.abs(got.astype(np.float64) - expected).max() / np.abs(expected).max())
