"""The forward pass with dropout and batch normalization switched on, or switched off."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

from legato.autodiff import noise
from legato.autodiff.forward import Forward
from legato.autodiff.parts import WHOLE, Part
from legato.autodiff.signature import Names, step_counter, stored_value, variable
from legato.autodiff.weights.exporters import Export
from legato.autodiff.weights.record import read_record
from legato.errors import LegatoError, warn
from legato.ir import Dim, Expr, Module, Node, Tensor, dims, dtypes, needed, traits
from legato.ir.control import Subgraph
from legato.ir.match import SCALAR, op, through, var
from legato.lowerings.rules.dropout import UNIFORM

Results = Sequence[Tensor | None]

_NORM = "BatchNormalization"
_FOLDED = re.compile(r"onnx::Conv_\d+")  # a weight that PyTorch's older exporter has computed

_DRAW = through(traits.CASTS, op(("RandomUniform", "RandomUniformLike")).named("draw"))
_LEVEL = through(traits.CASTS | {"Expand"}, SCALAR.named("level"))
_BELOW = op(("Less", "LessOrEqual"), _DRAW, _LEVEL) | op(
    ("Greater", "GreaterOrEqual"), _LEVEL, _DRAW
)
_ABOVE = op(("Less", "LessOrEqual"), _LEVEL, _DRAW) | op(
    ("Greater", "GreaterOrEqual"), _DRAW, _LEVEL
)
# A spelled dropout's mask: ones with the probability `level`, and with that of its complement.
_KEPT_AT_LEVEL = op(traits.CASTS, _BELOW | op("Not", _ABOVE)) | op("Floor", _DRAW + _LEVEL)
_LOST_AT_LEVEL = op(traits.CASTS, _ABOVE | op("Not", _BELOW))
# Alpha dropout as PyTorch spells it. Its mean is not `x`, since it keeps the variance too.
_MASK, _NUMBER = var("mask"), through(traits.CASTS, SCALAR)
_ALPHA_DROPPED = var("x") * (_MASK * _NUMBER) + ((_MASK + _NUMBER) * _NUMBER + _NUMBER)


class _Switching(Forward):
    def __init__(self, module: Module, names: Names | None = None, part: Part = WHOLE) -> None:
        super().__init__(module, names, part)
        self._is_switched = False
        if lowered := read_record(module).batch_normalized:
            found = f"a rewrite has lowered the batch normalization '{lowered[0]}' in training mode"
            remedy = "use the model from before, and `convert --inference` ahead of that rewrite"
            raise LegatoError(f"{found}, so it can no longer be switched; {remedy}")

    def refuses(self, node: Node) -> str | None:
        switches = node.op == _NORM and not self._is_switched
        if switches or node.op in traits.DROPOUTS:
            return "it depends on the mode"
        return super().refuses(node)

    def _normalized(self, node: Node, *inputs: Tensor, training: int) -> list[Tensor]:
        self._is_switched = True
        self.normalizing.add(node.origin)
        try:
            attrs = node.attrs | {"training_mode": training}
            return self.ops(_NORM, 1 + 2 * training, *inputs, **attrs)
        finally:
            self._is_switched = False

    def _by_running_statistics(self, node: Node) -> Results:
        return [*self._normalized(node, *node.inputs, training=0), *node.inputs[3:]]


class InferenceMode(_Switching):
    """Nothing is dropped, and no statistic is the batch's, however the file was exported."""

    def __init__(self, module: Module, names: Names | None = None, part: Part = WHOLE) -> None:
        super().__init__(module, names, part)
        self._masks: set[Tensor] = set()  # the means that stand for dropout's masks

    def refuses(self, node: Node) -> str | None:
        return "it may be a dropout's mask" if node.op == "Bernoulli" else super().refuses(node)

    def lower(self, node: Node) -> Results:
        if node.op == _NORM and not node.is_legacy:
            return self._by_running_statistics(node)
        if node.op in traits.DROPOUTS and not node.is_legacy:
            node = replace(node, inputs=(node.inputs[0], self.const(0.0), self.const(False)))
        return super().lower(node)

    def add(self, node: Node, verbatim: bool = False) -> Results:
        """A mask that is spelled out gives way to its mean, which the dropout's scale undoes."""
        results = super().add(node, verbatim)
        y = results[0] if node.op in traits.CASTS | {"Add", "Floor"} else None
        if y is None or not y.is_float:
            return results
        if (mean := _mean_of_mask(y)) is not None:
            self._masks.add(mask := self.full(y.shape, mean, y.dtype))
            return [mask]
        found = _ALPHA_DROPPED.match(y) if self._masks else None
        return [found["x"]] if found and found["mask"] in self._masks else results


def _mean_of_mask(y: Tensor) -> float | None:
    kept = _KEPT_AT_LEVEL.match(y)
    if (found := kept or _LOST_AT_LEVEL.match(y)) is None:
        return None
    bounds, level = found.node("draw").attrs, found["level"].item()
    if (bounds.get("low", 0), bounds.get("high", 1)) != (0, 1) or not 0 <= level <= 1:
        return None
    return level if kept else 1 - level


class TrainingMode(_Switching):
    """Dropout drops, and batch normalization uses and tracks the statistics of the batch.

    Without `tracks`, batch normalization stays in inference mode.
    """

    def __init__(
        self, module: Module, names: Names, seed: int, tracks: bool, part: Part = WHOLE
    ) -> None:
        super().__init__(module, names, part)
        self.seed, self.tracks = seed, tracks
        self._statistics: dict[Tensor, Tensor] = {}  # the state input of each running statistic
        self._iterations: list[Tensor] = []  # of the loops around the present node
        self._first_sample: Tensor | None = None
        self._draws = 0

    def refuses(self, node: Node) -> str | None:
        if node.op == UNIFORM or (node.op == "Scan" and _may_drop(node)):
            return "it changes in training mode"
        return super().refuses(node)

    def add(self, node: Node, verbatim: bool = False) -> Results:
        if node.op == "Loop" and (not verbatim or _may_drop(node)):
            body = node.attrs["body"]

            def counted(iteration: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
                self._iterations.append(iteration)
                try:
                    return body(iteration, *inputs)
                finally:
                    self._iterations.pop()

            node.attrs["body"] = counted
        return super().add(node, verbatim)

    def lower(self, node: Node) -> Results:
        if node.is_legacy:
            return super().lower(node)
        if node.op == UNIFORM:
            return [self._uniform(node)]
        if node.op == _NORM:
            is_trained = self.tracks and self._can_track(node)
            return self._by_batch(node) if is_trained else self._by_running_statistics(node)
        if node.op in traits.DROPOUTS:
            x, ratio = node.inputs[0], node.input(1)
            node = replace(
                node, inputs=(x, self.const(0.5) if ratio is None else ratio, self.const(True))
            )
        return super().lower(node)

    def _uniform(self, node: Node) -> Tensor:
        like, step = node.inputs[0], step_counter(self, self.names)
        samples = next((x.shape[0] for x in self.inputs if x.known_shape), 1)
        index = self.arange(like.size)
        if self.part.is_placed:
            if self._first_sample is None:
                self._first_sample = self.input(self.names.claim("first_sample"), dtypes.INT64, ())
            index = index + self._first_sample * (like.size // samples)
        self._draws += 1
        self.drawing.add(node.origin)
        stream = zlib.crc32(repr((self.seed, node.attrs.get("seed"), self._draws)).encode())
        drawn = noise.uniform(self, index, stream, [step, *self._iterations])
        if not (axis := _batch_axis(like, samples)):
            return self.reshape(drawn, like.shape)
        by_sample = self.reshape(drawn, (like.shape[axis], *dims.replaced(like.shape, axis)))
        return self.moveaxis(by_sample, 0, axis)

    def _can_track(self, node: Node) -> bool:
        x, running = node.inputs[0], node.inputs[3:]
        if _values_per_channel(x) == 1:
            cause = "a batch has only one value for each channel"
        elif len(self._scopes) == 1 and all(map(_is_variable, running)):
            return True
        elif x in needed(self.nodes, running)[1]:  # they are the batch's already
            return False
        else:
            cause = "they cannot be fed back"
        warn(f"the batch normalization of {node.label} keeps its running statistics, as {cause}")
        return False

    def _by_batch(self, node: Node) -> Results:
        """A batch with one value for each channel gets the running statistics, and leaves them."""
        whole, scale, bias, *running = node.inputs
        x = self.part.without_filling(whole)
        states = [self._state(statistic) for statistic in running]
        before = mean, variance = [self.next[state] for state in states]
        count = self.tensor(_values_per_channel(x), dtypes.FLOAT32)
        may_be_alone = _may_be_one(dims.replaced(x.shape, 1))
        if may_be_alone:  # the value less the batch's mean is 0 then, so the bias can carry it
            corner = x[(slice(1), slice(None), *[slice(1)] * (x.rank - 2))]
            row = self.sum(corner, [0, *range(2, x.rank)])[None]
            (alone,) = self._normalized(node, row, scale, bias, mean, variance, training=0)
            bias = self.where(count > 1, bias, alone[0].astype(bias.dtype))
        # ONNX tracks the biased variance and PyTorch the unbiased one, so convert both ways.
        ratio = (self.maximum(count - 1, 1) / self.maximum(count, 1)).astype(variance.dtype)
        y, mean, biased = self._normalized(node, x, scale, bias, mean, variance * ratio, training=1)
        after = [mean, biased / ratio]
        if may_be_alone:
            after = [self.where(count > 1, new, old) for new, old in zip(after, before)]
        self.next.update(zip(states, after))
        if x is not whole:
            filling = self.expand(y[:1], (whole.shape[0] - x.shape[0], *y.shape[1:]))
            y = self.assume(self.concat([y, filling], 0), whole.shape)
        return [y, *after]

    def _state(self, statistic: Tensor) -> Tensor:
        """Exporters store equal arrays once, so each alias of one becomes a state of its own."""
        if statistic not in self._statistics:
            state, value = statistic, stored_value(statistic)
            if statistic not in self.inputs and value is not None:
                state = variable(self, str(statistic.name), value)
                statistic.name = None
            state.value = None
            self._statistics[statistic] = self.next[state] = state
        return self._statistics[statistic]


def is_switched_on(node: Node) -> bool:
    """Whether a node of a typed graph is in training mode as the file has it."""
    if node.op in traits.DROPOUTS:
        switch = node.input(2)
        return switch is not None and switch.value is not None and bool(switch.item())
    return node.op == _NORM and bool(node.attrs.get("training_mode"))


def folded_norms(module: Module) -> str | None:
    """What to tell a user, if PyTorch's exporters show to have folded batch normalizations."""
    nodes = list(module.graph.walk())
    exported = sum(name.endswith("running_mean") for name in Export(module).kinds)
    biases = (node.input(2) for node in nodes if node.op == "Conv")
    computed = sum(x is not None and bool(_FOLDED.fullmatch(x.name or "")) for x in biases)
    count = max(computed, exported - sum(node.op == _NORM for node in nodes))
    if module.functions or not count:
        return None
    found = f"the exporter has folded {count} batch normalization{'s' * (count > 1)} away"
    return f"{found}, so training uses no statistics of the batch there"


def _batch_axis(x: Tensor, samples: Dim) -> int:
    """The first, unless a symbolic size shows another."""
    sizes, batch = list(map(dims.by_name, x.shape)), dims.by_name(samples)
    return sizes.index(batch) if isinstance(batch, Expr) and batch in sizes else 0


def _values_per_channel(x: Tensor) -> Dim:
    return dims.product(dims.replaced(x.shape, 1))


def _may_be_one(sizes: Sequence[Dim]) -> bool:
    return not any(isinstance(n, int) and n > 1 for n in sizes)


def _is_variable(x: Tensor) -> bool:
    return x.node is None or stored_value(x) is not None


def _may_drop(node: Node) -> bool:
    bodies = (body.graph for body in node.attrs.values() if isinstance(body, Subgraph))
    inner = (inner for body in bodies for inner in body.walk())
    # An op of another domain may lower to a dropout.
    return any(node.op in traits.DROPOUTS or node.domain for node in inner)
