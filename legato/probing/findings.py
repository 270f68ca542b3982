"""What a probe knows of an engine so far, and the target that follows from it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from legato.engines.process import Engine
from legato.ir import dtypes, primitives, traits
from legato.legalize.targets.conditions import Form, spelled
from legato.legalize.targets.target import Target
from legato.legalize.targets.target_file import Place, target_text
from legato.probing import evidence
from legato.probing.evidence import Explanation, Observation
from legato.probing.samples import Sample

_LONGEST_EXAMPLE = 190
_NOTES = {
    "ir_version": "The highest that it loads.",
    "allow": "Each was right in some samples.",
    "faults": "An op fails where all the conditions of one line hold.",
    "on_cpu": "These forms were right, but the toolchain left them to the CPU.",
    "quantization": "Not probed: each probe keeps this table as the shipped target has it.",
    "computes_in": "Results of float32 came back rounded to it.",
    "common_spelling": "That is how the samples were written.",
    "trusted": "The features that were right in several samples. A node with another is rewritten.",
}


@dataclass
class Findings:
    engine: Engine
    base: Target | None  # only what it accepts is tried, and the result adds to it
    only: frozenset[str] | None  # no other op is tried
    start: Target  # with what concerns a whole file, and none of the faults found
    rtol: float | None = None  # in place of the tolerance that suits the engine's precision
    runs: int = 0
    seen: dict[str, list[Observation]] = field(default_factory=lambda: defaultdict(list))  # by op
    learned: dict[str, list[Explanation]] = field(default_factory=dict)  # from what was seen
    trusted: dict[str, Form] = field(default_factory=dict)  # likewise
    # The nodes that were right alone, where one that was left to the CPU counts as a failure.
    placed: dict[str, list[Observation]] = field(default_factory=lambda: defaultdict(list))
    on_cpu: dict[str, list[Explanation]] = field(default_factory=dict)  # from those
    patterns: dict[str, list[Explanation]] = field(default_factory=dict)  # that harm other nodes
    caveats: dict[str, str] = field(default_factory=dict)  # by op, faults that no condition says
    notes: dict[str, str] = field(default_factory=dict)  # by key of the file, why it has its value
    unexplained: list[str] = field(default_factory=list)  # the graphs that still fail

    def wants(self, op: str) -> bool:
        return self.only is None or op in self.only

    @property
    def in_halves(self) -> bool:
        return self.start.computes_in == dtypes.FLOAT16

    @property
    def is_brief(self) -> bool:
        """Whether it gets fewer trials: an engine for fixed shapes is a slow compiler."""
        return self.start.static_shapes

    def suited(self, sample: Sample) -> Sample:
        """With fixed sizes and with rounded values, if the engine needs them."""
        is_static = sample.is_static or self.start.static_shapes
        if (is_static, self.in_halves) == (sample.is_static, sample.in_halves):
            return sample
        return replace(sample, is_static=is_static, in_halves=self.in_halves)

    def has_failed(self, op: str) -> bool:
        return any(each.failure for each in self.seen.get(op, ()))

    def learn(self, op: str) -> None:
        """Draw the conclusions from what has been seen of an op."""
        self.learned[op] = evidence.explanations(op, self.seen[op], self.start.static_shapes)
        faults = [fault.conditions for fault in self.learned[op]]
        working = [x for x in self.placed.get(op, ()) if not any(f <= x.form for f in faults)]
        self.on_cpu[op] = evidence.explanations(op, working, self.start.static_shapes)
        self.trusted.pop(op, None)
        if (features := evidence.trusted(op, self.seen[op], faults)) is not None:
            self.trusted[op] = features

    def forget(self, sample: str) -> None:
        for op, seen in self.seen.items():
            if any(each.sample == sample for each in seen):
                seen[:] = [each for each in seen if each.sample != sample]
                self.learn(op)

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
        faults = dict(self.start.faults)
        for op, found in self.faults.items():
            faults[op] = (*faults.get(op, ()), *(fault.conditions for fault in found))
        on_cpu = dict(self.start.on_cpu)
        for op, found in self.on_cpu.items():
            if found:
                on_cpu[op] = (*on_cpu.get(op, ()), *(each.conditions for each in found))
        target = replace(self.start, faults=faults, on_cpu=on_cpu)
        if self.base is not None:
            return target
        if self.only is not None:
            return replace(target, deny=self.denied)
        allow = frozenset(self.seen.keys() - self.denied | {"Constant"})
        trusted = {
            op: form for op, form in self.trusted.items() if op in allow and _may_be_doubted(op)
        }
        return replace(target, allow=allow, trusted=trusted)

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
        flag = "" if self.rtol is None else f" --rtol {self.rtol:g}"
        yield f"Written by `legato probe{flag}`, from {self.runs} runs."
        for op, caveat in sorted(self.caveats.items()):
            yield f"{op} stays, as nothing does better; but {caveat}."
        if self.unexplained:
            yield f"No constraint mends {', '.join(self.unexplained)}."


def _may_be_doubted(op: str) -> bool:
    """Whether some of its forms are no primitive."""
    record = primitives.PRIMITIVES.get(op)
    return op not in traits.CONTROL_FLOW and (
        record is None or record.is_plain is not primitives.always
    )


def _evidence(fault: Explanation) -> str:
    example = fault.example
    if len(example) > _LONGEST_EXAMPLE:
        example = f"{example[:60]} ... {example[65 - _LONGEST_EXAMPLE :]}"
    return f"{fault.samples} failed, as {example}"
