"""The lowering of ONNX's preview op Gradient, which needs the differentiator."""

from collections.abc import Sequence

from legato.errors import ModelError
from legato.ir import Output, Tensor
from legato.ir.control import Subgraph
from legato.ir.traits import GRADIENT
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import lowering


@lowering(GRADIENT)
def gradient(
    g: Lowerer, *inputs: Tensor, xs: Sequence[str], y: str, zs: Sequence[str] = (), body: Subgraph
) -> list[Tensor]:
    """The reader gives it a `body`: the part of the graph that leads from `xs` and `zs` to `y`."""
    # Late, since every program that loads a model registers this rule.
    from legato.autodiff.driver import Differentiator, pull_back

    if not all(x.is_float for x in inputs[: len(xs)]):
        raise ModelError("each of its xs must be floating-point")
    captured = body.graph.captures()
    given = [*inputs, *(body.outer.get(x, x) for x in captured)]
    d = Differentiator(g.module)
    formal = [d.input(None, x.known_dtype, x.known_shape) for x in given]
    for twin, x in zip(formal, given):
        twin.learn(x)
        twin.pinned = twin.is_float

    def forward(*watched: Tensor) -> list[Tensor]:
        outer = dict(zip(captured, formal[len(inputs) :]))
        (result,) = Subgraph(d, body.graph, outer)(*watched, *formal[len(xs) : len(inputs)])
        return [d.sum(result).astype(watched[0].dtype)]

    gradients = pull_back(d, forward, formal[: len(xs)], [d.const(1, inputs[0].dtype)])
    graph = d.finish([Output(None, dx) for dx in gradients])
    return g.replay(graph, dict(zip(formal, given)))
