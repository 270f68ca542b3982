"""RNN, GRU and LSTM: one Loop for each direction, with the inputs projected before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims
from legato.lowerings.registry import in_float32, lowering, record_of
from legato.lowerings.rules.indexing import within_steps

Activation = Callable[[Tensor], Tensor]
# From one step's projected input and the state to the new state, which begins with the output.
Cell = Callable[..., list[Tensor]]

USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
# The defaults of the parameters that each activation takes from the node's two lists.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{op: {} for op in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Elu": {"alpha": 1.0},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}
IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Recurrence(NamedTuple):
    """The attributes that all three layers have."""

    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def functions(self, g: Builder, defaults: Sequence[str]) -> Iterator[Activation]:
        """The activations of the first direction, and then those of the second."""
        given = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        for name in self.activations or [*defaults] * 2:
            op = next((op for op in _ACTIVATIONS if op.lower() == name.lower()), None)
            if op is None:
                raise ModelError(f"there is no activation '{name}'")
            attrs = {key: next(given[key], default) for key, default in _ACTIVATIONS[op].items()}
            yield partial(g.op, op, **attrs)


class Products(NamedTuple):
    """How rows are multiplied by the weights of a direction, where that is no plain MatMul."""

    of_input: Callable[[Tensor, int], Tensor]
    of_state: Callable[[Tensor, int], Tensor]


@dataclass
class _Direction:
    """What a cell needs to know of one direction of a layer."""

    g: Builder
    index: int
    r: Tensor  # (hidden, gates * hidden)
    input_bias: Tensor
    state_bias: Tensor
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, which: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = self.g.op("Clip", x, *(self.g.const(s * self.clip, x.dtype) for s in (-1, 1)))
        return self.activations[which](x)

    def gates(self, x: Tensor, *widths: int) -> list[Tensor]:
        """The last axis in parts, each a number of gates wide."""
        sizes = self.g.sizes([width * self.r.shape[0] for width in widths])
        return self.g.ops("Split", len(widths), x, sizes, axis=-1)


def _layer(
    g: Builder,
    make_cell: Callable[[_Direction], tuple[Tensor, Cell]],
    default_activations: Sequence[str],
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    products: Products | None = None,
    **attrs: Any,
) -> list[Tensor]:
    """`make_cell` gives the bias of the input's projection, and the cell."""
    (x, w, r, b, lengths), layer = operands, record_of(_Recurrence, attrs)
    directions, layout = IS_REVERSED.get(layer.direction), layer.layout
    if directions is None:
        raise ModelError(f"there is no direction '{layer.direction}'")
    count, each = len(directions), len(default_activations)
    what = "the weights' and the attribute's numbers of directions"
    dims.same(w.shape_of_rank(3)[0], count, what)
    width = r.shape_of_rank(3)[2]
    hidden = dims.same(width, layer.hidden_size or width, "the weights' and hidden_size")
    functions = list(layer.functions(g, default_activations))
    if len(functions) < count * each:
        raise ModelError(f"it needs {count * each} activations, not {len(functions)}")
    x = g.moveaxis(x, layout, 0)
    b = g.full((count, 2 * r.shape[1]), 0, x.dtype) if b is None else b

    runs = []
    for d, is_reversed in enumerate(directions):
        input_bias, state_bias = g.ops("Split", 2, g.gather(b, d), num_outputs=2)
        own = functions[d * each :]
        direction = _Direction(g, d, g.gather(r, d).mT, input_bias, state_bias, own, layer.clip)
        bias, cell = make_cell(direction)
        starts = (0 if s is None else g.gather(s, d, layout) for s in initial)
        state = [g.full((x.shape[1], hidden), start, x.dtype) for start in starts]
        projected = x @ g.gather(w, d).mT if products is None else products.of_input(x, d)
        runs.append(_run(g, cell, projected + bias, state, lengths, is_reversed))
    y, *final = zip(*runs)
    return [g.moveaxis(g.stack(y, 1), 2, 0 if layout else 2), *(g.stack(s, layout) for s in final)]


def _run(
    g: Builder,
    cell: Cell,
    projected: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    is_reversed: bool,
) -> list[Tensor]:
    """Every step's output, and the last state. Past its length, a sample keeps its state."""
    time = [0] if is_reversed else []
    rows, steps = g.flip(projected, time), projected.shape[0]
    if lengths is not None:
        lengths = g.expand(g.unsqueeze(within_steps(g, lengths, steps), 1), (projected.shape[1], 1))

    def step(i: Tensor, *state: Tensor) -> list[Tensor]:
        new = cell(g.gather(rows, i), *state)
        if lengths is None:
            return [*new, new[0]]
        is_within = (steps - 1 - i if is_reversed else i) < lengths
        return [*map(partial(g.where, is_within), new, state), g.where(is_within, new[0], 0)]

    *final, y = g.loop(steps, initial, step, stacked=1)
    if lengths is not None:  # as in onnxruntime, an empty sequence ends in a state of zeros
        final = [g.where(lengths > 0, state, 0) for state in final]
    return [g.flip(y, time), *final]


def _with_blanks(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    """X, W, R, B, the lengths, the first states and the peepholes. Those left out are None."""
    return [*inputs, *[None] * (count - len(inputs))]


@lowering("RNN")
@in_float32
def rnn(g: Builder, *inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
    def make_cell(d: _Direction) -> tuple[Tensor, Cell]:
        return d.input_bias + d.state_bias, lambda row, h: [d.activate(0, row + h @ d.r)]

    *operands, initial_h = _with_blanks(inputs, 6)
    return _layer(g, make_cell, USUAL_ACTIVATIONS["RNN"], operands, [initial_h], **attrs)


@lowering("GRU")
@in_float32
def gru(
    g: Builder, *inputs: Tensor | None, linear_before_reset: int = 0, **attrs: Any
) -> list[Tensor]:
    def make_cell(d: _Direction) -> tuple[Tensor, Cell]:
        r_gates, r_new = d.gates(d.r, 2, 1)
        b_gates, b_new = d.gates(d.state_bias, 2, 1)

        def cell(row: Tensor, h: Tensor) -> list[Tensor]:
            x_gates, x_new = d.gates(row, 2, 1)
            keep, reset = d.gates(d.activate(0, x_gates + h @ r_gates), 1, 1)
            if linear_before_reset:
                new = d.activate(1, x_new + reset * (h @ r_new + b_new))
            else:
                new = d.activate(1, x_new + (reset * h) @ r_new + b_new)
            return [(1 - keep) * new + keep * h]

        return d.input_bias + g.concat([b_gates, g.zeros_like(b_new)], 0), cell

    *operands, initial_h = _with_blanks(inputs, 6)
    return _layer(g, make_cell, USUAL_ACTIVATIONS["GRU"], operands, [initial_h], **attrs)


@lowering("LSTM")
@in_float32
def lstm(g: Builder, *inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
    *operands, initial_h, initial_c, peepholes = _with_blanks(inputs, 8)
    return lstm_layer(g, operands, [initial_h, initial_c], peepholes, **attrs)


def lstm_layer(
    g: Builder,
    operands: Sequence[Tensor | None],
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    *,
    products: Products | None = None,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: _Direction) -> tuple[Tensor, Cell]:
        p = None if peepholes is None else d.gates(g.gather(peepholes, d.index), 1, 1, 1)

        def cell(row: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            recalled = h @ d.r if products is None else products.of_state(h, d.index)
            sums = d.gates(row + recalled, 1, 1, 1, 1)  # input, output, forget, candidate

            def gate(k: int, seen: Tensor) -> Tensor:
                return d.activate(0, sums[k] if p is None else sums[k] + p[k] * seen)

            admit = gate(0, c)
            keep = 1 - admit if input_forget else gate(2, c)
            c = keep * c + admit * d.activate(1, sums[3])
            return [gate(1, c) * d.activations[2](c), c]  # the cell itself is not clipped

        return d.input_bias + d.state_bias, cell

    return _layer(g, make_cell, USUAL_ACTIVATIONS["LSTM"], operands, initial, products, **attrs)
