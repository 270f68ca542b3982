"""Where a run's time goes, by the nodes of the user's model."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from legato.runtime.planning.plan import Timing
from legato.runtime.program import Program

_RUNS, _SECONDS = 20, 1.0  # it stops at whichever comes first


@dataclass
class NodeTime:
    """A step that fuses several nodes counts for the one with the most work."""

    node: str
    op: str
    seconds: float = 0.0
    flops: int = 0  # of its products, and by the direct algorithm for a convolution
    fused: list[str] = field(default_factory=list)

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None


def profile(program: Program, feeds: Mapping[str, Any]) -> list[NodeTime]:
    """The times of the quickest of several runs, longest first."""
    program.run(feeds)
    runs: list[list[Timing]] = []
    deadline = time.perf_counter() + _SECONDS
    try:
        while not runs or (len(runs) < _RUNS and time.perf_counter() < deadline):
            runs.append([])
            program.resources.timings = runs[-1]
            program.run(feeds)
    finally:
        program.resources.timings = None
    ops = {node.origin: node.op_type for node in program.graph.walk()}
    rows: dict[str, NodeTime] = {}
    for step in min(runs, key=lambda run: sum(each.seconds for each in run)):
        name, *others = step.origins
        row = rows.setdefault(name, NodeTime(name, ops.get(name, "")))
        row.seconds += step.seconds
        row.flops += step.flops
        row.fused = list(dict.fromkeys([*row.fused, *others]))
    return sorted(rows.values(), key=lambda row: -row.seconds)
