"""The logits behind an output that holds probabilities, so that no loss squashes them again.

They are emitted into the output's own builder, in its shape. Moves after the activation are
repeated on them. Where probabilities were blended, as by averaging or resizing, there are no
logits in the graph, and the logarithm of the output serves.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from legato.autodiff.registry import has_user_gradient
from legato.autodiff.spelled import Spellings
from legato.errors import UnsupportedError
from legato.ir import Node, Tensor, dims, dtypes, traits
from legato.ir.match import number, op, through, var
from legato.ir.simplify import permutation
from legato.lowerings.lowerer import Lowerer
from legato.quantized.formats import ROUNDING

_FARTHEST = 24  # nodes between the activation and the output
_UNCHANGING = traits.CASTS | {"Identity"}
_MOVES = traits.MOVES - {"CenterCropPad", "Pad", "Trilu"}  # those add zeros
# Their results lie between 0 and the largest element of their first input.
_AVERAGES = traits.RESIZES | traits.EXTREMA | (traits.MOVES - _MOVES) | {
    "AveragePool", "Clip", "GlobalAveragePool", "GlobalMaxPool", "GridSample", "MaxPool",
    "ReduceMean",
}  # fmt: skip

_P = var("p")
# scikit-learn spells two classes so, of a Sigmoid.
_TWO_CLASSES = op("Concat", number(1) - _P, _P)
_TOTAL = op(("ReduceSum", "ReduceL1"), _P)
_NORMALIZED = _P / (through({"Clip", "Max"}, _TOTAL) | op("Where", var("zero"), 1, _TOTAL))


@dataclass(frozen=True)
class Activation:
    """The output is `op` of `logits`, along `axis` if that is known."""

    op: str
    logits: Tensor
    axis: int | None = None
    is_blended: bool = False  # whether the logits are computed from the output
    top: float = 1  # no element of the output is larger
    second: Tensor | None = None  # of two classes, the logit that a Sigmoid made them from

    def for_softmax(self, axis: int) -> Tensor:
        """What a softmax along `axis` turns into the output, scaled to add up to 1."""
        return self.logits if self.axis == axis or self.op == "Sigmoid" else self.logarithms()

    def for_sigmoid(self) -> Tensor:
        """What a sigmoid turns into the output."""
        if self.op == "Sigmoid":
            return self.logits
        log_p = self.logarithms()
        return log_p - _logarithm(-log_p.g.op("Expm1", log_p))

    def logarithms(self) -> Tensor:
        g, logits = self.logits.g, _widened(self.logits)
        if self.op == "Sigmoid":
            return -g.op("Softplus", -logits)
        is_normalized = self.axis is None or self.is_blended
        return logits if is_normalized else g.op("LogSoftmax", logits, axis=self.axis)

    def read_from(self, y: Tensor) -> "Activation":
        """With logits that are computed from `y`, which holds such probabilities."""
        logits = _widened(y) if self.op == "LogSoftmax" else _logarithm(y)
        if self.op == "Sigmoid":
            logits -= _logarithm(1 - _widened(y))
        axis = self.axis if y.rank == self.logits.rank else None
        return Activation(self.op, logits, axis, True, self.top)


def last_activation(y: Tensor) -> Activation | None:
    """The Softmax, LogSoftmax or Sigmoid whose results a tensor of a typed graph holds."""
    found = _Search(y.g, y.g.nodes).behind(y, _FARTHEST)
    is_probability = found is not None and (found.op != "Sigmoid" or found.top < 1.001)
    return found if is_probability else None


def _widened(x: Tensor) -> Tensor:
    return x.astype(dtypes.accumulator(x.dtype))


def _logarithm(p: Tensor) -> Tensor:
    p = _widened(p)
    return p.g.log(p.g.maximum(p, float(np.finfo(p.dtype).tiny)))


class _Search:
    def __init__(self, g: Any, nodes: Sequence[Node]) -> None:
        self.g: Lowerer = g
        self.spellings = Spellings(g.module, nodes)
        self._found: dict[Tensor, Activation | None] = {}

    def behind(self, y: Tensor, reach: int) -> Activation | None:
        while y.node is not None and y.node.op in _UNCHANGING | ROUNDING:
            if y.node.op in traits.CASTS and not y.node.inputs[0].is_float:
                return None
            y = y.node.inputs[0]
        if y.node is None or y.known_shape is None or y.value is not None or not reach:
            return None
        if y not in self._found:
            with self.g.on_behalf_of(y.node.origin):
                self._found[y] = self._made_by(y.node, y, reach - 1)
        return self._found[y]

    def _made_by(self, node: Node, y: Tensor, reach: int) -> Activation | None:
        if node.subgraphs():
            return self._within(node, y, reach)
        if node.domain or (node.is_legacy and node.op in traits.SOFTMAXES):
            opened = self._opened(node, y)
            return None if opened is None else self.behind(opened, reach)
        if node.op in traits.SCORINGS:
            axis = None if node.op == "Sigmoid" else node.attrs.get("axis", -1) % y.rank
            return Activation(node.op, node.inputs[0], axis)
        if node.op in _MOVES:
            return self._two_classes(node, reach) or self._moved(node, y, reach)
        if spelled := self.spellings.find(y):
            logits = self.g.reshape(spelled.operand, y.shape) * spelled.gain
            return Activation(spelled.op, logits, spelled.axis)
        return self._normalized(y, reach) or self._blended(node, y, reach)

    def _within(self, node: Node, y: Tensor, reach: int) -> Activation | None:
        """Each branch or body must end in the same one."""
        place = node.outputs.index(y) - len(node.outputs)  # a Loop's body has one more in front
        found = [
            _Search(self.g, [*self.spellings.nodes, *body.nodes]).behind(
                body.outputs[place].tensor, reach
            )
            for body in node.subgraphs()
        ]
        if found[0] is None or any(each is None or each.op != found[0].op for each in found):
            return None
        return found[0].read_from(y)

    def _opened(self, node: Node, y: Tensor) -> Tensor | None:
        """`y` by the node's formula."""
        if not has_user_gradient(node.op):
            with contextlib.suppress(UnsupportedError):
                return self.g.lower(_twin(node, node.inputs))[node.outputs.index(y)]
        return None

    def _two_classes(self, node: Node, reach: int) -> Activation | None:
        matched = _TWO_CLASSES.match(node.output) if len(node.inputs) == 2 else None
        found = self.behind(matched["p"], reach) if matched else None
        if found is None or found.op != "Sigmoid" or found.top > 1:
            return None
        axis, second = node.attrs["axis"] % node.output.rank, found.logits
        if second.shape[axis] != 1:
            return None
        both = self.g.concat([self.g.zeros_like(second), second], axis)
        return Activation("Softmax", both, axis, second=second)

    def _moved(self, node: Node, y: Tensor, reach: int) -> Activation | None:
        count = len(node.inputs) if node.op == "Concat" else 1
        parts = self._all_behind(node.inputs[:count], reach)
        if not parts or len({part.op for part in parts}) > 1:
            return None
        first = parts[0]
        moved = [_widened(p.logits) if p.op == "Sigmoid" else p.logarithms() for p in parts]
        widest = max((x.dtype for x in moved), key=lambda dtype: dtype.itemsize)
        inputs = (*(x.astype(widest) for x in moved), *node.inputs[count:])
        logits: Any = self.g.add(_twin(node, inputs))[node.outputs.index(y)]
        axis = None if first.axis is None else _axis_after(node, y, first.axis)
        is_blended = any(part.is_blended for part in parts)
        logits = self.g.assume(logits, y.shape)
        return Activation(first.op, logits, axis, is_blended, max(part.top for part in parts))

    def _all_behind(self, tensors: Iterable[Tensor], reach: int) -> list[Activation]:
        """Nothing, unless each has an activation."""
        parts = []
        for x in tensors:
            if (found := self.behind(x, reach)) is None:
                return []
            parts.append(found)
        return parts

    def _normalized(self, y: Tensor, reach: int) -> Activation | None:
        """Probabilities over their sum, as scikit-learn gives them."""
        matched = _NORMALIZED.match(y)
        found = self.behind(matched["p"], reach) if matched and y.node else None
        if found is None or found.op == "LogSoftmax" or y.node is None:
            return None
        total = y.node.inputs[1]
        axes = [i for i, n in enumerate(total.shape) if n != y.shape[i - total.rank]]
        if total.rank != y.rank or len(axes) != 1:
            return None
        if found.axis == axes[0] and not found.is_blended:
            return found
        return Activation("Softmax", found.logarithms(), axes[0])

    def _blended(self, node: Node, y: Tensor, reach: int) -> Activation | None:
        operands = node.inputs[:1] if node.op in _AVERAGES | {"ReduceSum"} else node.reads()
        numbers = [float(x.item()) for x in operands if x.is_float and _is_number(x)]
        computed = [x for x in operands if not (x.is_float and _is_number(x))]
        if node.op not in _AVERAGES and not _blends(node, numbers):
            return None
        parts = self._all_behind(computed, reach)
        if not parts or any(part.op == "LogSoftmax" for part in parts):
            return None
        leading = next((part for part in parts if part.op == "Softmax"), parts[0])
        top = _top(node, [part.top for part in parts], numbers)
        return replace(leading, top=top).read_from(y)


def _is_number(x: Tensor) -> bool:
    return x.value is not None and x.size == 1


def _blends(node: Node, numbers: list[float]) -> bool:
    """Whether it makes probabilities of probabilities, and of these stored numbers."""
    if node.op == "Div":
        return _is_number(node.inputs[1]) and min(numbers) >= 1
    if node.op == "Sub":
        return _is_number(node.inputs[0]) and numbers == [1]
    is_blend = node.op in ("Add", "Max", "Mean", "Min", "Mul", "ReduceSum", "Sum")
    return is_blend and all(0 <= each <= 1 for each in numbers)


def _top(node: Node, tops: list[float], numbers: list[float]) -> float:
    match node.op:
        case "Add" | "Sum":
            return sum(tops + numbers)
        case "Mul":
            return float(np.prod(tops + numbers))
        case "Div":
            return tops[0] / numbers[0]
        case "ReduceSum":
            terms = node.inputs[0].size // node.output.size
            return tops[0] * (terms if isinstance(terms, int) else np.inf)
    return max(tops + numbers)


def _twin(node: Node, inputs: tuple[Tensor, ...]) -> Node:
    outputs = tuple(None if y is None else Tensor() for y in node.outputs)
    return replace(node, inputs=inputs, outputs=outputs, name=None)


def _axis_after(move: Node, y: Tensor, axis: int) -> int | None:
    """Where an axis of a move's input is in its result."""
    x = move.inputs[0]
    if move.op == "Transpose":
        return [each % x.rank for each in permutation(move)].index(axis)
    if move.op in traits.RESHAPES | {"Flatten"}:
        place = x.shape[axis], dims.product(x.shape[axis + 1 :])
        places = [(n, dims.product(y.shape[i + 1 :])) for i, n in enumerate(y.shape)]
        return places.index(place) if place in places else None
    if move.op == "Gather" and (along := move.attrs.get("axis", 0) % x.rank) != axis:
        return axis if axis < along else axis + y.rank - x.rank
    return axis if y.rank == x.rank else None
