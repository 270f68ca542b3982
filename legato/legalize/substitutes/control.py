"""If and Loop as straight graphs, for a target that has no control flow."""

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor
from legato.ir.control import Body
from legato.ir.limits import MOST_RULE_NODES
from legato.legalize.substitutes.registry import substitute

_MOST_UNROLLED = 1024  # steps


@substitute("If")
def both_branches(
    g: Builder, condition: Tensor, *, then_branch: Body, else_branch: Body
) -> list[Tensor] | None:
    try:
        pairs = list(zip(then_branch(), else_branch(), strict=True))
    except ModelError:  # a branch that is only valid for other shapes
        return None
    if any(a.shape != b.shape or _may_fail(a) or _may_fail(b) for a, b in pairs):
        return None
    return [g.where(condition.reshape(), a, b) for a, b in pairs]


def _may_fail(y: Tensor) -> bool:
    """Whether its node is invalid for these shapes, which only the If kept from running."""
    return y.node is not None and y.node.refusal is not None


@substitute("Loop")
def unrolled(
    g: Builder, count: Tensor | None = None, going: Tensor | None = None, *state: Tensor, body: Body
) -> list[Tensor]:
    """It ends after `count` steps, or when the condition is known to be false."""
    if count is not None and count.item() > _MOST_UNROLLED and going is None:
        raise UnsupportedError(f"it has over {_MOST_UNROLLED} steps, too many to unroll")
    start, carried, rows = len(g.nodes), list(state), list[list[Tensor]]()
    flag = g.const(True) if going is None else going
    while (count is None or len(rows) < count.item()) and flag.item():
        if len(rows) == _MOST_UNROLLED or len(g.nodes) - start > MOST_RULE_NODES:
            most = f"{_MOST_UNROLLED} steps or {MOST_RULE_NODES:,} nodes"
            raise UnsupportedError(f"unrolled, it would have over {most}")
        flag, *results = body(g.size(len(rows)), flag, *carried)
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    if not rows:
        raise UnsupportedError("it has no step to unroll")
    return [*carried, *(g.stack(column, 0) for column in zip(*rows))]
