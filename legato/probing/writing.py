"""A survey as a target file that a person can read."""

import json
import textwrap
from collections.abc import Iterable, Iterator

from legato.legalize.targets.target_file import VERSION
from legato.probing.evidence import Explanation
from legato.probing.survey import Survey

_WIDTH, _LONGEST_EVIDENCE = 100, 190


def target_text(survey: Survey) -> str:
    return "\n".join(_lines(survey)) + "\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", " ")


def _comment(text: str, indent: str = "") -> list[str]:
    plain = "".join(c if c.isprintable() else " " for c in text)
    return textwrap.wrap(
        plain, _WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   "
    )


def _names(key: str, names: Iterable[str]) -> list[str]:
    text = ", ".join(map(_quoted, sorted(names)))
    rows = textwrap.wrap(text, _WIDTH, initial_indent="    ", subsequent_indent="    ")
    return [f"{key} = [{text}]"] if len(text) < _WIDTH - 20 else [f"{key} = [", *rows, "]"]


def _evidence(fault: Explanation) -> str:
    example = fault.example
    if len(example) > _LONGEST_EVIDENCE:
        example = f"{example[:60]} ... {example[65 - _LONGEST_EVIDENCE :]}"
    return f"{fault.samples} failed, as {example}"


def _lines(survey: Survey) -> Iterator[str]:
    target, title = survey.target, survey.engine.title
    yield from _comment(
        f"What {title} runs correctly. Written by `legato probe`, from {survey.trials.runs} runs."
    )
    yield f"version = {VERSION}"
    yield f"source = {_quoted(f'probed on {title}')}"
    if survey.base is not None:
        yield f"extends = {_quoted(survey.base.name)}"
    yield from ("", "# The highest that it loads.", f"ir_version = {target.ir_version}")
    if survey.base is None:
        yield from (*_comment(survey.notes["opset"]), f"opset = {survey.opset}")
        yield "# Most of Add, Mul, MatMul and the like fail in these. bfloat16 is untried."
        yield from _names("deny_dtypes", map(str, target.deny_dtypes))
    if target.static_shapes:
        yield from ("# No sample with a symbolic size ran.", "static_shapes = true")
    if note := survey.notes.get("symbolic_value_info"):
        yield from (*_comment(note), "symbolic_value_info = false")
    if note := survey.notes.get("cast_outputs"):
        yield from (*_comment(note), *_names("cast_outputs", target.cast_outputs))
    if target.allow is not None:
        yield from ("", "# Each was right in some samples.", *_names("allow", target.allow))
    faults = {op: found for op, found in sorted(survey.faults.items()) if found}
    failing = [op for op, found in faults.items() if not found[0].conditions]
    if failing:
        yield from ("", "deny = [")
        for op in failing:
            yield from (*_comment(_evidence(faults.pop(op)[0]), "    "), f"    {_quoted(op)},")
        yield "]"
    for op, caveat in sorted(survey.caveats.items()):
        yield from _comment(f"{op} stays, as nothing does better; but {caveat}")
    if survey.unexplained:
        yield from _comment(f"No constraint mends {', '.join(survey.unexplained)}.")
    yield from ("", "# An op fails where all the conditions of one line hold.", "[faults]")
    for op, found in faults.items():
        yield f"{_quoted(op) if '::' in op else op} = ["
        for fault in found:
            yield from _comment(_evidence(fault), "    ")
            yield f"    {_quoted(' '.join(sorted(fault.conditions)))},"
        yield "]"
