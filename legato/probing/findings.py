"""What a probe knows of an engine so far, and the target that follows from it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from legato.engines.process import Engine
from legato.ir import Node, primitives, traits
from legato.legalize.targets.conditions import Condition, Form, OfOperand, spelled
from legato.legalize.targets.target import Target
from legato.legalize.targets.target_file import Place, target_text
from legato.probing.evidence import Evidence, Explanation, Failure
from legato.probing.priors import at_any_shape

_REPLACEABLE = ("Conv", "Mod")  # primitives that are not missed much
_LONGEST_EXAMPLE = 190
_NOTES = {
    "ir_version": "The highest that it loads.",
    "allow": "Each was right in some samples.",
    "faults": "An op fails where all the conditions of one line hold.",
}


@dataclass
class Findings:
    engine: Engine
    base: Target | None  # only what it accepts is tried, and the result adds to it
    only: frozenset[str] | None  # no other op is tried
    start: Target  # with what concerns a whole file, and none of the faults found
    opset: int
    runs: int = 0
    evidence: dict[str, Evidence] = field(default_factory=lambda: defaultdict(Evidence))
    learned: dict[str, list[Explanation]] = field(default_factory=dict)  # from the evidence
    patterns: dict[str, list[Explanation]] = field(default_factory=dict)  # that harm other nodes
    caveats: dict[str, str] = field(default_factory=dict)  # by op, faults that no condition says
    notes: dict[str, str] = field(default_factory=dict)  # by key of the file, why it has its value
    unexplained: list[str] = field(default_factory=list)  # the graphs that still fail

    def wants(self, op: str) -> bool:
        return self.only is None or op in self.only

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
        return frozenset(self.faults.keys() - self.partial.keys())

    @property
    def target(self) -> Target:
        target = self.start
        for op, found in self.faults.items():
            target = target.with_fault(op, *(fault.conditions for fault in found))
        if self.base is not None:
            return target
        target = replace(target, opset=self.opset)
        if self.only is not None:
            return replace(target, deny=self.denied)
        return replace(target, allow=frozenset(self.evidence.keys() - self.denied | {"Constant"}))

    @property
    def partial(self) -> dict[str, tuple[Form, ...]]:
        """The forms that fail, of the ops that work in others."""
        forms = {op: tuple(f.conditions for f in found) for op, found in self.faults.items()}
        return {op: failing for op, failing in forms.items() if all(failing)}

    def text(self) -> str:
        """The target file, with the evidence for each constraint as a comment."""
        comments: dict[Place, str] = {(key,): note for key, note in (_NOTES | self.notes).items()}
        comments[()] = " ".join(self._preamble())
        for op, found in self.faults.items():
            comments["deny", op] = _evidence(found[0])
            comments |= {("faults", op, spelled(f.conditions)): _evidence(f) for f in found}
        # A key that is as in the base is not written.
        deny, faults = self.denied or self.start.deny, self.partial or self.start.faults
        source = f"probed on {self.engine.title}"
        target = replace(self.target, source=source, deny=deny, faults=faults)
        return target_text(target, self.base, comments)

    def _preamble(self) -> Iterator[str]:
        yield f"What {self.engine.title} runs correctly."
        yield f"Written by `legato probe`, from {self.runs} runs."
        for op, caveat in sorted(self.caveats.items()):
            yield f"{op} stays, as nothing does better; but {caveat}."
        if self.unexplained:
            yield f"No constraint mends {', '.join(self.unexplained)}."


def _evidence(fault: Explanation) -> str:
    example = fault.example
    if len(example) > _LONGEST_EXAMPLE:
        example = f"{example[:60]} ... {example[65 - _LONGEST_EXAMPLE :]}"
    return f"{fault.samples} failed, as {example}"
