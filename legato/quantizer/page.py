"""`--report`: each layer's share of the error as one web page, with no script in it."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from legato.frontends.atomic import atomic_write
from legato.quantizer.blame import LayerError
from legato.quantizer.summary import Quantization

_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Legato quantization</title>
<style>
html {{ color-scheme: light dark; font-family: system-ui, sans-serif; }}
body {{ max-width: 60em; margin: 2em auto; }}
rect {{ fill: #3b7dd8; }} text {{ fill: currentColor; font-size: 12px; }}
td, th {{ padding: .15em .8em; text-align: left; overflow-wrap: anywhere; }}
tr:nth-child(even) {{ background: #8882; }}
</style>
<h1>What quantizing has lost</h1>
<ul>{headlines}</ul>
<h2>Each layer's share of the error, in the order of the graph</h2>
{plot}
<table>
<tr><th>#</th><th>layer</th><th>op</th><th>error alone</th><th>share</th></tr>
{rows}
</table>
"""
_MARGIN, _WIDTH, _HEIGHT = 50, 950, 200  # of the plot


def write_page(summary: Quantization, path: Path) -> None:
    numbered = sorted(enumerate(summary.layers, 1), key=lambda row: -row[1].share)
    page = _PAGE.format(
        headlines="".join(f"<li>{escape(line)}</li>" for line in summary.headlines()),
        plot=_plot(summary.layers),
        rows="\n".join(_row(*row) for row in numbered),
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _row(number: int, layer: LayerError) -> str:
    cells = (str(number), layer.label, layer.op, f"{layer.error:.3g}", f"{layer.share:.1%}")
    return "<tr>{}</tr>".format("".join(f"<td>{escape(cell)}</td>" for cell in cells))


def _plot(layers: Sequence[LayerError]) -> str:
    top, width = max(layer.share for layer in layers) or 1, _WIDTH / len(layers)
    parts = [f'<text y="12">{top:.0%}</text><text y="{_HEIGHT}">0%</text>']
    for place, layer in enumerate(layers):
        left, height = _MARGIN + place * width, _HEIGHT * layer.share / top
        box = f'x="{left:.1f}" y="{_HEIGHT - height:.1f}" width="{0.8 * width:.1f}"'
        tip = escape(f"{place + 1}. {layer.label}: {layer.share:.1%}")
        parts.append(f'<rect {box} height="{height:.1f}"><title>{tip}</title></rect>')
    return f'<svg viewBox="0 0 {_MARGIN + _WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'
