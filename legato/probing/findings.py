"""What a probe knows of an engine so far, and the target that follows from it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from legato.ir import Node, primitives, traits
from legato.legalize.targets.conditions import Condition, Form, OfOperand, spelled
from legato.legalize.targets.target import Target
from legato.legalize.targets.writing import Place, target_text
from legato.probing.evidence import Evidence, Explanation, Failure
from legato.probing.priors import at_any_shape
from legato.probing.trials import Trials

_REPLACEABLE = ("Conv", "Mod")  # primitives that are not missed much
_LONGEST_EXAMPLE = 190


@dataclass(frozen=True)
class ProbeOptions:
    base: Target | None = None  # only what it accepts is tried, and the result adds to it
    only: frozenset[str] | None = None  # no other op is tried

    def wants(self, op: str) -> bool:
        return self.only is None or op in self.only


@dataclass
class Findings:
    options: ProbeOptions
    trials: Trials
    start: Target  # with what concerns a whole file, and none of the faults found
    opset: int
    evidence: dict[str, Evidence] = field(default_factory=lambda: defaultdict(Evidence))
    learned: dict[str, list[Explanation]] = field(default_factory=dict)  # from the evidence
    patterns: dict[str, list[Explanation]] = field(default_factory=dict)  # that harm other nodes
    caveats: dict[str, str] = field(default_factory=dict)  # by op, faults that no condition says
    notes: dict[str, str] = field(default_factory=dict)  # by key of the file, why it has its value
    unexplained: list[str] = field(default_factory=list)  # the graphs that still fail

    def record(self, node: Node, form: Form, failure: Failure | None, where: str = "") -> None:
        is_signed = node.op in traits.DIVISIONS and Condition(OfOperand.NEGATIVE) in form
        if failure and failure.is_silent and is_signed:
            form = at_any_shape(form)  # how it rounds does not depend on where it stands
        evidence = self.evidence[node.op]
        evidence.is_primitive = node.op in primitives.PRIMITIVES and node.op not in _REPLACEABLE
        evidence.add(form, failure and failure._replace(text=f"{where}: {failure.text}"))

    def failures(self, op: str) -> dict[Form, Failure]:
        return self.evidence[op].failures if op in self.evidence else {}

    @property
    def faults(self) -> dict[str, list[Explanation]]:
        ops = sorted({*self.learned, *self.patterns})
        found = {op: [*self.learned.get(op, ()), *self.patterns.get(op, ())] for op in ops}
        return {op: faults for op, faults in found.items() if faults}

    @property
    def denied(self) -> frozenset[str]:
        """The ops that fail in every form."""
        return frozenset(
            op for op, faults in self.faults.items() if not all(f.conditions for f in faults)
        )

    @property
    def target(self) -> Target:
        target = self.start
        for op, found in self.faults.items():
            target = target.with_fault(op, *(fault.conditions for fault in found))
        if self.options.base is not None:
            return target
        target = replace(target, opset=self.opset)
        if self.options.only is not None:
            return replace(target, deny=self.denied)
        return replace(target, allow=frozenset(self.evidence.keys() - self.denied | {"Constant"}))

    def text(self) -> str:
        """The target file, with the evidence for each constraint as a comment."""
        title, denied = self.trials.engine.title, self.denied
        comments: dict[Place, str] = {(key,): note for key, note in self.notes.items()}
        comments[()] = " ".join(self._preamble())
        comments["allow",] = "Each was right in some samples."
        comments["faults",] = "An op fails where all the conditions of one line hold."
        faults = {}
        for op, found in self.faults.items():
            if op in denied:
                comments["deny", op] = _evidence(found[0])
            else:
                faults[op] = tuple(fault.conditions for fault in found)
                comments |= {("faults", op, spelled(f.conditions)): _evidence(f) for f in found}
        target = replace(self.target, source=f"probed on {title}", deny=denied, faults=faults)
        return target_text(target, self.options.base, comments)

    def _preamble(self) -> list[str]:
        title, runs = self.trials.engine.title, self.trials.runs
        said = [f"What {title} runs correctly. Written by `legato probe`, from {runs} runs."]
        for op, caveat in sorted(self.caveats.items()):
            said.append(f"{op} stays, as nothing does better; but {caveat}.")
        if self.unexplained:
            said.append(f"No constraint mends {', '.join(self.unexplained)}.")
        return said


def _evidence(fault: Explanation) -> str:
    example = fault.example
    if len(example) > _LONGEST_EXAMPLE:
        example = f"{example[:60]} ... {example[65 - _LONGEST_EXAMPLE :]}"
    return f"{fault.samples} failed, as {example}"
