"""A report as one web page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from legato.comparing.difference import Difference
from legato.conformance.report import NodeResult, Report, Trial
from legato.errors import LegatoError
from legato.frontends.atomic import atomic_write

_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Legato conformance</title>
<style>
:root { color-scheme: light dark; --bad: #d3342f; --good: #238551; --line: #3b7dd8; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.35em; } h2 { font-size: 1.05em; margin-top: 2em; }
h1, h2, td, pre, p { overflow-wrap: anywhere; }
pre { white-space: pre-wrap; background: #8881; padding: .8em; font-size: 13px; }
.wrong { color: var(--bad); } .agrees { color: var(--good); } tr.wrong { font-weight: 600; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; padding: .2em .6em; border-bottom: 1px solid #8883; }
th { position: sticky; top: 0; background: Canvas; } summary { cursor: pointer; }
:is(th, td):is(:first-child, :nth-child(n+5)) { text-align: right; white-space: nowrap; }
td:nth-child(3) { overflow-wrap: normal; }
svg { width: 100%; font-size: 12px; } text { fill: currentColor; } line { stroke: #8884; }
polyline { fill: none; stroke: var(--line); stroke-width: 1.5; }
circle { fill: #888; } circle.wrong { fill: var(--bad); }
</style>
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 985, 35, 265  # of the plot
_LOWEST, _HIGHEST = -10, 2  # powers of ten. The ends stand for 0 and for a total mismatch.


def write_page(outcomes: Sequence[Report | LegatoError], path: Path) -> None:
    page = _HEAD + "\n".join(map(_section, outcomes))
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _section(report: Report | LegatoError) -> str:
    if isinstance(report, LegatoError):
        return f'<h1 class="wrong">Not compared</h1><pre>{escape(str(report))}</pre>'
    parts = [f'<h1 class="{"agrees" if report else "wrong"}">{escape(report.headline)}</h1>']
    parts += (f"<p>{escape(note)}</p>" for note in report.notes)
    return "\n".join([*parts, *map(_trial, report.trials)])


def _trial(trial: Trial) -> str:
    head, *details = trial.lines()
    parts = [f"<h2>{escape(head)}</h2>"]
    if details:
        parts.append("<pre>{}</pre>".format(escape("\n".join(line[2:] for line in details))))
    if trial.nodes:
        summary = f"<summary>{len(trial.nodes)} tensors, in the order of the graph</summary>"
        opened = "" if trial.agrees else " open"
        parts += [_plot(trial.nodes), f"<details{opened}>{summary}{_table(trial.nodes)}</details>"]
    return "\n".join(parts)


def _height(error: float) -> float:
    power = min(max(math.log10(error), _LOWEST), _HIGHEST) if error else _LOWEST
    return round(_BOTTOM - (_BOTTOM - _TOP) * (power - _LOWEST) / (_HIGHEST - _LOWEST), 1)


def _plot(rows: Sequence[NodeResult]) -> str:
    parts = [
        f'<text x="{_LEFT}" y="16">Relative error along the graph: <tspan fill="#888">●</tspan> '
        'each node alone, <tspan fill="#3b7dd8">━</tspan> accumulated</text>'
    ]
    for power in range(_LOWEST, _HIGHEST + 1, 2):
        y, label = _height(10.0**power), {_LOWEST: "equal", _HIGHEST: "mismatch", 0: "1"}.get(power)
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
        parts.append(_label(_LEFT - 8, y + 4, label or f"1e{power}", "end"))
    places = [round(_LEFT + (_RIGHT - _LEFT) * (i + 0.5) / len(rows), 1) for i in range(len(rows))]
    for i in range(0, len(rows), math.ceil(len(rows) / 10)):
        parts.append(_label(places[i], _BOTTOM + 20, str(i + 1), "middle"))
    # Exact tensors, such as shapes, would pull the line down to the axis between its points.
    inexact = ((x, row.accumulated) for x, row in zip(places, rows))
    points = (f"{x},{_height(found.relative)}" for x, found in inexact if found and found.error)
    parts.append(f'<polyline points="{" ".join(points)}"/>')
    for x, row in zip(places, rows):
        tip = escape(f"{row.node} ({row.op}): {_number(row.alone)}")
        radius = 5 if row.status == "wrong" else 2.5
        circle = f'class="{row.status}" cx="{x}" cy="{_height(row.alone.relative)}" r="{radius}"'
        parts.append(f"<circle {circle}><title>{tip}</title></circle>")
    return f'<svg viewBox="0 0 1000 {_BOTTOM + 30}" role="img">{"".join(parts)}</svg>'


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _number(found: Difference | None) -> str:
    if found is None or found.relative == math.inf:
        return "" if found is None else "mismatch"
    return f"{found.relative:.1e}" if found.relative else "0"


def _table(rows: Sequence[NodeResult]) -> str:
    def cells(tag: str, texts: Iterable[object]) -> str:
        return "".join(f"<{tag}>{escape(str(text))}</{tag}>" for text in texts)

    header = ("#", "node", "op", "tensor", "alone", "accumulated", "elements off", "verdict")
    lines = [f"<tr>{cells('th', header)}</tr>"]
    for i, row in enumerate(rows, 1):
        errors = _number(row.alone), _number(row.accumulated), f"{100 * row.alone.share_off:.3g}%"
        texts = (i, row.node, row.op, row.alone.name, *errors, row.status)
        lines.append(f'<tr class="{row.status}">{cells("td", texts)}</tr>')
    return "<table>{}</table>".format("\n".join(lines))
