"""Random ops, for a target that tells them apart by the names of their nodes."""

from typing import Any

from legato.ir import Builder, Tensor
from legato.legalize.substitutes.registry import substitute
from legato.legalize.widening import Results


@substitute("RandomNormalLike", "RandomUniformLike")
def named_for_its_op(g: Builder, x: Tensor, *, op_type: str, **attrs: Any) -> Results:
    """The name is unique as it stands, since the writer would append a number to it."""
    node = g.draft(op_type, 1, x, **attrs)
    node.name = f"{g.origin}/{len(g.nodes)}/{op_type}"
    return g.add(node)
