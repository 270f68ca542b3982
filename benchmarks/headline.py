"""The README's table and the page's picture, both made from the tables that `all.py` saved."""

from pathlib import Path

from reporting import MEAN, column

# What is compared, with which peer, and the table and column that hold the ratios.
ROWS = [
    ("Requests of changing size, once warm", "onnxruntime", "serving", "Steady"),
    ("The first result of a process", "onnxruntime", "serving", "First result"),
    ("The whole job, with start and warm-up", "onnxruntime", "serving", "Whole job"),
    ("Peak memory of that job", "onnxruntime", "serving", "Memory"),
    ("Forward and backward pass", "PyTorch", "speed-train", "Time ratio"),
    ("Forward and backward pass in bfloat16", "PyTorch", "speed-mixed", "Time ratio"),
]
WIN, LOSS = "#3b7ea1", "#c4622d"


def table(tables: dict[str, str]) -> str:
    lines = ["| Geometric mean | Peer | Legato over the peer |", "|---|---|---:|"]
    for what, peer, name, title in ROWS:
        lines.append(f"| {what} | {peer} | {column(tables[name], title)[MEAN]:.2f} |")
    return "\n".join(lines) + "\n"


def plot(tables: dict[str, str], path: Path) -> None:
    """A panel for each row of the table, with a bar for each model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.6), layout="constrained")
    for axes, (what, peer, name, title) in zip(figure.subplots(2, 3).flat, ROWS):
        ratios = column(tables[name], title)
        colors = [WIN if ratio <= 1 else LOSS for ratio in ratios.values()]
        bars = axes.barh(list(ratios), list(ratios.values()), color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(what, fontsize=10)
        axes.set(xlabel=f"Legato over {peer}")
        axes.set_xlim(0, 1.2 * max(1, *ratios.values()))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
