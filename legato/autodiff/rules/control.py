"""Gradients of If and Loop. Each runs its body again, followed by the body's gradient."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from legato.autodiff.driver import Differentiator, pull_back
from legato.autodiff.registry import gradient
from legato.errors import UnsupportedError
from legato.ir import Builder, Dim, Graph, Node, Tensor, dims, needed, traits
from legato.ir.control import LoopHistory, Subgraph
from legato.lowerings.rules.control.sequences import construct, elements


def _varying(g: Differentiator, captured: Iterable[Tensor]) -> list[Tensor]:
    """Those that need a gradient. A sequence stands for its tensors."""
    groups = ([x] if x.is_float else elements(g, x) for x in captured if x in g.varying)
    return list(dict.fromkeys(x for group in groups for x in group if x in g.varying))


def _draws(node: Node) -> bool:
    if node.op not in traits.DROPOUTS:
        return node.op in traits.RANDOM
    training = node.input(2)
    return training is not None and (training.value is None or bool(training.item()))


def _again(
    g: Differentiator, body: Graph, given: dict[Tensor, Tensor], inputs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Emit a body again, with the `given` tensors in place of some that it reads."""
    for node in body.walk():
        if _draws(node):
            raise UnsupportedError(
                f"its body holds the random {node.op_type} '{node.origin}', which would draw other "
                "numbers on the way back; draw them outside the body"
            )
    sequences = {
        x: construct(g, [given.get(item, item) for item in elements(g, x)])
        for x in body.captures()
        if x in g.varying and not x.is_float
    }
    return Subgraph(g, body, given | sequences)(*inputs)


@gradient("If")
def if_(g: Differentiator, node: Node, *dys: Tensor | None) -> dict[Tensor, Tensor]:
    wrt = _varying(g, node.reads())

    def branch(name: str) -> list[Tensor]:
        return pull_back(g, lambda *xs: _again(g, node.attrs[name], dict(zip(wrt, xs))), wrt, dys)

    branches = (partial(branch, name) for name in ("then_branch", "else_branch"))
    gradients = g.cond(node.inputs[0], len(wrt), *branches)
    return {x: g.assume(dx, x.shape) for x, dx in zip(wrt, gradients)}


@gradient("Loop")
def loop(g: Differentiator, node: Node, *dys: Tensor | None) -> dict[Tensor, Tensor]:
    """A second Loop walks back through the states, which the first is made to stack.

    It carries the state's cotangents and a running sum for each captured tensor. A tensor of which
    step `i` reads row `i` needs no sum: its gradient's rows are stacked.
    """
    body: Graph = node.attrs["body"]
    initial = node.inputs[2:]
    _require_fixed_shapes(node)
    active = _active_states(g, node, dys)
    reads = _row_reads(g, body)
    rest = replace(body, nodes=[other for other in body.nodes if other not in reads])
    summed = _varying(g, rest.captures())
    states = [body.inputs[2 + k] for k in active]
    leaves = [*states, *summed, *(read.output for read in reads)]
    history, start = LoopHistory(g, node), len(g.nodes)

    def step(i: Tensor, *carried: Tensor) -> list[Tensor]:
        t = history.steps - 1 - i
        then = {x: g.gather(stack, t) for x, stack in history.stacks.items()}

        def forward(*xs: Tensor) -> list[Tensor]:
            given = then | dict(zip(leaves, xs))
            return _again(g, rest, given, [t, g.const(True), *map(given.__getitem__, then)])[1:]

        seeds = [*map(dict(zip(active, carried)).get, range(len(initial)))]
        seeds += [None if dy is None else g.gather(dy, t) for dy in dys[len(initial) :]]
        values = [*(then[x] for x in states), *summed, *(g.gather(r.inputs[0], t) for r in reads)]
        results = pull_back(g, forward, values, seeds)
        for k in range(len(states), len(carried)):
            results[k] += carried[k]
        return results

    last = [g.zeros_like(initial[k]) if (dy := dys[k]) is None else dy for k in active]
    results = g.loop(history.steps, [*last, *map(g.zeros_like, summed)], step, len(reads))
    history.keep(needed(g.nodes[start:], results)[1])
    whole = [*(initial[k] for k in active), *summed]
    parts = [(x, g.assume(dx, x.shape)) for x, dx in zip(whole, results)]
    for read, rows in zip(reads, results[len(whole) :]):
        parts.append((read.inputs[0], _in_order(g, rows, history.steps, read.inputs[0])))
    gradients: dict[Tensor, Tensor] = {}
    for x, dx in parts:
        gradients[x] = gradients[x] + dx if x in gradients else dx
    return gradients


def _require_fixed_shapes(node: Node) -> None:
    """Refuse a state that provably changes. Where only the run tells, stacking it fails there."""
    body = node.attrs["body"]
    for first, old, (_, new, _) in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:]):
        if (
            first.known_dtype is None
            or old.known_shape is None
            or any(map(_differ, old.shape, new.shape))
            or any(_differ(n, m) for n, m in zip(first.shape, new.shape) if dims.is_static((n, m)))
        ):
            name = old.name or first.name
            state = f"the Loop's state '{name}'" if name else "a state of the Loop"
            raise UnsupportedError(
                f"{state} is not a tensor of one shape in every step, which its gradient needs; "
                "give it a fixed size, or stack it instead"
            )


def _differ(n: Dim, m: Dim) -> bool:
    return n != m and (dims.at_least(n, m) or dims.at_least(m, n))


def _active_states(g: Differentiator, node: Node, dys: Sequence[Tensor | None]) -> list[int]:
    """The states that vary and also bear on an output with a cotangent, in any number of steps."""
    body = node.attrs["body"]
    states = {k: x for k, x in enumerate(body.inputs[2:]) if x.is_float}
    sources = [needed(body.nodes, [output.tensor])[1] for output in body.outputs[1:]]
    varies = {k for k in states if not g.varying.isdisjoint([node.inputs[2 + k], *sources[k]])}
    matters = {k for k, dy in enumerate(dys) if dy is not None}
    for _ in states:
        varies |= {k for k in states if any(states[j] in sources[k] for j in varies)}
        matters |= {j for j in states if any(states[j] in sources[k] for k in matters)}
    return sorted(varies & matters)


def _row_reads(g: Differentiator, body: Graph) -> list[Node]:
    """The nodes by which step `i` takes row `i` of an outer tensor that varies."""
    return [
        node
        for node in body.nodes
        if node.op == "Gather"
        and node.inputs[0] in g.varying
        and node.inputs[1] is body.inputs[0]
        and node.attrs.get("axis", 0) == 0
    ]


def _in_order(g: Builder, rows: Tensor, steps: Dim, x: Tensor) -> Tensor:
    """The gradient of `x` from that of its first rows, last to first."""
    rows = g.flip(rows, 0)
    if steps == x.shape[0]:
        return rows
    flat = g.op("Reshape", rows, g.const([-1]))  # after no step at all, the other sizes are lost
    return g.reshape(g.pad(flat, [0], [x.size - flat.size]), x.shape)
