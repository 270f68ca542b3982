"""What was changed in a node that two models both have."""

from typing import Any

import numpy as np

from legato.inspection.listing import literal
from legato.ir import Node, schemas


def edits(ours: Node, theirs: Node) -> list[str]:
    """Its attributes and weights that differ. None, if it is not the same op on the same data."""
    is_alike = (ours.op, len(ours.inputs)) == (theirs.op, len(theirs.inputs))
    if not is_alike or not schemas.same_version(ours.op, ours.opset, theirs.opset):
        return []
    found = []
    for x, other in zip(ours.inputs, theirs.inputs):
        a, b = x.stored, other.stored
        if a is None or b is None:
            if a is not b or getattr(x, "name", None) != getattr(other, "name", None):
                return []
        elif a.dtype != b.dtype:
            return []
        elif not np.array_equal(a, b):
            found.append(f"its stored input '{x.name}' has other values in the other model")
    for name in sorted({*ours.attrs, *theirs.attrs}):
        mine, yours = (_attribute(node, name) for node in (ours, theirs))
        if not ours.subgraphs() and not np.array_equal(mine, yours):
            values = f"{literal(mine)}, and {literal(yours)}"
            found.append(f"its '{name}' is {values} in the other model")
    return found


def _attribute(node: Node, name: str) -> Any:
    return node.attrs.get(name, schemas.default(node.op, name, node.opset))
