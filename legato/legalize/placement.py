"""The nodes that an NPU's toolchain leaves to the CPU."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from legato.ir import Module, Node
from legato.messages import some


@dataclass(frozen=True)
class CpuNode:
    """It may be one that the toolchain has made."""

    op: str
    name: str  # its own or that of its result, if it has any
    is_custom: bool = False  # whether the compiler took it for an op that the user will supply

    def is_named_as(self, node: Node) -> bool:
        return bool(self.name) and self.name in (node.name, *(y.name for y in node.results()))

    def within(self, module: Module) -> "CpuNode":
        """With its op, since a user's engine gives only names."""
        ops = (node.op for node in module.graph.walk() if self.is_named_as(node))
        return self if self.op else CpuNode(next(ops, "node"), self.name)


def placement(on_cpu: Sequence[CpuNode]) -> str:
    """As in `left to the CPU: 2 Exp ('a', 'b'), 1 Sin ('c')`."""
    names = defaultdict(list)
    for node in on_cpu:
        names[node.op].append(node.name)
    told = []
    for op, group in names.items():
        shown = some([f"'{name}'" for name in group if name])
        told.append(f"{len(group)} {op} ({shown})" if shown else f"{len(group)} {op}")
    text = f"left to the CPU: {', '.join(told) or 'no node'}"
    custom = sorted({node.op for node in on_cpu if node.is_custom})
    return f"{text}; a board may need a custom operator for {some(custom)}" if custom else text
