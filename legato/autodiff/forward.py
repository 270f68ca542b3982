"""The forward pass to differentiate: typed, with functions inlined, perhaps in training mode."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

from legato.autodiff import noise
from legato.autodiff.registry import has_user_gradient
from legato.autodiff.signature import Names, step_counter, stored_value, variable
from legato.errors import warn
from legato.ir import Graph, Module, Node, Output, Tensor, dims, dtypes, traits
from legato.ir.control import Subgraph
from legato.lowerings.domains import require_domain
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import has_user_lowering
from legato.lowerings.rules.dropout import UNIFORM


class Forward(Lowerer):
    """It keeps every named tensor, since any may be asked for."""

    verbatim = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.named: dict[str, Tensor] = {}
        self.twins: dict[Tensor, Tensor] = {}  # of all tensors of the module's main graph
        self.next: dict[Tensor, Tensor] = {}  # the state inputs, and their values after this step
        self._hoisted: set[Tensor] = set()

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old.op != "Constant" or old.output not in self._hoisted:
            super().replay_node(old, mapping)

    def keeps_lists(self) -> bool:
        return False

    def refuses(self, node: Node) -> str | None:
        require_domain(self.module, node, "gradient", has_user_gradient)
        has_rule = has_user_lowering(node.op) or has_user_gradient(node.op)
        is_call = self.module.function(node) is not None and not has_rule
        if node.op == "SequenceMap":
            return "its results have types only once it is unrolled"
        return "it calls a function" if is_call or node.op_type == "ATen" else None

    def build(self) -> Graph:
        source = self.module.graph
        mapping = self.twins = self.adopt_inputs(source)
        inner = source.inner_weights()
        for name, x in inner.items():  # the main graph takes them over
            if x.node is None:
                mapping[x] = self.initializer(name, x.numpy())
            else:
                self.replay_node(x.node, mapping)
                mapping[x].name = name
        self._hoisted = set(inner.values())
        self.replay(source, mapping)
        state = {x.name for x in self.next}
        named = source.by_name() | inner
        self.named = {name: mapping[x] for name, x in named.items() if name not in state}
        kept = self.finish(
            [Output(None, x) for x in (*mapping.values(), *self.next.values())], source
        )
        return replace(kept, outputs=[y._replace(tensor=mapping[y.tensor]) for y in source.outputs])


class TrainingMode(Forward):
    """Dropout drops, and batch normalization uses and tracks the statistics of the batch.

    With `in_parts`, the graph sees a part of a batch, and the input `first_sample` says which.
    Each sample then gets the dropout masks that it would get in the whole batch. Without
    `tracks`, batch normalization stays in inference mode.
    """

    def __init__(
        self, module: Module, names: Names, seed: int, in_parts: bool, tracks: bool
    ) -> None:
        super().__init__(module)
        self.names, self.seed, self.in_parts, self.tracks = names, seed, in_parts, tracks
        self._statistics: dict[Tensor, Tensor] = {}  # the state input of each running statistic
        self._iterations: list[Tensor] = []  # of the loops around the present node
        self._first_sample: Tensor | None = None
        self._draws = 0
        self._own_nodes = False

    def refuses(self, node: Node) -> str | None:
        switches = node.op == "BatchNormalization" and not self._own_nodes
        if (
            switches
            or node.op in traits.DROPOUTS
            or node.op == UNIFORM
            or (node.op == "Scan" and _may_drop(node))
        ):
            return "it changes in training mode"
        return super().refuses(node)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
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

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if node.is_legacy:
            return super().lower(node)
        if node.op == UNIFORM:
            return [self._uniform(node)]
        if node.op == "BatchNormalization":
            return self._batch_normalization(node)
        if node.op in traits.DROPOUTS:
            x, ratio = node.inputs[0], node.input(1)
            node = replace(
                node, inputs=(x, self.const(0.5) if ratio is None else ratio, self.const(True))
            )
        return super().lower(node)

    def _uniform(self, node: Node) -> Tensor:
        like, step = node.inputs[0], step_counter(self, self.names)
        index = self.arange(like.size)
        if self.in_parts:
            if self._first_sample is None:
                self._first_sample = self.input(self.names.claim("first_sample"), dtypes.INT64, ())
            samples = next(x.shape[0] for x in self.inputs if x.known_shape)
            index = index + self._first_sample * (like.size // samples)
        self._draws += 1
        stream = zlib.crc32(repr((self.seed, node.attrs.get("seed"), self._draws)).encode())
        return self.reshape(
            noise.uniform(self, index, stream, [step, *self._iterations]), like.shape
        )

    def _batch_normalization(self, node: Node) -> Sequence[Tensor | None]:
        x, scale, bias, *running = node.inputs
        self._own_nodes = True
        try:
            if not self.tracks:
                attrs = node.attrs | {"training_mode": 0}
                return [self.op(node.op, *node.inputs, **attrs), *running]
            if len(self._scopes) > 1 or not all(map(_is_variable, running)):
                warn(f"{node.label} keeps its mode, as its running statistics cannot be fed back")
                return self.add(node)
            states = [self._state(statistic) for statistic in running]
            mean, variance = (self.next[state] for state in states)
            # ONNX tracks the biased variance and PyTorch the unbiased one, so convert both ways.
            count = self.tensor(dims.product(dims.replaced(x.shape, 1)), dtypes.FLOAT32)
            ratio = (self.maximum(count - 1, 1) / self.maximum(count, 1)).astype(variance.dtype)
            attrs = node.attrs | {"training_mode": 1}
            y, mean, biased = self.ops(node.op, 3, x, scale, bias, mean, variance * ratio, **attrs)
        finally:
            self._own_nodes = False
        self.next.update(zip(states, (mean, biased / ratio)))
        return [y, *(self.next[state] for state in states)]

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


def _is_variable(x: Tensor) -> bool:
    return x.node is None or stored_value(x) is not None


def _may_drop(node: Node) -> bool:
    bodies = (body.graph for body in node.attrs.values() if isinstance(body, Subgraph))
    inner = (inner for body in bodies for inner in body.walk())
    # An op of another domain may lower to a dropout.
    return any(node.op in traits.DROPOUTS or node.domain for node in inner)
