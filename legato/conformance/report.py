"""What a comparison found, as data and as text."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from legato.comparing.case import Case
from legato.comparing.difference import Difference, least_tolerances, passing_flags
from legato.errors import LegatoError
from legato.legalize.placement import CpuNode, placement
from legato.messages import some


@dataclass(frozen=True)
class NodeResult:
    """One output of one node."""

    node: str
    op: str
    status: str  # "right", "rounding", "renamed" or "wrong"
    alone: Difference  # when the node is fed the oracle's values
    accumulated: Difference | None


@dataclass
class FaultyNode:
    node: str
    op: str
    difference: Difference
    nodes: list[str]  # those that were run together, as nothing between them could be fed
    is_joint: bool  # whether each of them is right alone
    case: Case = field(repr=False)  # those nodes as a model, with the oracle's values as inputs
    remarks: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        where, count = f"'{self.node}' ({self.op})", len(self.nodes)
        if self.is_joint:
            head = f"each node is right alone, but {count} together are wrong, up to node {where}"
        else:
            head = f"first wrong node: {where}"
        details = [f"'{self.difference.name}': {self.difference}"]
        if others := [name for name in self.nodes if name != self.node]:
            details.append(f"it was compared as one with: {some(others)}")
        return [head, *(f"  {line}" for line in (*details, *self.remarks))]

    def as_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "case"}
        return fields | {"difference": asdict(self.difference)}


@dataclass
class Trial:
    """One comparison, on one set of inputs."""

    title: str
    outputs: list[Difference]
    agrees: bool = True
    is_rounding: bool = False  # whether outputs are beyond the tolerance by rounding alone
    nodes: list[NodeResult] = field(default_factory=list)
    fault: FaultyNode | None = None
    random_nodes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    on_cpu: list[CpuNode] | None = None  # what an NPU's toolchain left there, if it tells

    @classmethod
    def of(cls, title: str, outputs: list[Difference]) -> Trial:
        return cls(title, outputs, all(found.agrees for found in outputs))

    def differences(self) -> list[Difference]:
        return [*self.outputs, *(row.alone for row in self.nodes if row.status != "renamed")]

    def lines(self) -> list[str]:
        worst = max((found.relative for found in self.outputs), default=0)
        off = [found for found in self.outputs if not found.agrees]
        lines = [f"output '{found.name}': {found}" for found in off[:3]]
        if rest := off[len(lines) :]:
            lines.append(f"and {len(rest)} more outputs")
        if self.random_nodes:
            lines.append(f"random nodes, fed the oracle's values: {some(self.random_nodes, 10)}")
        if self.fault:
            lines += self.fault.lines()
        elif self.nodes:
            count = len({row.node for row in self.nodes})
            lines.append(f"compared node by node: each of {count} is right on the oracle's inputs")
        if self.is_rounding:
            lines.append(
                "rounding has only accumulated: the model is so sensitive that the oracle's own "
                "results move as far when its operands are nudged"
            )
        if not self.agrees and (flags := passing_flags(self.differences())):
            lines.append(f"it would pass with {flags}")
        if self.on_cpu is not None:
            lines.append(placement(self.on_cpu))
        error = f", largest relative error {worst:.1e}" if 0 < worst < math.inf else ""
        head = f"{'ok' if self.agrees else 'DIFFERS'}: {self.title}{error}"
        return [head, *(f"  {line}" for line in (*lines, *self.notes))]

    def as_dict(self) -> dict[str, Any]:
        """Of the nodes, only those that are not plainly right."""
        return vars(self) | {
            "outputs": list(map(asdict, self.outputs)),
            "nodes": [asdict(row) for row in self.nodes if row.status != "right"],
            "nodes_compared": len({row.node for row in self.nodes}),
            "fault": self.fault and self.fault.as_dict(),
            "on_cpu": None if self.on_cpu is None else list(map(asdict, self.on_cpu)),
            "passing": least_tolerances(self.differences()),
        }


@dataclass
class Report:
    """True when the results agree."""

    model: str
    against: str | None = None
    oracle: str = ""
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    engine: str = "Legato"
    onnxruntime_title: str = "onnxruntime"  # what the text calls that oracle
    places: tuple[str, ...] = ()  # where the model and the other one ran
    unchecked: list[str] = field(default_factory=list)  # what the comparison says nothing about

    def __bool__(self) -> bool:
        return all(trial.agrees for trial in self.trials)

    @property
    def fault(self) -> FaultyNode | None:
        return next((trial.fault for trial in self.trials if trial.fault), None)

    @property
    def headline(self) -> str:
        verb = "agrees with" if self else "differs from"
        oracle = self.onnxruntime_title if self.oracle == "onnxruntime" else self.oracle
        but = f"; not checked: {some(self.unchecked)}" if self and self.unchecked else ""
        if not self.against:
            return f"{self.model}: {self.engine} {verb} {oracle}{but}"
        first, second = self.places or (oracle, oracle)
        where = f"the first runs on {first} and the second on {second}"
        where = f"both run on {first}" if first == second == self.oracle else where
        return f"{self.model} {verb} {self.against}, {where}{but}"

    def __str__(self) -> str:
        lines = [*self.notes, *(line for trial in self.trials for line in trial.lines())]
        return "\n".join([self.headline, *(f"  {line}" for line in lines)])

    def __repr__(self) -> str:
        return f"<Report: {self}>"

    def as_dict(self) -> dict[str, Any]:
        trials = [trial.as_dict() for trial in self.trials]
        node = self.fault and self.fault.node
        fields = {key: value for key, value in vars(self).items() if key != "onnxruntime_title"}
        return fields | {"trials": trials, "agrees": bool(self), "first_wrong_node": node}


@dataclass
class Reports:
    """Of several models. True when each could be compared, and agrees."""

    outcomes: list[tuple[Path, Report | LegatoError]]

    def __bool__(self) -> bool:
        return self.tally["agree"] == len(self.outcomes)

    @property
    def tally(self) -> dict[str, int]:
        verdicts = [bool(each) for _, each in self.outcomes if isinstance(each, Report)]
        refused = len(self.outcomes) - len(verdicts)
        return {"agree": sum(verdicts), "differ": verdicts.count(False), "refused": refused}

    @property
    def summary(self) -> str:
        counts = "{agree} agree, {differ} differ, {refused} could not be compared"
        reports = (each for _, each in self.outcomes if isinstance(each, Report) and each)
        partial = sum(bool(each.unchecked) for each in reports)
        but = f"; in {partial} that agree, something was not checked" if partial else ""
        return f"of {len(self.outcomes)} models, {counts.format(**self.tally)}{but}"

    def __str__(self) -> str:
        return "\n".join([*(str(each) for _, each in self.outcomes), self.summary])

    def as_dict(self) -> dict[str, Any]:
        models = [
            each.as_dict()
            if isinstance(each, Report)
            else {"model": str(path), "agrees": False, "error": str(each)}
            for path, each in self.outcomes
        ]
        return {"agrees": bool(self), "models": models, "tally": self.tally}
