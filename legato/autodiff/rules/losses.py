"""The gradient of the losses over class labels."""

from legato.autodiff.registry import gradient
from legato.ir import Builder, Node, Tensor
from legato.lowerings.rules.losses import SURPRISAL


@gradient(SURPRISAL)
def surprisal(g: Builder, node: Node, dy: Tensor) -> list[Tensor | None]:
    log_prob, (labels, ignored, scores) = node.inputs[0], map(node.input, (1, 2, 3))
    assert labels is not None
    one_hot = g.equal(g.unsqueeze(labels, 1), g.iota(log_prob.shape, 1)).astype(dy.dtype)
    dy = g.unsqueeze(dy, 1)
    dx = one_hot * -dy if scores is None else (g.exp(log_prob) - one_hot) * dy
    if ignored is not None:  # selected and not multiplied, since an ignored row may hold anything
        dx = g.where(g.unsqueeze(ignored, 1), 0, dx)
    return [dx] if scores is None else [None, None, None, dx]
